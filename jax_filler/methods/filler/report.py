"""What a FILLER fit did."""

import dataclasses

import numpy as np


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
    """

    solver: str
    width: int
    rank: int | None
    ridge: float
    gap: np.ndarray
    stability: np.ndarray
    robustness: np.ndarray

    @property
    def remaining_gap(self) -> float:
        return float(self.gap[-1])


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
                f" {layer.remaining_gap:>9.1%}"
            )
        return "\n".join(lines)
