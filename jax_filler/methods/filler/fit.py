"""FILLER's public functions.

`filler_step` is one pure iteration, for use under JAX's transformations. `fit_filler` runs on the
host: it checks its input, runs the iterations in a compiled loop, and builds the report. Both rest
on `step.iterate`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core import (
    Arrays,
    Model,
    Params,
    SiteShape,
    before_fit,
    corrections_of,
    list_sites,
    with_correction,
)
from jax_filler.errors import (
    FitError,
    InputError,
    check_choice,
    check_not_traced,
    check_positive,
    check_rate,
)
from jax_filler.graph import Graph, GraphLike, drop_edges, prepare, sees_only_the_past
from jax_filler.graph.features import identity, keep_rows
from jax_filler.graph.sharding import off_the_mesh
from jax_filler.linalg import SVD_MAX_WIDTH, Factor
from jax_filler.linalg.ridge import ridge_for
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.methods.filler.factors import SOLVERS, FeaturesFactor
from jax_filler.methods.filler.report import FillerReport, LayerReport, Measures
from jax_filler.methods.filler.step import (
    Filler,
    Gap,
    iterate,
    links_per_node,
    visit_gaps,
    with_zero_filler,
)
from jax_filler.ops.bits import as_key
from jax_filler.ops.hoist import hoist_invariants
from jax_filler.support import progress
from jax_filler.training.memory import check_program
from jax_filler.training.seeds import for_each_seed, keys_or_default

EXPECTATIONS = ("removal", "new-nodes")

_STEP_SIZE, _ITERATIONS = {False: 0.2, True: 1.0}, {False: 5, True: 1}  # keyed by `local`

Perturbation = float | Callable[[Graph, jax.Array], GraphLike]
_Steps = dict[str, dict[str, tuple[Measures, jax.Array | None, jax.Array | bool]]]


def filler_step(
    model: Model,
    params: Params,
    graph: GraphLike,
    *,
    local: bool | None = None,
    step_size: float | jax.Array | None = None,
    ridge: float | jax.Array = 0.0,
    solver: str = "auto",
    perturbed: Sequence[GraphLike] | None = None,
    factor: Factor | None = None,
) -> Params:
    """Runs one iteration of `fit_filler`, with the same arguments and defaults.

    The function is pure, for use under your own `jit`, `vmap` and `grad`. It therefore cannot check
    the values of arrays: a `factor` of other features gives NaN, and no error.

    It continues from the FILLER correction in `params`, and keeps their pytree structure. If there
    is no correction, it starts one from zero. For a `scan` or `fori_loop`, whose carry cannot
    change its structure, begin with `with_zero_filler`.

    `perturbed` lists graphs over which each aggregation is averaged. That mean then takes the place
    of the aggregation without edges.

    Example:
        >>> step = jax.jit(lambda params, graph: jf.filler_step(model, params, graph))
        >>> repaired = step(params, graph)
    """
    graph = prepare(graph)
    if not corrections_of(params, Filler.name):
        params = with_zero_filler(model, params, graph, local=bool(local))
    if local not in (None, _is_local(params)):
        raise InputError(f"local={local}, but params holds the other version's correction.")
    if any("mean_degree" in arrays for arrays in corrections_of(params, Filler.name).values()):
        raise InputError("A fit cannot go on once the mean degree is pinned. Pin it afterwards.")
    size: float | jax.Array = _STEP_SIZE[_is_local(params)] if step_size is None else step_size
    if (features := _checked_type(factor, graph := graph.parts)) is not None:
        size = jnp.where(
            (features.identity == identity(graph.nodes, graph.node_mask)).all(), size, jnp.nan
        )
    others = None if perturbed is None else [prepare(other).parts for other in perturbed]
    return iterate(model, params, graph, others, size, ridge, solver, features)[0]


@sees_only_the_past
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
        graph: the training graph.
        local: whether to fit `filler-local` in place of the paper's version. It also helps single
            nodes that have lost their edges in an otherwise intact graph.
        expect: `"new-nodes"`, with `local`, if nodes will arrive that the fit has not seen. The
            ridge is then chosen on rows held out of the fit.
        step_size: the paper's `k`. It is 0.2 by default, and 1 with `local`.
        iterations: how often `W` is updated: by default 5 times, and once with `local`.
        exponent: the paper's `n`. At 0 the scale is always 1, which the paper calls ER-Basic.
        ridge: the first layer's ridge penalty, as a multiple of the mean eigenvalue of `HᵀH`. By
            default it is 0, or is chosen if `expect` is `"new-nodes"`.
        solver: `"svd"`; `"iterative"`, for wide and sparse input; `"gradient"`, which trains `W`
            with Adam; or `"auto"`. The last uses the SVD up to a width of 3,000, and iterates
            beyond. It also iterates on sparse features with 1,025 columns or more and at least 1.5
            nodes per column, and goes back to the SVD if that does not converge.
        perturbation: the damage to fit for, by default the removal of all edges. It is the share of
            edges to remove at random, or a function `(graph, key) -> graph`. A value other than the
            default needs a `key`, and cannot be combined with `local`.
        draws: how many perturbed graphs each iteration averages.
        factor: the result of `factorise_features`, to share it between fits on the same features.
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
    check_not_traced("fit_filler", "`filler_step`", params, graph, key, step_size, ridge)
    graph = prepare(graph)
    step_size = _STEP_SIZE[local] if step_size is None else step_size
    iterations = _ITERATIONS[local] if iterations is None else iterations
    for name, value in {"step_size": step_size, "iterations": iterations, "draws": draws}.items():
        check_positive(name, value)
    check_positive("exponent", exponent, or_zero=True)
    check_positive("ridge", ridge or 0.0, or_zero=True)
    check_choice("solver", solver, SOLVERS)
    check_choice("expectation", expect, EXPECTATIONS)
    if expect == "new-nodes" and not local:
        raise InputError("The paper's scale cannot single out a new node. Pass local=True too.")
    _check_perturbation(perturbation, local, key)
    features, keys = _checked_type(factor, graph.parts), None if key is None else as_key(key)
    # Perturbed graphs are drawn on the host, so with them each iteration is a call of its own.
    count = iterations if perturbation == 1 else 1
    # For new nodes the mask stays an argument, so fits with and without some nodes share a program.
    is_whole = graph.parts is graph and expect == "removal"
    has_all_nodes = is_whole and bool(np.asarray(graph.node_mask).all())
    plan = _Plan(solver, count, expect == "new-nodes", measure, has_all_nodes)
    is_repeated = count < iterations or (keys is not None and keys.ndim > 0)

    def fit(params: Params, key: jax.Array, seed: int = 0) -> tuple[Params, FillerReport]:
        nonlocal features
        sites = list_sites(model, params, graph)
        if features is None and is_repeated and sites[0].reads_features:
            features = _factorise_features(graph.parts, solver)
        params = zero = with_zero_filler(model, params, graph, local=local, exponent=exponent)
        course, chosen = (
            [],
            np.float32(np.nan if ridge is None and plan.may_choose_ridge else ridge or 0),
        )
        for done in range(0, iterations, count):
            perturbed = _draw_graphs(graph, perturbation, draws, key, done)
            graphs = graph.parts, perturbed and [other.parts for other in perturbed]
            given = params, *graphs, np.float32(step_size), chosen, features
            with progress.working("fitting FILLER"):
                check_program("FILLER's fit", _loop, model, plan, *given)
                fillers, found = off_the_mesh(jax.block_until_ready(_loop(model, plan, *given)))
            params = with_correction(params, Filler.name, fillers)
            course.append(jax.device_get(found))
        layers = _report(sites, graph, course)
        first = layers[sites[0].name]
        if solver == "auto" and not first.converged and first.width <= SVD_MAX_WIDTH:
            features = _factorise_features(graph.parts, "svd")
            return fit(zero, key)
        return params, FillerReport(layers)

    # Without a key nothing is drawn, so the default one only says that there is one seed.
    return for_each_seed(fit, before_fit(params, Filler.name), keys_or_default(keys))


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
    pinned: Any = {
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
    return _factorise_features(prepare(graph).parts, solver)


_factorise_features = jax.jit(FeaturesFactor.of, static_argnums=1)
_OTHER_FEATURES = "`factor` must come from `factorise_features`, for these very nodes and features."


def _checked_type(factor: Factor | None, graph: Graph) -> FeaturesFactor | None:
    """Returns `factor`, or raises if it is not a `FeaturesFactor` of the features' shape."""
    if factor is None or (isinstance(factor, FeaturesFactor) and factor.shape == graph.nodes.shape):
        return factor
    raise InputError(_OTHER_FEATURES)


def _is_local(params: Params) -> bool:
    return any("degree_weight" in arrays for arrays in corrections_of(params, Filler.name).values())


def _gaps(
    model: Model, params: Params, graph: Graph, perturbed: Sequence[Graph] | None
) -> dict[str, Gap]:
    """Returns each corrected layer's `Gap` by the layer's name, without changing any weights."""
    gaps: dict[str, Gap] = {}
    visit_gaps(model, params, graph, perturbed, lambda gap: gaps.update({gap.site.name: gap}))
    return gaps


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
    features: FeaturesFactor | None,
) -> tuple[dict[str, Arrays], _Findings]:
    """Runs the plan's iterations, and returns each layer's FILLER arrays with the findings.

    If `ridge` is NaN and the plan allows it, the ridge is first chosen on held-out rows.
    """

    if plan.has_all_nodes:  # as a constant, the mask costs no copy of each layer's input
        graph = dataclasses.replace(graph, node_mask=jnp.ones_like(graph.node_mask))

    def chosen_ridge() -> jax.Array:
        gap = next(iter(_gaps(model, params, graph, None).values()))
        h = keep_rows(gap.site.h, graph.node_mask)
        return ridge_for(scale_columns(h, column_scales(h)), graph, gap.target)

    def step(fillers: dict[str, Arrays]) -> tuple[dict[str, Arrays], _Steps]:
        before = with_correction(params, Filler.name, fillers)
        settings = step_size, ridge, plan.solver, features
        after, solved = iterate(model, before, graph, perturbed, *settings)
        # A local step meets each gap only once it has changed the layers before.
        gaps = _gaps(model, before, graph, None) if plan.measures and _is_local(params) else {}
        found = {
            name: {factor.solver: (Measures.of(gaps.get(name, gap)), factor.rank, converged)}
            for name, (gap, factor, converged) in solved.items()
        }
        return corrections_of(after, Filler.name), found

    is_same = (
        features is None or (features.identity == identity(graph.nodes, graph.node_mask)).all()
    )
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


def _report(
    sites: Sequence[SiteShape], graph: Graph, course: Sequence[_Findings]
) -> dict[str, LayerReport]:
    """Builds each layer's report from the findings of all calls of `_loop`, in their order.

    It raises if the factor belongs to other features, if a layer's output is not finite, or if a
    layer ignores the graph that it is given.
    """
    layers: dict[str, LayerReport] = {}
    end = course[-1]
    if not end.has_same_features:
        raise InputError(_OTHER_FEATURES)
    for site in sites:
        steps = jax.tree.map(
            lambda *parts: np.concatenate(parts), *(found.steps[site.name] for found in course)
        )
        ((solver, (measures, ranks, converged)),) = steps.items()
        table = np.column_stack([np.array(measures), *([end.last[site.name]] if end.last else [])])
        gap, stability, robustness, output = table
        if not ((finite := np.isfinite(gap + output)).all() and end.is_finite[site.name]):
            cause = "Lower the step size" if finite[0] else "Check its weights and its input"
            raise FitError(f"The output of layer {site.name!r} is not finite. {cause}.")
        if gap[0] == 0 and output[0] > 0 and np.asarray(graph.degree).any():
            raise InputError(
                f"Layer {site.name!r} gives the same output on the perturbed graph, so it does "
                "not read the edges that it is given. Does it keep a cached adjacency?"
            )
        rank = None if ranks is None else int(ranks[-1])
        ridge = 0.0 if layers else float(str(end.ridge))  # 0.3 as given, not as float32 has it
        curves = np.array([gap / (gap[0] or 1), stability, robustness])[
            :, : None if end.last else 0
        ]
        layers[site.name] = LayerReport(
            solver,
            site.input_widths[-1],
            rank,
            ridge,
            curves[0],
            curves[1],
            curves[2],
            bool(converged.all()),
        )
    return layers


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
    """Returns one iteration's perturbed graphs, or None if the perturbation removes all edges."""
    if perturbation == 1:
        return None
    keys = jax.random.split(jax.random.fold_in(key, iteration), draws)
    if callable(perturbation):
        return [prepare(perturbation(graph, draw)) for draw in keys]
    return [drop_edges(graph, perturbation, key=draw) for draw in keys]
