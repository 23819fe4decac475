"""Checking and looking up pairs of nodes in NumPy, such as held-out links among a graph's edges."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.support.sets import are_in


def checked_pairs(name: str, pairs: ArrayLike, num_nodes: int) -> np.ndarray:
    """Returns `pairs [count, 2]` as int64, or raises an error that calls the argument `name`."""
    pairs = np.asarray(pairs)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu":
        raise InputError(
            f"{name} must be node ids of shape [pairs, 2], but is {pairs.dtype} of shape "
            f"{pairs.shape}."
        )
    if (outside := (pairs < 0) | (pairs >= num_nodes)).any():
        raise InputError(
            f"{name} has the node {pairs[outside][0]}, but there are {num_nodes} nodes."
        )
    return pairs.astype(np.int64)


def codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Packs each pair into an int64, lower id first, so both directions get the same code."""
    return np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)


def are_among(first: np.ndarray, second: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns whether each `(first[i], second[i])` is a row of `pairs`, in either direction."""
    return are_in(codes(first, second), codes(*pairs.T))


def least_by_pair(
    ends: Sequence[np.ndarray], values: np.ndarray, wanted: Sequence[np.ndarray], default: float
) -> np.ndarray:
    """Returns, for each `wanted` pair, the least of the `values` listed for it, or `default`.

    `ends` and `wanted` each hold two arrays, of first and of second nodes, and `values` has an
    entry for each pair of `ends`. The direction of a pair counts.
    """
    listed, asked = (first.astype(np.int64) << 32 | second for first, second in (ends, wanted))
    order = np.lexsort((values, listed))
    places = np.searchsorted(listed[order], asked)
    is_listed = np.append(listed[order], -1)[places] == asked
    return np.where(is_listed, np.append(values[order], default)[places], default).astype(
        values.dtype
    )
