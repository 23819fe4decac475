"""Fits FILLER on a stream, by the loop that `filler` describes, and measures it on the way."""

import collections
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core import Model, Params, SiteShape, corrections_of, list_sites
from jax_filler.core.kinds.filler import Filler
from jax_filler.graph import Graph, takes_graphs
from jax_filler.graph.features import keep_rows
from jax_filler.graph.stream import Stream
from jax_filler.linalg import NormalSums
from jax_filler.linalg.ridge import RIDGES, choose_ridge, is_held_out
from jax_filler.methods.filler.report import Course, FillerReport, Measures, report_of
from jax_filler.methods.filler.step import gaps_of
from jax_filler.methods.filler.transform import FillerState, FillerTransform, solve_with_ranks

# Maps a graph, an iteration and the graph's position in the stream to its perturbed graphs.
Draw = Callable[[Graph, int, int], list[Graph]]
# For each layer, the terms of its `Measures` that add up over batches, and the number of nodes.
_Terms = dict[str, jax.Array]

_solve = jax.jit(solve_with_ranks)


def fit_on_stream(
    transform: FillerTransform,
    params: Params,
    stream: Stream,
    draw: Draw | None,
    chooses_ridge: bool,
    measures: bool,
) -> tuple[Params, FillerReport]:
    """Fits one seed's params. The other arguments are those of `fit_on_graph`."""
    first = next(iter(stream)).graph
    sites, passes = list_sites(transform.model, params, first), transform.passes(params, first)
    params = transform.start(params, first)
    if chooses_ridge:
        ridge = _chosen_ridge(transform.model, params, stream, sites[0])
        transform = dataclasses.replace(transform, ridge=ridge)

    def read(layers: tuple[str, ...], iteration: int) -> tuple[FillerState, dict[str, Measures]]:
        """Makes one pass, and returns the sums of these layers with the measures of all."""
        state = transform.init(params, first, layers)
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(5))
        for position, batch in enumerate(stream):
            perturbed = draw and draw(batch.graph, iteration, position)
            state, terms = _add_batch(transform, state, params, batch.graph, perturbed)
            # Reading the terms waits for the batch, so no queue of batches can build up.
            for name, found in jax.device_get(terms).items():
                totals[name] += found
        return state, {name: _measures(found) for name, found in totals.items()}

    ranks: dict[str, jax.Array] = {}
    curves, turns = [], len(passes) // transform.iterations
    for number, layers in enumerate(passes):
        state, measured = read(layers, number // turns)
        curves += [measured] if number % turns == 0 else []
        has_edges = bool(np.asarray(state.links))
        fitted, found = _solve(transform, state, params)
        params, ranks = jax.block_until_ready(fitted), ranks | found
        del state  # before the next pass makes its own
    last = read((), transform.iterations - 1)[1] if measures else {}
    fillers = corrections_of(params, Filler.name)
    courses = {
        site: Course(
            measures=[measured[site.name] for measured in curves],
            last=last.get(site.name),
            solver="cholesky" if ranks[site.name] is None else "svd",
            rank=None if ranks[site.name] is None else int(ranks[site.name]),
            converged=True,
            is_finite=bool(np.isfinite(fillers[site.name]["kernel"]).all()),
        )
        for site in sites
    }
    return params, report_of(courses, float(transform.ridge), has_edges)


@takes_graphs()
@jax.jit(donate_argnums=1)
def _add_batch(
    transform: FillerTransform,
    state: FillerState,
    params: Params,
    graph: Graph,
    perturbed: list[Graph] | None,
) -> tuple[FillerState, _Terms]:
    """Does `update`, and measures the batch. XLA computes the gaps once for both."""
    count, terms = graph.node_mask.sum(dtype=jnp.float32), {}
    for name, gap in gaps_of(transform.model, params, graph, perturbed).items():
        found = Measures.of(gap)
        cosines = jnp.where(count > 0, count * jnp.array([found.stability, found.robustness]), 0)
        terms[name] = jnp.array([found.gap**2, *cosines, found.output**2, count])
    return transform.update(state, params, graph, perturbed), terms


def _measures(totals: np.ndarray) -> Measures:
    """Returns the measures of all batches together, from the sum of their terms."""
    gap, stability, robustness, output, count = totals
    cosines = stability / max(count, 1), robustness / max(count, 1)
    return Measures(*np.array([np.sqrt(gap), *cosines, np.sqrt(output)], np.float32))


def _chosen_ridge(model: Model, params: Params, stream: Stream, site: SiteShape) -> float:
    """Makes one pass, and returns the first layer's ridge as `ridge_for` would on the union."""
    shape, seen = (site.input_widths[-1], site.width), 0
    sums = NormalSums.zeros(*shape, True), NormalSums.zeros(*shape, True)
    for batch in stream:
        sums = jax.block_until_ready(_add_held_out(model, sums, params, batch.graph, seen))
        seen = (seen + int(np.count_nonzero(batch.graph.node_mask))) % 10**9  # within an int32
    return float(_best_ridge(*sums))


@takes_graphs()
@jax.jit(static_argnums=0, donate_argnums=1)
def _add_held_out(
    model: Model, sums: tuple[NormalSums, NormalSums], params: Params, graph: Graph, seen: int
) -> tuple[NormalSums, NormalSums]:
    """Adds a tenth of the first layer's rows to the second sums, and the others to the first."""
    gap, is_held = next(iter(gaps_of(model, params, graph).values())), is_held_out(graph, seen)
    most, held = (keep_rows(gap.site.h, mask) for mask in (graph.node_mask & ~is_held, is_held))
    return sums[0].add(most, gap.target), sums[1].add(held, gap.target)


@jax.jit
@jax.default_matmul_precision("highest")
def _best_ridge(most: NormalSums, held: NormalSums) -> jax.Array:
    scales = most._replace(sizes=jax.tree.map(jnp.maximum, most.sizes, held.sizes)).scales()
    ridges = jnp.array(RIDGES, jnp.float32)
    return choose_ridge(most.scaled(scales), held.scaled(scales), ridges).ridge
