"""Helpers for a matrix of features, which is a NumPy array or, with many words, a sparse one."""

from collections.abc import Iterator
from math import prod
from typing import TypeAlias

import numpy as np
import scipy.sparse

Matrix: TypeAlias = "np.ndarray | scipy.sparse.csr_array"
ALWAYS_DENSE = 2**24  # A matrix of up to this many values, 64 MiB, is never kept sparse.
SPARSE_BELOW = 0.2  # A larger one is, if a smaller share of its values than this is non-zero.
BLOCK_VALUES = 1 << 18  # Temporary arrays of this size stay in the CPU's cache.


def as_matrix(features: object) -> Matrix:
    """Converts features to float32. They stay sparse if they were."""
    if scipy.sparse.issparse(features):
        return scipy.sparse.csr_array(features, dtype=np.float32)
    return np.asarray(features, np.float32)


def as_dense(features: Matrix) -> np.ndarray:
    return features if isinstance(features, np.ndarray) else features.toarray()


def dense_if_small(features: Matrix) -> Matrix:
    """Returns sparse features as a NumPy array, unless they are both large and mostly zero."""
    if isinstance(features, np.ndarray):
        return features
    values = features.shape[0] * features.shape[1]
    if values <= ALWAYS_DENSE or features.nnz >= SPARSE_BELOW * values:
        return features.toarray()
    features.sort_indices()
    return features


def arrays_of(features: Matrix) -> list[np.ndarray]:
    """Returns the arrays that hold a matrix's values."""
    if isinstance(features, np.ndarray):
        return [features]
    return [features.indptr, features.indices, features.data]


def row_blocks(array: np.ndarray, at_least: int = 1) -> Iterator[slice]:
    """Yields slices that cover the first axis, each of about `BLOCK_VALUES` or `at_least` rows."""
    rows = max(at_least, BLOCK_VALUES // max(1, prod(array.shape[1:])))
    return (slice(start, start + rows) for start in range(0, len(array), rows))
