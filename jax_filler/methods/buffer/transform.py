"""The Aggregation Buffer as pure functions, for a training loop of your own.

`buffer` returns them. They run under `jit`, `vmap`, `scan` and `grad`. The equations are in `loss`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_filler import core, unstable
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.kinds.buffer import Buffer, block_shapes
from jax_filler.errors import InputError, check_positive, check_rate
from jax_filler.graph import GraphLike, prepare, takes_graphs
from jax_filler.heads import head_of_model, with_task
from jax_filler.methods.buffer.loss import Rates, controlled_loss
from jax_filler.params import units_of
from jax_filler.params.staleness import with_blank_sketch
from jax_filler.training import Metrics

BufferWeights = dict[str, Arrays]

_controlled_loss = takes_graphs(by_node=("train",), returns="intermediate")(controlled_loss)


@dataclasses.dataclass(frozen=True, eq=False)
class BufferTransform:
    """The pure functions that `buffer` returns, with its arguments as attributes.

    The buffer's `weights` are a dict of arrays for each layer. The model's `params` stay frozen.
    """

    model: Model
    rates: Rates
    task: str | None

    def init(self, params: Params, graph: GraphLike) -> BufferWeights:
        """Returns weights of zero, which change no output. It reads only its arguments' shapes."""
        return {
            site.name: {
                name: jnp.zeros(shape, jnp.float32) for name, shape in block_shapes(site).items()
            }
            for site in core.list_sites(self.model, params, graph)
        }

    def loss(
        self,
        weights: BufferWeights,
        params: Params,
        graph: GraphLike,
        mask: jax.Array,
        *,
        key: jax.Array,
    ) -> jax.Array:
        """Returns the loss of one step. `mask` marks the training rows, and `key` fixes the draws.

        The rows are the nodes, or the graphs if the model predicts for whole graphs. Padding never
        counts, whatever the mask says.
        """
        return self.loss_and_terms(weights, params, graph, mask, key=key)[0]

    def loss_and_terms(
        self,
        weights: BufferWeights,
        params: Params,
        graph: GraphLike,
        mask: jax.Array,
        *,
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        """Returns `loss`, and its terms `bias` and `robustness` by name, as for `has_aux=True`."""
        model, graph = self.model, prepare(graph)
        if jnp.shape(mask) != (rows := core.output_count(model, graph),):
            raise InputError(
                f"The mask needs the shape ({rows},), with an entry for each row of the model's "
                f"outputs, but has {jnp.shape(mask)}."
            )
        params = core.with_correction(params, Buffer.name, weights)
        head = head_of_model(params, core.output_width(model, params, graph), self.task)
        divergence = functools.partial(head.divergence, statistics=units_of(params))
        return _controlled_loss(model, params, graph, mask, key, divergence, self.rates)

    def merge(self, weights: BufferWeights, params: Params) -> Params:
        """Returns `params` with the buffer, for `model.apply`. It replaces an earlier buffer."""
        params = params if self.task is None else with_task(params, self.task)
        return with_blank_sketch(
            core.with_correction(core.before_fit(params), Buffer.name, weights)
        )


def buffer(
    model: Model,
    *,
    edge_rate: float | jax.Array = 0.5,
    dropout: float | jax.Array = 0.5,
    balance: float | jax.Array = 0.5,
    task: str | None = None,
) -> BufferTransform:
    """Returns the Aggregation Buffer as pure functions, to train with any optimizer.

        bias       = mean over training rows of KL(frozen(A) || buffered(A))
        robustness = mean over all rows of KL(buffered(A) || buffered(DropEdge(A)))
        loss       = bias + balance * robustness

    `frozen` is the model without its buffer and without dropout. No gradient flows through it, or
    into other corrections. For regression and embeddings, the mean squared distance replaces KL.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        edge_rate: as in `fit_buffer`. It may be traced, and so may the next two.
        dropout: as in `fit_buffer`.
        balance: as in `fit_buffer`.
        task: what the outputs are, as in `TaskOptions`. Params from `train` already record it.

    Example:
        >>> buffer = jf.buffer(model)
        >>> weights = buffer.init(params, graph)
        >>> gradient = jax.jit(jax.grad(buffer.loss))
        >>> slopes = gradient(weights, params, graph, data.split.train, key=key)
        >>> buffered = buffer.merge(jax.tree.map(lambda w, g: w - g, weights, slopes), params)
    """
    check_rate("edge_rate", edge_rate)
    check_rate("dropout", dropout, below_one=True)
    if not unstable.is_traced(balance):
        check_positive("balance", float(balance), or_zero=True)
    return BufferTransform(model, Rates(edge_rate, dropout, balance), task)


def with_zero_buffer(model: Model, params: Params, graph: GraphLike) -> Params:
    """Returns `params` with an untrained buffer, which changes no output, for `buffer_loss`.

    Example:
        >>> list(jf.corrections_of(jf.with_zero_buffer(model, params, graph), "buffer"))
        ['layer_0', 'layer_1']
    """
    zeros = buffer(model).init(params, graph)
    return with_blank_sketch(core.with_correction(params, Buffer.name, zeros))


def buffer_loss(
    model: Model,
    params: Params,
    graph: GraphLike,
    train_mask: jax.Array,
    *,
    key: jax.Array,
    edge_rate: float | jax.Array = 0.5,
    dropout: float | jax.Array = 0.5,
    balance: float | jax.Array = 0.5,
    task: str | None = None,
) -> tuple[jax.Array, Metrics]:
    """Returns the buffer's robustness-controlled loss for one step, and its two terms by name.

    It is `buffer`'s `loss_and_terms`, for params that hold the buffer's weights already. Train only
    `corrections_of(params, "buffer")`, so that an optimizer's weight decay reaches nothing else.

    Example:
        >>> def loss(params):
        ...     return jf.buffer_loss(model, params, graph, data.split.train, key=key)[0]
        >>> gradient = jax.jit(jax.grad(loss))(jf.with_zero_buffer(model, params, graph))
    """
    transform = buffer(model, edge_rate=edge_rate, dropout=dropout, balance=balance, task=task)
    weights = core.corrections_of(params, Buffer.name)
    return transform.loss_and_terms(weights, params, graph, train_mask, key=key)
