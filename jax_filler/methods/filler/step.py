"""One iteration of FILLER's fit, as a pure function.

A layer with the input `H [nodes, width]` gains a linear term with a kernel `W [width, outputs]`:

    z = AGG(H, A) + scale(A) H W

The scale is 1 without edges, and falls as there are more. The layer's *gap* is what `z` loses when
the graph is perturbed, by default by removing all edges. An iteration regresses the gap on `H`, and
adds a share of the solution to `W`. Equations and algorithms are numbered as in the paper, "Filling
in the GAP: Achieving Robust and Adaptive GNNs through Post-Processing".
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_filler import core
from jax_filler.core import Arrays, Hook, Model, Params, Site
from jax_filler.core.kinds.filler import Filler, scale
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.graph.features import keep_rows
from jax_filler.linalg import Factor
from jax_filler.methods.filler.factors import FeaturesFactor, factorise_input, for_solver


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
    passed_on: Callable[[Gap], jax.Array] = lambda gap: gap.intact,
) -> None:
    """Runs the model and calls `visit` with each corrected layer's `Gap`, as in Algorithm 1.

    The paper's version reads all gaps from one pass on the intact graph. The local version records
    its goals in that pass, and reads the gaps from a second pass without edges. There `visit` may
    return a change to the layer's `W`, which applies at once. Each layer thus gets the input that a
    node without edges has after the layers before it were corrected.

    `passed_on(gap)` must equal `gap.intact`. A caller may tie other work to it.
    """
    fillers, intact = core.corrections_of(params, Filler.name), {}
    is_local = has_local_filler(params)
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
        return passed_on(gap)

    def without_edges(others: Hook, site: Site) -> jax.Array:
        original, z = intact[site.name]
        alone = others(site) + graph.receiver_linear(site.h, fillers[site.name]["kernel"])
        change = visit(Gap(site, original, z, original, alone))
        return alone if change is None else alone + graph.receiver_linear(site.h, change)

    def run(on: Graph, hook: Callable[[Hook, Site], jax.Array]) -> None:
        def around(others: Hook, site: Site) -> jax.Array:
            return hook(others, for_solver(site)) if site.name in fillers else others(site)

        rest = core.without_correction(params, Filler.name)
        core.corrected(core.at_full_precision(model), rest, on, around=around)

    with jax.default_matmul_precision("highest"):
        jax.eval_shape(lambda: core.corrected(model, params, graph))  # checks the sites and shapes
        run(graph, on_intact)
        if is_local:
            run(graphs[0], without_edges)


def gaps_of(
    model: Model, params: Params, graph: Graph, perturbed: Sequence[Graph] | None = None
) -> dict[str, Gap]:
    """Returns each corrected layer's `Gap` by the layer's name, without changing any weights."""
    gaps: dict[str, Gap] = {}
    visit_gaps(model, params, graph, perturbed, lambda gap: gaps.update({gap.site.name: gap}))
    return gaps


def with_change(arrays: Arrays, change: jax.Array) -> Arrays:
    """Adds a `change` to a layer's `W`. The terms of all iterations are linear, so they add up."""
    return {**arrays, "kernel": arrays["kernel"] + change}


def iterate(
    model: Model,
    params: Params,
    graph: Graph,
    perturbed: Sequence[Graph] | None,
    step_size: float | jax.Array,
    ridge: float | jax.Array,
    solver: str,
    features: FeaturesFactor | None,
    passed_on: Callable[[Gap], jax.Array] = lambda gap: gap.intact,
) -> tuple[Params, dict[str, tuple[Gap, Factor, jax.Array | bool]]]:
    """Runs one iteration of the fit, which is Algorithm 2, and returns the updated params.

    It also returns each layer's gap and factor, and whether its solver converged. `ridge` applies
    to the first corrected layer only. `features`, if given, saves factorising the node features
    again.
    """
    fillers = core.corrections_of(params, Filler.name)
    solved: dict[str, tuple[Gap, Factor, jax.Array | bool]] = {}

    def close(gap: Gap) -> jax.Array:
        name, factor = gap.site.name, factorise_input(gap.site, solver, features)
        guess = fillers[name]["kernel"]
        step, converged = factor.solution(gap.target, 0.0 if solved else ridge, guess)  # Eq. 5
        solved[name] = gap, factor, converged
        fillers[name] = with_change(fillers[name], change := step_size * step)
        return change

    visit_gaps(model, params, graph, perturbed, close, passed_on)
    return core.with_correction(params, Filler.name, fillers), solved


def has_local_filler(params: Params) -> bool:
    """Returns whether the FILLER correction in `params` has a scale for each node."""
    fillers = core.corrections_of(params, Filler.name)
    return any("degree_weight" in arrays for arrays in fillers.values())


def _mean(arrays: Sequence[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)
