"""Computes a model's output at some anchor nodes, with patches attached to them.

A patch is a generated node with one edge, into its anchor. So only the rows of the anchor and its
patches are computed again in each layer. What the anchor's real neighbours feed into each layer is
looked up in `Activations`, from a pass without patches.

A *slot* is an entry of a graph's sparse index: an edge, or the self loop that each node gets.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.baselines.graphpatcher.rows import Rows, stack
from jax_filler.core import Layer
from jax_filler.graph import Graph
from jax_filler.graph.block import Slots, lay_out, make_block


class Activations(NamedTuple):
    """The input that each layer of a model got in a forward pass without patches.

    Attributes:
        graph: the graph of that pass. It is a whole graph, or a block in which every node that
            sends to an anchor is also a receiver.
        layers: the model's layers, with their weights bound.
        inputs: each layer's input, with a row for each of the graph's receivers.
        anchor_slots: an upper bound on the number of slots that the anchors have in all.
    """

    graph: Graph
    layers: Sequence[Layer]
    inputs: Sequence[Rows]
    anchor_slots: int

    @classmethod
    def of_whole(cls, graph: Graph, layers: Sequence[Layer]) -> "Activations":
        """Runs the `layers` on a whole graph, and records the input of each."""
        # The first layer always runs, so that its products are stored outside any later loop.
        inputs = [Rows(graph.nodes)]
        for position, layer in enumerate(layers):
            h = stack(inputs[-1:], features=position == 0)
            inputs.append(Rows(layer.update(layer.aggregate(graph, h), h)))
        return cls(graph, layers, inputs[:-1], graph.index.nnz)


class Anchors:
    """A set of anchor nodes, each of which can get up to `room` patches.

    Each anchor is patched independently: its patches do not affect any other anchor, even one that
    is its neighbour.
    """

    def __init__(self, activations: Activations, nodes: jax.Array, room: int = 0) -> None:
        self.features = Rows(activations.inputs[0], nodes)
        self._activations, graph = activations, activations.graph
        self._nodes = nodes

        # An anchor's row has a slot for each patch that it may get, and then those of its edges.
        first = graph.index.indptr[nodes]
        lengths = graph.index.indptr[nodes + 1] - first + room
        self._rows = rows = lay_out(lengths, activations.anchor_slots + room * len(nodes))
        slots = jnp.clip(first[rows.owner] + rows.offset - room, 0, graph.index.nnz - 1)
        is_edge = rows.used & (rows.offset >= room)
        self._links, self._loops = is_edge & graph.links[slots], is_edge & graph.loops[slots]
        self._senders = graph.index.cols[slots]

    def output(self, patches: Sequence[jax.Array] = ()) -> jax.Array:
        """Returns the model's output `[anchors, width]` with the `patches` attached.

        Each of the `patches` is `[anchors, features]`, and gives every anchor one more neighbour.
        """
        *hidden, last = self._activations.layers
        anchors_only, with_patches = self._blocks(len(patches))
        states = [self.features, *map(Rows, patches)]
        for position, layer in enumerate((*hidden, last)):
            h = stack([*states, self._activations.inputs[position]], features=position == 0)
            block = with_patches if position < len(hidden) else anchors_only
            states = [Rows(layer.update(layer.aggregate(block, h), h))]
        return states[0].values()

    def _blocks(self, patches: int) -> tuple[Graph, Graph]:
        """Returns two blocks, whose senders are the anchors, their patches and the graph's nodes.

        The receivers of the first are the anchors alone, which is enough for the last layer. Those
        of the second also include the patches, whose states the next layer reads.
        """
        rows, graph, count = self._rows, self._activations.graph, len(self._nodes)
        added = patches * count
        # A patch counts as a node of its anchor's graph, but has no edges into it.
        ids = jnp.concatenate([jnp.tile(self._nodes, 1 + patches), jnp.arange(graph.num_nodes)])
        degree = graph.degree[ids].at[:count].add(patches).at[count : count + added].set(0)
        from_patch = rows.used & (rows.offset < patches)
        senders = jnp.where(self._links, count + added + self._senders, rows.owner)
        senders = jnp.where(from_patch, count * (rows.offset + 1) + rows.owner, senders)
        slots = rows.owner, senders, self._links | from_patch, self._loops

        # A patch receives only its own loop. The unused slots stay with the last anchor, masked.
        new, true = count + np.arange(added, dtype=np.int32), np.ones(added, bool)
        indptr = jnp.append(rows.indptr[:-1], len(senders) + np.arange(added + 1, dtype=np.int32))
        extended = (jnp.append(*pair) for pair in zip(slots, (new, new, ~true, true), strict=True))

        def block(slots: Slots) -> Graph:
            made = make_block(graph, slots, np.ones(len(slots.indptr) - 1, bool), senders=ids)
            return dataclasses.replace(made, degree=degree)

        return block(Slots(rows.indptr, *slots)), block(Slots(indptr, *extended))
