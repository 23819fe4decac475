"""FILLER as pure functions, for a training loop of your own.

FILLER makes a trained GNN robust to missing edges without changing its weights. A layer with the
input `H [nodes, width]` gains a *correction*, a linear term with a kernel `W [width, outputs]`:

    z(A) = AGG(H, A) + scale(A) H W

`AGG` is the layer's own aggregation on the graph `A`. The scale is 1 without edges, and falls as
there are more. The layer's *gap* is what it loses without its edges, and each *iteration* closes a
share of that by least squares, starting from `W = 0`:

    gap = z(A) - z(no edges)                              [nodes, outputs]
    W += step_size argmin over D of |H D - gap|^2         from the sums HᵀH and Hᵀ gap

There are two versions. The *paper's*, from "Filling in the GAP: Achieving Robust and Adaptive GNNs
through Post-Processing", has one scale for the whole graph, and fits all layers at once. The
*local* one has a scale for each node, so that it also helps a single node that has lost its edges.
It fits the layers in turn, each on the input that it gets without edges, and its gap is measured
from the uncorrected `AGG(H, A)`. With `r` the graph's mean degree over the training graph's:

    paper's:  scale = (1 + mean_degree)^-exponent
    local:    scale = (1 + 2 r degree)^-exponent

A *pass* here is one sweep over all batches of the data, and not a forward pass. A *site* is a
layer's aggregation. `filler` returns the functions, which run under `jit`, `vmap`, `scan` and
`grad`. `fit_filler` is built on them, and `step.py` computes the gaps.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import core, unstable
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.kinds.filler import Filler
from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.graph import Graph, GraphLike, prepare, takes_graphs
from jax_filler.graph.features import keep_rows
from jax_filler.linalg import Factor, NormalSums
from jax_filler.methods.filler.factors import SOLVERS, checked_factor
from jax_filler.methods.filler.step import gaps_of, has_local_filler, iterate, with_change
from jax_filler.params.staleness import with_blank_sketch

Number = float | jax.Array

_STEP_SIZE, _ITERATIONS = {False: 0.2, True: 1.0}, {False: 5, True: 1}  # keyed by `local`
# The 2 in the local scale (1 + 2 r degree)^-exponent. A fit stores `degree_weight`, which is this
# number over the training graph's mean degree, and stays fixed. The model multiplies it by the mean
# degree of the graph that it runs on, which gives 2 r. So the scale rises as the graph thins, since
# even a node that still has edges has then lost many.
_INTACT_DEGREE_WEIGHT = 2.0


class FillerState(NamedTuple):
    """What one pass of FILLER has added up. Its size does not depend on the number of batches.

    Attributes:
        sums: for each layer that the pass fits, the sums `HᵀH [width, width]` and
            `Hᵀ gap [width, outputs]`, where `H` is the layer's input.
        ridges: for each of those layers, the ridge penalty to solve with. It is 0 except in the
            model's first layer.
        nodes: the number of nodes seen, without padding.
        links: the number of directed edges seen, without self loops.
    """

    sums: dict[str, NormalSums]
    ridges: dict[str, jax.Array]
    nodes: jax.Array
    links: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FillerTransform:
    """The pure functions that `filler` returns, with its arguments as attributes."""

    model: Model = dataclasses.field(metadata={"static": True})
    local: bool = dataclasses.field(metadata={"static": True})
    iterations: int = dataclasses.field(metadata={"static": True})
    solver: str = dataclasses.field(metadata={"static": True})
    step_size: Number
    exponent: Number
    ridge: Number

    def passes(self, params: Params, batch: GraphLike) -> list[tuple[str, ...]]:
        """Lists the passes over the data that a whole fit takes, each by the layers that it fits.

        The paper's version takes one pass over all layers in each iteration. The local version
        takes one pass for each layer, since a layer's input depends on the corrections before it.
        Only the shapes of `batch` are read.
        """
        names = tuple(site.name for site in core.list_sites(self.model, params, batch))
        turns = [names[i : i + 1] for i in range(len(names))] if self.local else [names]
        return turns * self.iterations

    def init(
        self, params: Params, batch: GraphLike, layers: Sequence[str] | None = None
    ) -> FillerState:
        """Returns the empty state for one pass. It reads only the shapes of its arguments.

        `layers` names the layers that the pass fits, and is an entry of `passes`. The default, all
        layers, is right for the paper's version.
        """
        sites = {site.name: site for site in core.list_sites(self.model, params, batch)}
        layers, first = tuple(sites if layers is None else layers), next(iter(sites))
        if self.local and len(layers) > 1:
            raise InputError(
                "filler-local fits one layer in each pass. Give `init` each entry of `passes`."
            )
        if self.solver == "gradient":
            raise InputError("The solver 'gradient' needs all rows at once. Pass a single graph.")
        sums, ridges = {}, {}
        for name in layers:
            check_choice("layer", name, sites)
            site = sites[name]
            sums[name] = NormalSums.zeros(site.input_widths[-1], site.width, site.reads_features)
            # The first layer's input is usually the features, which can be wide enough for the
            # solution to memorise the training nodes. Hidden layers are narrow, and get no ridge.
            ridges[name] = jnp.array(self.ridge if name == first else 0, jnp.float32)
        return FillerState(sums, ridges, jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))

    def update(
        self,
        state: FillerState,
        params: Params,
        batch: GraphLike,
        perturbed: Sequence[GraphLike] | None = None,
    ) -> FillerState:
        """Adds a batch's `HᵀH` and `Hᵀ gap` to the state. All batches of a pass need equal params.

        By default the gap is measured against the batch without edges. `perturbed` may instead list
        copies of the batch with some edges changed. The gap is then measured against the layer's
        mean over those, and divided by their mean scale. The local version takes no `perturbed`.
        """
        return _update(self, state, params, prepare(batch), _prepared(perturbed))

    def solve(self, state: FillerState, params: Params) -> Params:
        """Ends a pass: solves for each layer, and adds `step_size` times the solution to its `W`.

        Params without a correction gain one, and so change their structure. For the carry of a
        `scan` or `fori_loop`, begin with `start`.
        """
        return solve_with_ranks(self, state, params)[0]

    def start(self, params: Params, graph: GraphLike) -> Params:
        """Returns `params` with `W = 0` at every layer, in the structure that a fit gives them.

        An earlier FILLER correction is replaced, and a blend that `harden` fitted on top is
        removed. The local version takes the training graph's mean degree from `graph`.
        """
        graph = prepare(graph)
        sites = core.list_sites(self.model, params, graph)
        shapes = {site.name: (site.input_widths[-1], site.width) for site in sites}
        zeros = _zeros(self, shapes, links_per_node(graph) if self.local else 0.0)
        return with_blank_sketch(core.with_correction(core.before_fit(params), Filler.name, zeros))

    def step(
        self,
        params: Params,
        graph: GraphLike,
        perturbed: Sequence[GraphLike] | None = None,
        factor: Factor | None = None,
    ) -> Params:
        """Runs one whole iteration on a graph that holds all the data, and returns the new params.

        That equals `init`, `update` and `solve` for all layers. But it factorises each layer's
        input `H` directly, which is quicker for wide features. `factor` is the result of
        `factorise_features(graph)`, and saves factorising the features again. `perturbed` is as in
        `update`: graphs to measure the gap against, in place of the graph without edges.
        """
        graph = prepare(graph)
        if not _checked_fillers(self, params):
            params = self.start(params, graph)
        fillers = _step(self, params, graph, _prepared(perturbed), factor)
        return core.with_correction(params, Filler.name, fillers)


def filler(
    model: Model,
    *,
    local: bool = False,
    step_size: float | jax.Array | None = None,
    iterations: int | None = None,
    exponent: float | jax.Array = 1.0,
    ridge: float | jax.Array = 0.0,
    solver: str = "auto",
) -> FillerTransform:
    """Returns FILLER as pure functions, for a loop of your own over any number of batches.

    FILLER adds `scale H W` to each layer with the input `H`, and fits `W` to the layer's *gap*,
    which is what its output loses when all edges are removed. In a pass over the data, `init` makes
    an empty state, `update` adds each batch's `HᵀH` and `Hᵀ gap` to it, and `solve` adds a share of
    the least-squares solution to `W`. The result equals `fit_filler` on the union of the batches.
    `step_size`, `exponent` and `ridge` may be traced.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        local: whether each node gets its own scale, by its degree. Otherwise the whole graph has
            one, by its mean degree, as in the FILLER paper.
        step_size: the share of each solution that is added to `W`. It is 0.2 by default, and 1 with
            `local`.
        iterations: how often `passes` has each layer fitted: by default 5 times, and once with
            `local`.
        exponent: how quickly the scale falls with the degree. At 0 the scale is always 1.
        ridge: the first layer's ridge penalty, as a multiple of the mean eigenvalue of `HᵀH`.
        solver: `"svd"`, `"cholesky"`, `"iterative"`, or `"auto"`, which chooses by the width of
            `H`. The method `step` also takes `"gradient"`, which trains `W` with Adam.

    Example:
        >>> filler, batches, repaired = jf.filler(model), [graph], params
        >>> update = jax.jit(filler.update)
        >>> for layers in filler.passes(params, graph):
        ...     state = filler.init(repaired, graph, layers)
        ...     for batch in batches:
        ...         state = update(state, repaired, batch)
        ...     repaired = filler.solve(state, repaired)
    """
    step_size = _STEP_SIZE[local] if step_size is None else step_size
    iterations = _ITERATIONS[local] if iterations is None else iterations
    check_positive("iterations", iterations)
    check_choice("solver", solver, SOLVERS)
    for name, value in {"step_size": step_size, "exponent": exponent, "ridge": ridge}.items():
        if not unstable.is_traced(value):
            check_positive(name, float(value), or_zero=name != "step_size")
    return FillerTransform(model, local, iterations, solver, step_size, exponent, ridge)


def with_zero_filler(
    model: Model, params: Params, graph: GraphLike, *, local: bool = False, exponent: float = 1.0
) -> Params:
    """Returns `params` with a FILLER correction of zero, for `filler_step` to start from.

    Example:
        >>> start = jf.with_zero_filler(model, params, graph)
        >>> step = lambda _, params: jf.filler_step(model, params, graph)
        >>> repaired = jax.lax.fori_loop(0, 5, step, start)
    """
    return filler(model, local=local, exponent=exponent).start(params, graph)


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
    """Runs one iteration of FILLER's fit on a whole graph, and returns the new params.

    At each layer, it regresses what the output loses without edges on the layer's input, and adds
    `step_size` times the solution to the layer's kernel. `step_size`, `ridge` and `solver` have the
    meanings and defaults that they have in `filler`. By default `local` follows the correction in
    `params`, and is false if there is none.

    The function is pure, for use under your own `jit`, `vmap` and `grad`. It continues from the
    FILLER correction in `params`, and keeps their pytree structure. If there is no correction, it
    starts one from zero. For a `scan` or `fori_loop`, whose carry cannot change its structure,
    begin with `with_zero_filler`.

    `perturbed` lists copies of the graph with some edges changed. Each layer's mean over those then
    takes the place of its output without edges. `factor` is the result of
    `factorise_features(graph)`, and saves factorising the features again. A pure function cannot
    check the values of arrays, so a `factor` of other features gives NaN, and no error.

    Example:
        >>> step = jax.jit(lambda params, graph: jf.filler_step(model, params, graph))
        >>> repaired = step(params, graph)
    """
    local = has_local_filler(params) if local is None else local
    transform = filler(model, local=local, step_size=step_size, ridge=ridge, solver=solver)
    return transform.step(params, graph, perturbed, factor)


def solve_with_ranks(
    transform: FillerTransform, state: FillerState, params: Params
) -> tuple[Params, dict[str, jax.Array | None]]:
    """Returns what `transform.solve` does, and the rank of each layer's input `H`.

    A rank is None unless the layer was solved by the SVD.
    """
    fillers, ranks = _continued(transform, state, params), {}
    for name, sums in state.sums.items():
        step, ranks[name] = sums.solve(state.ridges[name], transform.solver)  # the paper's Eq. 5
        fillers[name] = with_change(fillers[name], transform.step_size * step)
    if transform.local:  # only a whole pass tells the mean degree of the training data
        weight = _degree_weight(state.links / jnp.maximum(state.nodes, 1))
        fillers = {name: {**arrays, "degree_weight": weight} for name, arrays in fillers.items()}
    params = core.with_correction(core.before_fit(params), Filler.name, fillers)
    return with_blank_sketch(params), ranks


def links_per_node(graph: Graph) -> jax.Array:
    """Returns the mean degree of the nodes that are present, over all graphs of a batch.

    Outside a trace it is computed in NumPy, and so compiles nothing.
    """
    degree, mask = (
        x if unstable.is_traced(x) else np.asarray(x) for x in (graph.degree, graph.node_mask)
    )
    count = mask.sum(dtype=np.float32)
    return degree.sum() / (count + (count == 0))


@takes_graphs()
def _update(
    transform: FillerTransform,
    state: FillerState,
    params: Params,
    graph: Graph,
    perturbed: list[Graph] | None,
) -> FillerState:
    params = core.with_correction(params, Filler.name, _continued(transform, state, params))
    gaps = gaps_of(transform.model, params, graph, perturbed)
    return state._replace(
        sums={
            name: sums.add(keep_rows(gaps[name].site.h, graph.node_mask), gaps[name].target)
            for name, sums in state.sums.items()
        },
        nodes=state.nodes + graph.node_mask.sum(dtype=jnp.float32),
        links=state.links + graph.degree.sum(),
    )


@takes_graphs()
def _step(
    transform: FillerTransform,
    params: Params,
    graph: Graph,
    perturbed: list[Graph] | None,
    factor: Factor | None,
) -> dict[str, Arrays]:
    size = transform.step_size
    if (features := checked_factor(factor, graph)) is not None:
        # Nothing can be raised under `jit`, so a factor of other features turns the kernels to NaN.
        size = jnp.where(features.is_for(graph), size, jnp.nan)
    settings = size, transform.ridge, transform.solver, features
    params, _ = iterate(transform.model, params, graph, perturbed, *settings)
    return core.corrections_of(params, Filler.name)


def _checked_fillers(transform: FillerTransform, params: Params) -> dict[str, Arrays]:
    """Returns the FILLER correction in `params` by layer, or raises if a fit cannot continue it.

    It cannot continue the other version's correction, or one that `pin_mean_degree` has *pinned*.
    That one's scale uses a fixed mean degree, and so no longer responds to the removal of edges
    that the fit measures.
    """
    fillers = core.corrections_of(params, Filler.name)
    if fillers and has_local_filler(params) != transform.local:
        raise InputError(
            f"local={transform.local}, but params holds the other version's correction."
        )
    if any("mean_degree" in arrays for arrays in fillers.values()):
        raise InputError("A fit cannot go on once the mean degree is pinned. Pin it afterwards.")
    return fillers


def _continued(transform: FillerTransform, state: FillerState, params: Params) -> dict[str, Arrays]:
    """Returns the FILLER correction in `params`, with zeros for the pass's layers that it lacks."""
    shapes = {name: sums.right.shape for name, sums in state.sums.items()}
    # The mean degree of 1 is a placeholder, which `solve` replaces with the one that the pass
    # found.
    return _zeros(transform, shapes, 1.0) | _checked_fillers(transform, params)


def _zeros(
    transform: FillerTransform, shapes: Mapping[str, tuple[int, ...]], mean_degree: Number
) -> dict[str, Arrays]:
    """Returns a correction with `W = 0` for each layer, given the shape of its kernel.

    `mean_degree` is the training graph's, and only the local version uses it.
    """
    settings: dict[str, object] = {"exponent": transform.exponent * np.float32(1)}
    if transform.local:
        settings["degree_weight"] = _degree_weight(mean_degree)
    kernels = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return {name: cast(Arrays, {"kernel": kernel, **settings}) for name, kernel in kernels.items()}


def _degree_weight(mean_degree: Number) -> jax.Array:
    """Returns the local version's `degree_weight`: 2 over the training graph's mean degree.

    A graph without edges counts as having the mean degree 1.
    """
    return _INTACT_DEGREE_WEIGHT / (mean_degree + (mean_degree == 0))  # type: ignore[return-value]


def _prepared(graphs: Sequence[GraphLike] | None) -> list[Graph] | None:
    return None if graphs is None else list(map(prepare, graphs))
