"""`train`, and `ModelObjective`, the base of every method that trains some of a model's params.

`ModelObjective.fit` takes a user's arguments to the loop: it checks them, chooses the task's head,
builds the `TrainingData`, and puts the trained weights back among the params.
"""

import dataclasses
from typing import Any, ClassVar, Literal, Unpack

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, corrected, output_count, output_width, predicts_graphs
from jax_filler.errors import InputError, check_not_traced
from jax_filler.graph import GraphLike, Split, StreamLike, prepare, sees_only_the_past, thin_edges
from jax_filler.graph.stream import Stream, check_no_labels, is_stream
from jax_filler.heads import DEFAULT_HEAD, Head, TaskOptions, choose_head, task_of, with_task
from jax_filler.ops.bits import as_key
from jax_filler.params import schema_of, with_schema
from jax_filler.params.layout import SKETCH, WEIGHTED
from jax_filler.params.staleness import check_not_stale
from jax_filler.training.data import TrainingData, make_training_data
from jax_filler.training.driver import optimise
from jax_filler.training.history import History
from jax_filler.training.loop import Metrics, Objective
from jax_filler.training.options import LoopOptions, check_options
from jax_filler.training.seeds import for_each_seed


@dataclasses.dataclass(frozen=True)
class ModelObjective(Objective[TrainingData]):
    """An objective whose weights are a part of a model's params: by default, the base weights.

    Attributes:
        batches_over: the nodes that an epoch's batches cover, if `loss` also runs on data whose
            graph is a `Sample`. Such a loss must take its means through the head.
        prefers_loss: whether to stop on the validation loss, unless the caller names a metric.
        pure_function: what the error for a call under `jit` recommends instead.
        model: the model that is trained.
        track_robustness: as in `LoopOptions`.
        head: the task's head, which `fit` chooses.
        has_named_metric: whether the caller named the head's metric.
    """

    batches_over: ClassVar[Literal["train", "all"] | None] = None
    prefers_loss: ClassVar[bool] = False
    pure_function: ClassVar[str] = "`model.apply` in a loss of your own"

    model: Any
    _: dataclasses.KW_ONLY
    track_robustness: float | None = None
    head: Head = dataclasses.field(default=DEFAULT_HEAD, repr=False)
    has_named_metric: bool = dataclasses.field(default=False, repr=False)

    @property
    def stop_on(self) -> str:  # type: ignore[override]
        on_loss = self.prefers_loss and not self.has_named_metric
        return "validation_loss" if on_loss else self.head.metric.key

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.stop_on != "validation_loss" and self.head.metric.higher_is_better

    def init(self, data: TrainingData, key: jax.Array) -> optax.Params:
        is_given = "params" in (data.params or {})
        return (data.params if is_given else self.model.init(key, data.graph))["params"]

    def merge(self, weights: optax.Params, params: Params) -> Params:
        """Returns the model's whole params: the trained `weights`, and the rest of `params`."""
        return {**(params or {}), "params": weights}

    def validate(self, weights: optax.Params, data: TrainingData) -> Metrics:
        head, params = self.head, self.merge(weights, data.params)
        outputs = self.model.apply(params, data.graph)
        picked = head.pick_traced(outputs, data.labels, data.validation_rows)
        metrics = {"validation_loss": head.loss(*picked, data.statistics)}
        metrics[head.metric.key] = head.score(*picked)
        if self.track_robustness is not None:
            # The same edges in every epoch, so that the curve shows the model's change alone.
            thinned = thin_edges(data.graph, self.track_robustness, jax.random.key(0))
            nodes = data.validation if head.is_by_node else data.graph.node_mask
            shifted = self.model.apply(params, thinned)
            metrics["validation_robustness"] = head.divergence(
                outputs, shifted, nodes, data.statistics
            )
        return metrics

    def fit(
        self,
        params: Params | None,
        graph: GraphLike | StreamLike,
        labels: ArrayLike | None,
        split: Split | None,
        key: jax.Array,
        options: LoopOptions,
    ) -> tuple[Params, History]:
        """Checks the input, trains, and returns the whole params with the history."""
        check_not_traced("Training", self.pure_function, params, graph, labels, split, key)
        check_options(options)
        if params is not None:  # the sketch is made anew, and is no part of a checkpoint's run
            check_not_stale(params)
            params = {name: value for name, value in params.items() if name != SKETCH}
        rest: dict[str, Any] = dict(options)
        chosen = {name: rest.pop(name, None) for name in TaskOptions.__annotations__}
        if labels is None or split is None:
            rest["batching"] = stream = _checked_stream(self.model, graph, labels, split, options)
            graph, labels, split = stream.sample()
            if labels is None or split is None:
                raise InputError("To train, each batch of a stream must be (graph, labels, split).")
        graphs = list(map(prepare, graph)) if isinstance(graph, list) and graph else prepare(graph)
        first = graphs[0] if isinstance(graphs, list) else graphs
        width = output_width(self.model, params, first, as_key(key).ndim)
        chosen["task"] = task_of(params, chosen["task"])
        count, is_by_graph = output_count(self.model, first), predicts_graphs(self.model)
        if is_by_graph and np.shape(labels)[:1] != (count,):
            raise InputError(
                f"This model predicts for whole graphs, so labels needs a row for each of the "
                f"{count} graphs, but has the shape {np.shape(labels)}."
            )
        head, labels = choose_head(labels, count, width, split=split, **chosen)
        head = dataclasses.replace(head, is_by_graph=is_by_graph)
        if not head.is_by_node and (is_by_graph or isinstance(rest.get("batching"), Stream)):
            raise InputError(f"The task {head.name!r} needs one graph, and outputs for its nodes.")
        data = make_training_data(graphs, labels, split, as_key(key).shape, params, head, width)
        if params is None:
            params = head.units(data.statistics) | ({WEIGHTED: {}} if first.is_weighted else {})
        params = with_task(params, head.name)
        data = data._replace(params=params)
        objective = dataclasses.replace(
            self,
            track_robustness=rest.pop("track_robustness", None),
            head=head,
            has_named_metric=chosen["metric"] is not None,
        )
        weights, history = optimise(objective, data, key, **rest)
        trained = with_schema(self.merge(weights, data.params), first.schema or schema_of(params))
        if trained.get("corrections"):
            trained, _ = for_each_seed(lambda one, *_: (one, None), trained, as_key(key))
        return trained, dataclasses.replace(history, task=head.name)


def _checked_stream(
    model: Model,
    source: GraphLike | StreamLike,
    labels: object,
    split: object,
    options: LoopOptions,
) -> Stream:
    """Returns the stream of a call that lacks labels or a split, or raises if it has none."""
    if not is_stream(source):
        raise InputError("Training on one graph needs `labels` and a `split`.")
    check_no_labels(labels, split)
    if options.get("batching") is not None or options.get("devices") is not None:
        raise InputError(
            "A stream brings its own batches, for one device. Drop `batching` and `devices`."
        )
    stream = Stream(source, predicts_graphs(model))  # type: ignore[arg-type]
    stream.check_repeatable("Training")
    return stream


@dataclasses.dataclass(frozen=True)
class Supervised(ModelObjective):
    """The objective of `train`: the task's loss on the training rows, under dropout."""

    name = "train"
    batches_over = "train"

    def loss(
        self, weights: optax.Params, data: TrainingData, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        outputs = corrected(self.model, self.merge(weights, data.params), data.graph, key)
        return self.head.training_loss(outputs, data, key), {}


BASE_OPTIONS = LoopOptions(learning_rate=0.01, weight_decay=1e-3, max_epochs=1000, patience=100)


@sees_only_the_past
def train(
    model: Model,
    graph: GraphLike | StreamLike,
    labels: ArrayLike | None = None,
    split: Split | None = None,
    *,
    key: jax.Array,
    params: Params | None = None,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a model, and returns the params with the best validation score.

    Args:
        model: for example `jax_filler.models.GCN`.
        graph: a `jraph.GraphsTuple` or a prepared `Graph`. With a batch of keys, also a list with
            a graph for each, all made from one by `drop_edges` or `without_nodes`. Without `labels`
            and `split`, it is a stream: an iterable of `(graph, labels, split)`, or a function that
            returns one. An epoch then takes a step on each, and validates on a bounded sample.
        labels: `[nodes]` classes or values, `[nodes, k]` flags or values, or for `task="link"`
            pairs of nodes. Unknown ones are left out. Those of test nodes are never trained on.
            A model that predicts for whole graphs takes a row for each graph.
        split: boolean masks over the labels' rows, `[rows]` or `[seeds, rows]`.
        key: for the initial weights and dropout. A batch of keys trains a model for each, and
            the results get a leading seed axis.
        params: weights to go on from, in place of fresh ones.
        **options: see `TaskOptions` and `LoopOptions`. By default Adam at rate 0.01 with decay
            0.001, for at most 1,000 epochs, with a patience of 100.

    Raises:
        InputError: for a bad graph, labels, split or option.
        FitError: if the loss stops being finite.

    Example:
        >>> params, history = jf.train(model, graph, data.labels, data.split, key=key, max_epochs=5)
        >>> history.task
        'multiclass'
    """
    if params is None and not hasattr(model, "init"):
        raise InputError("This model cannot make its own weights. Pass them as `params`.")
    return Supervised(model).fit(params, graph, labels, split, key, BASE_OPTIONS | options)
