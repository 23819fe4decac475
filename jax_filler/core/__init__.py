"""The model contract, the hook at each aggregation, and the corrections that it adds."""

from jax_filler.core.blocks import in_blocks
from jax_filler.core.contract import (
    Hook,
    Layer,
    LayeredModel,
    Model,
    Params,
    Site,
    SiteShape,
    at_full_precision,
    in_logits,
    run_layers,
    uncorrected,
)
from jax_filler.core.corrections import (
    Arrays,
    Corrector,
    Kind,
    as_settings,
    before_fit,
    corrected,
    corrections_of,
    describe_corrections,
    predict,
    register_kind,
    with_correction,
    without_correction,
)
from jax_filler.core.settings import Setting, as_arrays
from jax_filler.core.sites import list_sites, output_width

__all__ = [
    "Arrays",
    "Corrector",
    "Hook",
    "Kind",
    "Layer",
    "LayeredModel",
    "Model",
    "Params",
    "Setting",
    "Site",
    "SiteShape",
    "as_arrays",
    "as_settings",
    "at_full_precision",
    "before_fit",
    "corrected",
    "corrections_of",
    "describe_corrections",
    "in_blocks",
    "in_logits",
    "list_sites",
    "output_width",
    "predict",
    "register_kind",
    "run_layers",
    "uncorrected",
    "with_correction",
    "without_correction",
]
