"""GraphPatcher's generator of patches, together with the frozen model that it serves.

The generator is a two-layer GCN, the encoder, followed by a three-layer MLP, the decoder. It reads
an anchor's neighbourhood with the patches so far, and gives the features of the next patch.
"""

import dataclasses
from collections.abc import Sequence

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
    """A frozen model that predicts each node with generated neighbours attached to that node.

    `fit_graphpatcher` returns it. Its params are
    `{"frozen": ..., "generator": ..., "patches": ...}`, where `patches` is the number of patches
    that each node gets, as a float.

    Attributes:
        frozen: the trained model, whose weights do not change.
        width: the width of the generator's hidden layers.
        max_patches: the largest number of patches that a node may get.
    """

    frozen: LayeredModel
    width: int
    max_patches: int

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        """Returns the logits `[nodes, classes]`, with the chosen number of patches at each node."""
        graph = prepare(graph)
        logits = self.logits_by_count(params, graph, jnp.arange(graph.num_nodes))
        return logits[jnp.asarray(params["patches"]).astype(jnp.int32) - 1]

    def logits_by_count(self, params: Params, graph: Graph, anchors: jax.Array) -> jax.Array:
        """Returns the logits `[max_patches, anchors, classes]` with one patch, two, and so on."""
        frozen, encoder = self.activations(params, graph)

        def patch(anchors: jax.Array) -> jax.Array:
            return self.patch(params["generator"], frozen, encoder, anchors, self.max_patches)

        if len(anchors) <= _CHUNK:
            return patch(anchors)
        # The padding anchors come last, so if a chunk runs out of slots, only they lose any.
        chunks = jnp.pad(anchors, (0, -len(anchors) % _CHUNK)).reshape(-1, _CHUNK)
        logits = lax.map(patch, chunks).swapaxes(0, 1)
        return lax.collapse(logits, 1, 3)[:, : len(anchors)]

    def activations(self, params: Params, graph: Graph) -> tuple[Activations, Activations]:
        """Runs the frozen model and the encoder on the whole graph, and returns both records."""
        encoder = self._encoder.layers({"params": params["generator"]["encoder"]})
        frozen = self.frozen.layers(params["frozen"])
        return Activations.of_whole(graph, frozen), Activations.of_whole(graph, encoder)

    def patch(
        self,
        generator: Params,
        frozen: Activations,
        encoder: Activations,
        anchors: jax.Array,
        count: int,
    ) -> jax.Array:
        """Adds `count` patches in turn, and returns the logits `[count, anchors, classes]`.

        The gradient of the logits after a patch flows through that patch only, not through the
        earlier ones.
        """
        predicted, encoded = Anchors(frozen, anchors, count), Anchors(encoder, anchors, count)
        earlier: list[jax.Array] = []
        logits = []
        for _ in range(count):
            patch = self.generate(generator, encoded, earlier)
            logits.append(predicted.output([*earlier, patch]))
            earlier.append(lax.stop_gradient(patch))
        return jnp.stack(logits)

    def generate(
        self, generator: Params, encoded: Anchors, earlier: Sequence[jax.Array]
    ) -> jax.Array:
        """Returns the next patch of each anchor, `[anchors, features]`.

        It is an MLP of the anchor's features and of the encoder's output with the `earlier`
        patches.
        """
        h = jax.nn.relu(encoded.output(earlier))
        first, *others = generator["decoder"]
        h = h @ first["kernel"] + encoded.features @ first["feature_kernel"] + first["bias"]
        for layer in others:
            h = jax.nn.relu(h) @ layer["kernel"] + layer["bias"]
        return h

    def init_generator(self, key: jax.Array, graph: Graph) -> Params:
        """Returns fresh weights for the encoder and the decoder."""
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
