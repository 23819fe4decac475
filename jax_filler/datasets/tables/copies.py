"""Columns that only rename the label. A model would read its answer from them."""

import numpy as np
import scipy.sparse

from jax_filler.datasets.tables.encoding import Values

# Below these, a real feature could agree with the label by chance.
_FEWEST_ROWS, _FEWEST_UNUSUAL = 20, 5
_FIRST_ROWS = 256


def renames_label(cells: Values, labels: np.ndarray, rows: np.ndarray) -> bool:
    """Whether, in the labelled `rows`, the cells and a label tell each other exactly."""
    if isinstance(cells, scipy.sparse.csr_array):
        return labels.ndim == 1 and _spell_out(cells[rows], labels[rows])
    if isinstance(cells, tuple):
        texts, codes = cells
        values = np.where(codes == texts.index("").as_py(), np.nan, codes)
    else:
        values = cells
    may_be_rescaled = labels.ndim == 2 and not isinstance(cells, tuple)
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


def _spell_out(words: scipy.sparse.csr_array, labels: np.ndarray) -> bool:
    """Whether every class, or all but one, has a word that is in all its rows and in no other."""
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
    filled = ~np.isnan(values + label)
    values, label = values[filled], label[filled]
    counts = {len(np.unique(cells)) for cells in (values, label, values + 1j * label)}
    if may_be_rescaled and min(counts) > 1 and abs(np.corrcoef(values, label)[0, 1]) > 1 - 1e-6:
        return True
    return len(counts) == 1 and max(counts) <= most_classes
