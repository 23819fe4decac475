"""FILLER as pure functions, for a training loop of your own.

`filler` returns them. They run under `jit`, `vmap`, `scan` and `grad`, and the fits in this package
are built on them. The equations that they share are in `step`.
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
# On a graph as dense as the training graph the local scale is 1 / (1 + 2 degree). The weight
# falls as the graph thins, since then even a node with edges has lost most of its own.
_INTACT_DEGREE_WEIGHT = 2.0


class FillerState(NamedTuple):
    """What one pass of FILLER has added up. Its size does not depend on the number of batches.

    Attributes:
        sums: for each layer of the pass, the normal equations of its input and its gap.
        ridges: for each of those layers, the ridge to solve with.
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

        The paper's version fits all layers in each iteration. The local one fits them in turn.
        """
        names = tuple(site.name for site in core.list_sites(self.model, params, batch))
        turns = [names[i : i + 1] for i in range(len(names))] if self.local else [names]
        return turns * self.iterations

    def init(
        self, params: Params, batch: GraphLike, layers: Sequence[str] | None = None
    ) -> FillerState:
        """Returns the empty state for one pass. It reads only the shapes of its arguments.

        `layers` is an entry of `passes`. The paper's version can do without it.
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
            ridges[name] = jnp.array(self.ridge if name == first else 0, jnp.float32)
        return FillerState(sums, ridges, jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))

    def update(
        self,
        state: FillerState,
        params: Params,
        batch: GraphLike,
        perturbed: Sequence[GraphLike] | None = None,
    ) -> FillerState:
        """Adds a batch's nodes to the normal equations. All batches of a pass get the same params.

        `perturbed` lists graphs over which each aggregation is averaged. That mean then takes the
        place of the aggregation without edges.
        """
        return _update(self, state, params, prepare(batch), _prepared(perturbed))

    def solve(self, state: FillerState, params: Params) -> Params:
        """Ends a pass: solves the normal equations, and adds the step to the params' correction.

        Params without a correction gain one, and so change their structure. For the carry of a
        `scan` or `fori_loop`, begin with `start`.
        """
        return solve_with_ranks(self, state, params)[0]

    def start(self, params: Params, graph: GraphLike) -> Params:
        """Returns `params` with a correction of zero, in the structure that a fit gives them."""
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
        """Runs one whole iteration on a graph that holds all the data.

        That is `init`, `update` and `solve` for all layers, but it factorises each layer's input
        itself, which is quicker for wide features. `factor` is as in `fit_filler`.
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

    In a pass over the data, `init` makes an empty state, `update` adds each batch's `HᵀH` and
    `Hᵀ gap` to it, and `solve` folds the least-squares step into the params. The result is that of
    `fit_filler` on the union of the batches. The arguments are those of `fit_filler`, and
    `step_size`, `exponent` and `ridge` may be traced.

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
    local = has_local_filler(params) if local is None else local
    transform = filler(model, local=local, step_size=step_size, ridge=ridge, solver=solver)
    return transform.step(params, graph, perturbed, factor)


def solve_with_ranks(
    transform: FillerTransform, state: FillerState, params: Params
) -> tuple[Params, dict[str, jax.Array | None]]:
    """Does `solve`, and also returns the rank of each layer's input, if the SVD found it."""
    fillers, ranks = _continued(transform, state, params), {}
    for name, sums in state.sums.items():
        step, ranks[name] = sums.solve(state.ridges[name], transform.solver)  # Eq. 5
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
        size = jnp.where(features.is_for(graph), size, jnp.nan)
    settings = size, transform.ridge, transform.solver, features
    params, _ = iterate(transform.model, params, graph, perturbed, *settings)
    return core.corrections_of(params, Filler.name)


def _checked_fillers(transform: FillerTransform, params: Params) -> dict[str, Arrays]:
    """Returns the FILLER correction in `params`, or raises if this fit cannot go on from it."""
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
    return _zeros(transform, shapes, 1.0) | _checked_fillers(transform, params)


def _zeros(
    transform: FillerTransform, shapes: Mapping[str, tuple[int, ...]], mean_degree: Number
) -> dict[str, Arrays]:
    """Returns a correction of zero for each layer, from the shape of its kernel."""
    settings: dict[str, object] = {"exponent": transform.exponent * np.float32(1)}
    if transform.local:
        settings["degree_weight"] = _degree_weight(mean_degree)
    kernels = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return {name: cast(Arrays, {"kernel": kernel, **settings}) for name, kernel in kernels.items()}


def _degree_weight(mean_degree: Number) -> jax.Array:
    return _INTACT_DEGREE_WEIGHT / (mean_degree + (mean_degree == 0))  # type: ignore[return-value]


def _prepared(graphs: Sequence[GraphLike] | None) -> list[Graph] | None:
    return None if graphs is None else list(map(prepare, graphs))
