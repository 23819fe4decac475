"""Builds the two-hop ego graphs that GraphPatcher trains on, and deletes neighbours from them.

A batch of ego graphs is one block of a fixed shape, so that a training step compiles once. The
*core* of an ego graph is its anchor and the anchor's direct neighbours. Each ego graph has its own
copy of its core. The nodes two hops away only send messages, so all ego graphs share those of the
whole graph.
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
    """The fixed size of a batch: how many core nodes, and how many edges and loops into them."""

    nodes: int
    slots: int

    @classmethod
    def for_batches(cls, graph: Graph, batch_size: int) -> "Capacity":
        """Returns a capacity that a random batch of this graph's ego graphs rarely exceeds.

        It is the mean size of a batch, plus three standard deviations, plus the largest ego graph.
        It is never more than `batch_size` times the largest.
        """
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
    """The ego graphs of one batch of anchors.

    Attributes:
        block: all of them as one graph. Its receivers are the core nodes, and its senders are the
            core nodes followed by all nodes of the whole graph.
        nodes: `[core nodes]`, the id of each core node in the whole graph.
        owner: `[core nodes]`, the ego graph that each core node belongs to.
        anchors: `[batch]`, the position of each anchor among the core nodes.
        complete: `[batch]`, false for the ego graphs that did not fit into the capacity. Their
            results mean nothing.
    """

    block: Graph
    nodes: jax.Array
    owner: jax.Array
    anchors: jax.Array
    complete: jax.Array

    @classmethod
    def around(cls, graph: Graph, anchors: jax.Array, capacity: Capacity) -> "EgoGraphs":
        """Cuts out the ego graph of each of the `anchors`, which are `[batch]` ids of nodes."""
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
        """Draws a mask `[core nodes]` that deletes each direct neighbour with probability `rate`.

        The mask is true for the nodes that stay, and the anchors always do.
        """
        draws = bits.position_bits(key, jnp.arange(len(self.nodes)))
        return bits.survives(draws, rate) | (self.nodes == self.nodes[self.anchors][self.owner])

    def activations(self, whole: Activations, kept: jax.Array) -> Activations:
        """Runs the model of `whole` on the ego graphs, with only the `kept` core nodes.

        `whole` holds the activations on the whole graph, which the nodes two hops away keep.
        """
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
