"""`fit_filler`, and the public functions that go with it. They run on the host, and check input."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_filler.core import Model, Params, before_fit, corrections_of, list_sites, with_correction
from jax_filler.core.kinds.filler import Filler
from jax_filler.errors import InputError, check_choice, check_not_traced, check_positive, check_rate
from jax_filler.graph import Graph, GraphLike, StreamLike, drop_edges, prepare, sees_only_the_past
from jax_filler.graph.stream import Stream, is_stream
from jax_filler.linalg import Factor
from jax_filler.methods.filler.factors import OTHER_FEATURES
from jax_filler.methods.filler.on_graph import factorise, fit_on_graph
from jax_filler.methods.filler.on_stream import fit_on_stream
from jax_filler.methods.filler.report import FillerReport
from jax_filler.methods.filler.transform import filler, links_per_node
from jax_filler.support import progress
from jax_filler.training.seeds import for_each_seed, keys_or_default

EXPECTATIONS = ("removal", "new-nodes")

Perturbation = float | Callable[[Graph, jax.Array], GraphLike]


@sees_only_the_past
def fit_filler(
    model: Model,
    params: Params,
    graph: GraphLike | StreamLike,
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
    measure: bool = True,
) -> tuple[Params, FillerReport | list[FillerReport]]:
    """Hardens a trained model against missing edges. It needs no labels and no gradients.

    Each layer with input `H [nodes, width]` gains a term with a matrix `W [width, outputs]`:

        z = AGG(H, A) + s(A) H W            s(A) = (nodes / (nodes + directed edges))^exponent
        W += step_size pinv(H) (z(A) - z(no edges))        in each iteration, from W = 0

    With `local`, each node has its own scale, `(1 + 2 r degree)^-exponent`, where `r` is the
    graph's mean degree over the training graph's. The layers are then fitted in turn, each on the
    input that it gets without edges, to give what the original model gives with them.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the correction beside them. An
            earlier FILLER correction is replaced; a buffer counts as part of the model.
        graph: the training graph, or a stream of graphs, which gives the fit on their union. A
            stream is read once for each iteration, or with `local` once for each layer.
        local: whether to fit `filler-local` in place of the paper's version. It also helps single
            nodes that have lost their edges in an otherwise intact graph.
        expect: `"new-nodes"`, with `local`, if nodes will arrive that the fit has not seen. The
            ridge is then chosen on rows held out of the fit.
        step_size: the paper's `k`. It is 0.2 by default, and 1 with `local`.
        iterations: how often `W` is updated: by default 5 times, and once with `local`.
        exponent: the paper's `n`. At 0 the scale is always 1, which the paper calls ER-Basic.
        ridge: the first layer's ridge penalty, as a multiple of the mean eigenvalue of `HᵀH`. By
            default it is 0, or is chosen if `expect` is `"new-nodes"`.
        solver: `"svd"`; `"cholesky"`; `"iterative"`, for wide and sparse input; `"gradient"`, which
            trains `W` with Adam; or `"auto"`. The last uses the SVD up to a width of 3,000, and
            iterates beyond. It also iterates on sparse features with 1,025 columns or more and at
            least 1.5 nodes per column, and goes back to the SVD if that does not converge. On a TPU
            it takes Cholesky's in place of an SVD wider than 256, which would compile slowly.
        perturbation: the damage to fit for, by default the removal of all edges. It is the share of
            edges to remove at random, or a function `(graph, key) -> graph`. A value other than the
            default needs a `key`, and cannot be combined with `local`.
        draws: how many perturbed graphs each iteration averages.
        factor: the result of `factorise_features`, to share it between fits on the same features.
            A stream takes none.
        key: one key, or a batch of them for `params` with a leading seed axis.
        measure: false leaves the report's curves empty, which saves passes over the graph.

    Returns:
        The params, and a `FillerReport`; for a batch of keys, a list of them.

    Raises:
        InputError: for a bad option, a `factor` of other features, or a layer that ignores the
            graph that it is given.
        FitError: if a layer's output is not finite.

    Example:
        >>> repaired, report = jf.fit_filler(model, params, graph)
        >>> report.layers["layer_0"].remaining_gap < 1
        True
    """
    check_not_traced(
        "fit_filler", "`filler_step` or `filler`", params, graph, key, step_size, ridge
    )
    transform = filler(
        model,
        local=local,
        step_size=step_size,
        iterations=iterations,
        exponent=exponent,
        ridge=ridge or 0.0,
        solver=solver,
    )
    check_positive("draws", draws)
    check_choice("expectation", expect, EXPECTATIONS)
    if (for_new_nodes := expect == "new-nodes") and not local:
        raise InputError("The paper's scale cannot single out a new node. Pass local=True too.")
    _check_perturbation(perturbation, local, key)
    data = Stream(graph) if is_stream(graph) else prepare(graph)  # type: ignore[arg-type]
    if factor is not None and (isinstance(data, Stream) or not isinstance(factor, Factor)):
        raise InputError(OTHER_FEATURES)
    if isinstance(data, Stream):
        data.check_repeatable("fit_filler")
    # Without a key nothing is drawn, so the default one only says that there is one seed.
    keys, chooses_ridge = keys_or_default(key), for_new_nodes and ridge is None
    shares_factor = keys.ndim > 0 or (perturbation != 1 and transform.iterations > 1)

    def fit(params: Params, key: jax.Array, seed: int) -> tuple[Params, FillerReport]:
        nonlocal factor
        draw = None if perturbation == 1 else functools.partial(_draw, perturbation, draws, key)
        if isinstance(data, Stream):
            return fit_on_stream(transform, params, data, draw, chooses_ridge, measure)
        if factor is None and shares_factor and list_sites(model, params, data)[0].reads_features:
            factor = factorise(data, solver)
        options = draw, for_new_nodes, chooses_ridge, measure
        return fit_on_graph(transform, params, data, factor, *options)

    with progress.working("fitting FILLER"):
        return for_each_seed(fit, before_fit(params, Filler.name), keys)


def pin_mean_degree(params: Params, mean_degree: float | GraphLike) -> Params:
    """Returns `params` whose FILLER correction uses a fixed mean degree in place of each graph's.

    A node's output then depends on its own neighbourhood alone. Pass the number of directed edges
    per node, or a graph to take it from. Once pinned, the paper's correction no longer grows as
    edges are removed, so pin it to the graph that it will serve.

    Example:
        >>> pinned = jf.pin_mean_degree(jf.fit_filler(model, params, graph)[0], graph)
    """
    if isinstance(mean_degree, Graph | tuple):
        mean_degree = float(links_per_node(prepare(mean_degree)))
    check_positive("mean_degree", mean_degree, or_zero=True)
    pinned: dict[str, Any] = {
        site: {**arrays, "mean_degree": np.full(arrays["exponent"].shape, mean_degree, "float32")}
        for site, arrays in corrections_of(params, Filler.name).items()
    }
    return with_correction(params, Filler.name, pinned) if pinned else params


@sees_only_the_past
def factorise_features(graph: GraphLike, *, solver: str = "auto") -> Factor:
    """Factorises the node features, which is most of a FILLER fit's work when they are wide.

    Pass the result as `factor` to each fit on the same nodes and features, whatever the model or
    the edges.

    Example:
        >>> factor = jf.factorise_features(graph)
        >>> repaired, _ = jf.fit_filler(model, params, graph, factor=factor)
    """
    return factorise(prepare(graph), solver)


def _check_perturbation(perturbation: Perturbation, local: bool, key: jax.Array | None) -> None:
    if not callable(perturbation):
        check_rate("perturbation", perturbation)
        check_positive("perturbation", perturbation)
    if perturbation != 1 and local:
        raise InputError("local=True always fits on the graph without edges: drop `perturbation`.")
    if perturbation != 1 and key is None:
        raise InputError("A random perturbation needs a `key`.")


def _draw(
    perturbation: Perturbation,
    draws: int,
    key: jax.Array,
    graph: Graph,
    iteration: int,
    batch: int = 0,
) -> list[Graph]:
    """Returns the perturbed graphs for one iteration, and for this `batch` of a stream."""
    key = jax.random.fold_in(key, iteration)
    keys = jax.random.split(jax.random.fold_in(key, batch) if batch else key, draws)
    if callable(perturbation):
        return [prepare(perturbation(graph, draw)) for draw in keys]
    return [drop_edges(graph, perturbation, key=draw) for draw in keys]
