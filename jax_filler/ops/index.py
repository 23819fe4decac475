"""The pattern of a sparse matrix, sorted once so that no product has to sort it again."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError, check_choice
from jax_filler.ops.buckets import Buckets

BACKENDS = ("auto", "native", "csr", "cuda", "segment", "bucketed", "dense")
_MAX_SIZE = np.iinfo(np.int32).max


class Transposed(NamedTuple):
    """The entries of an index, sorted by column.

    Attributes:
      indptr: `[n_cols + 1]`, where each column starts.
      rows: `[nnz]`, the row of each entry.
      order: `[nnz]`, the position of each entry in the index, and so of its value.
    """

    indptr: jax.Array
    rows: jax.Array
    order: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseIndex:
    """The pattern of a matrix, sorted by row. Repeated coordinates add up.

    Attributes:
      indptr: `[n_rows + 1]`, where each row starts. Entries from `indptr[-1]` on are padding.
      rows: `[nnz]`, the row of each entry.
      cols: `[nnz]`, the column of each entry.
      shape: `(n_rows, n_cols)`.
      backend: One of `BACKENDS`.
      transposed: The same entries by column. Without it, transposed products sort or scatter.
      buckets: The layouts by row and by column that the bucketed back end reads.
    """

    indptr: jax.Array
    rows: jax.Array
    cols: jax.Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    backend: str = dataclasses.field(default="auto", metadata={"static": True})
    transposed: Transposed | None = None
    buckets: tuple[Buckets, Buckets] | None = None

    @property
    def nnz(self) -> int:
        """The number of entries, padding included."""
        return self.cols.shape[-1]

    @classmethod
    def from_coordinates(
        cls, rows: ArrayLike, cols: ArrayLike, shape: tuple[int, int], *, backend: str = "auto"
    ) -> tuple[SparseIndex, jax.Array]:
        """Sorts coordinates by row, stably.

        Concrete coordinates are checked, and sorted on the host in linear time; on an accelerator,
        `"auto"` then becomes the back end that is fastest there. Traced ones are sorted under the
        trace, clamped in place of a check, and get no buckets.

        Returns:
          The index, and `order [nnz]`: entry `k` of the index is input `order[k]`.
        """
        check_choice("back end", backend, BACKENDS)
        leaves, tree = jax.tree.flatten(_sorted_index(rows, cols, shape))
        # One at a time, so that a large index is never held twice.
        for position in range(len(leaves)):
            leaves[position] = jnp.asarray(leaves[position])
        index, order = jax.tree.unflatten(tree, leaves)
        return index.with_backend(backend), order

    def with_backend(self, backend: str) -> SparseIndex:
        """The same pattern for another of `BACKENDS`."""
        # The back ends are defined on this class, so they cannot be imported before it.
        from jax_filler.ops.tuning import settle

        check_choice("back end", backend, BACKENDS)
        if unstable.is_traced(self.cols):
            return dataclasses.replace(self, backend=backend)
        backend = settle(self) if backend == "auto" else backend
        buckets = None
        if backend == "bucketed":
            by_row, by_column = jax.device_get(((self.indptr, self.cols), self.by_column()))
            buckets = jax.device_put((Buckets.build(*by_row), Buckets.build(*by_column)))
        return dataclasses.replace(self, backend=backend, buckets=buckets)

    def by_column(self) -> Transposed:
        """The stored transpose, or one sorted on the spot, which XLA shares among its users."""
        if self.transposed is not None:
            return self.transposed
        is_real, n_cols = jnp.arange(self.nnz) < self.indptr[-1], self.shape[1]
        keys = jnp.where(is_real, jnp.clip(self.cols, 0, n_cols - 1), n_cols)
        indptr, rows, order = _sort_traced(keys, self.rows, n_cols + 1)
        return Transposed(indptr[:-1], rows, order)

    @classmethod
    def from_csr(
        cls,
        indptr: ArrayLike,
        cols: ArrayLike,
        shape: tuple[int, int],
        *,
        rows: ArrayLike | None = None,
    ) -> SparseIndex:
        """Wraps entries that are sorted already. Cheap under a trace; stores no transpose.

        Entries from `indptr[-1]` on are padding, which every operation ignores. Unless `rows` is
        given, they are listed in the last row.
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


def _sorted_index(
    rows: ArrayLike, cols: ArrayLike, shape: tuple[int, int]
) -> tuple[SparseIndex, Any]:
    n_rows, n_cols = shape = _checked_shape(shape)
    traced = unstable.is_traced(rows) or unstable.is_traced(cols)
    as_array, sort = (jnp.asarray, _sort_traced) if traced else (np.asarray, _sort_on_host)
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
    """Casts ids to int32, after the checks that the cast would defeat."""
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
    """Returns where each key starts, the payload sorted by key, and the order."""
    # Transposing a matrix with one entry a row is a stable counting sort that keeps repeats.
    one_each = np.arange(len(keys) + 1, dtype=np.int32)
    by_key = scipy.sparse.csr_array((payload, keys, one_each), shape=(len(keys), size)).tocsc()
    arrays = (by_key.indptr, by_key.data, by_key.indices)
    indptr, payload, order = (array.astype(np.int32, copy=False) for array in arrays)
    return indptr, payload, order


def _sort_traced(keys: Any, payload: Any, size: int) -> tuple[Any, Any, Any]:
    positions = jnp.arange(keys.size, dtype=jnp.int32)
    keys, payload, order = jax.lax.sort((keys, payload, positions), is_stable=True)
    counts = jnp.zeros(size + 1, jnp.int32).at[keys + 1].add(1, indices_are_sorted=True)
    return jnp.cumsum(counts, dtype=jnp.int32), payload, order
