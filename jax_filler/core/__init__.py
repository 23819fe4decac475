"""The model contract, the hook at each aggregation, and the corrections that it adds.

Start reading at `contract`. `corrections` runs a model with its corrections, and `kinds` has the
equations of the built-in ones.
"""

from jax_filler.core.blocks import in_blocks
from jax_filler.core.contract import (
    Hook,
    Kind,
    Layer,
    LayeredModel,
    Model,
    Site,
    SiteShape,
    at_full_precision,
    in_logits,
    run_layers,
    uncorrected,
)
from jax_filler.core.corrections import (
    Corrector,
    as_settings,
    before_fit,
    corrected,
    describe_corrections,
    predict,
    predict_for_program,
    register_kind,
    with_correction,
    with_graph_corrected,
    without_correction,
    without_graph_corrections,
)
from jax_filler.core.sites import (
    check_node_outputs,
    list_sites,
    output_count,
    output_mask,
    output_width,
    predicts_graphs,
)
from jax_filler.params import Arrays, Params, as_arrays, base_weights, corrections_of
from jax_filler.params.staleness import is_stale

__all__ = [
    "Arrays",
    "Corrector",
    "Hook",
    "Kind",
    "Layer",
    "LayeredModel",
    "Model",
    "Params",
    "Site",
    "SiteShape",
    "as_arrays",
    "as_settings",
    "at_full_precision",
    "base_weights",
    "before_fit",
    "check_node_outputs",
    "corrected",
    "corrections_of",
    "describe_corrections",
    "in_blocks",
    "in_logits",
    "is_stale",
    "list_sites",
    "output_count",
    "output_mask",
    "output_width",
    "predict",
    "predict_for_program",
    "predicts_graphs",
    "register_kind",
    "run_layers",
    "uncorrected",
    "with_correction",
    "with_graph_corrected",
    "without_correction",
    "without_graph_corrections",
]
