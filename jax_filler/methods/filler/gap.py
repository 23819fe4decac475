"""Measuring what each aggregation loses when the graph is perturbed."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_filler.core import Corrector, Model, Params, Site, uncorrected
from jax_filler.core.contract import at_full_precision
from jax_filler.core.corrections import FILLER, corrections_of, filler_scale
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

    h: Features
    target: jax.Array
    measures: Measures


def measure_gaps(
    model: Model, params: Params, graph: Graph, perturbed: Sequence[Graph] | None
) -> dict[str, Gap]:
    """One forward pass of the corrected model, in which each site also aggregates `perturbed`.

    `params` must hold a FILLER correction, if only a zero one. None stands for no edges at all.
    """
    corrector, fillers = Corrector(params), corrections_of(params, FILLER)
    others = [graph.without_edges()] if perturbed is None else perturbed
    mask, gaps = graph.node_mask, {}

    def corrected(site: Site) -> tuple[jax.Array, jax.Array]:
        plain = uncorrected(site)
        return plain, corrector.add_to(plain, site)

    def hook(site: Site) -> jax.Array:
        plain, z = corrected(site)
        if site.reads_graph:
            shifted = _mean([corrected(site._replace(graph=other))[1] for other in others])
            # The term is scaled when it is applied, so the target is unscaled here (the paper's
            # wrapper h_R). Without edges the scale is 1.
            scale = _mean([filler_scale(fillers[site.name], other) for other in others])
            gap = jnp.where(mask[:, None], z - shifted, 0)
            measures = Measures(
                gap=jnp.linalg.norm(gap),
                stability=_mean_cosine(plain, z, mask),
                robustness=_mean_cosine(z, shifted, mask),
                output=jnp.linalg.norm(jnp.where(mask[:, None], z, 0)),
            )
            gaps[site.name] = Gap(keep_rows(site.h, mask), gap / scale, measures)
        return z

    with jax.default_matmul_precision("highest"):
        at_full_precision(model).forward(params, graph, hook)
    return gaps


def _mean(arrays: Sequence[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)


def _mean_cosine(first: jax.Array, second: jax.Array, mask: jax.Array) -> jax.Array:
    norms = jnp.linalg.norm(first, axis=1) * jnp.linalg.norm(second, axis=1)
    cosines = (first * second).sum(axis=1) / jnp.where(norms > 0, norms, 1)
    return cosines.mean(where=mask)
