"""`fit_filler`: its options, and their checks."""

from collections.abc import Callable
from typing import Any

import jax

from jax_filler.core import Model, Params, list_sites
from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.graph import Graph, GraphLike, drop_edges, prepare
from jax_filler.graph.features import keep_rows
from jax_filler.linalg import Factor
from jax_filler.methods.filler import step
from jax_filler.methods.filler.iteration import Fit
from jax_filler.methods.filler.report import FillerReport
from jax_filler.methods.per_seed import for_each_seed
from jax_filler.ops.bits import as_key

EXPECTATIONS = ("removal", "new-nodes")

Perturbation = float | Callable[[Graph, jax.Array], GraphLike]


def fit_filler(
    model: Model,
    params: Params,
    graph: GraphLike,
    *,
    local: bool = False,
    expect: str = "removal",
    step_size: float | None = None,
    iterations: int | None = None,
    exponent: float = 1.0,
    ridge: float | None = None,
    solver: str = "auto",
    perturbation: Perturbation = 1.0,
    draws: int = 10,
    factor: Factor | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, Any]:
    """Hardens a trained model against missing edges. It needs no labels and no gradients.

    Each layer with input `H [nodes, width]` gains a term with a matrix `W [width, outputs]`:

        z = AGG(H, A) + s(A) H W            s(A) = (nodes / (nodes + directed edges))^exponent
        W += step_size pinv(H) (z(A) - z(no edges))        in each iteration, from W = 0

    With `local`, each node has its own scale, `(1 + 2 r degree)^-exponent`, where `r` is the
    graph's mean degree over the training graph's. The layers are then fitted in turn, each on
    the input that it gets without edges, to give what the original model gives with them.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the correction beside them.
            An earlier FILLER correction is replaced; a buffer counts as part of the model.
        graph: the training graph.
        local: `filler-local`, which also helps single cut-off nodes, in place of the paper's.
        expect: `"new-nodes"`, with `local`, if nodes will arrive that the fit has not seen. The
            ridge is then chosen on rows held out of the fit.
        step_size: the paper's `k`; by default 0.2, and 1 with `local`.
        iterations: by default 5, and 1 with `local`.
        exponent: the paper's `n`. At 0 the scale is always 1, which is its ER-Basic.
        ridge: on the first layer, as a multiple of the mean eigenvalue of `HᵀH`. By default 0,
            unless `expect` has it chosen.
        solver: `"svd"`; `"iterative"`, for wide and sparse input; `"gradient"`, which trains `W`
            with Adam; or `"auto"`, the SVD up to a width of 3,000 and iterative beyond.
        perturbation: in place of no edges, the share of them to remove at random, or a function
            `(graph, key) -> graph`. It needs a `key`, and does not go with `local`.
        draws: how many perturbed graphs each iteration averages.
        factor: from `factorise_features`, to share it between fits on the same features.
        key: one key, or a batch of them for `params` with a leading seed axis.

    Returns:
        The params, and a `FillerReport`; for a batch of keys, a list of them.

    Raises:
        InputError: for a bad option, or a layer that ignores the graph that it is given.
        FitError: if a layer's output is not finite.
    """
    graph = prepare(graph)
    step_size = (1.0 if local else 0.2) if step_size is None else step_size
    iterations = (1 if local else 5) if iterations is None else iterations
    for name, value in {"step_size": step_size, "iterations": iterations, "draws": draws}.items():
        check_positive(name, value)
    check_positive("exponent", exponent, or_zero=True)
    check_positive("ridge", ridge or 0.0, or_zero=True)
    check_choice("solver", solver, step.SOLVERS)
    check_choice("expectation", expect, EXPECTATIONS)
    if expect == "new-nodes" and not local:
        raise InputError("The paper's scale cannot single out a new node. Pass local=True too.")
    if ridge is None and expect == "removal":
        ridge = 0.0
    _check_perturbation(perturbation, local, key)

    def fit(params: Params, key: Any, seed: int = 0) -> tuple[Params, FillerReport]:
        nonlocal factor
        sites = list_sites(model, params, graph)
        if factor is None and sites[0].reads_features:
            factor = factorise_features(graph, solver=solver)
        key = jax.random.key(0) if key is None and ridge is None else key
        run = Fit(model, graph, sites, local, solver, ridge, factor, key)
        params = step.with_zero_filler(model, params, graph, local=local, exponent=exponent)
        return run.iterate(
            params,
            iterations,
            step_size,
            lambda i: _draw_graphs(graph, perturbation, draws, key, i),
        )

    if key is None or as_key(key).ndim == 0:
        return fit(params, key)
    return for_each_seed(fit, params, as_key(key))


def factorise_features(graph: GraphLike, *, solver: str = "auto") -> Factor:
    """The first layer's factorisation, which is most of a fit's work on wide features.

    Pass it as `factor` to each fit on the same nodes and features, whatever the model or edges.
    """
    return _factorise_features(prepare(graph), solver)


@jax.jit(static_argnums=1)
def _factorise_features(graph: Graph, solver: str) -> Factor:
    return step.factorise(keep_rows(graph.nodes, graph.node_mask), solver)


def _check_perturbation(perturbation: Perturbation, local: bool, key: jax.Array | None) -> None:
    if not callable(perturbation):
        check_rate("perturbation", perturbation)
        check_positive("perturbation", perturbation)
    if perturbation != 1 and local:
        raise InputError("local=True always fits on the graph without edges: drop `perturbation`.")
    if perturbation != 1 and key is None:
        raise InputError("A random perturbation needs a `key`.")


def _draw_graphs(
    graph: Graph, perturbation: Perturbation, draws: int, key: jax.Array, iteration: int
) -> list[Graph] | None:
    if perturbation == 1:
        return None
    keys = jax.random.split(jax.random.fold_in(key, iteration), draws)
    if callable(perturbation):
        return [prepare(perturbation(graph, draw)) for draw in keys]
    return [drop_edges(graph, perturbation, key=draw) for draw in keys]
