"""The report of a FILLER fit.

`Measures` are computed inside the compiled fit, for each layer and iteration. On the host,
`fit_filler` gathers them into the curves of a `FillerReport`.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core import SiteShape
from jax_filler.errors import FitError, InputError
from jax_filler.methods.filler.step import Gap

# The measures serve only the report. Over all rows of a large graph they cost as much as the fit.
_MOST_ROWS = 1 << 14


class Measures(NamedTuple):
    """The scalars that are measured at one layer in one iteration.

    `LayerReport` defines the first three, though `gap` is an absolute norm here. `output` is the
    norm of the aggregation that the fit aims at, which the checks on the host need.
    """

    gap: jax.Array
    stability: jax.Array
    robustness: jax.Array
    output: jax.Array

    @classmethod
    def of(cls, gap: Gap) -> Self:
        mask, some = gap.site.graph.spaced_rows(_MOST_ROWS)
        original, intact, goal, shifted = map(
            some, (gap.original, gap.intact, gap.goal, gap.shifted)
        )

        def cosine(first: jax.Array, second: jax.Array) -> jax.Array:
            norms = jnp.linalg.norm(first, axis=1) * jnp.linalg.norm(second, axis=1)
            cosines = (first * second).sum(axis=1) / jnp.where(norms > 0, norms, 1)
            return cosines.mean(where=mask)

        return cls(
            gap=jnp.linalg.norm(jnp.where(mask[:, None], goal - shifted, 0)),
            stability=cosine(original, intact),
            robustness=cosine(goal, shifted),
            output=jnp.linalg.norm(jnp.where(mask[:, None], goal, 0)),
        )


def once_measured(gap: Gap) -> jax.Array:
    """Returns `gap.intact` for the next layer, once the rows for its `Measures` have been taken."""
    graph = gap.site.graph
    some = graph.spaced_rows(_MOST_ROWS)[1]
    return graph.after_reading(
        gap.intact, [some(z) for z in (gap.original, gap.intact, gap.shifted)]
    )


class Course(NamedTuple):
    """How one layer's fit went, on the host.

    Attributes:
        measures: its `Measures` before each iteration.
        last: those after the last iteration, or None if the report is to have no curves.
        solver: as in `LayerReport`.
        rank: likewise.
        converged: likewise.
        is_finite: whether the fitted kernel is finite.
    """

    measures: Sequence[Measures]
    last: Measures | None
    solver: str
    rank: int | None
    converged: bool
    is_finite: bool


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """What a FILLER fit achieved at one layer.

    `gap`, `stability` and `robustness` are curves, with one entry before the first iteration and
    one after each. They are measured on at most 16,384 evenly spaced nodes of each batch.

    Attributes:
        solver: the solver that was used. On a stream, `"cholesky"` takes the iterative one's place.
        width: the number of columns of the layer's input `H`.
        rank: the rank of `H` in the last iteration. It is None unless the solver is the SVD.
        ridge: the ridge penalty, as a multiple of the mean eigenvalue of `HᵀH`.
        gap: `|AGG(H, A) - AGG(H, perturbed)|`, corrections included, as a share of its first value.
        stability: on the intact graph, the mean cosine between a node's aggregation with and
            without the corrections.
        robustness: the mean cosine between a node's corrected aggregations on the intact and on the
            perturbed graph.
        converged: whether an iterative solver reached its tolerance in every iteration.
    """

    solver: str
    width: int
    rank: int | None
    ridge: float
    gap: np.ndarray
    stability: np.ndarray
    robustness: np.ndarray
    converged: bool = True

    @property
    def remaining_gap(self) -> float:
        return float(self.gap[-1]) if len(self.gap) else np.nan


@dataclasses.dataclass(frozen=True)
class FillerReport:
    """A `LayerReport` for each corrected layer, by name. It prints as a table."""

    layers: dict[str, LayerReport]

    def __str__(self) -> str:
        pad = max(len(name) for name in ("layer", *self.layers))
        lines = [f"{'layer':<{pad}}  solver      width    rank   ridge  gap left"]
        for name, layer in self.layers.items():
            rank = "-" if layer.rank is None else layer.rank
            lines.append(
                f"{name:<{pad}}  {layer.solver:<9} {layer.width:>7} {rank:>7} {layer.ridge:>7.3g}"
                f" {layer.remaining_gap:>9.1%}{'' if layer.converged else '  not converged'}"
            )
        return "\n".join(lines)


def report_of(courses: dict[SiteShape, Course], ridge: float, has_edges: bool) -> FillerReport:
    """Builds the report from each layer's course, in the layers' order. `ridge` is the first's.

    It raises if a layer's output is not finite, or if a layer ignores the graph that it is given.
    """
    layers: dict[str, LayerReport] = {}
    for site, course in courses.items():
        table = np.array([*course.measures, *([] if course.last is None else [course.last])])
        gap, stability, robustness, output = table.T
        if not ((finite := np.isfinite(gap + output)).all() and course.is_finite):
            cause = "Lower the step size" if finite[0] else "Check its weights and its input"
            raise FitError(f"The output of layer {site.name!r} is not finite. {cause}.")
        if gap[0] == 0 and output[0] > 0 and has_edges:
            raise InputError(
                f"Layer {site.name!r} gives the same output on the perturbed graph, so it does "
                "not read the edges that it is given. Does it keep a cached adjacency?"
            )
        shown = slice(0 if course.last is None else None)
        layers[site.name] = LayerReport(
            solver=course.solver,
            width=site.input_widths[-1],
            rank=course.rank,
            ridge=0.0 if layers else float(str(np.float32(ridge))),  # 0.3, not 0.30000001
            gap=(gap / (gap[0] or 1))[shown],
            stability=stability[shown],
            robustness=robustness[shown],
            converged=course.converged,
        )
    return FillerReport(layers)
