"""What a FILLER fit did."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.methods.filler.rows import evenly_spaced
from jax_filler.methods.filler.step import Gap


class Measures(NamedTuple):
    """Scalars of one site; see `LayerReport`."""

    gap: jax.Array
    stability: jax.Array
    robustness: jax.Array
    output: jax.Array  # the norm of the aggregation itself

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
    """The fit of one layer. Each array has an entry before the first iteration and after each.

    Attributes:
        solver: the one that was used.
        width: of the layer's input `H`.
        rank: of `H` in the last iteration. Only the SVD knows it.
        ridge: as a multiple of the mean eigenvalue of `HᵀH`.
        gap: `|AGG(H, A) - AGG(H, perturbed)|`, corrections included, as a share of the first.
        stability: on the intact graph, the mean cosine between a node's aggregation with and
            without the corrections.
        robustness: the mean cosine between its corrected aggregations on the two graphs.
            All three are over at most 16,384 evenly spaced nodes.
        converged: whether an iterating solver reached its tolerance in every iteration.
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
