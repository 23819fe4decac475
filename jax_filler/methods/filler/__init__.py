"""FILLER: a linear term at each aggregation that fills in for missing edges. Start at `step`."""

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
