"""A dataset's features: NumPy's array, or SciPy's where words would make that large."""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

Matrix: TypeAlias = "np.ndarray | scipy.sparse.csr_array"
ALWAYS_DENSE = 2**24  # values, which take 64 MiB
SPARSE_BELOW = 0.2


def as_matrix(features: Any) -> Matrix:
    """In float32, and sparse if it was."""
    convert: Any = scipy.sparse.csr_array if scipy.sparse.issparse(features) else np.asarray
    return convert(features, dtype=np.float32)


def as_dense(features: Matrix) -> np.ndarray:
    return features if isinstance(features, np.ndarray) else features.toarray()


def dense_if_small(features: Matrix) -> Matrix:
    if isinstance(features, np.ndarray):
        return features
    values = features.shape[0] * features.shape[1]
    if values <= ALWAYS_DENSE or features.nnz >= SPARSE_BELOW * values:
        return features.toarray()
    features.sort_indices()
    return features


def arrays_of(features: Any) -> list[np.ndarray]:
    """Those that hold its values."""
    is_sparse = scipy.sparse.issparse(features)
    return [features.indptr, features.indices, features.data] if is_sparse else [features]
