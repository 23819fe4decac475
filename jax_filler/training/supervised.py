"""Training a model on its labels."""

import dataclasses
from typing import Any, ClassVar, Literal, Unpack

import jax
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, corrected
from jax_filler.errors import InputError, check_rate
from jax_filler.graph import GraphLike, Split, thin_edges
from jax_filler.ops.bits import as_key
from jax_filler.training.driver import History, LoopOptions, optimise
from jax_filler.training.loop import Metrics, Objective
from jax_filler.training.losses import accuracy, cross_entropy, kl_divergence
from jax_filler.training.task import Task, make_task


@dataclasses.dataclass(frozen=True)
class ModelObjective(Objective):
    """An objective whose weights are a part of a model's params: by default, the base weights.

    Setting `batches_over` says that `loss` also runs on a task whose graph is a `Sample`, and over
    which nodes an epoch's batches go. Such a loss takes its means with `training.losses`.
    """

    batches_over: ClassVar[Literal["train", "all"] | None] = None

    model: Any
    track_robustness: float | None = dataclasses.field(default=None, kw_only=True)

    def init(self, task: Task, key: jax.Array) -> Any:
        return (self.model.init(key, task.graph) if task.params is None else task.params)["params"]

    def merge(self, weights: Any, params: Params | None) -> Params:
        """The model's whole params."""
        return {**(params or {}), "params": weights}

    def validate(self, weights: Any, task: Task) -> Metrics:
        params = self.merge(weights, task.params)
        logits = self.model.apply(params, task.graph)
        metrics = {
            "validation_loss": cross_entropy(logits, task.labels, task.validation),
            "validation_accuracy": accuracy(logits, task.labels, task.validation),
        }
        if self.track_robustness is not None:
            # The same edges in every epoch, so that the curve shows the model's change alone.
            thinned = thin_edges(task.graph, self.track_robustness, jax.random.key(0))
            metrics["validation_robustness"] = kl_divergence(
                logits, self.model.apply(params, thinned), task.validation
            )
        return metrics

    def fit(
        self,
        params: Params | None,
        graph: GraphLike | list[GraphLike],
        labels: ArrayLike,
        split: Split,
        key: jax.Array,
        options: LoopOptions,
    ) -> tuple[Params, History]:
        """Checks the input, trains, and returns the whole params with the history."""
        task = make_task(graph, labels, split, as_key(key).shape, params)
        classes = getattr(self.model, "num_classes", None)
        if classes is not None and task.labels.max() >= classes:
            raise InputError(
                f"labels has the class {task.labels.max()}, but the model has {classes} classes, "
                "numbered from 0."
            )
        loop_options: dict[str, Any] = dict(options)
        if (rate := loop_options.pop("track_robustness", None)) is not None:
            check_rate("track_robustness", rate)
        objective = dataclasses.replace(self, track_robustness=rate)
        weights, history = optimise(objective, task, key, **loop_options)
        return self.merge(weights, params), history


@dataclasses.dataclass(frozen=True)
class Supervised(ModelObjective):
    """Cross-entropy on the training nodes, with the model's own dropout."""

    batches_over = "train"

    def loss(self, weights: Any, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        params = self.merge(weights, task.params)
        logits = corrected(self.model, params, task.graph, key)
        return cross_entropy(logits, task.labels, task.train), {}


BASE_OPTIONS = LoopOptions(learning_rate=0.01, weight_decay=1e-3, max_epochs=1000, patience=100)


def train(
    model: Model,
    graph: GraphLike | list[GraphLike],
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    params: Params | None = None,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a node classifier, and returns the params with the best validation accuracy.

    Args:
        model: for example `jax_filler.models.GCN`.
        graph: a `jraph.GraphsTuple` or a prepared `Graph`. With a batch of keys, also a list with
            a graph for each, all made from one by `drop_edges` or `without_nodes`.
        labels: `[nodes]`, integer classes. Those of test nodes are never read.
        split: boolean masks `[nodes]`, or `[seeds, nodes]`.
        key: for the initial weights and dropout. A batch of keys trains a model for each, and
            the results get a leading seed axis.
        params: weights to go on from, in place of fresh ones.
        **options: see `LoopOptions`. By default Adam at rate 0.01 with decay 0.001, for at most
            1,000 epochs, with a patience of 100.

    Raises:
        InputError: for a bad graph, labels, split or option.
        FitError: if the loss stops being finite.
    """
    if params is None and not hasattr(model, "init"):
        raise InputError("This model cannot make its own weights. Pass them as `params`.")
    return Supervised(model).fit(params, graph, labels, split, key, BASE_OPTIONS | options)
