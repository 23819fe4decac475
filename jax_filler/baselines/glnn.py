"""GLNN, which distils a trained GNN into an MLP that reads only a node's own features."""

import dataclasses
from typing import Unpack

import jax
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, corrected
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike, Split, sees_only_the_past
from jax_filler.models import MLP
from jax_filler.params.layout import TASK, UNITS
from jax_filler.training import History, LoopOptions, Metrics, TrainingData
from jax_filler.training.supervised import BASE_OPTIONS, ModelObjective


@sees_only_the_past
def train_glnn(
    model: Model,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    student: MLP,
    key: jax.Array,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains the MLP `student` on the predictions of `model`, as in GLNN (Zhang et al., 2022).

    The loss is the task's divergence between the two, averaged over all nodes. For classes that is
    `KL(model || student)`. The labels serve only for early stopping. `params` are the trained
    weights of `model`, and the other arguments are those of `train`. It returns the student's
    params and the history.

    Example:
        >>> problem, mlp = (graph, data.labels, data.split), jf.models.MLP((16,), 6)
        >>> distilled, _ = jf.baselines.train_glnn(
        ...     model, params, *problem, student=mlp, key=key, max_epochs=2
        ... )
        >>> mlp.apply(distilled, graph).shape
        (2000, 6)
    """
    if not isinstance(student, MLP):
        raise InputError(f"student must be a jax_filler.models.MLP, not {type(student).__name__}.")
    return _Distil(student, model).fit(params, graph, labels, split, key, BASE_OPTIONS | options)


@dataclasses.dataclass(frozen=True)
class _Distil(ModelObjective):
    """GLNN's objective. Its `model` is the student, and `data.params` belong to the `teacher`."""

    name = "glnn"

    teacher: Model

    def init(self, data: TrainingData, key: jax.Array) -> Params:
        return self.model.init(key, data.graph)["params"]

    def merge(self, weights: Params, params: Params | None) -> Params:
        """Returns the student's params, which take over the teacher's task and target units."""
        return {"params": weights} | {k: v for k, v in (params or {}).items() if k in (UNITS, TASK)}

    def loss(
        self, weights: Params, data: TrainingData, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        target = self.teacher.apply(data.params, data.graph)
        if target.shape[1] != self.model.num_classes:
            raise InputError(
                f"The student has {self.model.num_classes} classes, but the model has "
                f"{target.shape[1]}."
            )
        logits = corrected(self.model, self.merge(weights, data.params), data.graph, key)
        return self.head.divergence(target, logits, data.graph.node_mask, data.statistics), {}
