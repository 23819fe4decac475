"""Trains an Aggregation Buffer, either on a frozen model or together with a fresh one.

Each variant is an objective for the loop in `jax_filler.training`, built on `loss.controlled_loss`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Unpack

import jax
import optax
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, before_fit, with_correction
from jax_filler.core.kinds.buffer import Buffer
from jax_filler.errors import InputError, check_choice
from jax_filler.graph import GraphLike, Split, StreamLike, sees_only_the_past
from jax_filler.methods.buffer import authors
from jax_filler.methods.buffer.loss import Passes, controlled_loss
from jax_filler.methods.buffer.transform import BufferTransform, buffer, with_zero_buffer
from jax_filler.models import GAT, GNN
from jax_filler.training import History, LoopOptions, Metrics, TrainingData
from jax_filler.training.supervised import BASE_OPTIONS, ModelObjective

_Bias = Callable[[jax.Array], jax.Array]

BUFFER_OPTIONS = LoopOptions(learning_rate=0.01, weight_decay=0.0, max_epochs=10_000, patience=100)


@sees_only_the_past
def fit_buffer(
    model: Model,
    params: Params,
    graph: GraphLike | StreamLike,
    labels: ArrayLike | None = None,
    split: Split | None = None,
    *,
    key: jax.Array,
    edge_rate: float = 0.5,
    dropout: float = 0.5,
    balance: float = 0.5,
    recipe: str | None = None,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains an Aggregation Buffer (Lee et al., 2025) on a frozen model.

        z_l = AGG(H_l, A) + (D + I)^-1 ([H_0, ..., H_l] W_l + b_l)

    `H_l` is the input of layer `l`, and `D` holds the degrees. `W` and `b` start at zero and
    minimise the loss of `buffer`. The labels serve only for early stopping, which watches the
    validation loss unless a `metric` is named. An earlier buffer is replaced; other corrections
    count as part of the model.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the buffer beside them.
        graph: the training graph or a stream, as for `train`.
        labels: the labels, in any form that `train` takes.
        split: the masks of the training and validation rows, as for `train`.
        key: one key, or a batch of them for `params` with a leading seed axis.
        edge_rate: the share of edges that DropEdge removes in each step.
        dropout: the dropout rate on hidden activations while the buffer trains.
        balance: the weight `λ` of the robustness term.
        recipe: `"authors"` trains a built-in model's buffer as their code does. DropEdge then drops
            each direction on its own and doubles the loops that it keeps, GAT keeps its dropouts,
            and LayerNorm's weights train too, and so come back changed.
        **options: see `LoopOptions`. By default Adam at rate 0.01 without decay, for at most 10,000
            epochs, with a patience of 100.

    Returns:
        The params, and a history that also has the terms `bias` and `robustness`.

    Example:
        >>> problem = graph, data.labels, data.split
        >>> buffered, history = jf.fit_buffer(model, params, *problem, key=key, max_epochs=5)
    """
    if recipe is not None:
        check_choice("recipe", recipe, ("authors",))
        if not isinstance(model, GNN) or options.get("batching") is not None:
            raise InputError("The authors' recipe needs a built-in model and the whole graph.")
    objective = (_AuthorsBuffer if recipe else _Buffer)(model, edge_rate, dropout, balance)
    params = before_fit(params, Buffer.name)
    return objective.fit(params, graph, labels, split, key, BUFFER_OPTIONS | options)


@sees_only_the_past
def train_with_buffer(
    model: Model,
    graph: GraphLike | StreamLike,
    labels: ArrayLike | None = None,
    split: Split | None = None,
    *,
    key: jax.Array,
    edge_rate: float = 0.5,
    dropout: float = 0.5,
    balance: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a fresh model and its Aggregation Buffer together.

    There is no frozen model to stay close to, so the task's loss on the labels replaces the `bias`
    term of `buffer_loss`. The arguments mean the same as in `fit_buffer`. The options have the
    defaults of `train`, and early stopping watches the validation metric, as it does there.

    Example:
        >>> problem = graph, data.labels, data.split
        >>> buffered, history = jf.train_with_buffer(model, *problem, key=key, max_epochs=5)
    """
    objective = _JointBuffer(model, edge_rate, dropout, balance)
    return objective.fit(None, graph, labels, split, key, BASE_OPTIONS | options)


@dataclasses.dataclass(frozen=True)
class _Buffer(ModelObjective):
    """The objective of `fit_buffer`. Its weights are the buffer's arrays, and nothing else."""

    name = "buffer"
    batches_over = "all"
    prefers_loss = True
    pure_function = "`buffer_loss` or `buffer`"

    edge_rate: float
    dropout: float
    balance: float

    def __post_init__(self) -> None:
        _ = self.transform  # which checks the rates

    @property
    def transform(self) -> BufferTransform:
        return buffer(
            self.model, edge_rate=self.edge_rate, dropout=self.dropout, balance=self.balance
        )

    def init(self, data: TrainingData, key: jax.Array) -> optax.Params:
        return self.transform.init(data.params, data.graph)

    def merge(self, weights: optax.Params, params: Params) -> Params:
        return with_correction(params, Buffer.name, weights)

    def loss(
        self, weights: optax.Params, data: TrainingData, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        params, rates = self.merge(weights, data.params), self.transform.rates
        train, divergence = self.training_rows(data), self.divergence(data)
        variant = self.bias_of(data, key), self.passes()
        return controlled_loss(
            self.model, params, data.graph, train, key, divergence, rates, *variant
        )

    def training_rows(self, data: TrainingData) -> jax.Array:
        """Returns the mask of the outputs that the bias term covers. For links, that is all."""
        return data.train if self.head.is_by_node else data.graph.node_mask

    def divergence(self, data: TrainingData) -> Callable[..., jax.Array]:
        """Returns the task's divergence, in the units of the training labels."""
        return functools.partial(self.head.divergence, statistics=data.statistics)

    def bias_of(self, data: TrainingData, key: jax.Array) -> _Bias | None:
        """Returns the function of the outputs that replaces the bias term, if a variant has one."""
        return None

    def passes(self) -> Passes:
        return Passes()


class _AuthorsBuffer(_Buffer):
    """The objective for `recipe="authors"`, whose weights are the buffer's and LayerNorm's."""

    name = "buffer by its authors' recipe"

    def init(self, data: TrainingData, key: jax.Array) -> optax.Params:
        return {"buffer": super().init(data, key), "norms": authors.layer_norms(data.params)}

    def merge(self, weights: optax.Params, params: Params) -> Params:
        return super().merge(weights["buffer"], authors.with_layer_norms(params, weights["norms"]))

    def bias_of(self, data: TrainingData, key: jax.Array) -> _Bias:
        frozen = self.model.apply(data.params, data.graph)  # with LayerNorm as it was
        return functools.partial(self.divergence(data), frozen, mask=self.training_rows(data))

    def passes(self) -> Passes:
        return Passes(authors.thin_each_slot, has_model_dropout=isinstance(self.model, GAT))


class _JointBuffer(_Buffer):
    """The objective of `train_with_buffer`, whose weights are the model's and the buffer's."""

    name = "buffer-joint"
    prefers_loss = False

    def init(self, data: TrainingData, key: jax.Array) -> Params:
        return with_zero_buffer(self.model, self.model.init(key, data.graph), data.graph)

    def merge(self, weights: Params, params: Params | None) -> Params:
        return {**(params or {}), **weights}

    def bias_of(self, data: TrainingData, key: jax.Array) -> _Bias:
        return lambda outputs: self.head.training_loss(outputs, data, key)
