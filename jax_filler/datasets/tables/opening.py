"""Opening a node table or an edge table of any format, and telling its header from its data."""

import os
from functools import lru_cache
from pathlib import Path

import pandas as pd
import pyarrow as pa

from jax_filler.datasets.request import Request
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.delimited import RowTest, from_text, read_utf8
from jax_filler.datasets.tables.edges import ENDS
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import is_number
from jax_filler.datasets.tables.table import Table, from_frame, from_parquet
from jax_filler.datasets.tables.workbook import sheet_as_csv
from jax_filler.errors import InputError


def open_nodes(source: object, request: Request, notes: list[str]) -> Table:
    given, former = request.header_of("id")

    def is_node(cells: list[str]) -> bool:
        if given is not None:
            return given.isdigit()
        return (former or "").isdigit() or bool(is_number(pa.array(cells, pa.string())).any())

    return _open(source, "node", _has_roles(request, "id"), is_node, notes)


def open_edges(source: object, request: Request, ids: NodeIds, notes: list[str]) -> Table:
    def is_edge(cells: list[str]) -> bool:
        known = ids.nodes_of(pa.array(cells[:2], pa.large_string())) != UNKNOWN
        return bool(known.all()) or all(cell.isdigit() for cell in cells[:2])

    return _open(source, "edge", _has_roles(request, *ENDS), is_edge, notes)


def _open(
    source: object, what: str, is_header: RowTest, is_data: RowTest, notes: list[str]
) -> Table:
    if isinstance(source, pd.DataFrame):
        table = from_frame(source, f"the {what} table", notes)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"{what}s must be a DataFrame or a path, not a {type(source).__name__}.")
    elif (path := Path(source).expanduser()).suffix.lower() in (".parquet", ".pq"):
        table = from_parquet(path, notes)
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        text = sheet_as_csv(path, f"{what}s", is_header, notes)
        return from_text(path, text, is_header, is_data, notes)
    else:
        return from_text(path, read_utf8(path, notes), is_header, is_data, notes)
    table.fetch = lru_cache(1)(table.fetch)
    return table


def _has_roles(request: Request, *wanted: str) -> RowTest:
    def is_header(cells: list[str]) -> bool:
        found = [roles.candidates(cells, role, *request.header_of(role)) for role in wanted]
        if len(cells) < 2 or not all(found):
            return False
        is_from_pandas = len(cells) > 2 and cells == [str(place) for place in range(len(cells))]
        if is_from_pandas and (wanted != ENDS or request.source):
            return True
        # 1, 2, ... name the columns of a table without a header, and match its data by chance.
        return not all(cells[c].isdigit() and cells[c] != "0" for c, *_ in found)

    return is_header
