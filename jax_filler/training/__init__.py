"""One early-stopping loop for every loss, mapped over seeds."""

from jax_filler.training.batching import NeighborSampling
from jax_filler.training.driver import optimise
from jax_filler.training.history import History, Progress
from jax_filler.training.hosts import join_hosts
from jax_filler.training.loop import Metrics, Objective, Schedule
from jax_filler.training.options import LoopOptions
from jax_filler.training.supervised import Supervised, train
from jax_filler.training.task import Task, make_task

__all__ = [
    "History",
    "LoopOptions",
    "Metrics",
    "NeighborSampling",
    "Objective",
    "Progress",
    "Schedule",
    "Supervised",
    "Task",
    "join_hosts",
    "make_task",
    "optimise",
    "train",
]
