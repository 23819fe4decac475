"""Fits FILLER on a graph that holds all the data, with all iterations in one compiled loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core import (
    Arrays,
    Model,
    Params,
    SiteShape,
    corrections_of,
    list_sites,
    with_correction,
)
from jax_filler.core.kinds.filler import Filler
from jax_filler.errors import InputError
from jax_filler.graph import Graph, takes_graphs
from jax_filler.graph.features import keep_rows
from jax_filler.linalg import DIRECT_MAX_WIDTH, Factor, direct_solver
from jax_filler.linalg.ridge import ridge_for
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.methods.filler.factors import OTHER_FEATURES, FeaturesFactor, checked_factor
from jax_filler.methods.filler.report import (
    Course,
    FillerReport,
    Measures,
    once_measured,
    report_of,
)
from jax_filler.methods.filler.step import gaps_of, has_local_filler, iterate
from jax_filler.methods.filler.transform import FillerTransform
from jax_filler.ops.hoist import hoist_invariants
from jax_filler.training.memory import check_program

# Maps a graph and an iteration to that iteration's perturbed graphs.
Draw = Callable[[Graph, int], list[Graph]]
_Steps = dict[str, dict[str, tuple[Measures, jax.Array | None, jax.Array | bool]]]


@takes_graphs(returns="intermediate")
@jax.jit(static_argnums=1)
def factorise(graph: Graph, solver: str) -> Factor:
    """Factorises the graph's features, for several fits or calls of `_loop` to share."""
    return FeaturesFactor.of(graph, solver)


def fit_on_graph(
    transform: FillerTransform,
    params: Params,
    graph: Graph,
    features: Factor | None,
    draw: Draw | None,
    for_new_nodes: bool,
    chooses_ridge: bool,
    measures: bool,
) -> tuple[Params, FillerReport]:
    """Fits one seed's params, which have no FILLER correction yet.

    Args:
        transform: the model and the settings.
        params: the model's weights.
        graph: the training graph.
        features: the result of `factorise`, if there is one already.
        draw: gives the perturbed graphs, or is None for the removal of all edges.
        for_new_nodes: whether other fits on this graph may hide some of its nodes.
        chooses_ridge: whether the ridge is chosen on held-out nodes, as for new nodes only.
        measures: whether the report gets its curves.
    """
    model, sites = transform.model, list_sites(transform.model, params, graph)
    # Perturbed graphs are drawn on the host, so with them each iteration is a call of its own.
    count = transform.iterations if draw is None else 1
    # For new nodes the mask stays an argument, so fits with and without some nodes share a program.
    has_all_nodes = not (for_new_nodes or graph.is_divided) and np.asarray(graph.node_mask).all()
    plan = _Plan(transform.solver, count, for_new_nodes, measures, bool(has_all_nodes))
    numbers = np.array([transform.step_size, np.nan if chooses_ridge else transform.ridge], "f")

    def fit(plan: _Plan, features: Factor | None) -> tuple[Params, FillerReport]:
        fitted, calls = transform.start(params, graph), []
        for done in range(0, transform.iterations, count):
            given = fitted, graph, draw and draw(graph, done), *numbers, features
            check_program("FILLER's fit", _loop, model, plan, *given)
            fillers, found = _loop(model, plan, *given)
            fitted = with_correction(fitted, Filler.name, fillers)
            calls.append(jax.device_get(found))
        if not calls[-1].has_same_features:
            raise InputError(OTHER_FEATURES)
        courses = {site: _course(site, calls) for site in sites}
        return fitted, report_of(courses, calls[-1].ridge, bool(np.asarray(graph.degree).any()))

    fitted, report = fit(plan, features)
    first = report.layers[sites[0].name]
    if transform.solver != "auto" or first.converged or first.width > DIRECT_MAX_WIDTH:
        return fitted, report
    solver = direct_solver(first.width)
    if sites[0].reads_features:
        return fit(plan, factorise(graph, solver))
    return fit(plan._replace(solver=solver), features)


class _Plan(NamedTuple):
    """The static settings of `_loop`. Each different plan is compiled anew.

    Attributes:
        solver: the solver's name, which may still be `"auto"`.
        iterations: how many iterations one call runs.
        may_choose_ridge: whether the program includes the search for a ridge.
        measures: whether it measures the gaps for the report's curves.
        has_all_nodes: whether the graph's `node_mask` is known to be true everywhere.
    """

    solver: str
    iterations: int
    may_choose_ridge: bool
    measures: bool
    has_all_nodes: bool


class _Findings(NamedTuple):
    """What one call of `_loop` returns for the report and for the checks on the host.

    Attributes:
        steps: for each layer, its `Measures`, rank and convergence, stacked over the iterations.
            They lie under the name of the solver, since a string can leave `jit` only as a key.
        last: for each layer, the `Measures` after the last iteration, if the plan asks for them.
        ridge: the first layer's ridge, as given or chosen.
        is_finite: for each layer, whether its fitted kernel is finite.
        has_same_features: whether the given factor was made from this graph's features.
    """

    steps: _Steps
    last: dict[str, Measures]
    ridge: jax.Array
    is_finite: dict[str, jax.Array]
    has_same_features: jax.Array | bool


@takes_graphs()
@jax.jit(static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _loop(
    model: Model,
    plan: _Plan,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    step_size: jax.Array,
    ridge: jax.Array,
    factor: Factor | None,
) -> tuple[dict[str, Arrays], _Findings]:
    """Runs the plan's iterations, and returns each layer's FILLER arrays with the findings.

    If `ridge` is NaN and the plan allows it, the ridge is first chosen on held-out rows.
    """
    features = checked_factor(factor, graph)
    if plan.has_all_nodes:  # as a constant, the mask costs no copy of each layer's input
        graph = dataclasses.replace(graph, node_mask=jnp.ones_like(graph.node_mask))

    def chosen_ridge() -> jax.Array:
        gap = next(iter(gaps_of(model, params, graph).values()))
        h = keep_rows(gap.site.h, graph.node_mask)
        return ridge_for(scale_columns(h, column_scales(h)), graph, gap.target)

    def step(fillers: dict[str, Arrays]) -> tuple[dict[str, Arrays], _Steps]:
        before = with_correction(params, Filler.name, fillers)
        settings = step_size, ridge, plan.solver, features, once_measured
        after, solved = iterate(model, before, graph, perturbed, *settings)
        # A local step meets each gap only once it has changed the layers before.
        gaps = gaps_of(model, before, graph) if plan.measures and has_local_filler(params) else {}
        found = {
            name: {factor.solver: (Measures.of(gaps.get(name, gap)), factor.rank, converged)}
            for name, (gap, factor, converged) in solved.items()
        }
        return corrections_of(after, Filler.name), found

    is_same = features is None or features.is_for(graph)
    if plan.may_choose_ridge:
        ridge = jax.lax.cond(jnp.isnan(ridge), chosen_ridge, lambda: ridge)
    # What no iteration changes, above all the first layer's factor, is computed once.
    fillers = corrections_of(params, Filler.name)
    body = hoist_invariants(step, fillers) if plan.iterations + plan.measures > 1 else step
    fillers, steps = jax.lax.scan(lambda fillers, _: body(fillers), fillers, length=plan.iterations)
    is_finite = {name: jnp.isfinite(arrays["kernel"]).all() for name, arrays in fillers.items()}

    def measured() -> dict[str, Measures]:
        """Traces one extra iteration to measure the final gaps. XLA removes its unused solves."""
        found = body(fillers)[1] if plan.measures else {}
        return {
            name: first for name, by_solver in found.items() for first, *_ in by_solver.values()
        }

    # Inside a `cond`, the measurement reads only the hoisted arrays. Outside one, XLA would also
    # keep in memory the arrays that those were computed from.
    blank = {name: Measures(*np.zeros(4, np.float32)) for name in fillers if plan.measures}
    last = jax.lax.cond(jnp.array(list(is_finite.values())).all(), measured, lambda: blank)
    return fillers, _Findings(steps, last, ridge, is_finite, is_same)


def _course(site: SiteShape, calls: Sequence[_Findings]) -> Course:
    """Joins one layer's findings from all calls of `_loop`, in their order."""
    steps = jax.tree.map(lambda *some: np.concatenate(some), *(c.steps[site.name] for c in calls))
    ((solver, (measures, ranks, converged)),) = steps.items()
    return Course(
        measures=list(map(Measures, *measures)),
        last=calls[-1].last.get(site.name),
        solver=solver,
        rank=None if ranks is None else int(ranks[-1]),
        converged=bool(converged.all()),
        is_finite=bool(calls[-1].is_finite[site.name]),
    )
