"""FILLER, which adds a linear term to each aggregation to make up for missing edges.

The term is fitted by least squares, without labels. Start reading at `step`, which has the
equations. `fit` has the public functions, `factors` prepares the least-squares solves, and `report`
and `rows` measure what a fit achieved.
"""

from jax_filler.methods.filler.fit import (
    factorise_features,
    filler_step,
    fit_filler,
    pin_mean_degree,
)
from jax_filler.methods.filler.report import FillerReport, LayerReport
from jax_filler.methods.filler.step import with_zero_filler

__all__ = [
    "FillerReport",
    "LayerReport",
    "factorise_features",
    "filler_step",
    "fit_filler",
    "pin_mean_degree",
    "with_zero_filler",
]
