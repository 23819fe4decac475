"""The model contract, the hook at each aggregation, and the corrections that it adds."""

from jax_filler.core.blocks import in_blocks
from jax_filler.core.contract import (
    Hook,
    Layer,
    LayeredModel,
    Model,
    Params,
    Site,
    run_layers,
    uncorrected,
)
from jax_filler.core.corrections import (
    Corrector,
    corrections_of,
    predict,
    with_correction,
    without_correction,
)
from jax_filler.core.sites import SiteShape, list_sites

__all__ = [
    "Corrector",
    "Hook",
    "Layer",
    "LayeredModel",
    "Model",
    "Params",
    "Site",
    "SiteShape",
    "corrections_of",
    "in_blocks",
    "list_sites",
    "predict",
    "run_layers",
    "uncorrected",
    "with_correction",
    "without_correction",
]
