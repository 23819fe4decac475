# The public names. Type checkers read this file, and `__init__.py` imports each at its first use.

from . import adapters, baselines, datasets, models, ops, training
from .checkpoints import Checkpoints
from .core import (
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
from .errors import FitError, InputError
from .evaluation import Stage, evaluate, stage
from .evaluation.ranking import evaluate_ranking
from .graph import Graph, Split, add_edges, drop_edges, partition, prepare, replicate, thin_edges
from .heads import TaskOptions
from .heads.ranking import recommend
from .methods.backfill import BackfillReport, factorise_backfill, fit_backfill
from .methods.buffer import (
    BufferTransform,
    buffer,
    buffer_loss,
    fit_buffer,
    train_with_buffer,
    with_zero_buffer,
)
from .methods.filler import (
    FillerReport,
    FillerState,
    FillerTransform,
    factorise_features,
    filler,
    filler_step,
    fit_filler,
    pin_mean_degree,
    with_zero_filler,
)
from .methods.harden import HardeningReport, harden
from .methods.method import Fitted, Job, Method
from .methods.registry import register_method
from .methods.screen import ScreenReport, SuspectEdges, fit_screen, suspect_edges
from .methods.tuning import TuningReport, tune_filler
from .models import register_model
from .serving import Drift, Predictor, drift
from .storage import Saved, load, load_parts, save, save_parts
from .training import History, LoopOptions, NeighborSampling, join_hosts, train
from .version import __version__

__all__ = [
    "BackfillReport",
    "BufferTransform",
    "Checkpoints",
    "Drift",
    "FillerReport",
    "FillerState",
    "FillerTransform",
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
    "ScreenReport",
    "Site",
    "SiteShape",
    "Split",
    "Stage",
    "SuspectEdges",
    "TaskOptions",
    "TuningReport",
    "__version__",
    "adapters",
    "add_edges",
    "baselines",
    "buffer",
    "buffer_loss",
    "corrections_of",
    "datasets",
    "describe_corrections",
    "drift",
    "drop_edges",
    "evaluate",
    "evaluate_ranking",
    "factorise_backfill",
    "factorise_features",
    "filler",
    "filler_step",
    "fit_backfill",
    "fit_buffer",
    "fit_filler",
    "fit_screen",
    "harden",
    "in_blocks",
    "join_hosts",
    "list_sites",
    "load",
    "load_parts",
    "models",
    "ops",
    "partition",
    "pin_mean_degree",
    "prepare",
    "recommend",
    "register_kind",
    "register_method",
    "register_model",
    "replicate",
    "save",
    "save_parts",
    "stage",
    "suspect_edges",
    "thin_edges",
    "train",
    "train_with_buffer",
    "training",
    "tune_filler",
    "with_correction",
    "with_zero_buffer",
    "with_zero_filler",
    "without_correction",
]
