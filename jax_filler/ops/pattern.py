"""The sparsity pattern of a matrix, as the arrays that the primitives and the back ends read.

`Pattern` holds the data alone. Its subclass `SparseIndex` is in `index.py`, because building one
chooses a back end, and the back ends themselves import this module.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_filler import unstable
from jax_filler.ops.buckets import Buckets


class Transposed(NamedTuple):
    """The entries of a pattern, sorted by column.

    Attributes:
      indptr: `[n_cols + 1]`, where each column starts.
      rows: `[nnz]`, the row of each entry.
      order: `[nnz]`, the position of each entry in the pattern, and so of its value.
    """

    indptr: jax.Array
    rows: jax.Array
    order: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """The positions of a sparse matrix's entries, sorted by row as in the CSR format.

    The values are kept apart. `SparseIndex` adds the constructors, which choose a back end.

    Attributes:
      indptr: `[n_rows + 1]`, where each row starts. Entries from `indptr[-1]` on are padding.
      rows: `[nnz]`, the row of each entry.
      cols: `[nnz]`, the column of each entry.
      shape: `(n_rows, n_cols)`.
      backend: The name of the back end. `"auto"` stands for each platform's first choice.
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

    def at_rows(self, values: jax.Array) -> jax.Array:
        """Gathers `values [n_rows, ...]` by each entry's row, which gives `[nnz, ...]`."""
        return values[self.rows]

    def at_cols(self, values: jax.Array) -> jax.Array:
        """Gathers `values [n_cols, ...]` by each entry's column, which gives `[nnz, ...]`."""
        return values[self.cols]

    def by_column(self) -> Transposed:
        """Returns the entries sorted by column, from `transposed` or else by sorting them now.

        If one program sorts the same pattern several times, XLA does the work once.
        """
        if self.transposed is not None:
            return self.transposed
        is_real, n_cols = jnp.arange(self.nnz) < self.indptr[-1], self.shape[1]
        keys = jnp.where(is_real, jnp.clip(self.cols, 0, n_cols - 1), n_cols)
        indptr, rows, order = sort_traced(keys, self.rows, n_cols + 1)
        return Transposed(indptr[:-1], rows, order)

    def laid_out_for(self, backend: str) -> Self:
        """Returns a copy that names `backend`, and has the layouts that this back end reads.

        Only `"bucketed"` needs layouts. They are built on the host, so a traced pattern gets no new
        ones.
        """
        buckets = self.buckets if backend == "bucketed" else None
        if backend == "bucketed" and not unstable.is_traced(self.cols):
            by_row, by_column = jax.device_get(((self.indptr, self.cols), self.by_column()))
            buckets = jax.device_put((Buckets.build(*by_row), Buckets.build(*by_column)))
        return dataclasses.replace(self, backend=backend, buckets=buckets)


def sort_traced(
    keys: jax.Array, payload: jax.Array, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sorts `payload` stably by `keys`, which are below `size`, in a way that can be traced.

    Returns:
      The offsets `[size + 1]` at which each key starts, the sorted payload, and the position in the
        input of each sorted element.
    """
    positions = jnp.arange(keys.size, dtype=jnp.int32)
    room = size * keys.size
    if isinstance(room, int) and 0 < room < 2**31:  # One array sorts three times as fast as two.
        order = jax.lax.sort(keys * keys.size + positions, is_stable=False) % keys.size
    else:
        _, order = jax.lax.sort((keys, positions), is_stable=True)
    counts = jnp.zeros(size + 1, jnp.int32).at[keys + 1].add(1)
    return jnp.cumsum(counts, dtype=jnp.int32), payload[order], order
