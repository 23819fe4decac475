"""A bipartite part of a graph, on which a layer computes some receivers from their senders."""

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
    """`make_block` makes it. It carries the whole graph's degrees, but not the edges' order.

    Attributes:
        receiver_rows: `[receivers]`, their positions among the senders, unless they come first.
        link_scale: `[receivers]`, how many links each sampled link stands for.
        sender_ids: `[senders]`, their numbers in the whole graph, where those differ.
        slot_ids: `[slots]`, likewise. Dropout goes by these, so a block drops what the whole does.
        earlier: if each layer has a block, those of all but the last, which is this one. Each one's
            receivers are the next one's senders, and `nodes` holds the first one's senders.
    """

    receiver_rows: Array = None
    link_scale: Array = None
    sender_ids: Array = None
    slot_ids: Array = None
    earlier: "tuple[Block, ...] | None" = None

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
        """They are never sampled."""
        return super().given_loops() * (self.link_scale is None)

    def _link_values(self, weighted: bool) -> Any:
        values = super()._link_values(weighted)
        return values if self.link_scale is None else values * self.link_scale[self.index.rows]


class Source(Protocol):
    """What a block is cut from: a `Graph`, or anything else with these tables of it."""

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
    """A block's edges and loops, sorted by receiver. Those from `indptr[-1]` on are padding.

    Attributes:
        indptr: `[receivers + 1]`, where each receiver's slots start.
        rows: `[slots]`, the receiver of each, by its position among the receivers.
        cols: `[slots]`, the sender of each, by its position among the senders.
        links: `[slots]`, true for a present edge between two different nodes.
        loops: `[slots]`, true for the loop that each node gets.
        ids: `[slots]`, their places in the source's `weights`. Dropout goes by them too.
    """

    indptr: Array
    rows: Array
    cols: Array
    links: Array
    loops: Array
    ids: Array = None


def make_block(
    source: Source,
    slots: Slots,
    node_mask: Array,
    *,
    senders: Array = None,
    receiver_rows: Array = None,
    nodes: Features | None = None,
) -> Block:
    """The one constructor of blocks: in NumPy from NumPy's arrays, or else under a trace.

    Args:
        source: gives the senders' degrees and the slots' weights.
        slots: the block's.
        node_mask: `[receivers]`, false for padding and hidden nodes.
        senders: `[senders]`, their numbers in the source. By default all its nodes.
        receiver_rows: `[receivers]`, their positions among the senders. By default the first.
        nodes: features, if a model or a correction is to read them from the block.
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
    """The wanted `rows` laid end to end in `size` entries, and each entry's place in `index`."""
    starts = index.indptr[rows]
    runs = lay_out(jnp.where(is_wanted, index.indptr[rows + 1] - starts, 0), size)
    return runs, jnp.minimum(starts[runs.owner] + runs.offset, index.nnz - 1)
