"""From the cells of fitted columns to the matrix of features."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets import limits
from jax_filler.datasets.blocks import row_blocks
from jax_filler.datasets.columns import Column
from jax_filler.datasets.tables.numbers import is_empty, maybe_dates, numbers
from jax_filler.datasets.tables.table import Table, to_numpy, without_point_zero
from jax_filler.datasets.wording import counted, listed, quoted

# Numbers with NaN for gaps; or distinct texts, and the place of each row's among them.
Values: TypeAlias = np.ndarray | tuple[pa.Array, np.ndarray]


def category_codes(table: Table, column: int) -> tuple[pa.Array, np.ndarray]:
    texts, codes = table.distinct(column)
    merged = without_point_zero(texts).dictionary_encode()
    return merged.dictionary, merged.indices.to_numpy()[codes]


def read_as_fitted(table: Table, column: int, fitted: Column) -> Values:
    """Notes the cells of a kind that training never met."""
    name = quoted(table.header[column])
    if fitted.kind == "category":
        texts, codes = category_codes(table, column)
        others = texts.filter(pc.invert(pc.is_in(texts, pa.array(["", *fitted.categories]))))
        if len(others):
            how = "Pooled" if fitted.pools else "Set no feature for"
            table.notes.append(
                f"{how} the rare or unseen categories of {name}: {listed(others.to_pylist())}."
            )
        return texts, codes
    if fitted.kind == "number" or is_empty(table, column):
        values = numbers(table, column, "The model was trained on numbers in this column.")
    elif (dates := maybe_dates(table, column)) is None:
        raise table.error(0, column, "the model was trained on dates in this column.")
    else:
        values = dates
    if (gaps := np.isnan(values)).any():
        if fitted.fill is None:
            problem = "the cell is empty, and the model has no value to fill it with."
            raise table.error(int(gaps.argmax()), column, problem)
        table.notes.append(f"Filled {counted(gaps.sum(), 'gap')} in {name} with the training mean.")
    return values


def encode(
    where: object, columns: Sequence[Column], cells: Sequence[Values], order: np.ndarray
) -> np.ndarray:
    """`[nodes, features]` float32, where node `i` is the row `order[i]`."""
    starts = np.cumsum([0, *(len(column.feature_names) for column in columns)])
    limits.check_feature_shape(where, len(order), int(starts[-1]))
    slots = [
        _slots(column, own[0]) if isinstance(own, tuple) else None
        for column, own in zip(columns, cells, strict=True)
    ]
    features = np.empty((len(order), starts[-1]), np.float32)
    nodes = np.empty_like(order)
    nodes[order] = np.arange(len(order))
    # A block at a time and transposed, since writing a whole column would miss the cache.
    for block in row_blocks(features, at_least=2048):
        rows = np.arange(len(nodes[block]))
        part = np.zeros((starts[-1] + 1, len(rows)), np.float32)  # The last row is for no feature.
        for column, own, slot, start in zip(columns, cells, slots, starts, strict=False):
            if slot is not None:
                places = slot[own[1][block]]
                part[np.where(places < 0, -1, start + places), rows] = 1
                continue
            values = np.asarray(own)[block]
            gaps = np.isnan(values)
            values = np.where(gaps, column.fill or 0.0, values) if gaps.any() else values
            part[start] = (values - column.mean) / column.std
            if column.flags_gaps:
                part[start + 1] = gaps
        features[nodes[block]] = part[:-1].T
    return features


def _slots(column: Column, texts: pa.Array) -> np.ndarray:
    """Which of the column's features each text sets, or -1."""
    count = len(column.categories)
    found = pc.index_in(texts, pa.array(column.categories, texts.type))
    slots = np.array(found.fill_null(count if column.pools else -1))
    if column.flags_gaps:
        slots[to_numpy(pc.equal(texts, ""))] = count + column.pools
    return slots
