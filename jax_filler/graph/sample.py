"""A batch of nodes with their sampled neighbourhood, as a graph that models run on."""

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
    """The links that are present, listed without gaps so that one can be drawn by its rank.

    Attributes:
        starts: `[nodes + 1]`, where each node's links start in `slots`.
        slots: their places in the graph's index, padded to its size.
    """

    starts: jax.Array
    slots: jax.Array

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """On the host, once for each graph."""
        slots = np.arange(graph.index.nnz, dtype=np.int32)
        present = slots[np.asarray(graph.links)]
        slots[: len(present)] = present
        starts = np.searchsorted(present, np.asarray(graph.index.indptr)).astype(np.int32)
        del present
        return cls(*jax.device_put((starts, slots)))

    def degree(self, nodes: jax.Array) -> jax.Array:
        return self.starts[nodes + 1] - self.starts[nodes]

    def slot(self, nodes: jax.Array, ranks: jax.Array) -> jax.Array:
        """`[nodes, links]`. A rank beyond a node's links gives some other slot."""
        return jnp.take(self.slots, self.starts[nodes][:, None] + ranks, mode="clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample(Block):
    """The last layer's block, whose receivers are the batch, with those of the layers before it.

    Each receiver has a slot for every link that it may draw, and then its loop.

    Attributes:
        neighbours: of the whole graph.
        senders_by_slot: the columns of the whole graph's index.
    """

    earlier: tuple[Block, ...] = ()
    neighbours: Neighbours
    senders_by_slot: jax.Array

    def without_edges(self) -> Self:
        return self._map(Graph.without_edges)

    def thinned(self, rate: float | jax.Array, key: jax.Array) -> Self:
        """The sample without the links that `thin_edges` takes from the whole graph.

        Counting every degree anew would cost a pass over all edges. So as many of a node's links
        are looked at as the largest fan-out, and its other links count by their expectation.
        """
        blocks: Sequence[Block] = (*self.earlier, self)
        nodes: Any = blocks[0].sender_ids
        ranks = jnp.arange(max(block.index.nnz // block.num_nodes for block in blocks) - 1)

        def survives(receivers: jax.Array, slots: jax.Array) -> jax.Array:
            return bits.survives(bits.pair_bits(key, self.senders_by_slot[slots], receivers), rate)

        count = self.neighbours.degree(nodes)
        seen = survives(nodes[:, None], self.neighbours.slot(nodes, ranks))
        seen &= ranks < count[:, None]
        left = seen.sum(axis=1) + (1 - rate) * jnp.maximum(count - len(ranks), 0)
        share = left / jnp.maximum(count, 1)
        degree = blocks[0].degree * share

        def thin(block: Any) -> Any:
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

    def _map(self, change: Callable[[Any], Any]) -> Self:
        return dataclasses.replace(change(self), earlier=tuple(map(change, self.earlier)))


def link_scale(degree: jax.Array, links: jax.Array) -> jax.Array:
    """For how many links each drawn one stands, given the receivers' degrees."""
    return degree / jnp.maximum(links.reshape(len(degree), -1).sum(axis=1), 1)
