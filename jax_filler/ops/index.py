"""Builds the pattern of a sparse matrix, sorted once so that no product has to sort it again.

`SparseIndex` is the first argument of every sparse operation. This module checks and sorts the
coordinates, and `pattern.py` defines the arrays that result.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops.choice import choose_backend
from jax_filler.ops.pattern import Pattern, Transposed, sort_traced

_MAX_SIZE = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseIndex(Pattern):
    """The positions of a sparse matrix's entries, sorted by row.

    The values of entries with the same coordinates add up. `prepare` builds the index of a graph,
    and `from_coordinates` that of any other matrix.

    Attributes:
      shape: `(n_rows, n_cols)`.
      nnz: The number of entries, padding included.
      rows: `[nnz]`, the row of each entry.
      cols: `[nnz]`, the column of each entry.
      backend: The name of the back end that was chosen for it.

    Example:
        >>> index, order = jf.ops.SparseIndex.from_coordinates([1, 0], [0, 2], shape=(2, 3))
        >>> index.rows.tolist(), index.cols.tolist(), order.tolist()
        ([0, 1], [2, 0], [1, 0])
    """

    @classmethod
    def from_coordinates(
        cls, rows: ArrayLike, cols: ArrayLike, shape: tuple[int, int], *, backend: str = "auto"
    ) -> tuple[SparseIndex, jax.Array]:
        """Builds an index from the row and column of each entry, with a stable sort by row.

        Concrete coordinates are checked, and sorted on the host in linear time. On an accelerator,
        `"auto"` then becomes the back end that is fastest there. Traced coordinates cannot be
        checked, so they are clamped to the shape, and sorted under the trace.

        Returns:
          The index, and `order [nnz]`: entry `k` of the index is input `order[k]`.
        """
        leaves, tree = jax.tree.flatten(sorted_index(rows, cols, shape))
        # Concrete coordinates give a concrete index, also while a function is traced.
        with jax.ensure_compile_time_eval():
            # The arrays move one at a time, so that a large index is never held twice.
            for position in range(len(leaves)):
                if isinstance(leaves[position], np.ndarray):
                    leaves[position] = jax.device_put(leaves[position])
            index, order = jax.tree.unflatten(tree, leaves)
            return index.with_backend(backend), order

    def with_backend(self, backend: str) -> SparseIndex:
        """Returns the same pattern, set up for `backend`, which is one of `BACKENDS`."""
        return self.laid_out_for(choose_backend(self, backend))

    @classmethod
    def from_csr(
        cls,
        indptr: ArrayLike,
        cols: ArrayLike,
        shape: tuple[int, int],
        *,
        rows: ArrayLike | None = None,
    ) -> SparseIndex:
        """Builds an index from CSR arrays, whose entries are sorted by row already.

        This is cheap under a trace, and stores no transpose. Entries from `indptr[-1]` on are
        padding, which every operation ignores. Unless `rows` is given, they are listed in the last
        row.
        """
        n_rows, _ = shape = _checked_shape(shape)
        indptr, cols = jnp.asarray(indptr, jnp.int32), jnp.asarray(cols, jnp.int32)
        if indptr.shape != (n_rows + 1,) or cols.ndim != 1:
            raise InputError(
                f"{n_rows} rows need indptr of shape ({n_rows + 1},) and cols of one dimension, "
                f"but their shapes are {indptr.shape} and {cols.shape}."
            )
        if rows is None:
            starts = jnp.zeros(cols.shape, jnp.int32)
            if cols.size:
                starts = starts.at[indptr[1:-1]].add(1, mode="drop", indices_are_sorted=True)
            rows = jnp.cumsum(starts, dtype=jnp.int32)
        rows = jnp.asarray(rows, jnp.int32)
        if rows.shape != cols.shape:
            raise InputError(f"rows has shape {rows.shape}, but cols has shape {cols.shape}.")
        return cls(indptr, rows, cols, shape)


def sorted_index(
    rows: ArrayLike, cols: ArrayLike, shape: tuple[int, int]
) -> tuple[SparseIndex, Any]:
    """Returns an index and the order of its entries, as `SparseIndex.from_coordinates` does.

    Unlike that method, it leaves concrete arrays in NumPy, and chooses no back end.
    """
    n_rows, n_cols = shape = _checked_shape(shape)
    traced = unstable.is_traced(rows) or unstable.is_traced(cols)
    as_array, sort = (jnp.asarray, sort_traced) if traced else (np.asarray, _sort_on_host)
    row_ids = _checked_ids("row", as_array(rows), n_rows)
    col_ids = _checked_ids("column", as_array(cols), n_cols)
    if row_ids.shape != col_ids.shape:
        raise InputError(f"There are {len(row_ids)} row ids but {len(col_ids)} column ids.")

    indptr, col_ids, order = sort(row_ids, col_ids, n_rows)
    if traced:
        row_ids = row_ids[order]
    else:
        row_ids = np.repeat(np.arange(n_rows, dtype=np.int32), np.diff(indptr))
    transposed = Transposed(*sort(col_ids, row_ids, n_cols))
    return SparseIndex(indptr, row_ids, col_ids, shape, transposed=transposed), order


def _checked_shape(shape: tuple[int, int]) -> tuple[int, int]:
    if any(map(jax.export.is_symbolic_dim, shape)):
        return shape
    if len(shape) != 2 or not all(0 <= size < _MAX_SIZE for size in shape):
        raise InputError(f"A sparse matrix needs two sizes from 0 to 2^31 - 2, but got {shape}.")
    return int(shape[0]), int(shape[1])


def _checked_ids(name: str, ids: Any, size: int) -> Any:
    """Returns the ids as int32. Concrete ids are checked against `size`, and traced ones clamped.

    The checks come first, because the cast could wrap a bad id round into the valid range.
    """
    if ids.ndim != 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise InputError(
            f"The {name} ids must be a vector of integers, but are {ids.dtype} {ids.shape}."
        )
    if not jax.export.is_symbolic_dim(ids.size) and ids.size >= _MAX_SIZE:
        raise InputError(f"A sparse matrix holds under 2^31 entries, but got {ids.size}.")
    if not isinstance(ids, np.ndarray):
        return jnp.clip(ids, 0, max(size - 1, 0)).astype(np.int32)
    if ids.size:
        for extreme in (ids.min(), ids.max()):
            if not 0 <= extreme < size:
                raise InputError(f"The {name} id {extreme} is outside 0 to {size - 1}.")
    return ids.astype(np.int32, copy=False)


def _sort_on_host(keys: Any, payload: Any, size: int) -> tuple[Any, Any, Any]:
    """Does the work of `sort_traced` for NumPy arrays, in linear time."""
    # Transposing a matrix with one entry a row is a stable counting sort that keeps repeats.
    one_each = np.arange(len(keys) + 1, dtype=np.int32)
    by_key = scipy.sparse.csr_array((payload, keys, one_each), shape=(len(keys), size)).tocsc()
    arrays = (by_key.indptr, by_key.data, by_key.indices)
    indptr, payload, order = (array.astype(np.int32, copy=False) for array in arrays)
    return indptr, payload, order
