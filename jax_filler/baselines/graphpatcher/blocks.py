"""Parts for building blocks of a graph under a trace, with fixed shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_filler.graph import Features, Graph
from jax_filler.ops import SparseIndex, SparseMatrix


class Runs(NamedTuple):
    """Runs of given lengths, laid end to end in an array of a fixed size.

    Attributes:
        indptr: `[runs + 1]`, where each run starts, as far as the array reaches.
        owner: `[size]`, the run that each entry belongs to.
        offset: `[size]`, its position in that run.
        used: `[size]`, false for the entries after the last run.
        complete: `[runs]`, false for those that the array's end cuts short.
    """

    indptr: jax.Array
    owner: jax.Array
    offset: jax.Array
    used: jax.Array
    complete: jax.Array


def lay_out(lengths: jax.Array, size: int) -> Runs:
    ends = jnp.cumsum(lengths, dtype=jnp.int32)
    indptr = jnp.pad(jnp.minimum(ends, size), (1, 0))
    owner = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends[:-1]].add(1, mode="drop"))
    entries = jnp.arange(size, dtype=jnp.int32)
    return Runs(indptr, owner, entries - indptr[owner], entries < indptr[-1], ends <= size)


def make_block(
    rows: Runs, senders: jax.Array, links: jax.Array, loops: jax.Array, degree: jax.Array
) -> Graph:
    """The block with one run of slots for each receiver. Receivers come first among the senders."""
    shape = len(rows.complete), len(degree)
    cols = jnp.where(rows.used, senders, 0)
    return Graph(
        nodes=jnp.zeros((len(degree), 0)),
        index=SparseIndex.from_csr(rows.indptr, cols, shape, rows=rows.owner),
        links=links & rows.used,
        loops=loops & rows.used,
        degree=degree,
        mean_degree=jnp.float32(0),
        node_mask=rows.complete,
    )


class Rows(NamedTuple):
    """The rows `ids` of a table; by default, all of them."""

    table: Features
    ids: jax.Array | None = None

    @property
    def size(self) -> int:
        return self.table.shape[0] if self.ids is None else len(self.ids)

    def take(self, ids: jax.Array) -> "Rows":
        return Rows(self.table, ids if self.ids is None else self.ids[ids])

    def values(self) -> Any:
        """The rows of a dense table."""
        table: Any = self.table
        return table if self.ids is None else table[self.ids]

    def times(self, kernel: Any) -> jax.Array:
        if isinstance(self.table, SparseMatrix):
            return Rows(self.table @ kernel, self.ids).values()
        return self.values() @ kernel


class StackedRows(SparseMatrix):
    """Parts of feature tables, one below the other, without building the stack.

    A layer only multiplies a sparse input by its kernels. Doing so part by part keeps features
    sparse, and lets XLA compute each part's product once, however many stacks hold it.
    """

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts = parts

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.size for part in self.parts), self.parts[0].table.shape[1]

    def __matmul__(self, kernel: Any) -> jax.Array:
        return jnp.concatenate([part.times(kernel).astype(kernel.dtype) for part in self.parts])


def stack(parts: Sequence[Rows], *, features: bool) -> Features:
    """A layer's input: lazily for the wide node features, and as an array for hidden states."""
    return StackedRows(parts) if features else jnp.concatenate([part.values() for part in parts])
