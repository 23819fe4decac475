"""Neighbour sampling for mini-batch training, as in GraphSAGE.

Neighbours are drawn uniformly and without replacement. It all runs on the device and in fixed
shapes, so a training loop draws each `Sample` inside its compiled step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler.graph.block import Block, Slots, make_block, rows_of
from jax_filler.graph.features import Features
from jax_filler.graph.graph import Graph
from jax_filler.ops import SparseIndex, SparseMatrix, bits


class Neighbours(NamedTuple):
    """Each node's present links, listed without gaps so that one can be drawn by its rank.

    Attributes:
        starts: `[nodes + 1]`, where each node's links start in `slots`.
        slots: the links' positions in the graph's index, padded to the size of that index.
    """

    starts: jax.Array
    slots: jax.Array

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """Lists the links of a graph. It runs on the host, and is needed once for each graph."""
        slots = np.arange(graph.index.nnz, dtype=np.int32)
        present = slots[np.asarray(graph.links)]
        slots[: len(present)] = present
        starts = np.searchsorted(present, np.asarray(graph.index.indptr)).astype(np.int32)
        del present
        return cls(*jax.device_put((starts, slots)))

    def degree(self, nodes: jax.Array) -> jax.Array:
        return self.starts[nodes + 1] - self.starts[nodes]

    def slot(self, nodes: jax.Array, ranks: jax.Array) -> jax.Array:
        """Returns the slots `[nodes, links]` of the links that have these `ranks` at each node.

        A rank beyond a node's degree gives an unrelated slot, which the caller must mask.
        """
        return jnp.take(self.slots, self.starts[nodes][:, None] + ranks, mode="clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample(Block):
    """The last layer's block, whose receivers are the batch, with the earlier layers' blocks.

    Each receiver has a slot for every link that it may draw, followed by one for its self loop.

    Attributes:
        neighbours: the whole graph's lists of links.
        senders_by_slot: the sender of each slot in the whole graph's index.
    """

    earlier: tuple[Block, ...] = ()
    neighbours: Neighbours
    senders_by_slot: jax.Array

    def without_edges(self) -> Self:
        return self._map(Graph.without_edges)

    def thinned(self, rate: float | jax.Array, key: jax.Array) -> Self:
        """Returns the sample without the links that `thin_edges` removes from the whole graph.

        The new degrees are estimates, since counting them would cost a pass over all edges. A
        node's first links, as many as the largest fan-out, are counted exactly. Each of its other
        links counts as `1 - rate`, its probability of surviving.
        """
        blocks: Sequence[Block] = (*self.earlier, self)
        nodes: jax.Array = blocks[0].sender_ids
        ranks = jnp.arange(max(block.index.nnz // block.num_nodes for block in blocks) - 1)

        def survives(receivers: jax.Array, slots: jax.Array) -> jax.Array:
            return bits.survives(bits.pair_bits(key, self.senders_by_slot[slots], receivers), rate)

        count = self.neighbours.degree(nodes)
        seen = survives(nodes[:, None], self.neighbours.slot(nodes, ranks))
        seen &= ranks < count[:, None]
        left = seen.sum(axis=1) + (1 - rate) * jnp.maximum(count - len(ranks), 0)
        share = left / jnp.maximum(count, 1)
        degree = blocks[0].degree * share

        def thin(block: Block) -> Block:
            links = block.links & survives(nodes[block.index.rows], block.slot_ids)
            return dataclasses.replace(
                block,
                links=links,
                degree=degree[: len(block.degree)],
                weight_sum=jax.tree.map(lambda sums: sums * share[: len(sums)], block.weight_sum),
                mean_degree=(1 - rate) * block.mean_degree,
                link_scale=link_scale(degree[: block.num_nodes], links),
            )

        return self._map(thin)

    def _map(self, change: Callable[[Block], Block]) -> Self:
        """Applies `change` to the block of every layer."""
        return dataclasses.replace(
            cast(Self, change(self)), earlier=tuple(map(change, self.earlier))
        )


def link_scale(degree: jax.Array, links: jax.Array) -> jax.Array:
    """Returns how many links each drawn one stands for: a receiver's degree over its draws."""
    return degree / jnp.maximum(links.reshape(len(degree), -1).sum(axis=1), 1)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws samples of fixed shapes. Hop 0 leads from the batch to its neighbours.

    The block of hop 0 is for the last layer, that of hop 1 for the layer before, and so on. What a
    node draws depends on the key, the hop and the node alone. So its logits do not depend on the
    rest of its batch, nor on how the batch is divided among devices.

    Attributes:
        fanout: for each hop, the most links that a node draws.
        room: for each hop, how many distinct nodes the arrays can hold after it.
        row_entries: the most non-zero features that a node has, if they are stored sparse.
    """

    fanout: tuple[int, ...]
    room: tuple[int, ...]
    row_entries: int

    @classmethod
    def of(
        cls, graph: Graph, neighbours: Neighbours, fanout: Sequence[int], batch_size: int
    ) -> Self:
        """Returns a sampler with enough room for any batch of `batch_size` nodes."""
        most = int(np.diff(neighbours.starts).max())
        fanout = tuple(min(links, most) for links in fanout)
        features = graph.nodes
        entries = np.diff(features.index.indptr).max() if isinstance(features, SparseMatrix) else 0
        return cls(fanout, most_nodes(fanout, batch_size, graph.num_nodes), int(entries))

    def sample(
        self, graph: Graph, neighbours: Neighbours, batch: jax.Array, key: jax.Array
    ) -> tuple[Sample, jax.Array]:
        """Draws the neighbourhood of `batch`, which lists distinct nodes and then -1 for padding.

        Returns:
            The sample, and `[hops]` counts of the distinct nodes reached after each hop. The sample
                is invalid if a count exceeds that hop's `room`.
        """
        nodes, count = jnp.maximum(batch, 0), (batch >= 0).sum(dtype=jnp.int32)
        blocks, counts = [], []
        for hop, (fanout, room) in enumerate(zip(self.fanout, self.room, strict=True)):
            hop_key = bits.named_key(key, f"hop {hop}")
            block, nodes, reached = _hop(graph, neighbours, nodes, count, fanout, room, hop_key)
            count = jnp.minimum(reached, room)
            blocks.append(block)
            counts.append(reached)
        features = _take_rows(graph.nodes, nodes, count, self.row_entries)
        last, *others = blocks
        last = dataclasses.replace(last, nodes=features, earlier=tuple(reversed(others)))
        sample = Sample(**vars(last), neighbours=neighbours, senders_by_slot=graph.index.cols)
        return sample, jnp.stack(counts)


def most_nodes(fanout: Sequence[int], batch_size: int, num_nodes: int) -> tuple[int, ...]:
    """Returns, for each hop, an upper bound on the distinct nodes that a batch reaches."""
    sizes = [batch_size]
    for links in fanout:
        sizes.append(max(min(sizes[-1] * (links + 1), num_nodes), batch_size))
    return tuple(sizes[1:])


def _hop(
    graph: Graph,
    neighbours: Neighbours,
    receivers: jax.Array,
    count: jax.Array,
    fanout: int,
    room: int,
    key: jax.Array,
) -> tuple[Block, jax.Array, jax.Array]:
    """Draws up to `fanout` links for each of the first `count` receivers.

    Returns:
        The block, the ids of its senders padded to `room`, and how many senders were reached.
    """
    rows = jnp.arange(len(receivers), dtype=jnp.int32)
    is_real, degree = rows < count, neighbours.degree(receivers)
    slots = neighbours.slot(receivers, _draw_ranks(key, receivers, degree, fanout))
    links = is_real[:, None] & (jnp.arange(fanout) < degree[:, None])

    nobody = graph.num_nodes
    drawn = jnp.where(links, graph.index.cols[slots], nobody)
    met = jnp.concatenate([jnp.where(is_real, receivers, nobody), drawn.ravel()])
    senders, reached, places = _distinct(met, nobody, room)

    def with_loop(of_links: jax.Array, of_loop: jax.Array | bool) -> jax.Array:
        return jnp.column_stack([of_links, jnp.broadcast_to(of_loop, rows.shape)]).ravel()

    drawn_slots = Slots(
        indptr=jnp.minimum(jnp.arange(len(rows) + 1, dtype=jnp.int32), count) * (fanout + 1),
        rows=jnp.repeat(rows, fanout + 1),
        cols=with_loop(jnp.where(links, places[len(rows) :].reshape(links.shape), 0), rows),
        links=with_loop(links, False),
        loops=with_loop(jnp.zeros_like(links), is_real),
        ids=with_loop(slots, graph.index.indptr[receivers + 1] - 1),  # a row ends in its loop
    )
    block = make_block(graph, drawn_slots, is_real & graph.node_mask[receivers], senders=senders)
    scale = link_scale(graph.degree[receivers], block.links)
    return dataclasses.replace(block, link_scale=scale), senders, reached


def _draw_ranks(key: jax.Array, nodes: jax.Array, degree: jax.Array, fanout: int) -> jax.Array:
    """Draws `[nodes, fanout]` distinct ranks below each node's degree, by Floyd's algorithm.

    A node with at most `fanout` links gets the ranks 0 to `fanout - 1`, which cover all of them.
    """

    def draw(turn: jax.Array, ranks: jax.Array) -> jax.Array:
        highest = jnp.maximum(degree - fanout, 0) + turn
        random = bits.pair_bits(key, nodes, -1 - turn)
        rank = (random % (highest + 1).astype(jnp.uint32)).astype(jnp.int32)
        # With too few links every lower rank is taken, so turn `i` gives rank `i`.
        return ranks.at[turn].set(jnp.where((ranks == rank).any(axis=0), highest, rank))

    none = jnp.broadcast_to(jnp.full_like(degree, -1), (fanout, len(nodes)))
    return (lax.fori_loop(jnp.int32(0), jnp.int32(fanout), draw, none) if fanout else none).T


def _distinct(nodes: jax.Array, nobody: int, room: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Removes repeats from `nodes`, and the entries that hold the placeholder `nobody`.

    A table over all nodes takes the place of a sort, which XLA does many times more slowly.

    Returns:
        The distinct nodes in order of appearance and padded to `room`, their number, and the
            position of each entry of `nodes` among them.
    """
    positions = jnp.arange(len(nodes), dtype=jnp.int32)
    first = jnp.full(nobody + 1, len(nodes), jnp.int32).at[nodes].min(positions)[nodes]
    is_new = (first == positions) & (nodes != nobody)
    places = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    distinct = (
        jnp.zeros(room, jnp.int32).at[jnp.where(is_new, places, room)].set(nodes, mode="drop")
    )
    return distinct, places[-1] + 1, jnp.minimum(places[first], room - 1)


def _take_rows(h: Features, nodes: jax.Array, count: jax.Array, row_entries: int) -> Features:
    """Returns the features of `nodes`, whose first `count` are distinct and the rest padding."""
    if not isinstance(h, SparseMatrix):
        return jnp.take(h, nodes, axis=0, mode="clip")
    size = min(h.index.nnz, len(nodes) * row_entries)
    runs, sources = rows_of(h.index, nodes, jnp.arange(len(nodes)) < count, size)
    cols, values = (jnp.take(array, sources, mode="clip") for array in (h.index.cols, h.values))
    index = SparseIndex(runs.indptr, runs.owner, cols, (len(nodes), h.shape[1]), h.index.backend)
    return SparseMatrix(index, jnp.where(runs.used, values, 0))
