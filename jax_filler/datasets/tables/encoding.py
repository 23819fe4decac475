"""Applies a schema's columns to a table, which gives the matrix of features.

The training table, a later table and the rows of a request all take this one path. A row's features
depend on that row and the schema alone. A cell that cannot be read is refused. A cell is *unfit* if
it can be read but has no feature of its own: a rare or new category or tag, a text without a known
word, or a missing value in a column that had none in training. Such cells are counted, since a rise
in their share shows that the data has drifted.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jax_filler.datasets import limits
from jax_filler.datasets.matching import matching_columns
from jax_filler.datasets.matrices import Matrix, dense_if_small, row_blocks
from jax_filler.datasets.names import loose
from jax_filler.datasets.schema import Column, Schema
from jax_filler.datasets.tables.categories import category_codes, category_slots, read_tags
from jax_filler.datasets.tables.dates import dates_in
from jax_filler.datasets.tables.numbers import Notation, check_marks_agree, numbers_in
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.tables.text import read_words
from jax_filler.datasets.tables.vectors import plain_matrix, spread
from jax_filler.datasets.wording import counted, listed, quoted

_ADVICE = "This column holds numbers. If the cell means that one is missing, name it in --missing."
_PLACE_IN_LIST = re.compile(r"(.*)\[(\d+)\]")


class Encoded(NamedTuple):
    """The features `[nodes, features]`, and the mask `[nodes]` of unfit cells by column name.

    A column without unfit cells has no mask.
    """

    features: Matrix
    unfit: dict[str, np.ndarray]


class Cells(NamedTuple):
    """One column after reading.

    Attributes:
        values: one of three things. For numbers and dates it is `[rows]`, with NaN for a missing
            one. For categories it is `[rows]` integers that say which of the column's features is
            1, or -1 for none. For tags and words it is a sparse `[rows, features]`.
        is_unfit: the mask of the unfit rows.
    """

    values: Matrix
    is_unfit: np.ndarray


class _Vector(NamedTuple):
    """Stands for the columns `x[0]`, `x[1]`, ... where all their cells are plain numbers.

    They are then read and scaled in one step, so that an embedding costs what its numbers do.
    """

    columns: Sequence[Column]
    values: np.ndarray

    @property
    def width(self) -> int:
        return len(self.columns)


def encode(table: Table, free: list[int], schema: Schema, space: str, order: np.ndarray) -> Encoded:
    """Returns the features of one space's nodes, where node `i` is in row `order[i]` of `table`.

    `space` is `"node"`, `"user"` or `"item"`. The schema's columns for it are found by name among
    the table's `free` columns. Tags and words make the result sparse.
    """
    columns = schema.columns_of(space)
    marks = {column.decimal_mark for column in columns} - {None}
    usual_mark = marks.pop() if len(marks) == 1 else None  # for a column that showed none
    left_out = schema.left_out_of(space)
    parts, free = _with_vectors(table, free, columns, left_out)
    columns = tuple(part for part in parts if isinstance(part, Column))
    places, cells, of_numbers = _located(table, free, columns, left_out), [], []
    for fitted, (part, column) in zip(columns, places, strict=True):
        mark = fitted.decimal_mark or usual_mark
        cells.append(read_cells(part, column, fitted, mark))
        if fitted.kind in ("number", "flag"):
            of_numbers.append((part, column, mark))
        if cells[-1].is_unfit.mean() > (fitted.unfit_share or 0):
            table.notes.append(_note_on_unfit(part, column, fitted, cells[-1].is_unfit))
    check_marks_agree(of_numbers)
    table.parsed.clear()
    unfit = {
        fitted.full_name: is_unfit[order]
        for fitted, (_, is_unfit) in zip(columns, cells, strict=True)
        if is_unfit.any()
    }
    read = (found.values for found in cells)
    pairs = [(part, next(read) if isinstance(part, Column) else part.values) for part in parts]
    return Encoded(_matrix(table, pairs, order), unfit)


def _with_vectors(
    table: Table, free: list[int], columns: Sequence[Column], left_out: Collection[str]
) -> tuple[list[Column | _Vector], list[int]]:
    """Returns `columns` with a `_Vector` for each list that can be one, and the rest of `free`."""
    names, vectors = [column.name for column in columns], {}
    used = set(names)
    for column in free:
        title = table.header[column]
        if f"{title}[0]" not in used or table.header.count(title) > 1:
            continue
        if (values := plain_matrix(table, column)) is None:
            continue
        start, width = names.index(f"{title}[0]"), values.shape[1]
        own = columns[start : start + width]
        if (
            names[start : start + width] == [f"{title}[{place}]" for place in range(width)]
            and not any(name in used or name in left_out for name in (title, f"{title}[{width}]"))
            and all(c.kind == "number" and not (c.flags_gaps or c.unit) for c in own)
        ):
            vectors[start] = column, _Vector(own, values)
    parts: list[Column | _Vector] = list(columns)
    for start, (_, vector) in sorted(vectors.items(), reverse=True):
        parts[start : start + vector.width] = [vector]
    taken = {column for column, _ in vectors.values()}
    return parts, [column for column in free if column not in taken]


def read_cells(table: Table, column: int, fitted: Column, mark: str | None) -> Cells:
    """Reads one column as `fitted` says, with `mark` as the decimal mark of its numbers."""
    none = np.broadcast_to(False, len(table.rows))
    match fitted.kind:
        case "constant":
            return Cells(np.ones(len(table.rows)), none)
        case "category":
            return Cells(*category_slots(table, column, fitted))
        case "tags":
            return Cells(*read_tags(table, column, fitted))
        case "text":
            words = read_words(table, column, fitted)
            return Cells(words, np.diff(words.indptr) == 0)
        case "date":
            values = dates_in(table, column, fitted.day_first)
        case _:
            notation = Notation(mark, fitted.unit, has_flags=fitted.kind == "flag")
            values = numbers_in(table, column, notation, _ADVICE)
    if fitted.flags_gaps or not (gaps := np.isnan(values)).any():
        return Cells(values, none)
    if fitted.fill is None:
        table.refuse(gaps, column, "the cell is empty, and the model has no value to fill it with.")
    return Cells(values, gaps)


def side_by_side(blocks: Sequence[Encoded]) -> Encoded:
    """Joins the users' and the items' features into one block-diagonal matrix.

    Each kind of node thus has zeros under the other's features. A single block keeps its values.
    """
    matrices = [block.features for block in blocks]
    if len(blocks) == 1:
        return Encoded(dense_if_small(matrices[0]), blocks[0].unfit)
    ends = np.cumsum([(0, 0), *(matrix.shape for matrix in matrices)], axis=0)
    unfit = {
        name: np.pad(mask, (start, ends[-1, 0] - start - len(mask)))
        for block, start in zip(blocks, ends[:, 0], strict=False)
        for name, mask in block.unfit.items()
    }
    if any(map(scipy.sparse.issparse, matrices)):
        sparse = list(map(scipy.sparse.csr_array, matrices))
        return Encoded(dense_if_small(scipy.sparse.block_diag(sparse, "csr", np.float32)), unfit)
    features = np.zeros(ends[-1], np.float32)
    for matrix, (top, left), (bottom, right) in zip(matrices, ends, ends[1:], strict=False):
        features[top:bottom, left:right] = matrix
    return Encoded(features, unfit)


def _located(
    table: Table, free: list[int], columns: Sequence[Column], left_out: Collection[str]
) -> list[tuple[Table, int]]:
    """Returns the table and the position at which each of the schema's `columns` is found.

    A name such as `x[2]` is found in the table that the column of lists `x` is spread into.
    """
    names = [column.name for column in columns if column.kind != "constant"]
    whole = set(map(loose, names))
    widths: dict[str, int] = {}
    for in_list in filter(None, map(_PLACE_IN_LIST.fullmatch, [*names, *left_out])):
        key = loose(in_list[1])
        widths[key] = max(widths.get(key, 0), int(in_list[2]) + 1)
    present: list[tuple[Table, int]] = []
    for column in free:
        key = loose(table.header[column])
        if key in widths and key not in whole:
            places = spread(table, column, widths[key])
            present += [(places, place) for place in range(widths[key])]
        else:
            present.append((table, column))
    titles = [part.header[column] for part, column in present]
    chosen = matching_columns(table.name, titles, names)
    known = {*(titles[place] for place in chosen), *left_out}
    if unused := [t for t in titles if t not in known and f"{t}[0]" not in known]:
        table.notes.append(
            f"Ignored the columns that the model was not trained on: {listed(unused)}."
        )
    found = (present[place] for place in chosen)
    return [(table, 0) if column.kind == "constant" else next(found) for column in columns]


def _note_on_unfit(table: Table, column: int, fitted: Column, is_unfit: np.ndarray) -> str:
    name, rows = quoted(table.header[column]), counted(is_unfit.sum(), "row")
    if fitted.kind == "category":
        texts, codes = category_codes(table, column)
        others = listed(texts.take(np.unique(codes[is_unfit])).to_pylist())
        how = "Pooled" if fitted.pools else "Set no feature for"
        return f"{how} the rare or unseen categories of {name}: {others}."
    if fitted.kind == "tags":
        return f"{name} has a tag that has no feature in {rows}."
    if fitted.kind == "text":
        return f"{name} has no word from training in {rows}."
    return f"Filled {counted(is_unfit.sum(), 'gap')} in {name} with the training mean."


def _matrix(
    table: Table, pairs: Sequence[tuple[Column | _Vector, Matrix]], order: np.ndarray
) -> Matrix:
    """Puts the columns' values together in float32, with the sparse ones in their places."""
    dense_pairs = [pair for pair in pairs if not scipy.sparse.issparse(pair[1])]
    dense = _dense(table, dense_pairs, order)
    if len(dense_pairs) == len(pairs):
        return dense
    width = sum(column.width for column, _ in pairs)
    limits.check_limit(table.where, "features", width, limits.MAX_FEATURES)
    blocks, start = [], 0
    for column, values in pairs:
        if scipy.sparse.issparse(values):
            blocks.append(values[order])
        else:
            blocks.append(scipy.sparse.csr_array(dense[:, start : start + column.width]))
            start += column.width
    return scipy.sparse.hstack(blocks, "csr", np.float32)


def _dense(
    table: Table, pairs: list[tuple[Column | _Vector, np.ndarray]], order: np.ndarray
) -> np.ndarray:
    """Returns the `[nodes, features]` of the numbers, dates and categories, scaled or one-hot.

    `pairs` has each column with its `Cells.values` by row, and node `i` is in row `order[i]`.
    """
    starts = np.cumsum([0, *(column.width for column, _ in pairs)])
    limits.check_feature_shape(table.where, len(order), int(starts[-1]))
    features = np.empty((len(order), starts[-1]), np.float32)
    nodes = np.empty_like(order)
    nodes[order] = np.arange(len(order))
    # Each block of rows is built transposed, since writing a whole column would miss the cache.
    for block in row_blocks(features, at_least=2048):
        rows = np.arange(len(nodes[block]))
        part = np.zeros((starts[-1] + 1, len(rows)))  # The last row takes what sets no feature.
        for (column, values), start in zip(pairs, starts, strict=False):
            cells = values[block]
            if isinstance(column, _Vector):
                means, stds = np.array([(each.mean, each.std) for each in column.columns]).T
                part[start : start + column.width] = ((cells - means) / stds).T
                continue
            if column.kind == "category":
                part[np.where(cells < 0, -1, start + cells), rows] = 1
                continue
            gaps = np.isnan(cells)
            part[start] = (np.where(gaps, column.fill or 0.0, cells) - column.mean) / column.std
            if column.flags_gaps:
                part[start + 1] = gaps
        with np.errstate(over="ignore"):
            features[nodes[block]] = part[:-1].T.astype(np.float32)
    return features
