"""Parts for building blocks of a graph under a trace, with fixed shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_filler.graph import Block, Features, Graph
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
    indptr: jax.Array,
    rows: jax.Array,
    cols: jax.Array,
    links: jax.Array,
    loops: jax.Array,
    degree: jax.Array,
) -> Graph:
    """A block whose receivers come first among its senders. `degree` has an entry per sender."""
    shape = len(indptr) - 1, len(degree)
    return Block.of(
        index=SparseIndex.from_csr(indptr, cols, shape, rows=rows),
        links=links,
        loops=loops,
        degree=degree,
        mean_degree=jnp.float32(0),
        node_mask=jnp.ones(shape[0], bool),
    )


class Rows:
    """A table, or the rows `ids` of another `Rows`, that multiplies by each kernel only once.

    XLA would merge repeated products too, but not the products that their gradients take.
    """

    def __init__(self, source: "Features | Rows", ids: jax.Array | None = None) -> None:
        self._source: Any = source
        self._ids = ids
        self._products: dict[int, tuple[Any, jax.Array]] = {}

    @property
    def shape(self) -> tuple[int, int]:
        count, width = self._source.shape
        return count if self._ids is None else len(self._ids), width

    @property
    def is_sparse(self) -> bool:
        return (
            isinstance(self._source, SparseMatrix) if self._ids is None else self._source.is_sparse
        )

    def values(self) -> Any:
        """The rows of a dense table."""
        return self._source if self._ids is None else self._source.values()[self._ids]

    def __matmul__(self, kernel: Any) -> jax.Array:
        if id(kernel) not in self._products:
            if self.is_sparse and self._ids is not None:
                product = (self._source @ kernel)[self._ids]
            else:
                product = self.values() @ kernel
            # The entry keeps `kernel` alive, so that no other array can take its id.
            self._products[id(kernel)] = kernel, product
        return self._products[id(kernel)][1]


class StackedRows(SparseMatrix):
    """Parts of feature tables, one below the other, without building the stack.

    A layer only multiplies a sparse input by its kernels. Doing so part by part keeps features
    sparse, and computes each part's product once, however many stacks hold it.
    """

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts = parts

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def __matmul__(self, kernel: Any) -> jax.Array:
        return jnp.concatenate([(part @ kernel).astype(kernel.dtype) for part in self.parts])


def stack(parts: Sequence[Rows], *, features: bool) -> Features:
    """A layer's input: lazily for the wide node features, and as an array for hidden states."""
    return StackedRows(parts) if features else jnp.concatenate([part.values() for part in parts])
