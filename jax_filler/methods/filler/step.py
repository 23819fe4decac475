"""One iteration of FILLER, as a pure function."""

from collections.abc import Mapping, Sequence

import chex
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

# On a graph as dense as the training graph the local scale is 1 / (1 + 2 degree). The weight
# falls as the graph thins, since then even a node with edges has lost most of its own.
_INTACT_DEGREE_WEIGHT = 2.0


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
    setting = {"exponent": np.float32(exponent)}
    if local:
        mean = np.sum(np.asarray(graph.degree)) / max(np.count_nonzero(graph.node_mask), 1)
        setting["degree_weight"] = np.float32(_INTACT_DEGREE_WEIGHT / (mean or 1))
    zeros = {
        site.name: {"kernel": np.zeros((site.input_widths[-1], site.width), np.float32), **setting}
        for site in list_sites(model, params, graph)
    }
    return with_correction(params, FILLER, jax.device_put(zeros))


def add_steps(
    params: Params, steps: Mapping[str, jax.Array], step_size: float | jax.Array
) -> Params:
    """The terms of all iterations are linear, so they add up in one matrix."""
    fillers = corrections_of(params, FILLER)
    for name, step in steps.items():
        chex.assert_equal_shape([step, fillers[name]["kernel"]])
    stepped = {
        name: {**fillers[name], "kernel": fillers[name]["kernel"] + step_size * step}
        for name, step in steps.items()
    }
    return with_correction(params, FILLER, fillers | stepped)


def factorise(h: Features, solver: str) -> linalg.Factor:
    check_choice("solver", solver, SOLVERS)
    return GradientFactor(h) if solver == "gradient" else linalg.factorise(h, solver)
