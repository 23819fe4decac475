"""A sparse matrix that can take the place of dense node features, such as bags of words.

It pairs a `SparseIndex` with values, and multiplies through `spmm`.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.product import spmm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A sparse matrix, as a pytree of its pattern `index` and its `values [nnz]`.

    Example:
        >>> matrix = jf.ops.SparseMatrix.from_dense([[0, 2], [3, 0]])
        >>> (matrix @ jnp.array([1.0, 10.0])).tolist()
        [20.0, 3.0]
    """

    index: SparseIndex
    values: jax.Array

    @classmethod
    def from_dense(cls, dense: ArrayLike, *, backend: str = "auto") -> SparseMatrix:
        """Builds one from the nonzero entries of a concrete array or a SciPy sparse matrix.

        The values are stored as float32 or better.
        """
        matrix: Any = dense if scipy.sparse.issparse(dense) else np.asarray(dense)
        if matrix.ndim != 2:
            raise InputError(f"A sparse matrix needs two dimensions, but got shape {matrix.shape}.")
        if isinstance(matrix, np.ndarray):
            # NumPy searches a flat mask many times faster than a matrix of floats.
            rows, cols = np.divmod(np.flatnonzero(matrix != 0), max(matrix.shape[1], 1))
            values = matrix[rows, cols]
        else:
            rows, cols, values = scipy.sparse.find(scipy.sparse.csr_array(matrix, copy=True))
        index, order = SparseIndex.from_coordinates(rows, cols, matrix.shape, backend=backend)
        dtype = np.float64 if matrix.dtype == np.float64 else np.float32
        return cls(index, jax.device_put(values[np.asarray(order)].astype(dtype, copy=False)))

    @property
    def shape(self) -> tuple[int, int]:
        return self.index.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return 2

    def __matmul__(self, dense: ArrayLike) -> jax.Array:
        """Returns `self @ dense` in the dtype of `dense`, which is `[n_cols]` or `[n_cols, F]`."""
        return self._multiply(dense, transpose=False)

    def transposed_matmul(self, dense: ArrayLike) -> jax.Array:
        """Returns `self.T @ dense`, for `dense [n_rows]` or `[n_rows, F]`, in `dense`'s dtype."""
        return self._multiply(dense, transpose=True)

    def todense(self) -> jax.Array:
        """Returns the matrix as a dense array `[n_rows, n_cols]`."""
        if isinstance(self.values, np.ndarray):
            entries = self.values, self.index.cols, self.index.indptr
            return scipy.sparse.csr_array(entries, self.shape).toarray()
        return written_out(self.index, self.values)

    def with_values(self, values: ArrayLike) -> SparseMatrix:
        """Returns a matrix with the same pattern and other `values [nnz]`, as after dropout."""
        values = jnp.asarray(values)
        if values.shape != (self.index.nnz,):
            raise InputError(f"There are {self.index.nnz} entries, but values is {values.shape}.")
        return SparseMatrix(self.index, values)

    def _multiply(self, dense: ArrayLike, transpose: bool) -> jax.Array:
        if np.ndim(dense) == 1:
            return self._multiply(jnp.expand_dims(dense, 1), transpose).squeeze(1)
        return spmm(self.index, self.values, dense, transpose=transpose)


@functools.singledispatch
def written_out(index: SparseIndex, values: jax.Array) -> jax.Array:
    """Returns the dense matrix of these entries. Another class of index registers its own way."""
    zeros = jnp.zeros(index.shape, values.dtype)
    return zeros.at[index.rows, index.cols].add(values, mode="drop") if index.nnz else zeros
