"""The Aggregation Buffer's robustness-controlled loss, `L_RC` (Lee et al., 2025).

All functions here are pure, and `fit` trains with them. The block itself is `core.kinds.Buffer`.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jax_filler import core, unstable
from jax_filler.core import Hook, Model, Params, Site
from jax_filler.core.kinds.buffer import Buffer, block_shapes, of_first_input
from jax_filler.errors import InputError, check_positive, check_rate
from jax_filler.graph import Features, Graph, GraphLike, features, prepare, thin_edges
from jax_filler.heads import head_of_model
from jax_filler.ops.bits import named_key
from jax_filler.params import units_of
from jax_filler.params.staleness import with_blank_sketch
from jax_filler.training import Metrics


def with_zero_buffer(model: Model, params: Params, graph: GraphLike) -> Params:
    """Returns `params` with an untrained buffer, which changes no output, for `buffer_loss`.

    Example:
        >>> list(jf.corrections_of(jf.with_zero_buffer(model, params, graph), "buffer"))
        ['layer_0', 'layer_1']
    """
    zeros = {
        site.name: {
            name: jnp.zeros(shape, jnp.float32) for name, shape in block_shapes(site).items()
        }
        for site in core.list_sites(model, params, graph)
    }
    return with_blank_sketch(core.with_correction(params, Buffer.name, zeros))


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
    task: str | None = None,
) -> tuple[jax.Array, Metrics]:
    """Returns the buffer's robustness-controlled loss for one step, and its two terms by name.

        bias       = mean over training nodes of KL(frozen(A) || buffered(A))
        robustness = mean over all nodes of KL(buffered(A) || buffered(DropEdge(A)))
        loss       = bias + balance * robustness

    The function is pure. `frozen` is the model without its buffer and without dropout. No gradient
    flows through it, or into other corrections. Train only `corrections_of(params, "buffer")`, and
    put it back with `with_correction`, so that an optimizer's weight decay reaches nothing else.

    `task` is by default the one that `train` made the params for. For regression and for
    embeddings, the mean squared distance takes the place of KL.

    Example:
        >>> def loss(params):
        ...     return jf.buffer_loss(model, params, graph, data.split.train, key=key)[0]
        >>> gradient = jax.jit(jax.grad(loss))(jf.with_zero_buffer(model, params, graph))
    """
    check_settings(edge_rate, dropout, balance)
    graph = prepare(graph)
    chex.assert_shape(train_mask, (graph.num_nodes,))
    graph, train_mask = graph.parts, graph.distribute(train_mask)
    head = head_of_model(params, core.output_width(model, params, graph), task)
    divergence = functools.partial(head.divergence, statistics=units_of(params))
    return controlled_loss(
        model, params, graph, train_mask, key, divergence, edge_rate, dropout, balance
    )


def controlled_loss(
    model: Model,
    params: Params,
    graph: Graph,
    train: jax.Array,
    key: jax.Array,
    divergence: Callable[..., jax.Array],
    edge_rate: float,
    dropout: float,
    balance: float,
    bias_of: Callable[[jax.Array], jax.Array] | None = None,
    **passes: Any,
) -> tuple[jax.Array, Metrics]:
    """Computes `buffer_loss` on checked input, with the task's `divergence(first, second, mask)`.

    `bias_of(outputs)`, if given, replaces the bias term. It serves variants in which the base
    weights train too. `passes` are keywords for `_buffered_passes`.
    """
    intact, dropped = _buffered_passes(model, params, graph, key, edge_rate, dropout, **passes)
    if bias_of is None:
        frozen = core.corrected(model, core.without_correction(params, Buffer.name), graph)
        bias = divergence(lax.stop_gradient(frozen), intact, train)
    else:
        bias = bias_of(intact)
    robustness = divergence(intact, dropped, graph.node_mask)
    return bias + balance * robustness, {"bias": bias, "robustness": robustness}


def _buffered_passes(
    model: Model,
    params: Params,
    graph: Graph,
    key: jax.Array,
    edge_rate: float,
    dropout: float,
    thin: Callable[..., Graph] = thin_edges,
    has_model_dropout: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns the buffered model's outputs on the intact graph and on a thinned one.

    `thin(graph, rate, key)` removes the edges. Both passes drop hidden activations at the rate
    `dropout`. The model's own dropout is on only with `has_model_dropout`.
    """
    buffers, rest = (
        core.corrections_of(params, Buffer.name),
        core.without_correction(params, Buffer.name),
    )
    if not buffers:
        raise InputError("These params have no buffer to train. Add one by `with_zero_buffer`.")
    jax.eval_shape(lambda: core.corrected(model, params, graph))  # checks the sites and shapes
    rest = {**rest, "corrections": lax.stop_gradient(rest.get("corrections", {}))}
    # Both passes have the same products with the features, so they share them and their gradients.
    shared: dict[str, jax.Array] = {}

    def buffered(key: jax.Array, others: Hook, site: Site) -> jax.Array:
        z = others(_with_dropout(site, key, dropout))
        if (arrays := buffers.get(site.name)) is None:
            return z
        if site.name not in shared and site.inputs[0] is graph.nodes:
            shared[site.name] = of_first_input(arrays, site)
        return Buffer().apply(arrays, site, z, shared.get(site.name))

    thinned = thin(graph, edge_rate, named_key(key, "edges"))
    intact, dropped = (
        core.corrected(
            model,
            rest,
            edges,
            named_key(key, f"{name} model") if has_model_dropout else None,
            functools.partial(buffered, named_key(key, name)),
        )
        for name, edges in (("intact", graph), ("dropped", thinned))
    )
    return intact, dropped


def _with_dropout(site: Site, key: jax.Array, rate: float) -> Site:
    """Returns the site with dropout on its aggregation's input, unless it is the first layer.

    The buffer reads `site.inputs`, and so still sees the activations without dropout.
    """
    if len(site.inputs) == 1 or rate == 0:
        return site

    def aggregate(graph: Graph, h: Features) -> jax.Array:
        h = features.dropout(named_key(key, site.name), h, rate, graph.sender_ids)
        return site.aggregate(graph, h)

    return site._replace(aggregate=aggregate, merged=None)


def check_settings(edge_rate: float, dropout: float, balance: float) -> None:
    check_rate("edge_rate", edge_rate)
    check_rate("dropout", dropout, below_one=True)
    if not unstable.is_traced(balance):
        check_positive("balance", balance, or_zero=True)
