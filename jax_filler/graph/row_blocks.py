"""Cuts a graph into blocks of consecutive receivers, all of one shape.

`in_blocks` runs a layer on one block at a time, so that its per-edge arrays never exist for the
whole graph at once.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.graph.block import Block, Slots, make_block
from jax_filler.graph.graph import Graph

# Room for more rows than the average block has, so that most blocks fill their slots.
_SPARE_ROWS = 1.1


@dataclasses.dataclass(frozen=True)
class RowBlocks:
    """The rows at which an index is cut. It fits every graph with that index, whatever its links.

    Attributes:
        bounds: block `i` has the receivers from `bounds[i]` up to `bounds[i + 1]`.
        rows: the most receivers in a block. Every block is padded to this many.
        slots: the most slots in a block. Every block is padded to this many.
        total_slots: the number of slots in the whole index.
    """

    bounds: tuple[int, ...]
    rows: int
    slots: int
    total_slots: int

    @classmethod
    def cut(cls, indptr: np.ndarray, max_slots: int) -> Self:
        """Cuts an index into blocks of at most `max_slots` slots each.

        No row is divided, so the limit rises to the length of the longest row if that is more.
        """
        indptr = np.asarray(indptr, np.int64)
        num_nodes, total = len(indptr) - 1, int(indptr[-1])
        fewest = max(math.ceil(total / max_slots), 1)
        longest = int(np.diff(indptr).max(initial=1))
        # With one row to spare, the slots alone never call for more than the fewest blocks.
        slots = max(min(max_slots, math.ceil(total / fewest) + longest), longest)
        rows = math.ceil(_SPARE_ROWS * num_nodes / fewest)
        bounds = [0]
        while (start := bounds[-1]) < num_nodes:
            fitting = int(np.searchsorted(indptr, indptr[start] + slots, side="right")) - 1
            bounds.append(min(start + rows, fitting))
        sizes = (int(np.diff(ends).max(initial=0)) for ends in (bounds, indptr[bounds]))
        return cls(tuple(bounds), next(sizes), next(sizes), total)

    @property
    def count(self) -> int:
        return len(self.bounds) - 1

    def check(self, graph: Graph) -> None:
        """Raises if `graph` does not fit these blocks. Under a trace only its sizes are checked."""
        nodes, index = self.bounds[-1], graph.index
        if (graph.num_nodes, index.nnz) != (nodes, self.total_slots):
            raise InputError(
                f"The blocks were cut for {nodes:,} nodes and {self.total_slots - nodes:,} edges, "
                f"but this graph has room for {graph.num_nodes:,} and "
                f"{index.nnz - graph.num_nodes:,}. Call in_blocks on it."
            )
        if unstable.is_traced(index.indptr):
            return
        if (np.diff(np.asarray(index.indptr)[list(self.bounds)]) > self.slots).any():
            raise InputError("The blocks were cut for other edges. Call in_blocks on this graph.")

    def spans(self) -> jax.Array:
        """Returns `[blocks, 2]` with each block's first receiver, and the one after its last."""
        spans = np.stack([self.bounds[:-1], self.bounds[1:]], axis=1).astype(np.int32)
        # XLA would otherwise constant-fold all that depends on the spans, which compiles slowly.
        return jax.lax.optimization_barrier(jnp.asarray(spans))

    def block(self, graph: Graph, span: jax.Array) -> Block:
        """Returns the block for one row of `spans()`. Its senders are all the graph's nodes."""
        start, end = span
        receivers = jnp.minimum(start + jnp.arange(self.rows + 1, dtype=jnp.int32), end)
        indptr = graph.index.indptr[receivers]
        ids = indptr[0] + jnp.arange(self.slots, dtype=jnp.int32)
        is_real = ids < indptr[-1]

        def window(values: jax.Array) -> jax.Array:
            return jnp.take(values, ids, mode="clip")

        slots = Slots(
            indptr=jnp.minimum(indptr - indptr[0], self.slots),
            rows=jnp.clip(window(graph.index.rows) - start, 0, self.rows - 1),
            cols=window(graph.index.cols),
            links=window(graph.links) & is_real,
            loops=window(graph.loops) & is_real,
            ids=ids,
        )
        rows = jnp.minimum(receivers[:-1], graph.num_nodes - 1)
        node_mask = graph.node_mask[rows] & (receivers[:-1] < end)
        return make_block(graph, slots, node_mask, receiver_rows=rows)

    def join(self, graph: Graph, parts: jax.Array) -> jax.Array:
        """Joins the blocks' results `[blocks, rows, width]` into `[nodes, width]`, without padding.

        The result is all NaN for a traced graph of the same sizes whose rows do not fit these
        blocks.
        """
        starts, ends = self.spans().T
        shifts = jnp.arange(self.count, dtype=jnp.int32) * self.rows - starts
        shifts = jnp.repeat(shifts, ends - starts, total_repeat_length=graph.num_nodes)
        positions = jnp.arange(graph.num_nodes, dtype=jnp.int32) + shifts
        fits = (graph.index.indptr[ends] - graph.index.indptr[starts] <= self.slots).all()
        return jnp.where(fits, jnp.take(jax.lax.collapse(parts, 0, 2), positions, 0), jnp.nan)
