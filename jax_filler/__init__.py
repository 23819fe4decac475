"""Repair a trained graph neural network for graphs whose edges change."""

from jax_filler import datasets, models
from jax_filler.core import without_correction
from jax_filler.errors import FitError, InputError
from jax_filler.graph import Graph, Split, add_edges, drop_edges, prepare
from jax_filler.methods.buffer import buffer_loss, fit_buffer, train_with_buffer, with_zero_buffer
from jax_filler.methods.filler import FillerReport, factorise_features, filler_step, fit_filler
from jax_filler.storage import Saved, load, save
from jax_filler.training import History, train
from jax_filler.version import __version__

__all__ = [
    "FillerReport",
    "FitError",
    "Graph",
    "History",
    "InputError",
    "Saved",
    "Split",
    "__version__",
    "add_edges",
    "buffer_loss",
    "datasets",
    "drop_edges",
    "factorise_features",
    "filler_step",
    "fit_buffer",
    "fit_filler",
    "load",
    "models",
    "prepare",
    "save",
    "train",
    "train_with_buffer",
    "with_zero_buffer",
    "without_correction",
]
