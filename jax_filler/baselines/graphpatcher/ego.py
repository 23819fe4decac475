"""A batch of two-hop ego graphs as one block of fixed shape, and their corruption.

The *core* of an ego graph is its anchor and the anchor's direct neighbours. Each ego graph has
a copy of these. The nodes two hops away only send, so all ego graphs share the whole graph's.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.baselines.graphpatcher.anchors import Activations
from jax_filler.baselines.graphpatcher.rows import Rows, stack
from jax_filler.graph import Graph
from jax_filler.graph.block import Slots, make_block, rows_of
from jax_filler.ops import bits, row_sum


class Capacity(NamedTuple):
    """How many core nodes, and how many slots into them, a batch has room for."""

    nodes: int
    slots: int

    @classmethod
    def for_batches(cls, graph: Graph, batch_size: int) -> "Capacity":
        """Room for the largest ego graph, and a batch three standard deviations above the mean."""
        indptr, cols = np.asarray(graph.index.indptr), np.asarray(graph.index.cols)
        nodes = np.diff(indptr).astype(np.int64)
        present = np.asarray(graph.links) | np.asarray(graph.loops)
        slots = np.add.reduceat(nodes[cols] * present, indptr[:-1])

        def room(sizes: np.ndarray) -> int:
            sizes = sizes[np.asarray(graph.degree) > 0]
            usual = batch_size * sizes.mean() + 3 * np.sqrt(batch_size) * sizes.std()
            return int(min(usual + sizes.max(), batch_size * sizes.max()))

        return cls(room(nodes), room(slots))


class EgoGraphs(NamedTuple):
    """The ego graphs of a batch.

    Attributes:
        block: its receivers are the cores, and its senders the cores and then the whole graph.
        nodes: `[core nodes]`, their ids in the whole graph.
        owner: `[core nodes]`, the ego graph that each belongs to.
        anchors: `[batch]`, their positions among the core nodes.
        complete: `[batch]`, false for ego graphs that did not fit. Their results mean nothing.
    """

    block: Graph
    nodes: jax.Array
    owner: jax.Array
    anchors: jax.Array
    complete: jax.Array

    @classmethod
    def around(cls, graph: Graph, anchors: jax.Array, capacity: Capacity) -> "EgoGraphs":
        cols = graph.index.cols

        # Every slot of an anchor gives a core node: its loop gives the anchor itself.
        core, ids = rows_of(graph.index, anchors, True, capacity.nodes)
        nodes, present = cols[ids], core.used & (graph.links | graph.loops)[ids]
        every_node = jnp.arange(graph.num_nodes, dtype=jnp.int32)
        outer = capacity.nodes + every_node
        copies = jnp.where(present, jnp.arange(capacity.nodes, dtype=jnp.int32), outer[-1])
        position = jnp.tile(outer, (len(anchors), 1)).at[core.owner, nodes].min(copies)

        rows, ids = rows_of(graph.index, nodes, present, capacity.slots)
        links, loops = rows.used & graph.links[ids], rows.used & graph.loops[ids]
        senders = position[core.owner[rows.owner], cols[ids]]
        slots = Slots(rows.indptr, rows.owner, senders, links, loops)
        block = make_block(graph, slots, present, senders=jnp.concatenate([nodes, every_node]))

        complete = core.complete & rows.complete[core.indptr[1:] - 1]
        places = position[jnp.arange(len(anchors)), anchors]
        # The first ego graph always fits, and stands in for any that do not.
        return cls(block, nodes, core.owner, jnp.where(complete, places, places[0]), complete)

    def survivors(self, rate: float | jax.Array, key: jax.Array) -> jax.Array:
        """`[core nodes]`: false for each direct neighbour with probability `rate`."""
        draws = bits.position_bits(key, jnp.arange(len(self.nodes)))
        return bits.survives(draws, rate) | (self.nodes == self.nodes[self.anchors][self.owner])

    def activations(self, whole: Activations, kept: jax.Array) -> Activations:
        """Runs the model of `whole` on the ego graphs, with only the `kept` core nodes."""
        index, size = self.block.index, len(self.nodes)
        kept = jnp.pad(kept, (0, index.shape[1] - size), constant_values=True)
        links = self.block.links & kept[index.rows] & kept[index.cols]
        degree = jnp.concatenate([row_sum(index, links), self.block.degree[size:]])
        block = dataclasses.replace(self.block, links=links, degree=degree)

        inputs = [Rows(whole.inputs[0], self.nodes)]
        for position, layer in enumerate(whole.layers[:-1]):
            h = stack([inputs[-1], whole.inputs[position]], features=position == 0)
            inputs.append(Rows(layer.update(layer.aggregate(block, h), h)))
        return Activations(block, whole.layers, inputs, size)
