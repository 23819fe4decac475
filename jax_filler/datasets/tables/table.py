"""`Table`, the one form that a DataFrame or a file of any format takes once it is opened.

Its columns are Arrow arrays. It also knows the file and the row of each cell, for error messages.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets.schema import MISSING_WORDS, Schema
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError

Parsed = TypeVar("Parsed")
# These can be a category or a class, but never a number, a date, a list or a sentence.
_NO_VALUE = (*MISSING_WORDS, "none", "-")


@dataclass
class Table:
    """An opened table. Columns are addressed by position, since names may repeat or be empty.

    Attributes:
        where: the file, or a phrase that stands for a DataFrame in messages.
        header: the name of each column.
        fetch: returns the cells of a column. A Parquet file is read only then.
        rows: the number by which messages call each row. For a text file it is the number that a
            spreadsheet would show, and otherwise the rows count from 1.
        notes: the sentences that tell the caller what reading did. A graph's tables share one list.
        delimiter: the delimiter, for a text file.
        has_header: whether the file has a header. If not, the columns are named 1, 2, ...
        numeric: the columns that are known to hold numbers without being read.
        schema: the caller's options, which say what is missing and how numbers are written.
        parsed: the results of the `parsed_once` functions, by function and column.
    """

    where: Path | str
    header: list[str]
    fetch: Callable[[int], pa.Array | pa.ChunkedArray]
    rows: Sequence[int] | np.ndarray
    notes: list[str]
    delimiter: str | None = None
    has_header: bool = True
    numeric: Collection[int] = ()
    schema: Schema = field(default_factory=Schema)
    parsed: dict[tuple[Hashable, int], Any] = field(default_factory=dict, init=False)
    _latest: dict[int, pa.Array] = field(default_factory=dict, init=False)

    @property
    def name(self) -> str:
        return self.where.name if isinstance(self.where, Path) else self.where

    def cells(self, column: int) -> pa.Array:
        """Returns a column as one array. In a column of text, a null becomes `""`."""
        if column not in self._latest:  # One column is kept, since it is often asked for again.
            self._latest.clear()
            self._latest[column] = self._fetched(column)
        return self._latest[column]

    def _fetched(self, column: int) -> pa.Array:
        cells = self.fetch(column)
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.combine_chunks()
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        if is_text(cells) or pa.types.is_null(cells.type):
            cells = cells.cast(pa.large_string())
            return cells.fill_null("") if cells.null_count else cells
        return cells

    def distinct(self, column: int) -> tuple[pa.Array, np.ndarray]:
        """Returns a column's distinct cells as tidy text, and each row's index among them."""
        if pa.types.is_nested((cells := self.cells(column)).type):
            raise self.error(0, column, "the cell holds a list, where one value is expected.")
        coded = cells.dictionary_encode(null_encoding="encode")
        return as_text(coded.dictionary), coded.indices.to_numpy()

    def is_missing(self, texts: pa.Array) -> np.ndarray:
        """Returns the mask of the texts that are empty, or one of the schema's missing words."""
        return _is_among(texts, self.schema.missing_words)

    def has_no_value(self, texts: pa.Array) -> np.ndarray:
        """Returns the mask of `is_missing`, with `none` and `-` counted as missing too.

        It is for columns in which those cannot be values, such as numbers and dates.
        """
        return _is_among(texts, (*self.schema.missing_words, *_NO_VALUE))

    def forget(self, column: int) -> None:
        """Frees what was parsed of a column that will not be read again."""
        self._latest.clear()
        self.parsed = {key: found for key, found in self.parsed.items() if key[1] != column}

    def names(self, columns: Iterable[int]) -> str:
        """Lists the headers of these columns for a message."""
        return listed(self.header[column] for column in columns)

    def refuse(self, is_wrong: np.ndarray, column: int, problem: str) -> None:
        """Raises an error for the first row in the mask `is_wrong`, if there is one.

        `problem` is the message, in which `{cell}` stands for what that row holds in `column`.
        """
        if is_wrong.any():
            index = int(is_wrong.argmax())
            cell = quoted(str(self.cells(column)[index]))
            raise self.error(index, column, problem.replace("{cell}", cell))

    def error(self, index: int, column: int, problem: str) -> InputError:
        """Returns an error that names the file, the row and the column of one cell."""
        name = quoted(self.header[column]) if self.header[column] else column + 1
        return InputError(f"{self.where}, row {self.rows[index]}, column {name}: {problem}")


def parsed_once(parse: Callable[[Table, int], Parsed]) -> Callable[[Table, int], Parsed]:
    """Keeps `parse(table, column)` in the table, so that inferring and applying share the work."""

    @functools.wraps(parse)
    def remembered(table: Table, column: int) -> Parsed:
        if (parse, column) not in table.parsed:
            table.parsed[parse, column] = parse(table, column)
        return table.parsed[parse, column]

    return remembered


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(cells: pa.Array) -> bool:
    return hasattr(cells.type, "value_type")


def as_text(cells: pa.Array) -> pa.Array:
    """Returns cells of any type as a CSV file would have them, tidied, with `""` for a null."""
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.large_string()).fill_null("")
    if not is_text(cells):
        texts = ["" if cell is None or cell != cell else str(cell) for cell in cells.to_pylist()]
        return pa.array(texts, pa.large_string())
    untidy = pc.match_substring_regex(cells, r"^[ '=]| $|[^ -~]")
    if not untidy.true_count:
        return cells
    tidied = pa.array(map(plain_text, cells.filter(untidy).to_pylist()), cells.type)
    return pc.replace_with_mask(cells, untidy, tidied)


def without_point_zero(texts: pa.Array) -> pa.Array:
    """Turns `7.0` into `7`, because pandas writes integers so in a column that has gaps."""
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")


def to_numpy(cells: pa.Array) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)


def _is_among(texts: pa.Array, words: Iterable[str]) -> np.ndarray:
    lowered = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    return to_numpy(pc.is_in(lowered, pa.array(["", *words], lowered.type)))
