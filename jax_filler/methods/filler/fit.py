"""Fitting FILLER: drives the compiled steps from the host, checks them, and reports."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_filler.core import Model, Params, SiteShape, list_sites
from jax_filler.errors import FitError, InputError, check_positive, check_rate
from jax_filler.graph import Graph, GraphLike, drop_edges, prepare
from jax_filler.graph.features import keep_rows
from jax_filler.linalg import Factor
from jax_filler.methods.filler import step
from jax_filler.methods.filler.gap import Gap, Measures, measure_gaps
from jax_filler.methods.filler.report import FillerReport, LayerReport
from jax_filler.ops.bits import as_key
from jax_filler.training.seeds import stack_seeds, take_seeds
from jax_filler.training.task import check_seed_axis

Perturbation = float | Callable[[Graph, jax.Array], GraphLike]


def fit_filler(
    model: Model,
    params: Params,
    graph: GraphLike,
    *,
    local: bool = False,
    step_size: float | None = None,
    iterations: int = 5,
    exponent: float = 1.0,
    ridge: float = 0.0,
    solver: str = "auto",
    perturbation: Perturbation = 1.0,
    draws: int = 10,
    factor: Factor | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, Any]:
    """Hardens a trained model against missing edges. It needs no labels and no gradients."""
    graph = prepare(graph)
    step_size = (0.5 if local else 0.2) if step_size is None else step_size
    check_positive("step_size", step_size)
    check_positive("iterations", iterations)
    check_positive("exponent", exponent, or_zero=True)
    check_positive("ridge", ridge, or_zero=True)
    check_positive("draws", draws)
    if not callable(perturbation):
        check_rate("perturbation", perturbation)
        check_positive("perturbation", perturbation)
    if key is None and perturbation != 1:
        raise InputError("A random perturbation needs a `key`.")

    def fit(params: Params, key: Any) -> tuple[Params, FillerReport]:
        nonlocal factor
        sites = list_sites(model, params, graph)
        if factor is None and sites[0].reads_features:
            factor = factorise_features(graph, solver)
        params = step.with_zero_filler(model, params, graph, local=local, exponent=exponent)
        perturb = functools.partial(_draw_graphs, graph, perturbation, draws, key)
        return _iterate(
            model, params, graph, sites, factor, perturb, iterations, step_size, ridge, solver
        )

    if key is None or as_key(key).ndim == 0:
        return fit(params, key)
    check_seed_axis(params, len(key))
    fitted, reports = zip(*(fit(take_seeds(params, i), k) for i, k in enumerate(key)), strict=True)
    return stack_seeds(fitted), list(reports)


def factorise_features(graph: GraphLike, solver: str = "auto") -> Factor:
    """The first layer's factorisation, to pass as `factor` to several fits on the same features."""
    return _factorise_features(prepare(graph), solver)


def _iterate(
    model: Model,
    params: Params,
    graph: Graph,
    sites: Sequence[SiteShape],
    features_factor: Factor | None,
    perturb: Callable[[int], Sequence[Graph] | None],
    iterations: int,
    step_size: float,
    ridge: float,
    solver: str,
) -> tuple[Params, FillerReport]:
    fixed = {site.name: features_factor for site in sites if site.reads_features}
    steps: dict[str, Any] = {
        site.name: np.zeros((site.input_widths[-1], site.width), np.float32) for site in sites
    }
    ranks, course = {}, []
    for iteration in range(iterations + 1):
        gaps = _measure(model, params, graph, perturb(iteration), tuple(fixed))
        course.append(jax.device_get({name: gap.measures for name, gap in gaps.items()}))
        _check(sites, course[-1], graph, is_first=iteration == 0)
        if iteration == iterations:
            break
        for site in sites:
            gap = gaps.pop(site.name)
            factor = fixed.get(site.name) or _factorise(gap.h, solver)
            if site is sites[0]:
                fixed[site.name] = factor  # no correction comes before it
            layer_ridge = ridge if site is sites[0] else 0.0
            steps[site.name], ranks[site.name] = _solve(
                factor, gap.target, layer_ridge, steps[site.name]
            )
        params = _add_steps(params, steps, step_size)

    def report(site: SiteShape) -> LayerReport:
        measures = Measures(*np.array([entry[site.name] for entry in course]).T)
        width, rank = site.input_widths[-1], ranks[site.name]
        return LayerReport(
            solver=step.choose_solver(solver, width),
            width=width,
            rank=None if rank is None else int(rank),
            ridge=ridge if site is sites[0] else 0.0,
            gap=measures.gap / (measures.gap[0] or 1),
            stability=measures.stability,
            robustness=measures.robustness,
        )

    return params, FillerReport({site.name: report(site) for site in sites})


def _draw_graphs(
    graph: Graph, perturbation: Perturbation, draws: int, key: Any, iteration: int
) -> list[Graph] | None:
    if perturbation == 1:
        return None
    keys = jax.random.split(jax.random.fold_in(key, iteration), draws)
    if callable(perturbation):
        return [prepare(perturbation(graph, draw)) for draw in keys]
    return [drop_edges(graph, perturbation, key=draw) for draw in keys]


def _check(
    sites: Sequence[SiteShape], measures: Mapping[str, Measures], graph: Graph, is_first: bool
) -> None:
    for site in sites:
        gap, output = measures[site.name].gap, measures[site.name].output
        if not np.isfinite([gap, output]).all():
            cause = "its weights and its input" if is_first else "the step size and its input"
            raise FitError(f"The output of layer {site.name!r} is not finite. Check {cause}.")
        if is_first and gap == 0 and output > 0 and np.any(np.asarray(graph.degree)):
            raise InputError(
                f"Layer {site.name!r} gives the same output on the perturbed graph, so it does not "
                "read the edges that it is given. Does it keep a cached adjacency?"
            )


@functools.partial(jax.jit, static_argnums=(0, 4))
def _measure(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    factorised: tuple[str, ...],
) -> dict[str, Gap]:
    """Leaves out the inputs that are `factorised` already, which `jit` would copy."""
    gaps = measure_gaps(model, params, graph, perturbed)
    return gaps | {name: gaps[name]._replace(h=None) for name in factorised}  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=1)
def _factorise_features(graph: Graph, solver: str) -> Factor:
    return step.factorise(keep_rows(graph.nodes, graph.node_mask), solver)


@jax.jit
def _solve(factor: Factor, target: jax.Array, ridge: float, guess: jax.Array) -> tuple[Any, Any]:
    return factor.solve(target, ridge, guess), factor.rank


_factorise = jax.jit(step.factorise, static_argnums=1)
_add_steps = jax.jit(step.add_steps)
