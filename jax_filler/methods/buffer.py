"""The Aggregation Buffer: a block at each aggregation, trained for robustness to DropEdge."""

import dataclasses
from typing import Any, Unpack

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_filler.core import (
    Corrector,
    Hook,
    Model,
    Params,
    Site,
    list_sites,
    with_correction,
    without_correction,
)
from jax_filler.core.corrections import BUFFER
from jax_filler.errors import check_positive, check_rate
from jax_filler.graph import Features, Graph, GraphLike, Split, features, prepare, thin_edges
from jax_filler.ops.bits import named_key
from jax_filler.training import History, LoopOptions, Metrics, Task
from jax_filler.training.losses import cross_entropy, kl_divergence
from jax_filler.training.supervised import BASE_OPTIONS, ModelObjective

BUFFER_OPTIONS = LoopOptions(learning_rate=0.01, weight_decay=0.0, max_epochs=10_000, patience=100)


def fit_buffer(
    model: Model,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    edge_rate: float = 0.5,
    dropout: float = 0.5,
    balance: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains an Aggregation Buffer (Lee et al., 2025) on a frozen model.

        z_l = AGG(H_l, A) + (D + I)^-1 ([H_0, ..., H_l] W_l + b_l)

    `W` and `b` start at zero and minimise `buffer_loss`. Labels serve only to stop, on validation
    cross-entropy. An earlier buffer is replaced; a FILLER correction counts as part of the model.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the buffer beside them.
        graph: the training graph.
        labels: `[nodes]`, integer classes.
        split: boolean masks `[nodes]`, or `[seeds, nodes]`.
        key: one key, or a batch of them for `params` with a leading seed axis.
        edge_rate: DropEdge's.
        dropout: the rate on hidden activations while the buffer trains.
        balance: the weight `λ` of the robustness term.
        **options: see `LoopOptions`. By default Adam at rate 0.01 without decay, for at most
            10,000 epochs, with a patience of 100.

    Returns:
        The params, and a history that also has the terms `bias` and `robustness`.
    """
    objective = _Buffer(model, edge_rate, dropout, balance)
    params = without_correction(params, BUFFER)
    return objective.fit(params, graph, labels, split, key, BUFFER_OPTIONS | options)


def train_with_buffer(
    model: Model,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    edge_rate: float = 0.5,
    dropout: float = 0.5,
    balance: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a fresh model and its buffer together.

    With no frozen model to stay near, the bias term is the cross-entropy on the labels. The
    arguments are `fit_buffer`'s; the options, and stopping on validation accuracy, are `train`'s.
    """
    objective = _JointBuffer(model, edge_rate, dropout, balance)
    return objective.fit(None, graph, labels, split, key, BASE_OPTIONS | options)


def with_zero_buffer(model: Model, params: Params, graph: GraphLike) -> Params:
    """`params` with an untrained buffer, which changes no logit. For use with `buffer_loss`."""
    return with_correction(params, BUFFER, _zero_buffer(model, params, prepare(graph)))


def buffer_loss(
    model: Model,
    params: Params,
    graph: GraphLike,
    train_mask: jax.Array,
    *,
    key: jax.Array,
    edge_rate: float = 0.5,
    dropout: float = 0.5,
    balance: float = 0.5,
) -> tuple[jax.Array, Metrics]:
    """The robustness-controlled loss of one step, and its two terms. Pure.

        bias       = mean over training nodes of KL(frozen(A) || buffered(A))
        robustness = mean over all nodes of KL(buffered(A) || buffered(DropEdge(A)))
        loss       = bias + balance * robustness

    `frozen` is the model without its buffer and without dropout, and passes no gradient.
    Differentiate with respect to `params["corrections"]` to keep the base weights fixed.
    """
    _check_settings(edge_rate, dropout, balance)
    graph = prepare(graph)
    chex.assert_shape(train_mask, (graph.num_nodes,))
    base = without_correction(params, BUFFER)
    frozen = lax.stop_gradient(model.forward(base, graph, Corrector(base)))
    logits, robustness = _buffered_passes(model, params, graph, key, edge_rate, dropout)
    return _balanced(kl_divergence(frozen, logits, train_mask), robustness, balance)


@dataclasses.dataclass(frozen=True)
class _BufferSettings(ModelObjective):
    batches_over = "all"

    edge_rate: float
    dropout: float
    balance: float

    def __post_init__(self) -> None:
        _check_settings(self.edge_rate, self.dropout, self.balance)


@dataclasses.dataclass(frozen=True)
class _Buffer(_BufferSettings):
    stop_on = "validation_loss"
    higher_is_better = False

    def init(self, task: Task, key: jax.Array) -> Any:
        return _zero_buffer(self.model, task.params, task.graph)

    def merge(self, weights: Any, params: Any) -> Params:
        return with_correction(params, BUFFER, weights)

    def loss(self, weights: Any, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        return buffer_loss(
            self.model,
            self.merge(weights, task.params),
            task.graph,
            task.train,
            key=key,
            edge_rate=self.edge_rate,
            dropout=self.dropout,
            balance=self.balance,
        )


@dataclasses.dataclass(frozen=True)
class _JointBuffer(_BufferSettings):
    def init(self, task: Task, key: jax.Array) -> Params:
        return with_zero_buffer(self.model, self.model.init(key, task.graph), task.graph)

    def merge(self, weights: Params, params: Any) -> Params:
        return weights

    def loss(self, weights: Params, task: Task, key: jax.Array) -> tuple[jax.Array, Metrics]:
        logits, robustness = _buffered_passes(
            self.model, weights, task.graph, key, self.edge_rate, self.dropout
        )
        return _balanced(cross_entropy(logits, task.labels, task.train), robustness, self.balance)


def _check_settings(edge_rate: float, dropout: float, balance: float) -> None:
    check_rate("edge_rate", edge_rate)
    check_rate("dropout", dropout, below_one=True)
    if not isinstance(balance, jax.core.Tracer):
        check_positive("balance", balance, or_zero=True)


def _balanced(bias: jax.Array, robustness: jax.Array, balance: float) -> tuple[jax.Array, Metrics]:
    return bias + balance * robustness, {"bias": bias, "robustness": robustness}


def _zero_buffer(model: Model, params: Params, graph: Graph) -> dict[str, dict[str, jax.Array]]:
    return {
        site.name: {
            "bias": jnp.zeros(site.width, jnp.float32),
            **{
                f"kernel_{position}": jnp.zeros((width, site.width), jnp.float32)
                for position, width in enumerate(site.input_widths)
            },
        }
        for site in list_sites(model, params, graph)
    }


def _buffered_passes(
    model: Model, params: Params, graph: Graph, key: jax.Array, edge_rate: float, dropout: float
) -> tuple[jax.Array, jax.Array]:
    """The logits on the intact graph, and the robustness term."""
    corrector = Corrector(params)
    thinned = thin_edges(graph, edge_rate, named_key(key, "edges"))
    intact, dropped = (
        model.forward(params, version, _with_dropout(corrector, named_key(key, name), dropout))
        for name, version in (("intact", graph), ("dropped", thinned))
    )
    return intact, kl_divergence(intact, dropped, graph.node_mask)


def _with_dropout(corrector: Corrector, key: jax.Array, rate: float) -> Hook:
    """Hidden activations are dropped on their way into the layer; the buffer reads them whole."""

    def hook(site: Site) -> jax.Array:
        if len(site.inputs) == 1 or rate == 0:
            return corrector(site)

        def aggregate(graph: Graph, h: Features) -> jax.Array:
            h = features.dropout(named_key(key, site.name), h, rate, graph.sender_ids)
            return site.aggregate(graph, h)

        return corrector(site._replace(aggregate=aggregate, merged=None))

    return hook
