"""A table of any origin, as Arrow columns that know where their cells came from."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jax_filler.datasets import limits
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError
from jax_filler.support.files import reading


@dataclass
class Table:
    """Columns go by position, since names may repeat or be empty.

    Attributes:
        where: The file, or a phrase for a DataFrame.
        header: The name of each column.
        fetch: Gives a column. That of a Parquet file is read only then.
        rows: The number of each row: a text file's as a spreadsheet shows it, and others from 1.
        notes: Shared by the two tables of a graph.
        delimiter: Of a text file.
        has_header: If not, its columns are named 1, 2, ...
        numeric: The columns that are known to hold numbers without being read.
        decimal_marks: Those that its numbers show, once that was asked.
    """

    where: Path | str
    header: list[str]
    fetch: Callable[[int], pa.Array | pa.ChunkedArray]
    rows: Sequence[int] | np.ndarray
    notes: list[str]
    delimiter: str | None = None
    has_header: bool = True
    numeric: Collection[int] = ()
    decimal_marks: set[str] | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.where.name if isinstance(self.where, Path) else self.where

    def cells(self, column: int) -> pa.Array:
        """Text comes with "" for a null."""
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
        """Its cells as tidy text, each spelling once, and the place of each row's among them."""
        coded = self.cells(column).dictionary_encode(null_encoding="encode")
        return as_text(coded.dictionary), coded.indices.to_numpy()

    def names(self, columns: Iterable[int]) -> str:
        return listed(self.header[column] for column in columns)

    def refuse(self, is_wrong: np.ndarray, column: int, problem: str) -> None:
        """Raises for the first row in the mask, if any. `{cell}` stands for what that holds."""
        if is_wrong.any():
            index = int(is_wrong.argmax())
            cell = quoted(str(self.cells(column)[index]))
            raise self.error(index, column, problem.replace("{cell}", cell))

    def error(self, index: int, column: int, problem: str) -> InputError:
        name = quoted(self.header[column]) if self.header[column] else column + 1
        return InputError(f"{self.where}, row {self.rows[index]}, column {name}: {problem}")


def from_parquet(path: Path, notes: list[str]) -> Table:
    with reading(path):
        file = pq.ParquetFile(path)
    names = file.schema_arrow.names

    def fetch(column: int) -> pa.ChunkedArray:
        with reading(path):
            return file.read([names[column]], use_threads=False).column(names[column])

    rows = range(1, file.metadata.num_rows + 1)
    numeric = {c for c, kind in enumerate(file.schema_arrow.types) if pa.types.is_primitive(kind)}
    return Table(path, list(map(plain_text, names)), fetch, rows, notes, numeric=numeric)


def from_frame(frame: pd.DataFrame, where: str, notes: list[str]) -> Table:
    """An index counts as a column if it has a name that no column has."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)

    def fetch(column: int) -> pa.Array:
        series = frame.iloc[:, column]
        if "mixed" in pd.api.types.infer_dtype(series) and not series.map(np.ndim).any():
            series = series.astype("string")
        try:
            return pa.array(series, from_pandas=True)
        except pa.ArrowException as error:
            raise InputError(f"{where}, column {series.name!r}: {error}") from None

    limits.check_limit(where, "columns", frame.shape[1], limits.MAX_FEATURES)
    header = [plain_text(str(name)) for name in frame.columns]
    return Table(where, header, fetch, range(1, len(frame) + 1), notes)


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def as_text(cells: pa.Array) -> pa.Array:
    """As a CSV file would have them, after `plain_text`, and "" for a gap."""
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
    """pandas writes 7 as 7.0 in a column that has gaps."""
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")


def to_numpy(cells: pa.Array) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)
