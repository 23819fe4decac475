"""The generator of patches, and the frozen model that it serves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.baselines.graphpatcher.anchors import Activations, Anchors
from jax_filler.core import LayeredModel, Params
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.models import GCN

# Every anchor has dense patches, so a large graph is patched this many nodes at a time.
_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class PatchedModel:
    """A frozen model whose every prediction is made with patches attached to the node.

    Its params are `{"frozen": ..., "generator": ..., "patches": their number, as a float}`.
    """

    frozen: LayeredModel
    width: int
    max_patches: int

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        """Logits `[nodes, classes]`."""
        graph = prepare(graph)
        logits = self.logits_by_count(params, graph, jnp.arange(graph.num_nodes))
        return logits[jnp.asarray(params["patches"]).astype(jnp.int32) - 1]

    def logits_by_count(self, params: Params, graph: Graph, anchors: jax.Array) -> jax.Array:
        """`[max_patches, anchors, classes]`: with one patch, with two, and so on."""
        frozen, encoder = self.activations(params, graph)

        def patch(anchors: jax.Array) -> jax.Array:
            return self.patch(params["generator"], frozen, encoder, anchors, self.max_patches)

        if len(anchors) <= _CHUNK:
            return patch(anchors)
        # The spare entries come last, so their slots can only crowd out each other.
        chunks = jnp.pad(anchors, (0, -len(anchors) % _CHUNK)).reshape(-1, _CHUNK)
        logits = lax.map(patch, chunks).swapaxes(0, 1)
        return lax.collapse(logits, 1, 3)[:, : len(anchors)]

    def activations(self, params: Params, graph: Graph) -> tuple[Activations, Activations]:
        """Of the frozen model and of the generator's encoder, on the whole graph."""
        encoder = self._encoder.layers({"params": params["generator"]["encoder"]})
        frozen = self.frozen.layers(params["frozen"])
        return Activations.of_whole(graph, frozen), Activations.of_whole(graph, encoder)

    def patch(
        self,
        generator: Any,
        frozen: Activations,
        encoder: Activations,
        anchors: jax.Array,
        count: int,
    ) -> jax.Array:
        """`[count, anchors, classes]`: the logits after each patch. Earlier ones are detached."""
        predicted, encoded = Anchors(frozen, anchors, count), Anchors(encoder, anchors, count)
        earlier: list[jax.Array] = []
        logits = []
        for _ in range(count):
            patch = self.generate(generator, encoded, earlier)
            logits.append(predicted.output([*earlier, patch]))
            earlier.append(lax.stop_gradient(patch))
        return jnp.stack(logits)

    def generate(self, generator: Any, encoded: Anchors, earlier: Sequence[jax.Array]) -> jax.Array:
        """`[anchors, features]`: an MLP of the encoder's output and the anchor's features."""
        h = jax.nn.relu(encoded.output(earlier))
        first, *others = generator["decoder"]
        h = h @ first["kernel"] + encoded.features @ first["feature_kernel"] + first["bias"]
        for layer in others:
            h = jax.nn.relu(h) @ layer["kernel"] + layer["bias"]
        return h

    def init_generator(self, key: jax.Array, graph: Graph) -> dict[str, Any]:
        width, features = self.width, graph.nodes.shape[1]
        keys = iter(jax.random.split(key, 8))

        def linear(fan_in: int, **shapes: tuple[int, ...]) -> dict[str, jax.Array]:
            bound = fan_in**-0.5  # as in PyTorch
            return {
                name: jax.random.uniform(next(keys), shape, jnp.float32, -bound, bound)
                for name, shape in shapes.items()
            }

        square = {"kernel": (width, width), "bias": (width,)}
        return {
            "encoder": self._encoder.init(next(keys), graph)["params"],
            "decoder": [
                linear(width + features, **square, feature_kernel=(features, width)),
                linear(width, **square),
                linear(width, kernel=(width, features), bias=(features,)),
            ],
        }

    @property
    def _encoder(self) -> GCN:
        return GCN(hidden=(self.width,), num_classes=self.width, normalisation="mean")
