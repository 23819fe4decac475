"""A model's output at some anchor nodes, with patches attached to them.

A patch has one edge, into its anchor, so only the anchor's own row of each layer is computed anew.
Its neighbours' inputs to every layer are looked up in a `Scene`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.baselines.graphpatcher.blocks import Rows, lay_out, make_block, stack
from jax_filler.core import Layer
from jax_filler.graph import Graph


class Scene(NamedTuple):
    """A graph on which a model has run.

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
    def of_whole(cls, graph: Graph, layers: Sequence[Layer]) -> "Scene":
        # The first layer always runs, so that its products are stored outside any later loop.
        inputs = [Rows(graph.nodes)]
        for position, layer in enumerate(layers):
            h = stack(inputs[-1:], features=position == 0)
            inputs.append(Rows(layer.update(layer.aggregate(graph, h), h)))
        return cls(graph, layers, inputs[:-1], graph.index.nnz)


class Anchors:
    """Some nodes of a scene, each on its own, with room for `room` patches."""

    def __init__(self, scene: Scene, nodes: jax.Array, room: int = 0) -> None:
        self.features = Rows(scene.inputs[0], nodes)
        self._scene, graph = scene, scene.graph
        self._degree = graph.degree[nodes]

        # An anchor's row has a slot for each patch that it may get, and then its own slots.
        first = graph.index.indptr[nodes]
        lengths = graph.index.indptr[nodes + 1] - first + room
        self._rows = rows = lay_out(lengths, scene.anchor_slots + room * len(nodes))
        slots = jnp.clip(first[rows.owner] + rows.offset - room, 0, graph.index.nnz - 1)
        own = rows.used & (rows.offset >= room)
        self._links, self._loops = own & graph.links[slots], own & graph.loops[slots]
        self._senders = graph.index.cols[slots]

    def output(self, patches: Sequence[jax.Array] = ()) -> jax.Array:
        """`[anchors, width]`, with each anchor's row of each of the `patches` attached to it."""
        *hidden, last = self._scene.layers
        anchors_only, with_patches = self._blocks(len(patches))
        own = [self.features, *map(Rows, patches)]
        for position, layer in enumerate((*hidden, last)):
            h = stack([*own, self._scene.inputs[position]], features=position == 0)
            block = with_patches if position < len(hidden) else anchors_only
            own = [Rows(layer.update(layer.aggregate(block, h), h))]
        return own[0].values()

    def _blocks(self, patches: int) -> tuple[Graph, Graph]:
        """Blocks whose senders are the anchors, their patches, and then the scene's nodes.

        The first computes the anchors alone, the second also the patches.
        """
        rows, graph, count = self._rows, self._scene.graph, len(self._degree)
        added = patches * count
        degree = jnp.concatenate(
            [self._degree + patches, jnp.zeros(added), graph.own(graph.degree)]
        )
        from_patch = rows.used & (rows.offset < patches)
        senders = jnp.where(self._links, count + added + self._senders, rows.owner)
        senders = jnp.where(from_patch, count * (rows.offset + 1) + rows.owner, senders)
        slots = rows.owner, senders, self._links | from_patch, self._loops

        # A patch's row is just its loop. The unused slots stay with the last anchor, masked.
        ids, true = count + np.arange(added, dtype=np.int32), np.ones(added, bool)
        indptr = jnp.append(rows.indptr[:-1], len(senders) + np.arange(added + 1, dtype=np.int32))
        extended = [jnp.append(*pair) for pair in zip(slots, (ids, ids, ~true, true), strict=True)]
        receivers, senders, links, loops = extended
        return (
            make_block(rows.indptr, *slots, degree),
            make_block(indptr, receivers, senders, links, loops, degree),
        )
