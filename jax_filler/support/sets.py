"""Set operations on arrays of numbers, by sorting.

From version 2.3 on, `np.unique` hashes, and so do `np.union1d`, `np.setdiff1d` and, for a wide
range of integers, `np.isin`. For a million ids that takes up to sixty times as long as a sort.
"""

import numpy as np


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """Returns the values that occur in any of the arrays, each once and in rising order."""
    values = np.sort(np.concatenate([np.ravel(array) for array in arrays]))
    return values[np.r_[True, values[1:] != values[:-1]][: len(values)]]


def are_in(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns whether each of the `wanted` values is among the `known` ones."""
    if not len(known := np.sort(known)):
        return np.zeros(np.shape(wanted), bool)
    return known.take(np.searchsorted(known, wanted), mode="clip") == wanted


def without(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the distinct `values` that are not among the `others`, in rising order."""
    values = distinct(values)
    return values[~are_in(values, others)]


def common(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the distinct `values` that are also among the `others`, in rising order."""
    values = distinct(values)
    return values[are_in(values, others)]


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `counts[i]` consecutive numbers from each `starts[i]` on, in one array."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
