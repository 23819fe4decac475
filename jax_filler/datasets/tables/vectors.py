"""A column with a list of numbers in each cell, such as an embedding, stands for several."""

import re
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets import limits
from jax_filler.datasets.tables.table import Table, is_text, to_numpy

_NUMBER = r"\s*-?\d+(\.\d*)?(e[+-]?\d+)?\s*"
# DGL's form. Without brackets a point must come before a comma, which no single number has.
_WRITTEN = re.compile(rf"\[{_NUMBER}(,{_NUMBER})*\]|(?=-?\d+\.\d+(e.\d+)?,){_NUMBER}(,{_NUMBER})+")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3},\d*")


def with_vectors_spread(table: Table, columns: list[int]) -> tuple[Table, list[int]]:
    """The table with `x[0]`, `x[1]`, ... added for a column `x`, and them in its place."""
    header, spread, places = list(table.header), [], {}
    lists_of = cache(lambda column: _lists(table.cells(column)))
    for column in columns:
        if column in table.numeric or (lists := lists_of(column)) is None:
            spread.append(column)
            continue
        width = pc.list_value_length(lists)[0].as_py()
        limits.check_feature_shape(table.where, len(lists), width)
        for place in range(width):
            places[len(header)] = column, place
            spread.append(len(header))
            header.append(f"{table.header[column]}[{place}]")

    def fetch(column: int) -> pa.Array:
        if column not in places:
            return table.fetch(column)
        return pc.list_element(lists_of(places[column][0]), places[column][1])

    return replace(table, header=header, fetch=fetch), spread


def _lists(cells: pa.Array) -> pa.Array | None:
    """None unless the cells are lists of one length."""
    if is_text(cells):
        first = cells[0].as_py()
        if not _WRITTEN.fullmatch(first) or _GROUPED.fullmatch(first):
            return None
        cells = pc.split_pattern(pc.utf8_trim(cells, "[] "), ",")
    elif not hasattr(cells.type, "value_type"):
        return None
    lengths = to_numpy(pc.list_value_length(cells))
    return cells if (lengths == lengths[0]).all() else None
