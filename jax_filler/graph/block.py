"""Blocks: bipartite subgraphs on which a layer computes some receivers from their senders.

Neighbour sampling, row blocks and the predictor all build theirs with `make_block`. A `Block` is a
`Graph`, so the same layers run on both.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jax_filler.errors import InputError
from jax_filler.graph.features import Features
from jax_filler.graph.graph import Graph
from jax_filler.ops import SparseIndex

Array = Any  # NumPy's on the host, JAX's under a trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block(Graph):
    """A bipartite subgraph that holds some receivers and the senders of their messages.

    `make_block` makes it. It carries the degrees of the whole graph, so a layer normalises as it
    would there. It has no `origin`, and so does not know the order in which the edges were given.

    Attributes:
        receiver_rows: `[receivers]`, the position of each receiver among the senders. It is None if
            the receivers are the first senders.
        link_scale: `[receivers]`, how many of a receiver's links each sampled link stands for. It
            is None if the block was not sampled.
        sender_ids: `[senders]`, the senders' ids in the whole graph. It is None if the senders are
            all the nodes, in order.
        slot_ids: `[slots]`, the slots' positions in the whole graph's index. Dropout hashes both
            kinds of id, so a block drops the same entries as the whole graph.
        earlier: if each layer has its own block, the blocks of all layers but the last, whose block
            is this one. The receivers of each are the senders of the next, and `nodes` holds the
            features of the first block's senders.
    """

    receiver_rows: Array = None
    link_scale: Array = None
    sender_ids: Array = None
    slot_ids: Array = None
    earlier: "tuple[Block, ...] | None" = None

    @property
    def is_divided(self) -> bool:
        return True

    def for_layers(self, count: int) -> Sequence[Graph]:
        if self.earlier is None:
            return super().for_layers(count)
        if count != len(self.earlier) + 1:
            raise InputError(
                f"The sample was drawn for {len(self.earlier) + 1} layers, not for {count}."
            )
        return (*self.earlier, self)

    def own(self, values: jax.Array) -> jax.Array:
        rows = self.receiver_rows
        return values[: self.num_nodes] if rows is None else values[rows]

    def given_loops(self) -> jax.Array:
        """Returns the weights of the caller's self loops, or zeros in a sample, which has none."""
        return super().given_loops() * (self.link_scale is None)

    def _link_values(self, weighted: bool) -> jax.Array | float:
        values = super()._link_values(weighted)
        return values if self.link_scale is None else values * self.link_scale[self.index.rows]


class NodeTables(Protocol):
    """The arrays that `make_block` reads from the whole graph. They mean what they do in `Graph`.

    A `Graph` has them, and any other object with these attributes serves too.
    """

    @property
    def backend(self) -> str: ...
    @property
    def degree(self) -> Array: ...
    @property
    def mean_degree(self) -> Array: ...
    @property
    def numbers(self) -> Array: ...
    @property
    def is_item(self) -> Array | None: ...
    @property
    def weights(self) -> Array | None: ...
    @property
    def weight_sum(self) -> Array | None: ...
    @property
    def loop_weights(self) -> Array | None: ...


class Slots(NamedTuple):
    """The edges and self loops of a block, sorted by receiver as in a CSR matrix.

    The slots from `indptr[-1]` on are padding.

    Attributes:
        indptr: `[receivers + 1]`, where each receiver's slots start.
        rows: `[slots]`, the position of each slot's receiver among the block's receivers.
        cols: `[slots]`, the position of each slot's sender among the block's senders.
        links: `[slots]`, true for a present edge between two different nodes.
        loops: `[slots]`, true for the self loop that each node gets.
        ids: `[slots]`, each slot's position in the source's `weights`. Dropout hashes these too.
    """

    indptr: Array
    rows: Array
    cols: Array
    links: Array
    loops: Array
    ids: Array = None


def make_block(
    source: NodeTables,
    slots: Slots,
    node_mask: Array,
    *,
    senders: Array = None,
    receiver_rows: Array = None,
    nodes: Features | None = None,
) -> Block:
    """Builds a block from its slots, and copies in the degrees and weights of the whole graph.

    It only indexes arrays, so it runs in NumPy if it is given NumPy's, and also under a trace.

    Args:
        source: the whole graph, which gives the senders' degrees and the slots' weights.
        slots: the block's edges and self loops.
        node_mask: `[receivers]`, false for padding and hidden nodes.
        senders: `[senders]`, the senders' ids in the source. By default they are all its nodes.
        receiver_rows: `[receivers]`, the position of each receiver among the senders. By default
            the receivers are the first senders.
        nodes: the senders' features, if a model or a correction is to read them from the block.
    """

    def of_senders(table: Array) -> Array:
        return table if senders is None or table is None or not table.ndim else table[senders]

    degree = of_senders(source.degree)
    shape = len(node_mask), len(degree)
    return Block(
        nodes=nodes,  # type: ignore[arg-type]
        index=SparseIndex(slots.indptr, slots.rows, slots.cols, shape, source.backend),
        links=slots.links,
        loops=slots.loops,
        degree=degree,
        mean_degree=of_senders(source.mean_degree),
        node_mask=node_mask,
        numbers=of_senders(source.numbers),
        is_item=of_senders(source.is_item),
        weights=None if source.weights is None else source.weights.take(slots.ids, mode="clip"),
        weight_sum=of_senders(source.weight_sum),
        loop_weights=of_senders(source.loop_weights),
        receiver_rows=receiver_rows,
        sender_ids=senders,
        slot_ids=slots.ids,
    )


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
    """Lays runs of these `lengths` end to end in `size` entries, cutting off what does not fit."""
    ends = jnp.cumsum(lengths, dtype=jnp.int32)
    indptr = jnp.pad(jnp.minimum(ends, size), (1, 0))
    firsts = jnp.zeros(size, jnp.int32)
    if size:
        firsts = firsts.at[ends[:-1]].add(1, mode="drop", indices_are_sorted=True)
    owner, entries = jnp.cumsum(firsts, dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)
    return Runs(indptr, owner, entries - indptr[owner], entries < indptr[-1], ends <= size)


def rows_of(
    index: SparseIndex, rows: jax.Array, is_wanted: jax.Array | bool, size: int
) -> tuple[Runs, jax.Array]:
    """Lays the wanted `rows` of a sparse index end to end in `size` entries.

    Returns:
        The runs, one for each row, and `[size]` positions that say where each entry is in `index`.
            A row for which `is_wanted` is false gets an empty run.
    """
    starts = index.indptr[rows]
    runs = lay_out(jnp.where(is_wanted, index.indptr[rows + 1] - starts, 0), size)
    return runs, jnp.minimum(starts[runs.owner] + runs.offset, index.nnz - 1)
