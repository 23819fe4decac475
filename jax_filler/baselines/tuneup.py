"""TUNEUP, which trains a model for a second stage, on its own predictions and fewer edges."""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, corrected
from jax_filler.errors import check_rate
from jax_filler.graph import GraphLike, Split, sees_only_the_past, thin_edges
from jax_filler.heads.classes import for_classes
from jax_filler.ops.bits import named_key
from jax_filler.training import History, LoopOptions, Metrics, TrainingData
from jax_filler.training.supervised import BASE_OPTIONS, ModelObjective


@sees_only_the_past
def train_tuneup(
    model: Model,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    rate: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Continues to train `params` with TUNEUP (Hu et al., 2022).

    The model as it is given predicts a pseudo-label for every node that has an edge and is not a
    training node. All weights are then trained on these and the true training labels, with DropEdge
    at `rate` and the model's own dropout. The other arguments, the options and the results are
    those of `train`.

    Example:
        >>> problem = graph, data.labels, data.split
        >>> tuned, _ = jf.baselines.train_tuneup(model, params, *problem, key=key, max_epochs=2)
    """
    check_rate("rate", rate)
    return _TuneUp(model, rate).fit(params, graph, labels, split, key, BASE_OPTIONS | options)


@dataclasses.dataclass(frozen=True)
class _TuneUp(ModelObjective):
    """TUNEUP's objective. `data.params` are the first stage's, which give the pseudo-labels."""

    name = "tuneup"

    rate: float

    def loss(
        self, weights: Params, data: TrainingData, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        head = for_classes(self.head, "TUNEUP")
        graph, params = data.graph, self.merge(weights, data.params)
        # The pseudo-labels do not depend on `weights`, so the loop computes them outside its body.
        predicted = head.decide(self.model.apply(data.params, graph))
        labels = jnp.where(data.train, data.labels, predicted)
        labelled = data.train | (graph.node_mask & (graph.degree > 0))

        thinned = thin_edges(graph, self.rate, named_key(key, "edges"))
        logits = corrected(self.model, params, thinned, key)
        return head.loss(logits, labels, labelled, data.statistics), {}
