"""The Aggregation Buffer's equations (Lee et al., 2025): the block g_B, and the loss L_RC."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jax_filler import core, unstable
from jax_filler.core import Arrays, Hook, Model, Params, Site, SiteShape
from jax_filler.core.corrections import units_of
from jax_filler.errors import InputError, check_positive, check_rate
from jax_filler.graph import Features, Graph, GraphLike, features, prepare, thin_edges
from jax_filler.heads import head_of_model
from jax_filler.ops.bits import named_key
from jax_filler.training import Metrics


@core.register_kind
class Buffer(core.Kind):
    """`z_l = AGG(H_l, A) + g_B`, where `g_B = (D + I)^-1 ([H_0, ..., H_l] W_l + b_l)`."""

    name = "buffer"

    def apply(
        self, arrays: Arrays, site: Site, value: jax.Array, first: jax.Array | None = None
    ) -> jax.Array:
        """`first` is `of_first_input`, where passes share it."""
        graph, term = site.graph, of_first_input(arrays, site) if first is None else first
        # A sum of products is the product of the concatenation, without building it.
        for position, h in enumerate(site.inputs[1:], 1):
            term = term + graph.receiver_linear(h, arrays[f"kernel_{position}"])
        return value + (1 / (1 + graph.own(graph.degree)))[:, None] * term

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        return {name: jnp.shape(array) for name, array in arrays.items()} == _shapes(site)

    def describe(self, arrays: Arrays) -> str:
        return "Aggregation Buffer"


def of_first_input(arrays: Arrays, site: Site) -> jax.Array:
    return site.graph.receiver_linear(site.inputs[0], arrays["kernel_0"]) + arrays["bias"]


def _shapes(site: SiteShape) -> dict[str, tuple[int, ...]]:
    kernels = {f"kernel_{k}": (width, site.width) for k, width in enumerate(site.input_widths)}
    return {"bias": (site.width,), **kernels}


def with_zero_buffer(model: Model, params: Params, graph: GraphLike) -> Params:
    """`params` with an untrained buffer, which changes no logit. For use with `buffer_loss`.

    Example:
        >>> list(jf.corrections_of(jf.with_zero_buffer(model, params, graph), "buffer"))
        ['layer_0', 'layer_1']
    """
    zeros = {
        site.name: {name: jnp.zeros(shape, jnp.float32) for name, shape in _shapes(site).items()}
        for site in core.list_sites(model, params, graph)
    }
    return core.with_correction(params, Buffer.name, zeros)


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
    """The robustness-controlled loss of one step, and its two terms. Pure.

        bias       = mean over training nodes of KL(frozen(A) || buffered(A))
        robustness = mean over all nodes of KL(buffered(A) || buffered(DropEdge(A)))
        loss       = bias + balance * robustness

    `frozen` is the model without its buffer and without dropout, and passes no gradient. Neither do
    other corrections. Train `corrections_of(params, "buffer")`, and put it back by
    `with_correction`, so that an optimizer's weight decay reaches nothing else.

    `task` is by default the one that `train` made the params for. Values and
    embeddings have the mean squared distance in place of KL.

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
    """L_RC. `bias_of(outputs)` takes the place of the first term, where nothing is frozen."""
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
    """The outputs on the intact graph and under DropEdge, with or without the model's dropout."""
    buffers, rest = (
        core.corrections_of(params, Buffer.name),
        core.without_correction(params, Buffer.name),
    )
    if not buffers:
        raise InputError("These params have no buffer to train. Add one by `with_zero_buffer`.")
    jax.eval_shape(lambda: core.corrected(model, params, graph))  # checks the sites and shapes
    rest = {**rest, "corrections": lax.stop_gradient(rest.get("corrections", {}))}
    # The features' products are the same in both passes, and so is the way back through them.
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
    """Hidden activations are dropped on their way into the layer; the buffer reads them whole."""
    if len(site.inputs) == 1 or rate == 0:
        return site

    def aggregate(graph: Graph, h: Features) -> jax.Array:
        h = features.dropout(named_key(key, site.name), h, rate, graph.sender_ids)
        return site.aggregate(graph, h)

    return site._replace(aggregate=aggregate, merged=None)


def check_settings(edge_rate: float, dropout: float, balance: Any) -> None:
    check_rate("edge_rate", edge_rate)
    check_rate("dropout", dropout, below_one=True)
    if not unstable.is_traced(balance):
        check_positive("balance", balance, or_zero=True)
