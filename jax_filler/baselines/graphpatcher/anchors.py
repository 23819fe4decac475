"""A model's output at some anchor nodes, with patches attached to them.

A patch has one edge, into its anchor, so only the anchor's row of each layer is computed anew.
Its neighbours' inputs to every layer are looked up in `Activations`.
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
    """What each layer of a model got as its input on a graph.

    Attributes:
        graph: a whole graph, or a block in which all the anchors' senders are receivers too.
        layers: the model's.
        inputs: each layer's, for the graph's receivers.
        anchor_slots: a bound on the number of slots that the anchors have together.
    """

    graph: Graph
    layers: Sequence[Layer]
    inputs: Sequence[Rows]
    anchor_slots: int

    @classmethod
    def of_whole(cls, graph: Graph, layers: Sequence[Layer]) -> "Activations":
        # The first layer always runs, so that its products are stored outside any later loop.
        inputs = [Rows(graph.nodes)]
        for position, layer in enumerate(layers):
            h = stack(inputs[-1:], features=position == 0)
            inputs.append(Rows(layer.update(layer.aggregate(graph, h), h)))
        return cls(graph, layers, inputs[:-1], graph.index.nnz)


class Anchors:
    """Some nodes, each patched apart from the others, with room for `room` patches."""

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
        """`[anchors, width]`, with each anchor's row of each of the `patches` attached to it."""
        *hidden, last = self._activations.layers
        anchors_only, with_patches = self._blocks(len(patches))
        states = [self.features, *map(Rows, patches)]
        for position, layer in enumerate((*hidden, last)):
            h = stack([*states, self._activations.inputs[position]], features=position == 0)
            block = with_patches if position < len(hidden) else anchors_only
            states = [Rows(layer.update(layer.aggregate(block, h), h))]
        return states[0].values()

    def _blocks(self, patches: int) -> tuple[Graph, Graph]:
        """Blocks whose senders are the anchors, their patches, and then the graph's nodes.

        The first computes the anchors alone, the second also the patches.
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

        # A patch's row is just its loop. The unused slots stay with the last anchor, masked.
        new, true = count + np.arange(added, dtype=np.int32), np.ones(added, bool)
        indptr = jnp.append(rows.indptr[:-1], len(senders) + np.arange(added + 1, dtype=np.int32))
        extended = (jnp.append(*pair) for pair in zip(slots, (new, new, ~true, true), strict=True))

        def block(slots: Slots) -> Graph:
            made = make_block(graph, slots, np.ones(len(slots.indptr) - 1, bool), senders=ids)
            return dataclasses.replace(made, degree=degree)

        return block(Slots(rows.indptr, *slots)), block(Slots(indptr, *extended))
