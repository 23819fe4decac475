"""Opening a node table or an edge table of any format, and telling its header from its data."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import pandas as pd
import pyarrow as pa

from jax_filler.datasets.tables.delimited import RowTest, from_text, read_utf8
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import is_number
from jax_filler.datasets.tables.roles import Finder
from jax_filler.datasets.tables.table import Table, from_frame, from_parquet
from jax_filler.datasets.tables.workbook import sheet_as_csv
from jax_filler.errors import InputError

PARQUET = (".parquet", ".pq")


def open_nodes(
    source: object,
    find_id: Finder,
    given: str | None,
    former: str | None,
    notes: list[str],
    what: str = "node",
) -> Table:
    """`given` and `former` are the names of the ids' column, as asked for and in training."""

    def is_node(cells: list[str]) -> bool:
        if given is not None:
            return given.isdigit()
        return (former or "").isdigit() or bool(is_number(pa.array(cells, pa.string())).any())

    return _open(source, what, _has_roles([find_id]), is_node, notes)


def open_edges(
    source: object,
    find_ends: Sequence[Finder],
    ids: Sequence[NodeIds | None],
    notes: list[str],
    is_named: bool,
) -> Table:
    """`ids` are those of each end, where a table has them. `is_named` if the source column is."""

    def is_edge(cells: list[str]) -> bool:
        known = [
            end.nodes_of(pa.array([cell], pa.large_string()))[0] != UNKNOWN
            for end, cell in zip(ids, cells, strict=False)
            if end is not None
        ]
        if not known:  # Without any table, ids differ from names only by their digits.
            return all(any(map(str.isdigit, cell)) for cell in cells[:2])
        return all(known) or all(cell.isdigit() for cell in cells[:2])

    return _open(source, "edge", _has_roles(find_ends, is_named), is_edge, notes)


def _open(
    source: object, what: str, is_header: RowTest, is_data: RowTest, notes: list[str]
) -> Table:
    if isinstance(source, pd.DataFrame):
        table = from_frame(source, f"the {what} table", notes)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"{what}s must be a DataFrame or a path, not a {type(source).__name__}.")
    elif (path := Path(source).expanduser()).suffix.lower() in PARQUET:
        table = from_parquet(path, notes)
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        text = sheet_as_csv(path, f"{what}s", is_header, notes)
        return from_text(path, text, is_header, is_data, notes)
    else:
        return from_text(path, read_utf8(path, notes), is_header, is_data, notes)
    table.fetch = lru_cache(1)(table.fetch)
    return table


def _has_roles(finders: Sequence[Finder], takes_numbers: bool = True) -> RowTest:
    def is_header(cells: list[str]) -> bool:
        found = [find(cells) for find in finders]
        if len(cells) < 2 or not all(found):
            return False
        is_from_pandas = len(cells) > 2 and cells == [str(place) for place in range(len(cells))]
        if is_from_pandas and takes_numbers:
            return True
        # 1, 2, ... name the columns of a table without a header, and match its data by chance.
        return not all(cells[c].isdigit() and cells[c] != "0" for c, *_ in found)

    return is_header
