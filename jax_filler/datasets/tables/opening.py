"""Opens a DataFrame or a file of any supported format as a `Table`.

A text file or a workbook may have a title above its header, or no header at all. The header is
recognised by the columns that the caller expects in it, such as the ids or the ends of the edges.
"""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jax_filler.datasets import limits
from jax_filler.datasets.names import loose
from jax_filler.datasets.schema import Schema
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.tables.delimited import HEADER_WITHIN_LINES, RowTest, from_text, read_utf8
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import TWO_WAY, is_number
from jax_filler.datasets.tables.roles import Finder
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import quoted
from jax_filler.errors import InputError
from jax_filler.support.files import reading

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")


def open_nodes(
    source: object,
    what: str,
    find_id: Finder,
    id_name: str | None,
    schema: Schema,
    notes: list[str],
) -> Table:
    """Opens a table with a row for each node.

    Args:
        source: a DataFrame or a path.
        what: what a row stands for, such as `"node"` or `"user"`.
        find_id: finds the column of ids in a row that may be the header.
        id_name: the name of that column, if it is known. A number means that there is no header.
        schema: the caller's options.
        notes: the list to which the table adds its notes.
    """

    def is_node(cells: list[str]) -> bool:
        if id_name is not None and id_name.isdigit():
            return True
        return id_name is None and bool(is_number(pa.array(cells, pa.string())).any())

    return _open(source, what, limits.MAX_NODES, _has_roles([find_id]), is_node, schema, notes)


def open_edges(
    source: object,
    find_ends: Sequence[Finder],
    ids: Sequence[NodeIds | None],
    schema: Schema,
    notes: list[str],
) -> Table:
    """Opens a table with a row for each edge.

    `find_ends` finds the source and the target column in a row that may be the header. `ids` has
    the ids of the sources' and of the targets' node table, or None where there is no such table. A
    first row that names known nodes is taken for an edge, and so shows that the file has no header.
    """

    def is_edge(cells: list[str]) -> bool:
        known = [
            end.nodes_of(pa.array([cell], pa.large_string()))[0] != UNKNOWN
            for end, cell in zip(ids, cells, strict=False)
            if end is not None
        ]
        if not known:  # Without any table, ids differ from a header only by their digits.
            return all(any(map(str.isdigit, cell)) for cell in cells[:2])
        return all(known) or all(cell.isdigit() for cell in cells[:2])

    is_header = _has_roles(find_ends, takes_numbers=bool(schema.source))
    return _open(source, "edge", limits.MAX_EDGES, is_header, is_edge, schema, notes)


def from_frame(frame: pd.DataFrame, where: str, notes: list[str]) -> Table:
    """Wraps a DataFrame. Its index counts as a column if it has a name that no column has."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)

    def fetch(column: int) -> pa.Array:
        series = frame.iloc[:, column]
        if "mixed" in pd.api.types.infer_dtype(series) and not series.map(_is_list).any():
            series = series.map(_unmistakable, na_action="ignore").astype("string")
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"{where}, column {series.name!r}: {error}") from None

    limits.check_limit(where, "columns", frame.shape[1], limits.MAX_FEATURES)
    header = [plain_text(str(name)) for name in frame.columns]
    return Table(where, header, fetch, range(1, len(frame) + 1), notes)


def _open(
    source: object,
    what: str,
    most_rows: int,
    is_header: RowTest,
    is_data: RowTest,
    schema: Schema,
    notes: list[str],
) -> Table:
    """Opens a DataFrame or a path, and refuses it before reading cells if it has over `most_rows`.

    `what` names what a row stands for. `is_header` and `is_data` judge the first rows of a text
    file or a sheet, to find where the table begins.
    """
    if isinstance(source, pd.DataFrame):
        table = from_frame(source, f"the {what} table", notes)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"{what}s must be a DataFrame or a path, not a {type(source).__name__}.")
    elif (path := Path(source).expanduser()).is_dir() or path.suffix.lower() in PARQUET:
        table = _from_parquet(path, notes)
    else:
        is_workbook = path.suffix.lower() in WORKBOOKS
        text = _sheet(path, f"{what}s", is_header, notes) if is_workbook else read_utf8(path, notes)
        table = from_text(path, text, is_header, is_data, most_rows, notes)
    limits.check_limit(table.where, "rows", len(table.rows), most_rows)
    table.schema = schema
    return table


def _has_roles(finders: Sequence[Finder], takes_numbers: bool = True) -> RowTest:
    """Returns the test of whether a row is a header in which each finder finds its column.

    If `takes_numbers`, the row 0, 1, 2, ... counts as a header, since pandas writes it for columns
    without names.
    """

    def is_header(cells: list[str]) -> bool:
        found = [find(cells) for find in finders]
        if len(cells) < 2 or not all(found):
            return False
        is_from_pandas = len(cells) > 2 and cells == [str(place) for place in range(len(cells))]
        if is_from_pandas and takes_numbers:
            return True
        # The names 1, 2, ... are those of a table without a header, and match its data by chance.
        return not all(cells[c].isdigit() and cells[c] != "0" for c, *_ in found)

    return is_header


def _is_list(cell: object) -> bool:
    return pd.api.types.is_list_like(cell)


def _unmistakable(cell: object) -> str:
    """Writes a cell of a mixed column as text. The float 1.234 must not be read as 1234."""
    return f"{cell}0" if isinstance(cell, float) and TWO_WAY.fullmatch(str(cell)) else str(cell)


def _from_parquet(path: Path, notes: list[str]) -> Table:
    """Opens a Parquet file, or a folder of parts as Spark writes it. Only metadata is read."""
    with reading(path):
        if path.is_dir():
            source = pq.ParquetDataset(path)
            if not (parts := source.fragments):
                raise InputError(f"{path} is a folder without Parquet files. Name a table.")
            if len({frozenset(part.physical_schema.names) for part in parts}) > 1:
                raise InputError(f"The Parquet files in {path} do not all have the same columns.")
            types, count = source.schema, sum(part.metadata.num_rows for part in parts)
        else:
            source = pq.ParquetFile(path)
            types, count = source.schema_arrow, source.metadata.num_rows
    names = types.names

    def fetch(column: int) -> pa.ChunkedArray:
        with reading(path):
            return source.read([names[column]], use_threads=False).column(names[column])

    numeric = {column for column, kind in enumerate(types.types) if pa.types.is_primitive(kind)}
    header = list(map(plain_text, names))
    return Table(path, header, fetch, range(1, count + 1), notes, numeric=numeric)


def _sheet(path: Path, name: str, is_header: RowTest, notes: list[str]) -> bytes:
    """Returns one sheet of a workbook as the CSV file that a spreadsheet would save of it.

    That is the sheet of this `name`, or else the first that has the header, or else the first.
    """
    import openpyxl  # slow to import

    def rank(sheet: "ReadOnlyWorksheet") -> tuple[bool, ...]:
        sheet.reset_dimensions()  # Some programs write wrong ones.
        top = sheet.iter_rows(max_row=HEADER_WITHIN_LINES, values_only=True)
        has_header = any(is_header([str(cell or "").strip() for cell in row]) for row in top)
        return loose(sheet.title) == name, sheet.sheet_state == "visible", has_header

    writer = csv.writer(text := io.StringIO())
    with reading(path), path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = max(sheets, key=rank)
        if len(sheets) > 1:
            notes.append(f"Read the {name} from the sheet {quoted(sheet.title)} of {path.name}.")
        for row in sheet.iter_rows():
            writer.writerow(_shown(cell.value, cell.number_format) for cell in row)
            limits.check_limit(path, "bytes", text.tell(), limits.MAX_CSV_BYTES)
    return text.getvalue().encode()


def _shown(value: object, number_format: str | None) -> object:
    """Returns a cell with all its digits, and with the percent sign or zeros of its format."""
    if isinstance(value, int | float) and number_format:
        if number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        if set(number_format) == {"0"} and isinstance(value, int):
            return str(value).zfill(len(number_format))
    return value
