"""One iteration of FILLER, as a pure function."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jax_filler import linalg
from jax_filler.core import Model, Params, corrections_of, list_sites, with_correction
from jax_filler.core.corrections import FILLER
from jax_filler.errors import check_choice
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.methods.filler.gap import measure_gaps
from jax_filler.methods.filler.gradient import GradientFactor

SOLVERS = (*linalg.SOLVERS, "gradient")


def filler_step(
    model: Model,
    params: Params,
    graph: GraphLike,
    *,
    step_size: float | jax.Array = 0.2,
    ridge: float | jax.Array = 0.0,
    solver: str = "auto",
    perturbed: Sequence[GraphLike] | None = None,
) -> Params:
    """One iteration at every layer: `W += step_size pinv(H) (AGG(H, A) - AGG(H, no edges))`.

    It is pure, for your own `jit`, `vmap` and `grad`, and so checks no value. It goes on from the
    FILLER correction in `params`, or starts the paper's from zero. `perturbed` lists graphs whose
    mean aggregation takes the place of the one without edges. See `fit_filler` for the rest.
    """
    graph = prepare(graph)
    if not corrections_of(params, FILLER):
        params = with_zero_filler(model, params, graph, local=False, exponent=1.0)
    others = None if perturbed is None else [prepare(other) for other in perturbed]
    steps = {
        name: factorise(gap.h, solver).solve(gap.target, ridge)
        for name, gap in measure_gaps(model, params, graph, others).items()
    }
    return add_steps(params, steps, step_size)


def with_zero_filler(
    model: Model, params: Params, graph: Graph, *, local: bool, exponent: float
) -> Params:
    """`params` with a FILLER correction that changes nothing yet."""
    setting = {"node_exponent" if local else "graph_exponent": np.float32(exponent)}
    zeros = {
        site.name: {"kernel": np.zeros((site.input_widths[-1], site.width), np.float32), **setting}
        for site in list_sites(model, params, graph)
    }
    return with_correction(params, FILLER, jax.device_put(zeros))


def add_steps(
    params: Params, steps: Mapping[str, jax.Array], step_size: float | jax.Array
) -> Params:
    """The terms of all iterations are linear, so they add up in one matrix."""
    fillers = {
        name: {**filler, "kernel": filler["kernel"] + step_size * steps[name]}
        for name, filler in corrections_of(params, FILLER).items()
    }
    return with_correction(params, FILLER, fillers)


def choose_solver(solver: str, width: int) -> str:
    check_choice("solver", solver, SOLVERS)
    return solver if solver == "gradient" else linalg.choose_solver(solver, width)


def factorise(h: Features, solver: str) -> linalg.Factor:
    solver = choose_solver(solver, h.shape[1])
    return GradientFactor(h) if solver == "gradient" else linalg.factorise(h, solver)
