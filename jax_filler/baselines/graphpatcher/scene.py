"""A model's output at some anchor nodes, with patches attached to them.

A patch has one edge, into its anchor, so only the anchor's own row of each layer is computed anew.
Its neighbours' inputs to every layer are looked up in a `Scene`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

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
        inputs = [graph.nodes]
        for layer in layers[:-1]:
            inputs.append(layer.update(layer.aggregate(graph, inputs[-1]), inputs[-1]))
        return cls(graph, layers, [Rows(h) for h in inputs], graph.index.nnz)

    def output(self, anchors: jax.Array, patches: Sequence[jax.Array] = ()) -> jax.Array:
        """`[anchors, width]`, each anchor on its own, with its row of each of the `patches`."""
        own = [self.inputs[0].take(anchors), *map(Rows, patches)]
        with_patches, anchors_only = self._stars(anchors, len(patches))
        for position, layer in enumerate(self.layers):
            h = stack([*own, self.inputs[position]], features=position == 0)
            star = anchors_only if position == len(self.layers) - 1 else with_patches
            own = [Rows(layer.update(layer.aggregate(star, h), h))]
        return own[0].values()

    def _stars(self, anchors: jax.Array, patches: int) -> tuple[Graph, Graph]:
        """Blocks whose senders are the anchors, their patches, and then the scene's nodes.

        The first computes the anchors and the patches, the second the anchors alone.
        """
        graph, count = self.graph, len(anchors)
        added = patches * count
        first = graph.index.indptr[anchors]
        lengths = graph.index.indptr[anchors + 1] - first + patches
        degree = jnp.concatenate(
            [graph.degree[anchors] + patches, jnp.zeros(added), graph.own(graph.degree)]
        )

        def star(patch_rows: int) -> Graph:
            # An anchor's row has its patches, then its own slots. A patch's row is just its loop.
            rows = lay_out(
                jnp.pad(lengths, (0, patch_rows), constant_values=1),
                self.anchor_slots + added + patch_rows,
            )
            of_anchor = rows.owner < count
            from_patch = of_anchor & (rows.offset < patches)
            slots = first[jnp.minimum(rows.owner, count - 1)] + rows.offset - patches
            slots = jnp.clip(slots, 0, graph.index.nnz - 1)
            loops = ~from_patch & (~of_anchor | graph.loops[slots])
            links = from_patch | (of_anchor & graph.links[slots])
            senders = jnp.where(links, count + added + graph.index.cols[slots], rows.owner)
            senders = jnp.where(from_patch, count * (rows.offset + 1) + rows.owner, senders)
            return make_block(rows, senders, links, loops, degree)

        anchors_only = star(0)
        return star(added) if added else anchors_only, anchors_only
