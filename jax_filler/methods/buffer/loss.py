"""The Aggregation Buffer's robustness-controlled loss, `L_RC` (Lee et al., 2025).

    bias       = mean over training rows of KL(frozen(A) || buffered(A))
    robustness = mean over all rows of KL(buffered(A) || buffered(DropEdge(A)))
    loss       = bias + balance * robustness

A row is a node, or a graph if the model predicts for whole graphs. The buffer's block itself is
`core.kinds.Buffer`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax

from jax_filler import core
from jax_filler.core import Hook, Model, Params, Site
from jax_filler.core.kinds.buffer import Buffer, of_first_input
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, features, thin_edges
from jax_filler.ops import bits
from jax_filler.ops.bits import named_key
from jax_filler.training import Metrics


class Rates(NamedTuple):
    """The loss's settings, as in `fit_buffer`. Each may be traced."""

    edge_rate: float | jax.Array
    dropout: float | jax.Array
    balance: float | jax.Array


class Passes(NamedTuple):
    """How the two buffered passes are run.

    Attributes:
        thin: `(graph, rate, key) -> graph`, which removes the edges.
        has_model_dropout: whether the model's own dropout is on too.
    """

    thin: Callable[..., Graph] = thin_edges
    has_model_dropout: bool = False


_AS_IN_THE_PAPER = Passes()


def controlled_loss(
    model: Model,
    params: Params,
    graph: Graph,
    train: jax.Array,
    key: jax.Array,
    divergence: Callable[..., jax.Array],
    rates: Rates,
    bias_of: Callable[[jax.Array], jax.Array] | None = None,
    passes: Passes = _AS_IN_THE_PAPER,
) -> tuple[jax.Array, Metrics]:
    """Returns the loss and its two terms, with the task's `divergence(first, second, mask)` as KL.

    `bias_of(outputs)`, if given, replaces the bias term. It serves variants in which the base
    weights train too.
    """
    intact, dropped = _buffered_passes(model, params, graph, key, rates, passes)
    is_real = core.output_mask(model, graph)
    if bias_of is None:
        frozen = core.corrected(model, core.without_correction(params, Buffer.name), graph)
        bias = divergence(lax.stop_gradient(frozen), intact, train & is_real)
    else:
        bias = bias_of(intact)
    robustness = divergence(intact, dropped, is_real)
    return bias + rates.balance * robustness, {"bias": bias, "robustness": robustness}


def _buffered_passes(
    model: Model,
    params: Params,
    graph: Graph,
    key: jax.Array,
    rates: Rates,
    passes: Passes,
) -> tuple[jax.Array, jax.Array]:
    """Returns the buffered model's outputs on the intact graph and on a thinned one.

    Both passes drop hidden activations at the rate `rates.dropout`.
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
        z = others(_with_dropout(site, key, rates.dropout))
        if (arrays := buffers.get(site.name)) is None:
            return z
        if site.name not in shared and site.inputs[0] is graph.nodes:
            shared[site.name] = of_first_input(arrays, site)
        return Buffer().apply(arrays, site, z, shared.get(site.name))

    thinned = passes.thin(graph, rates.edge_rate, named_key(key, "edges"))
    intact, dropped = (
        core.corrected(
            model,
            rest,
            edges,
            named_key(key, f"{name} model") if passes.has_model_dropout else None,
            functools.partial(buffered, named_key(key, name)),
        )
        for name, edges in (("intact", graph), ("dropped", thinned))
    )
    return intact, dropped


def _with_dropout(site: Site, key: jax.Array, rate: float | jax.Array) -> Site:
    """Returns the site with dropout on its aggregation's input, unless it is the first layer.

    The buffer reads `site.inputs`, and so still sees the activations without dropout.
    """
    if len(site.inputs) == 1 or bits.is_zero(rate):
        return site

    def aggregate(graph: Graph, h: Features) -> jax.Array:
        h = features.dropout(named_key(key, site.name), h, rate, graph.sender_ids)
        return site.aggregate(graph, h)

    return site._replace(aggregate=aggregate, merged=None)
