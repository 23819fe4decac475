"""A CSV file as people and spreadsheets save it, read as text in batches of rows.

The standard library's parser is used because it leaves every cell as written, and keeps short,
long and blank rows apart. Rows are numbered as a spreadsheet shows them.
"""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from jax_filler.datasets import limits
from jax_filler.datasets.names import loose
from jax_filler.datasets.readers.encoding import open_text
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError
from jax_filler.files import impostor, reading

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_BATCH_CELLS = 1 << 15
# Few enough that a batch's lists are freed before they set off the garbage collector.
_BATCH_ROWS = 512


class Batch(NamedTuple):
    """Some rows: their numbers, and their cells in one flat list."""

    rows: Sequence[int]
    cells: list[str]
    width: int

    def column(self, index: int) -> list[str]:
        return self.cells[index :: self.width]

    def columns(self, indices: Collection[int]) -> list[str]:
        """The cells of several columns, row by row."""
        cells, width = self.cells.copy(), self.width
        for index in reversed(range(self.width)):
            if index not in indices:
                del cells[index::width]
                width -= 1
        return cells


class Table:
    """An open file, read as far as its header.

    Attributes:
        header: The name of each column; empty for a column that has none.
        roles: The column of each role that the header has.
        others: The remaining named columns.
    """

    def __init__(
        self,
        path: Path,
        file: TextIO,
        headings: Mapping[str, Collection[str]],
        required: Collection[str],
        notes: list[str],
    ) -> None:
        self.path, self._headings, self._notes = path, headings, notes
        title_lines, self.delimiter = self._find_header(file, required)
        file.seek(0)
        if any(line.strip(f" \r\n{_DELIMITERS}") for line in list(islice(file, title_lines))):
            notes.append(f"Skipped {counted(title_lines, 'row')} above the header of {path.name}.")
        # Strict, since an unclosed quote would otherwise swallow the rows after it.
        self._reader = csv.reader(
            file, delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        self._row = title_lines
        self.header = [plain_text(cell) for cell in self._take(1)[0]]
        self.header_row = self._row
        while not self.header[-1]:
            self.header.pop()
        self.roles = self._find_roles()
        self.others = [
            column
            for column, name in enumerate(self.header)
            if name and column not in self.roles.values()
        ]

    def error(self, row: int, column: int, problem: str) -> InputError:
        name = quoted(self.header[column]) if self._is_named(column) else column + 1
        return InputError(f"{self.path}, row {row}, column {name}: {problem}")

    def batches(self) -> Iterator[Batch]:
        """The rows below the header that are not blank."""
        width, key_column = len(self.header), min(self.roles.values())
        unnamed = [column for column in range(width) if not self._is_named(column)]
        ignored: set[int] = set()
        short_rows: list[int] = []
        while records := self._take(max(1, min(_BATCH_ROWS, _BATCH_CELLS // width))):
            rows = range(self._row - len(records) + 1, self._row + 1)
            batch = Batch(rows, list(chain.from_iterable(records)), width)
            if set(map(len, records)) != {width} or not all(batch.column(key_column)):
                batch = self._regular(rows, records, short_rows)
            ignored.update(column for column in unnamed if any(batch.column(column)))
            if batch.rows:
                yield batch
        for column in sorted(ignored):
            self._notes.append(f"Ignored column {column + 1} of {self.path.name}: it has no name.")
        if short_rows:
            self._notes.append(
                f"Took the missing last cells of {counted(len(short_rows), 'row')} of "
                f"{self.path.name} as empty, first in row {short_rows[0]}."
            )

    def _take(self, count: int) -> list[list[str]]:
        records: list[list[str]] = []
        try:
            records.extend(islice(self._reader, count))
        except csv.Error as error:
            raise InputError(
                f"{self.path}, row {self._row + len(records) + 1}: a quote is not closed where its "
                f"cell ends, or the cell is too long ({error})."
            ) from None
        self._row += len(records)
        return records

    def _regular(self, rows: range, records: list[list[str]], short_rows: list[int]) -> Batch:
        """Drops blank rows, and brings the others to the header's width."""
        width, kept, cells = len(self.header), [], []
        for row, record in zip(rows, records, strict=True):
            if not "".join(record).strip().strip("\x1a"):  # Ctrl-Z ends a DOS file.
                continue
            if len(record) < width:
                short_rows.append(row)
                record += [""] * (width - len(record))
            for column in range(width, len(record)):
                if record[column].strip():
                    raise self.error(
                        row,
                        column,
                        f"{quoted(record[column])} lies beyond the header's {width} columns. Name "
                        f"the column, or put quotes around cells that contain {self.delimiter!r}.",
                    )
            kept.append(row)
            cells += record[:width]
        return Batch(kept, cells, width)

    def _is_named(self, column: int) -> bool:
        return column < len(self.header) and bool(self.header[column])

    def _role_of(self, heading: str) -> str | None:
        name = loose(heading.lstrip("#"))
        return next((role for role, names in self._headings.items() if name in names), None)

    def _find_header(self, file: TextIO, required: Collection[str]) -> tuple[int, str]:
        """The number of lines above the header, and the delimiter that reveals it."""
        lines: list[str] = []
        while len(lines) < _HEADER_WITHIN_LINES and (line := file.readline(limits.MAX_LINE + 1)):
            if len(line) > limits.MAX_LINE:
                raise InputError(f"{self.path} has a line of over {limits.MAX_LINE:,} characters.")
            lines.append(line)
        for start in range(len(lines)):
            for delimiter in sorted(_DELIMITERS, key=lines[start].count, reverse=True):
                try:
                    cells = next(
                        csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
                    )
                except csv.Error:
                    continue
                limits.check_limit(self.path, "columns", len(cells), limits.MAX_FEATURES)
                roles = (self._role_of(plain_text(cell)) for cell in cells)
                if len(cells) > 1 and set(required) <= set(roles):
                    return start, delimiter
        found = impostor(self.path)
        raise InputError(
            f"{self.path} needs a header row with {listed(required)} and "
            f"commas, semicolons or tabs between its columns, but "
            + (f"is {found}." if found else f"starts with {quoted(''.join(lines[:2]))}.")
        )

    def _find_roles(self) -> dict[str, int]:
        """A role's own name beats its other spellings, which are then ordinary columns."""
        candidates: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            if role := self._role_of(name):
                candidates.setdefault(role, []).append(column)
        roles = {}
        for role, columns in candidates.items():
            exact = [column for column in columns if loose(self.header[column]) == role]
            first, *rivals = exact or columns
            if rivals:
                problem = f"column {first + 1} is the {role} column already. Rename one."
                raise self.error(self.header_row, rivals[0], problem)
            roles[role] = first
        return roles


@contextmanager
def open_table(
    path: Path, headings: Mapping[str, Collection[str]], required: Collection[str], notes: list[str]
) -> Iterator[Table]:
    """`headings` has each role's spellings. The header is the row with the `required` roles."""
    with reading(path):
        limits.check_limit(path, "bytes", path.stat().st_size, limits.MAX_CSV_BYTES)
        with open_text(path, notes) as file:
            yield Table(path, file, headings, required, notes)
