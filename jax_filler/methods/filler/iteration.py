"""Drives the compiled parts of one FILLER fit from the host, checks them, and reports."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_filler.core import Model, Params, SiteShape
from jax_filler.errors import FitError, InputError
from jax_filler.graph import Graph
from jax_filler.graph.features import keep_rows
from jax_filler.linalg import Factor
from jax_filler.methods.filler import step
from jax_filler.methods.filler.gap import Gap, Measures, measure_gaps, measure_isolated_gaps
from jax_filler.methods.filler.report import FillerReport, LayerReport
from jax_filler.methods.filler.ridge import choose_ridge


@dataclasses.dataclass
class Fit:
    """One fit of one model. A `ridge` of None is chosen when the first layer is first solved."""

    model: Model
    graph: Graph
    sites: Sequence[SiteShape]
    local: bool
    solver: str
    ridge: float | None
    features_factor: Factor | None
    key: Any

    def __post_init__(self) -> None:
        self._factors = {
            site.name: self.features_factor for site in self.sites if site.reads_features
        }
        self._given = tuple(self._factors)
        self._steps: dict[str, Any] = {
            site.name: np.zeros((site.input_widths[-1], site.width), np.float32)
            for site in self.sites
        }
        self._used: dict[str, tuple[str, Any]] = {}

    def iterate(
        self,
        params: Params,
        iterations: int,
        step_size: float,
        perturb: Callable[[int], Sequence[Graph] | None],
    ) -> tuple[Params, FillerReport]:
        """`perturb(iteration)` draws the perturbed graphs."""
        # The paper solves all layers from one pass. A local layer needs those before it in place.
        rounds = [[site] for site in self.sites] if self.local else [self.sites]
        gaps, measures = self._measure(params, perturb(0))
        self._check_edges_matter(measures)
        course = [measures]
        for iteration in range(1, iterations + 1):
            for sites in rounds:
                steps = {site.name: self._solve(site, gaps.pop(site.name)) for site in sites}
                params = _add_steps(params, steps, step_size)
                gaps.clear()  # before the next pass allocates its own
                gaps, measures = self._measure(params, perturb(iteration))
            course.append(measures)
        return params, FillerReport({site.name: self._report(site, course) for site in self.sites})

    def _measure(
        self, params: Params, perturbed: Sequence[Graph] | None
    ) -> tuple[dict[str, Gap], dict[str, Measures]]:
        gaps = _measure(self.model, params, self.graph, perturbed, self.local, self._given)
        measures = jax.device_get({name: gap.measures for name, gap in gaps.items()})
        for site in self.sites:
            if not np.isfinite([measures[site.name].gap, measures[site.name].output]).all():
                cause = "Lower the step size" if self._used else "Check its weights and its input"
                raise FitError(f"The output of layer {site.name!r} is not finite. {cause}.")
        return gaps, measures

    def _solve(self, site: SiteShape, gap: Gap) -> jax.Array:
        factor = self._factors.get(site.name) or _factorise(gap.h, self.solver)
        is_first = site is self.sites[0]
        if is_first:
            self._factors[site.name] = factor  # no correction comes before it
        if self.ridge is None:
            h = _keep_rows(self.graph.nodes, self.graph.node_mask) if gap.h is None else gap.h
            self.ridge = choose_ridge(h, gap.target, self.key)
        ridge = float(self.ridge) if is_first else 0.0
        self._steps[site.name], rank = _solve(factor, gap.target, ridge, self._steps[site.name])
        self._used[site.name] = factor.solver, rank
        return self._steps[site.name]

    def _check_edges_matter(self, measures: Mapping[str, Measures]) -> None:
        if not np.any(np.asarray(self.graph.degree)):
            return
        for site in self.sites:
            if measures[site.name].gap == 0 and measures[site.name].output > 0:
                raise InputError(
                    f"Layer {site.name!r} gives the same output on the perturbed graph, so it does "
                    "not read the edges that it is given. Does it keep a cached adjacency?"
                )

    def _report(self, site: SiteShape, course: Sequence[Mapping[str, Measures]]) -> LayerReport:
        measures = Measures(*np.array([entry[site.name] for entry in course]).T)
        solver, rank = self._used[site.name]
        return LayerReport(
            solver=solver,
            width=site.input_widths[-1],
            rank=None if rank is None else int(rank),
            ridge=(self.ridge or 0.0) if site is self.sites[0] else 0.0,
            gap=np.asarray(measures.gap / (measures.gap[0] or 1)),
            stability=np.asarray(measures.stability),
            robustness=np.asarray(measures.robustness),
        )


@jax.jit(static_argnums=(0, 4, 5))
def _measure(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    local: bool,
    factorised: tuple[str, ...],
) -> dict[str, Any]:
    """Leaves out the inputs that are `factorised` already, which `jit` would copy."""
    if local:
        gaps = measure_isolated_gaps(model, params, graph)
    else:
        gaps = measure_gaps(model, params, graph, perturbed)
    return {name: gap._replace(h=None) if name in factorised else gap for name, gap in gaps.items()}


@jax.jit
def _solve(factor: Factor, target: jax.Array, ridge: float, guess: jax.Array) -> tuple[Any, Any]:
    return factor.solve(target, ridge, guess), factor.rank


_factorise = jax.jit(step.factorise, static_argnums=1)
_add_steps = jax.jit(step.add_steps)
_keep_rows = jax.jit(keep_rows)
