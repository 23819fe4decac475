"""GLNN: an MLP distilled from a GNN."""

import dataclasses
from typing import Any, Unpack

import jax
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, corrected
from jax_filler.core.corrections import TASK, UNITS
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike, Split, sees_only_the_past
from jax_filler.models import MLP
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
    """Fits `student` to the predictions of `model` (Zhang et al., 2022), and returns its params.

    The loss is the mean over all nodes of the task's divergence, for classes
    `KL(model || student)`. Labels serve only to stop. The other arguments are `train`'s.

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
    """`model` is the student, and the data's params are the teacher's."""

    name = "glnn"

    teacher: Model

    def init(self, data: TrainingData, key: jax.Array) -> Any:
        return self.model.init(key, data.graph)["params"]

    def merge(self, weights: Any, params: Params | None) -> Params:
        return {"params": weights} | {k: v for k, v in (params or {}).items() if k in (UNITS, TASK)}

    def loss(self, weights: Any, data: TrainingData, key: jax.Array) -> tuple[jax.Array, Metrics]:
        target = self.teacher.apply(data.params, data.graph)
        if target.shape[1] != self.model.num_classes:
            raise InputError(
                f"The student has {self.model.num_classes} classes, but the model has "
                f"{target.shape[1]}."
            )
        logits = corrected(self.model, self.merge(weights, data.params), data.graph, key)
        return self.head.divergence(target, logits, data.graph.node_mask, data.statistics), {}
