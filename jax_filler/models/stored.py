"""A table of some other system's outputs, as a model."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jax_filler import core
from jax_filler.core import Hook, Layer, Params
from jax_filler.core.corrections import STORED, check_only_weights, is_stored
from jax_filler.core.staleness import check_not_stale
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.heads import head_named


@dataclasses.dataclass(frozen=True)
class StoredOutputs:
    """What `adapters.from_outputs` returns. A node that the table knows keeps its row.

    Any other gets the mean prediction of its known neighbours, or without any, the table's.

    Attributes:
        task: what the outputs are for.
        num_classes: the table's width.
        gives_probabilities: whether `apply` gives those, as the table has them, and not logits.
        has_probabilities: whether the table has them.
    """

    task: str
    num_classes: int
    has_probabilities: bool = False
    gives_probabilities: bool = False
    uses_weights = False

    def in_logits(self) -> Self:
        return dataclasses.replace(self, gives_probabilities=False)

    def layers(self, params: Params, key: jax.Array | None = None) -> Sequence[Layer]:
        check_only_weights(params)
        head = head_named(self.task)

        def aggregate(graph: Graph, h: Features) -> jax.Array:
            is_known, outputs = is_stored(params, graph), self._rows(params, graph)
            if self.has_probabilities:
                outputs = head.unlink(head.as_predictions(outputs), self.num_classes)
            predictions = jnp.where(is_known[:, None], head.link(outputs), 0)
            links = graph.link_weights(weighted=False)
            count = graph.propagate(links, is_known[:, None].astype(jnp.float32))
            mean = graph.propagate(links, predictions) / jnp.maximum(count, 1)
            mean = jnp.where(count > 0, mean, params[STORED]["mean"])
            guessed = head.unlink(mean, self.num_classes)
            return jnp.where(graph.own(is_known)[:, None], graph.own(outputs), guessed)

        # It has no hidden layer whose sum a correction could restore.
        return [Layer("neighbours", aggregate, lambda z, h: z, reads_graph=False)]

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        return core.run_layers(self.layers(core.base_weights(params)), graph, hook)

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        """`[nodes, width]`, in the table's own form. Nodes past its end are new."""
        check_not_stale(params)
        graph = prepare(graph)
        return graph.collect(_apply(self, core.as_arrays(params), graph.parts))

    def _rows(self, params: Params, graph: Graph) -> jax.Array:
        if STORED not in params or params[STORED]["outputs"].shape[1:] != (self.num_classes,):
            raise InputError("These are not the params that `from_outputs` gave with this model.")
        return jnp.take(params[STORED]["outputs"], graph.numbers, axis=0, mode="clip")


@jax.jit(static_argnums=0, inline=True)
def _apply(model: StoredOutputs, params: Params, graph: Graph) -> jax.Array:
    outputs = core.corrected(model, params, graph)
    if not model.gives_probabilities:
        return outputs
    probabilities = head_named(model.task).link(outputs)[:, -model.num_classes :]
    is_known, rows = graph.own(is_stored(params, graph)), graph.own(model._rows(params, graph))
    return jnp.where(is_known[:, None], rows, probabilities)
