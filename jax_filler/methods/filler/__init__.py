"""FILLER, which adds a linear term to each aggregation to make up for missing edges.

The term is fitted by least squares, without labels. Start reading at `step`, which has the
equations. `transform` offers them as pure functions. `fit` has `fit_filler`, which runs those by
`on_graph` or `on_stream`. `factors` prepares the solves, and `report` measures what a fit achieved.
"""

from jax_filler.methods.filler.fit import factorise_features, fit_filler, pin_mean_degree
from jax_filler.methods.filler.report import FillerReport, LayerReport
from jax_filler.methods.filler.transform import (
    FillerState,
    FillerTransform,
    filler,
    filler_step,
    with_zero_filler,
)

__all__ = [
    "FillerReport",
    "FillerState",
    "FillerTransform",
    "LayerReport",
    "factorise_features",
    "filler",
    "filler_step",
    "fit_filler",
    "pin_mean_degree",
    "with_zero_filler",
]
