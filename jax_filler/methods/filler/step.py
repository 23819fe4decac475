"""One iteration of FILLER's fit, as a pure function.

A layer with the input `H [nodes, width]` gains a linear term with a kernel `W [width, outputs]`:

    z = AGG(H, A) + scale(A) H W

The scale is 1 without edges, and falls as there are more. The layer's *gap* is what `z` loses when
the graph is perturbed, by default by removing all edges. An iteration regresses the gap on `H`, and
adds a share of the solution to `W`. Equations and algorithms are numbered as in the paper, "Filling
in the GAP: Achieving Robust and Adaptive GNNs through Post-Processing".
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_filler import core, unstable
from jax_filler.core import Hook, Model, Params, Site
from jax_filler.core.kinds.filler import Filler, scale
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, Partitioned, prepare
from jax_filler.graph.features import keep_rows
from jax_filler.graph.partitioning.parts import Parts
from jax_filler.linalg import Factor
from jax_filler.methods.filler.factors import FeaturesFactor, factorise
from jax_filler.methods.filler.rows import once_measured
from jax_filler.params.staleness import with_blank_sketch

# On a graph as dense as the training graph the local scale is 1 / (1 + 2 degree). The weight
# falls as the graph thins, since then even a node with edges has lost most of its own.
_INTACT_DEGREE_WEIGHT = 2.0


def with_zero_filler(
    model: Model, params: Params, graph: GraphLike, *, local: bool = False, exponent: float = 1.0
) -> Params:
    """Returns `params` with a FILLER correction of zero, for `filler_step` to start from.

    Example:
        >>> start = jf.with_zero_filler(model, params, graph)
        >>> step = lambda _, params: jf.filler_step(model, params, graph)
        >>> repaired = jax.lax.fori_loop(0, 5, step, start)
    """
    graph, settings = prepare(graph), {"exponent": exponent * np.float32(1)}
    if local:
        mean = links_per_node(graph)
        settings["degree_weight"] = _INTACT_DEGREE_WEIGHT / (mean + (mean == 0))
    zeros: Any = {
        site.name: {"kernel": np.zeros((site.input_widths[-1], site.width), "float32"), **settings}
        for site in core.list_sites(model, params, graph)
    }
    return with_blank_sketch(core.with_correction(core.before_fit(params), Filler.name, zeros))


def links_per_node(graph: Graph) -> Any:
    """Returns the mean degree of the nodes that are present, over all graphs of a batch.

    For an unpartitioned graph outside a trace it is computed in NumPy, and so compiles nothing.
    """
    if isinstance(graph, Partitioned):
        mean = _mean_of_parts(graph.parts)
        return mean if unstable.is_traced(mean) else np.float32(mean)
    degree, mask = (
        x if unstable.is_traced(x) else np.asarray(x) for x in (graph.degree, graph.node_mask)
    )
    count = mask.sum(dtype=np.float32)
    return degree.sum() / (count + (count == 0))


@jax.jit
def _mean_of_parts(parts: Graph) -> jax.Array:
    return links_per_node(parts)


class Gap(NamedTuple):
    """What one layer's aggregation loses when the graph is perturbed, as in Eq. 4.

    The fit looks for a change of `W` whose product with `site.h` is `target`. The four aggregations
    are each `[nodes, outputs]`.

    Attributes:
        site: the layer, with its input.
        original: the aggregation on the intact graph, without this layer's FILLER term.
        intact: the aggregation on the intact graph, with that term.
        goal: what the fit aims at: `intact` in the paper's version, and `original` in the local
            one.
        shifted: the corrected aggregation on the perturbed graph, or its mean over several.
        scale: the mean of FILLER's scale on the perturbed graphs. `target` is divided by it, as in
            the paper's wrapper `h_R`.
    """

    site: Site
    original: jax.Array
    intact: jax.Array
    goal: jax.Array
    shifted: jax.Array
    scale: jax.Array | float = 1.0

    @property
    def target(self) -> jax.Array:
        """The regression's targets, `(goal - shifted) / scale`, with zeros for absent nodes."""
        return keep_rows((self.goal - self.shifted) / self.scale, self.site.graph.node_mask)  # type: ignore[return-value]


def visit_gaps(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    visit: Callable[[Gap], jax.Array | None],
) -> None:
    """Runs the model and calls `visit` with each corrected layer's `Gap`, as in Algorithm 1.

    The paper's version reads all gaps from one pass on the intact graph. The local version records
    its goals in that pass, and reads the gaps from a second pass without edges. There `visit` may
    return a change to the layer's `W`, which applies at once. Each layer thus gets the input that a
    node without edges has after the layers before it were corrected.
    """
    fillers, intact = core.corrections_of(params, Filler.name), {}
    is_local = any("degree_weight" in arrays for arrays in fillers.values())
    if is_local and perturbed is not None:
        raise InputError("filler-local always fits on the graph without edges: perturb nothing.")
    graphs = perturbed or [graph.without_edges()]

    def on_intact(others: Hook, site: Site) -> jax.Array:
        original, arrays = others(site), fillers[site.name]
        term = graph.receiver_linear(site.h, arrays["kernel"])
        z = original + scale(arrays, graph) * term
        intact[site.name] = original, z
        if is_local:
            return original
        shrunk = _mean([scale(arrays, other) for other in graphs])
        expected = _mean([others(site._replace(graph=other)) for other in graphs])  # Eq. 3
        visit(gap := Gap(site, original, z, z, expected + shrunk * term, shrunk))
        return once_measured(z, graph, original, z, gap.shifted)

    def without_edges(others: Hook, site: Site) -> jax.Array:
        original, z = intact[site.name]
        alone = others(site) + graph.receiver_linear(site.h, fillers[site.name]["kernel"])
        change = visit(Gap(site, original, z, original, alone))
        return alone if change is None else alone + graph.receiver_linear(site.h, change)

    def run(on: Graph, hook: Callable[[Hook, Site], jax.Array]) -> None:
        def around(others: Hook, site: Site) -> jax.Array:
            if site.name not in fillers:
                return others(site)
            if isinstance(graph, Parts) and site.h is not graph.nodes:
                # Parts always have padding. Masking it here saves the solver a copy of the input.
                site = site._replace(inputs=(*site.inputs[:-1], keep_rows(site.h, graph.node_mask)))
            return hook(others, site)

        rest = core.without_correction(params, Filler.name)
        core.corrected(core.at_full_precision(model), rest, on, around=around)

    with jax.default_matmul_precision("highest"):
        jax.eval_shape(lambda: core.corrected(model, params, graph))  # checks the sites and shapes
        run(graph, on_intact)
        if is_local:
            run(graphs[0], without_edges)


def iterate(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    step_size: float | jax.Array,
    ridge: float | jax.Array,
    solver: str,
    features: FeaturesFactor | None,
) -> tuple[Params, dict[str, tuple[Gap, Factor, jax.Array | bool]]]:
    """Runs one iteration of the fit, which is Algorithm 2, and returns the updated params.

    It also returns each layer's gap and factor, and whether its solver converged. `ridge` applies
    to the first corrected layer only. `features`, if given, saves factorising the node features
    again.
    """
    fillers = core.corrections_of(params, Filler.name)
    solved: dict[str, tuple[Gap, Factor, jax.Array | bool]] = {}

    def close(gap: Gap) -> jax.Array:
        name, h = gap.site.name, gap.site.h
        if h is graph.nodes:
            factor: Factor = features or FeaturesFactor.of(graph, solver)
        else:
            is_masked = isinstance(graph, Parts)
            factor = factorise(h if is_masked else keep_rows(h, graph.node_mask), solver)
        kernel = fillers[name]["kernel"]
        step, converged = factor.solution(gap.target, 0.0 if solved else ridge, kernel)  # Eq. 5
        solved[name] = gap, factor, converged
        # The terms of all iterations are linear, so they add up in one matrix.
        fillers[name] = {**fillers[name], "kernel": kernel + step_size * step}
        return step_size * step

    visit_gaps(model, params, graph, perturbed, close)
    return core.with_correction(params, Filler.name, fillers), solved


def _mean(arrays: Sequence[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)
