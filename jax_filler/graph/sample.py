"""`Sample`, a batch of nodes with their sampled neighbourhood, as a graph that models run on.

`sampling.py` draws it, from the lists of present links that `Neighbours` holds.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.graph.block import Block
from jax_filler.graph.graph import Graph
from jax_filler.ops import bits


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

    def _map(self, change: Callable[[Block], Any]) -> Self:
        """Applies `change` to the block of every layer."""
        return dataclasses.replace(change(self), earlier=tuple(map(change, self.earlier)))


def link_scale(degree: jax.Array, links: jax.Array) -> jax.Array:
    """Returns how many links each drawn one stands for: a receiver's degree over its draws."""
    return degree / jnp.maximum(links.reshape(len(degree), -1).sum(axis=1), 1)
