"""One early-stopping loop for every loss, mapped over seeds."""

from jax_filler.training.batching import NeighborSampling
from jax_filler.training.data import TrainingData, make_training_data
from jax_filler.training.driver import optimise
from jax_filler.training.history import History, Progress
from jax_filler.training.hosts import join_hosts
from jax_filler.training.loop import Metrics, Objective, Schedule
from jax_filler.training.options import LoopOptions
from jax_filler.training.supervised import Supervised, train

__all__ = [
    "History",
    "LoopOptions",
    "Metrics",
    "NeighborSampling",
    "Objective",
    "Progress",
    "Schedule",
    "Supervised",
    "TrainingData",
    "join_hosts",
    "make_training_data",
    "optimise",
    "train",
]
