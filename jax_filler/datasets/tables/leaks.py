"""Finds columns that would make a model look better than it is.

There are two such leaks. A copy of the label gives the answer away in training. The other arises
when a table of a model's outputs is extended from its *stored* nodes to *new* ones. A column may
then mean something else for the new nodes, such as a label that holds the *placeholder* -1 until it
is known. It helps when stored nodes are held out to test the method, and then fails on the new
ones.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.special

from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.matrices import Matrix, as_matrix
from jax_filler.datasets.schema import NODE, Column
from jax_filler.datasets.tables.categories import category_codes
from jax_filler.datasets.tables.encoding import read_cells
from jax_filler.datasets.tables.table import Table

# Below these counts, a real feature could agree with the label by chance.
_FEWEST_ROWS, _FEWEST_UNUSUAL = 20, 5
_FIRST_ROWS = 256
# New nodes may share up to this many placeholders. A column is left out if the probability is below
# `_CHANCE` that nodes like the stored ones would crowd on them as much.
_MOST_PLACEHOLDERS, _CHANCE = 3, 1e-4


def renames_label(
    table: Table, column: int, fitted: Column, labels: np.ndarray | None, rows: np.ndarray
) -> bool:
    """Returns whether, in the labelled `rows`, the column and a label determine each other.

    `labels` is `[rows]` or `[rows, columns]` over the whole table, and `rows` are indices into it.
    """
    if labels is None:
        return False
    if fitted.kind == "category":
        texts, codes = category_codes(table, column)
        values = np.where(table.is_missing(texts)[codes], np.nan, codes)
    else:
        values = read_cells(table, column, fitted, fitted.decimal_mark).values
    if scipy.sparse.issparse(values):
        return labels.ndim == 1 and _spell_out(values[rows], labels[rows])
    may_be_rescaled = labels.ndim == 2 and fitted.kind != "category"
    for label in labels.reshape(len(labels), -1).T:
        # Most columns are cleared by their first rows.
        if _tell_each_other(values[rows[:_FIRST_ROWS]], label[rows[:_FIRST_ROWS]], may_be_rescaled):
            filled = rows[~np.isnan(values[rows] + label[rows])]
            sizes = np.unique_counts(label[filled]).counts
            if (
                len(filled) >= _FEWEST_ROWS
                and len(filled) - sizes.max() >= _FEWEST_UNUSUAL
                and _tell_each_other(
                    values[filled], label[filled], may_be_rescaled, len(filled) / 2
                )
            ):
                return True
    return False


def features_for_new_nodes(data: Dataset, is_new: np.ndarray) -> tuple[Matrix, list[str]]:
    """Returns the features without the columns that mean something else for the new nodes.

    It also returns the names of those columns. If no column is left, the feature is a constant.
    """
    features, rng = as_matrix(data.graph.nodes), np.random.default_rng(0)
    is_kept, left_out = np.ones(features.shape[1], bool), []
    by_column = features if isinstance(features, np.ndarray) else features.tocsc()
    for column, places in _columns_of(data):
        own = data.nodes_of_kind(None if column.space == NODE else column.space)
        block, new = by_column[:, places], is_new[own]
        if new.all() or not new.any() or column.kind == "constant":
            continue
        # One number for each node, which is the same exactly if its features are.
        values = np.asarray(block @ rng.uniform(1, 2, column.width))[own]
        is_missing = values == 0 if column.kind in ("tags", "text") else np.zeros(len(own), bool)
        if column.flags_gaps:
            is_missing = np.asarray(block @ (np.arange(column.width) == column.width - 1))[own] > 0
        if is_missing[new].all() or _has_placeholders(values[~new], values[new]):
            is_kept[places] = False
            left_out.append(column.full_name)
    if not is_kept.any():
        return np.ones((len(is_new), 1), np.float32), left_out
    return (features[:, is_kept] if left_out else features), left_out


def _columns_of(data: Dataset) -> Iterator[tuple[Column, slice]]:
    """Yields each column with the slice of its features.

    If the data did not come from a table, each feature counts as a column.
    """
    columns = data.columns.features if data.columns else None
    if columns is None:
        names = data.feature_names or map(str, range(np.shape(data.graph.nodes)[1]))
        columns = tuple(map(Column, names))
    start = 0
    for column in columns:
        yield column, slice(start, start := start + column.width)


def _has_placeholders(stored: np.ndarray, new: np.ndarray) -> bool:
    """Returns whether the new nodes crowd on a few values in a way that stored nodes do not.

    Either all have one value, or the share of their commonest values is over 50 points higher than
    among the stored nodes. A binomial test rules out chance, not counting the first node with each
    value, which was free to have any. A single new node therefore counts only if it has a value
    that no stored node has, in a column where no stored value is unique.
    """
    distinct, counts = np.unique(new, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_PLACEHOLDERS]
    if len(new) <= _MOST_PLACEHOLDERS and not np.isin(new, stored).any():
        return bool(np.unique_counts(stored).counts.min() > 1)
    if counts[commonest].sum() * 2 <= len(new):
        return False
    for size in range(1, len(commonest) + 1):
        count = counts[commonest[:size]].sum()
        share = (np.isin(stored, distinct[commonest[:size]]).sum() + 1) / (len(stored) + 1)
        is_large = count / len(new) - share > 0.5 or len(distinct) == 1
        chance = scipy.special.bdtrc(count - size - 1, len(new) - size, share)
        if is_large and count > size and chance < _CHANCE:
            return True
    return False


def _spell_out(words: scipy.sparse.csr_array, labels: np.ndarray) -> bool:
    """Returns whether all classes, or all but one, have a word in all their rows and no other."""
    sizes = np.bincount(labels, minlength=1)
    if len(labels) < _FEWEST_ROWS or len(labels) - sizes.max() < _FEWEST_UNUSUAL:
        return False
    entries = words.tocoo()
    places = labels[entries.row], entries.col
    counts = scipy.sparse.coo_array(
        (np.ones(entries.nnz, int), places), (len(sizes), words.shape[1])
    )
    counts.sum_duplicates()
    is_own = (counts.data == sizes[counts.row]) & (counts.data == counts.sum(axis=0)[counts.col])
    return len(set(counts.row[is_own])) >= int(np.count_nonzero(sizes)) - 1


def _tell_each_other(
    values: np.ndarray, label: np.ndarray, may_be_rescaled: bool, most_classes: float = np.inf
) -> bool:
    """Returns whether the distinct values and the distinct labels match one to one.

    There may be at most `most_classes` of them, since two columns of unique values always match. If
    `may_be_rescaled`, values that are a linear function of the label count too.
    """
    filled = ~np.isnan(values + label)
    values, label = values[filled], label[filled]
    counts = {len(np.unique(cells)) for cells in (values, label, values + 1j * label)}
    if may_be_rescaled and min(counts) > 1 and abs(np.corrcoef(values, label)[0, 1]) > 1 - 1e-6:
        return True
    return len(counts) == 1 and max(counts) <= most_classes
