"""The report of a FILLER fit.

`Measures` are computed inside the compiled fit, for each layer and iteration. On the host,
`fit_filler` gathers them into the curves of a `FillerReport`.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.methods.filler.rows import evenly_spaced
from jax_filler.methods.filler.step import Gap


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
        mask, some = evenly_spaced(gap.site.graph)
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


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """What a FILLER fit achieved at one layer.

    `gap`, `stability` and `robustness` are curves, with one entry before the first iteration and
    one after each. They are measured on at most 16,384 evenly spaced nodes.

    Attributes:
        solver: the solver that was used.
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
