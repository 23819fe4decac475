"""Measuring what each aggregation loses when the graph is perturbed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_filler.core import Corrector, Model, Params, Site, uncorrected
from jax_filler.core.contract import at_full_precision
from jax_filler.core.corrections import BUFFER, FILLER, corrections_of, filler_scale
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import keep_rows


class Measures(NamedTuple):
    """Scalars of one site; see `LayerReport`."""

    gap: jax.Array
    stability: jax.Array
    robustness: jax.Array
    output: jax.Array  # the norm of the aggregation itself


class Gap(NamedTuple):
    """The least-squares problem of one site: `h W ≈ target`. Padding rows are zero."""

    h: Any  # `Features`, or None where they are factorised already
    target: jax.Array
    measures: Measures


def measure_gaps(
    model: Model, params: Params, graph: Graph, perturbed: Sequence[Graph] | None
) -> dict[str, Gap]:
    """The paper's: one pass of the corrected model, in which each site also aggregates `perturbed`.

    `params` must hold a FILLER correction, if only a zero one. None stands for no edges at all.
    """
    corrector, fillers = Corrector(params), corrections_of(params, FILLER)
    others = [graph.without_edges()] if perturbed is None else perturbed
    gaps = {}

    def hook(site: Site) -> jax.Array:
        before, z = _around_filler(corrector, site)
        if site.reads_graph:
            shifted = _mean([_around_filler(corrector, site._replace(graph=g))[1] for g in others])
            gap = _gap(site.h, z, shifted, _mean_cosine(before, z, graph), graph)
            # The term is scaled when it is applied, so the target is unscaled here: the paper's
            # wrapper h_R. Without edges the scale is 1.
            scale = _mean([filler_scale(fillers[site.name], other) for other in others])
            gaps[site.name] = gap._replace(target=gap.target / scale)
        return z

    with jax.default_matmul_precision("highest"):
        at_full_precision(model).forward(params, graph, hook)
    return gaps


def measure_isolated_gaps(model: Model, params: Params, graph: Graph) -> dict[str, Gap]:
    """`filler-local`'s: from the corrected model without edges to the original model with them.

    Each layer gets the input that a cut-off node really has, not that of the intact graph, and so
    also makes up for what the layers before it missed.
    """
    corrector, goals, gaps = Corrector(params), {}, {}

    def original(site: Site) -> jax.Array:
        before, z = _around_filler(corrector, site)
        goals[site.name] = before, _mean_cosine(before, z, graph)
        return before

    def isolated(site: Site) -> jax.Array:
        _, z = _around_filler(corrector, site)
        if site.reads_graph:
            goal, stability = goals[site.name]
            gaps[site.name] = _gap(site.h, goal, z, stability, graph)
        return z

    with jax.default_matmul_precision("highest"):
        at_full_precision(model).forward(params, graph, original)
        at_full_precision(model).forward(params, graph.without_edges(), isolated)
    return gaps


def _around_filler(corrector: Corrector, site: Site) -> tuple[jax.Array, jax.Array]:
    """The aggregation without and with FILLER's term. A buffer counts as part of the model."""
    before = corrector.add_to(uncorrected(site), site, kinds=(BUFFER,))
    return before, corrector.add_to(before, site, kinds=(FILLER,))


def _gap(h: Features, goal: jax.Array, z: jax.Array, stability: jax.Array, graph: Graph) -> Gap:
    mask = graph.node_mask
    target = jnp.where(mask[:, None], goal - z, 0)
    measures = Measures(
        gap=jnp.linalg.norm(target),
        stability=stability,
        robustness=_mean_cosine(goal, z, graph),
        output=jnp.linalg.norm(jnp.where(mask[:, None], goal, 0)),
    )
    return Gap(keep_rows(h, mask), target, measures)


def _mean(arrays: Sequence[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)


def _mean_cosine(first: jax.Array, second: jax.Array, graph: Graph) -> jax.Array:
    norms = jnp.linalg.norm(first, axis=1) * jnp.linalg.norm(second, axis=1)
    cosines = (first * second).sum(axis=1) / jnp.where(norms > 0, norms, 1)
    return cosines.mean(where=graph.node_mask)
