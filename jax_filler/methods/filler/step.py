"""FILLER's equations, numbered as in its paper, and one iteration of them as a pure function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler import core, unstable
from jax_filler.core import Arrays, Hook, Model, Params, Site, SiteShape
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, Partitioned, prepare
from jax_filler.graph.features import keep_rows
from jax_filler.graph.parts import Parts
from jax_filler.linalg import Factor
from jax_filler.methods.filler.factors import FeaturesFactor, factorise
from jax_filler.methods.filler.rows import once_measured

# On a graph as dense as the training graph the local scale is 1 / (1 + 2 degree). The weight
# falls as the graph thins, since then even a node with edges has lost most of its own.
_INTACT_DEGREE_WEIGHT = 2.0
_OPTIONAL = {"degree_weight", "mean_degree"}


@core.register_kind
class Filler(core.Kind):
    """ER-Advanced: `z = AGG(H, A) + h_D(H W, A)`, where `h_D` multiplies by `scale`."""

    name = "filler"
    settings = ("exponent", "degree_weight", "mean_degree")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        return value + scale(arrays, site.graph) * site.graph.receiver_linear(
            site.h, arrays["kernel"]
        )

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        shapes = {name: jnp.shape(arrays[name]) for name in arrays.keys() - _OPTIONAL}
        return shapes == {"kernel": (site.input_widths[-1], site.width), "exponent": ()}

    def describe(self, arrays: Arrays) -> str:
        return "filler-local" if "degree_weight" in arrays else "filler"

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, "kernel": strength * arrays["kernel"]}

    def as_kernel(self, arrays: Arrays, graph: Graph) -> jax.Array | None:
        factor = scale(arrays, graph)
        return None if factor.ndim else factor * arrays["kernel"]


def scale(arrays: Arrays, graph: Graph) -> jax.Array:
    """`(|V| / sum of A + I)^n`, or the local version's `[receivers, 1]` by each node's degree."""
    degree = lax.stop_gradient(arrays.get("mean_degree", graph.mean_degree))
    if "degree_weight" in arrays:
        degree = lax.stop_gradient(arrays["degree_weight"]) * degree * graph.degree
    factor = (1 + degree) ** -lax.stop_gradient(arrays["exponent"])
    return factor if factor.ndim == 0 else graph.own(factor)[:, None]


def with_zero_filler(
    model: Model, params: Params, graph: GraphLike, *, local: bool = False, exponent: float = 1.0
) -> Params:
    """`params` with a FILLER correction that changes nothing yet: the start of `filler_step`.

    Example:
        >>> start = jf.with_zero_filler(model, params, graph)
        >>> step = lambda _, params: jf.filler_step(model, params, graph)
        >>> repaired = jax.lax.fori_loop(0, 5, step, start)
    """
    graph, settings = prepare(graph), {"exponent": exponent * np.float32(1)}
    if local:
        mean = links_per_node(graph)
        settings["degree_weight"] = _INTACT_DEGREE_WEIGHT / (mean + (mean == 0))
    zeros: Any = {
        site.name: {"kernel": np.zeros((site.input_widths[-1], site.width), "float32"), **settings}
        for site in core.list_sites(model, params, graph)
    }
    return core.with_correction(core.before_fit(params), Filler.name, zeros)


def links_per_node(graph: Graph) -> Any:
    """Over all graphs of a batch. On one device it compiles nothing."""
    if isinstance(graph, Partitioned):
        mean = _mean_of_parts(graph.parts)
        return mean if unstable.is_traced(mean) else np.float32(mean)
    degree, mask = (
        x if unstable.is_traced(x) else np.asarray(x) for x in (graph.degree, graph.node_mask)
    )
    count = mask.sum(dtype=np.float32)
    return degree.sum() / (count + (count == 0))


@jax.jit
def _mean_of_parts(parts: Graph) -> jax.Array:
    return links_per_node(parts)


class Gap(NamedTuple):
    """What a site loses to the perturbation, in Eq. 4: `site.h @ W` should give `target`."""

    site: Site
    original: jax.Array  # the aggregation on the intact graph, without FILLER
    intact: jax.Array  # with it
    goal: jax.Array
    shifted: jax.Array
    scale: jax.Array | float = 1.0  # on the perturbed graphs, which the wrapper h_R divides out

    @property
    def target(self) -> jax.Array:
        return keep_rows((self.goal - self.shifted) / self.scale, self.site.graph.node_mask)  # type: ignore[return-value]


def visit_gaps(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    visit: Callable[[Gap], jax.Array | None],
) -> None:
    """Algorithm 1: shows `visit` each site's gap. It may return a change to the site's `W`.

    The paper's version reads all gaps from one pass on the intact graph. The local one runs without
    edges, so each layer gets the input that a cut-off node has, after the changes before it.
    """
    fillers, intact = core.corrections_of(params, Filler.name), {}
    is_local = any("degree_weight" in arrays for arrays in fillers.values())
    if is_local and perturbed is not None:
        raise InputError("filler-local always fits on the graph without edges: perturb nothing.")
    graphs = perturbed or [graph.without_edges()]

    def on_intact(others: Hook, site: Site) -> jax.Array:
        original, arrays = others(site), fillers[site.name]
        term = graph.receiver_linear(site.h, arrays["kernel"])
        z = original + scale(arrays, graph) * term
        intact[site.name] = original, z
        if is_local:
            return original
        shrunk = _mean([scale(arrays, other) for other in graphs])
        expected = _mean([others(site._replace(graph=other)) for other in graphs])  # Eq. 3
        visit(gap := Gap(site, original, z, z, expected + shrunk * term, shrunk))
        return once_measured(z, graph, original, z, gap.shifted)

    def without_edges(others: Hook, site: Site) -> jax.Array:
        original, z = intact[site.name]
        alone = others(site) + graph.receiver_linear(site.h, fillers[site.name]["kernel"])
        change = visit(Gap(site, original, z, original, alone))
        return alone if change is None else alone + graph.receiver_linear(site.h, change)

    def run(on: Graph, hook: Callable[[Hook, Site], jax.Array]) -> None:
        def around(others: Hook, site: Site) -> jax.Array:
            if site.name not in fillers:
                return others(site)
            if isinstance(graph, Parts) and site.h is not graph.nodes:
                # There is always padding. Masked here, the input needs no masked copy beside it.
                site = site._replace(inputs=(*site.inputs[:-1], keep_rows(site.h, graph.node_mask)))
            return hook(others, site)

        rest = core.without_correction(params, Filler.name)
        core.corrected(core.at_full_precision(model), rest, on, around=around)

    with jax.default_matmul_precision("highest"):
        jax.eval_shape(lambda: core.corrected(model, params, graph))  # checks the sites and shapes
        run(graph, on_intact)
        if is_local:
            run(graphs[0], without_edges)


def iterate(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    step_size: float | jax.Array,
    ridge: float | jax.Array,
    solver: str,
    features: FeaturesFactor | None,
) -> tuple[Params, dict[str, tuple[Gap, Factor, Any]]]:
    """Algorithm 2. Also gives each site's gap and factor, and whether its solver converged."""
    fillers = core.corrections_of(params, Filler.name)
    solved: dict[str, tuple[Gap, Factor, Any]] = {}

    def close(gap: Gap) -> jax.Array:
        name, h = gap.site.name, gap.site.h
        if h is graph.nodes:
            factor: Factor = features or FeaturesFactor.of(graph, solver)
        else:
            is_masked = isinstance(graph, Parts)
            factor = factorise(h if is_masked else keep_rows(h, graph.node_mask), solver)
        kernel = fillers[name]["kernel"]
        step, converged = factor.solution(gap.target, 0.0 if solved else ridge, kernel)  # Eq. 5
        solved[name] = gap, factor, converged
        # The terms of all iterations are linear, so they add up in one matrix.
        fillers[name] = {**fillers[name], "kernel": kernel + step_size * step}
        return step_size * step

    visit_gaps(model, params, graph, perturbed, close)
    return core.with_correction(params, Filler.name, fillers), solved


def _mean(arrays: Sequence[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)
