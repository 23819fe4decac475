"""From the cells of fitted columns to the matrix of features."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from jax_filler.datasets import limits
from jax_filler.datasets.blocks import row_blocks
from jax_filler.datasets.matching import matching_columns
from jax_filler.datasets.matrices import Matrix
from jax_filler.datasets.names import loose
from jax_filler.datasets.tables.categories import category_codes, folded
from jax_filler.datasets.tables.dates import read_dates
from jax_filler.datasets.tables.numbers import is_empty, read_numbers
from jax_filler.datasets.tables.table import Table, to_numpy
from jax_filler.datasets.tables.text import read_words
from jax_filler.datasets.tables.vectors import with_vectors_spread
from jax_filler.datasets.transform import Column, FeatureTransform
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

# Numbers with NaN for gaps; distinct texts, and the place of each row's among them; or words.
Values: TypeAlias = "np.ndarray | tuple[pa.Array, np.ndarray] | scipy.sparse.csr_array"


def read_as_in_training(
    table: Table, free: list[int], features: list[int], trained: FeatureTransform
) -> list[Values]:
    """Any `free` column may be one of the model's, but only `features` are expected to be."""
    wanted = [column for column in trained.columns if column.kind != "constant"]
    names, taken = [column.name for column in wanted], set(free) - set(features)
    lists = {loose(name.removesuffix("[0]")) for name in names if name.endswith("[0]")}
    are_lists = {column: loose(table.header[column]) in lists for column in free}
    table, free = with_vectors_spread(table, free, np.arange(len(table.rows)), are_lists)
    chosen = [free[c] for c in matching_columns(table.name, [table.header[c] for c in free], names)]
    if unused := [table.header[column] for column in sorted(set(free) - taken - set(chosen))]:
        if longer := [name for name in unused if loose(name.rpartition("[")[0]) in lists]:
            raise InputError(f"{table.where} has longer lists than training had: {listed(longer)}.")
        table.notes.append(
            f"Ignored the columns that the model was not trained on: {listed(unused)}."
        )
    marks = {column.decimal_mark for column in trained.columns} - {None}
    mark = marks.pop() if len(marks) == 1 else None
    constants = [np.ones(len(table.rows))] * (len(trained.columns) - len(wanted))
    cells = [_read_as_fitted(table, *pair, mark) for pair in zip(chosen, wanted, strict=True)]
    return [*constants, *cells]


def _read_as_fitted(table: Table, column: int, fitted: Column, usual_mark: str | None) -> Values:
    """Notes the cells of a kind that training never met.

    `usual_mark` is the decimal mark of the training table, for a column that showed none.
    """
    name = quoted(table.header[column])
    if fitted.kind == "text":
        words = read_words(table, column, fitted)
        if count := np.count_nonzero(np.diff(words.indptr) == 0):
            table.notes.append(f"{name} has no word from training in {counted(count, 'row')}.")
        return words
    if fitted.kind == "category":
        texts, codes = category_codes(table, column)
        is_other = (_places(fitted, texts) < 0) & to_numpy(pc.not_equal(texts, ""))
        if others := texts.filter(is_other).to_pylist():
            how = "Pooled" if fitted.pools else "Set no feature for"
            table.notes.append(f"{how} the rare or unseen categories of {name}: {listed(others)}.")
        return texts, codes
    if is_empty(table, column):
        values = np.full(len(table.rows), np.nan)
    elif fitted.kind == "number":
        values = _numbers_as_fitted(table, column, fitted.decimal_mark or usual_mark, fitted.unit)
    elif dates := read_dates(table, column, trained_order=fitted.day_first):
        values = dates.values
    else:
        raise table.error(0, column, "the model was trained on dates in this column.")
    if (gaps := np.isnan(values)).any():
        if fitted.fill is None:
            problem = "the cell is empty, and the model has no value to fill it with."
            table.refuse(gaps, column, problem)
        table.notes.append(f"Filled {counted(gaps.sum(), 'gap')} in {name} with the training mean.")
    return values


def _numbers_as_fitted(table: Table, column: int, mark: str | None, unit: str | None) -> np.ndarray:
    advice = "The model was trained on numbers in this column."
    found = read_numbers(table, column, advice, mark)
    # A currency sign may come and go, but 12% may stand for 12 or for 0.12.
    units = {unit, found.unit}
    if unit is not None and len(units) == 2 and ("%" in units or "" not in units):
        sign = f"the sign {unit}" if unit else "no percent sign"
        problem = f"the cell has {{cell}}, but in training this column had {sign}."
        table.refuse(~np.isnan(found.values), column, f"{problem} Write it as it was then.")
    return found.values


def encode(
    where: object, transform: FeatureTransform, cells: Sequence[Values], order: np.ndarray
) -> Matrix:
    """`[nodes, features]` float32, where node `i` is the row `order[i]`. Words make it sparse."""
    words = [values[order] for values in cells if isinstance(values, scipy.sparse.csr_array)]
    if not words:
        return _dense(where, transform, cells, order)
    limits.check_limit(where, "features", transform.width, limits.MAX_FEATURES)
    others = transform.columns[: -len(words)]  # Texts come last, and are never scaled.
    mean, std = transform.scales[:, : sum(column.width for column in others)]
    dense = _dense(where, FeatureTransform("standardise", mean, std, others), cells, order)
    return scipy.sparse.hstack([scipy.sparse.csr_array(dense), *words], "csr", np.float32)


def _dense(
    where: object, transform: FeatureTransform, cells: Sequence[Values], order: np.ndarray
) -> np.ndarray:
    columns = transform.columns
    starts = np.cumsum([0, *(column.width for column in columns)])
    limits.check_feature_shape(where, len(order), int(starts[-1]))
    slots = [
        _slots(column, values[0]) if isinstance(values, tuple) else None
        for column, values in zip(columns, cells, strict=False)
    ]
    features = np.empty((len(order), starts[-1]), np.float32)
    nodes = np.empty_like(order)
    nodes[order] = np.arange(len(order))
    # A block at a time and transposed, since writing a whole column would miss the cache.
    for block in row_blocks(features, at_least=2048):
        rows = np.arange(len(nodes[block]))
        part = np.zeros((starts[-1] + 1, len(rows)))  # The last row is for no feature.
        for column, values, slot, start in zip(columns, cells, slots, starts, strict=False):
            if slot is not None:
                places = slot[values[1][block]]
                part[np.where(places < 0, -1, start + places), rows] = 1
                continue
            part[start] = values[block]
            gaps = np.isnan(part[start])
            part[start, gaps] = column.fill or 0.0
            if column.flags_gaps:
                part[start + 1] = gaps
        features[nodes[block]] = transform.of_rows(part[:-1].T).astype(np.float32)
    return features


def _places(column: Column, texts: pa.Array) -> np.ndarray:
    """The place of each text among the categories, as it is written or else `folded`; or -1."""
    categories = pa.array(column.categories, texts.type)
    exact, near = pc.index_in(texts, categories), pc.index_in(folded(texts), folded(categories))
    return np.array(pc.coalesce(exact, near).fill_null(-1))


def _slots(column: Column, texts: pa.Array) -> np.ndarray:
    """Which of the column's features each text sets, or -1."""
    count, slots = len(column.categories), _places(column, texts)
    if column.pools:
        slots[slots < 0] = count
    if column.flags_gaps:
        slots[to_numpy(pc.equal(texts, ""))] = count + column.pools
    return slots
