"""Repair a trained graph neural network for graphs whose edges change."""

# ruff: noqa: E402
from jax_filler import startup

startup.guard_a_commands_imports()
startup.check_version("jax")

from jax_filler import adapters, baselines, datasets, models
from jax_filler.checkpoints import Checkpoints
from jax_filler.core import (
    Kind,
    Site,
    SiteShape,
    corrections_of,
    describe_corrections,
    in_blocks,
    list_sites,
    register_kind,
    with_correction,
    without_correction,
)
from jax_filler.errors import FitError, InputError
from jax_filler.evaluation import Stage, evaluate, stage
from jax_filler.graph import Graph, Split, add_edges, drop_edges, prepare, replicate
from jax_filler.heads import TaskOptions
from jax_filler.methods.backfill import BackfillReport, factorise_backfill, fit_backfill
from jax_filler.methods.buffer import buffer_loss, fit_buffer, train_with_buffer, with_zero_buffer
from jax_filler.methods.filler import (
    FillerReport,
    factorise_features,
    filler_step,
    fit_filler,
    pin_mean_degree,
    with_zero_filler,
)
from jax_filler.methods.harden import HardeningReport, harden
from jax_filler.methods.method import Fitted, Job, Method
from jax_filler.methods.registry import register_method
from jax_filler.methods.tuning import TuningReport, tune_filler
from jax_filler.serving import Predictor
from jax_filler.storage import Saved, load, save
from jax_filler.training import History, LoopOptions, NeighborSampling, join_hosts, train
from jax_filler.version import __version__

__all__ = [
    "BackfillReport",
    "Checkpoints",
    "FillerReport",
    "FitError",
    "Fitted",
    "Graph",
    "HardeningReport",
    "History",
    "InputError",
    "Job",
    "Kind",
    "LoopOptions",
    "Method",
    "NeighborSampling",
    "Predictor",
    "Saved",
    "Site",
    "SiteShape",
    "Split",
    "Stage",
    "TaskOptions",
    "TuningReport",
    "__version__",
    "adapters",
    "add_edges",
    "baselines",
    "buffer_loss",
    "corrections_of",
    "datasets",
    "describe_corrections",
    "drop_edges",
    "evaluate",
    "factorise_backfill",
    "factorise_features",
    "filler_step",
    "fit_backfill",
    "fit_buffer",
    "fit_filler",
    "harden",
    "in_blocks",
    "join_hosts",
    "list_sites",
    "load",
    "models",
    "pin_mean_degree",
    "prepare",
    "register_kind",
    "register_method",
    "replicate",
    "save",
    "stage",
    "train",
    "train_with_buffer",
    "tune_filler",
    "with_correction",
    "with_zero_buffer",
    "with_zero_filler",
    "without_correction",
]
