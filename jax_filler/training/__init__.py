"""One early-stopping loop for every loss, mapped over seeds."""

from jax_filler.training.driver import History, LoopOptions, Progress, optimise
from jax_filler.training.loop import Metrics, Objective, Schedule
from jax_filler.training.supervised import Supervised, train
from jax_filler.training.task import Task, make_task

__all__ = [
    "History",
    "LoopOptions",
    "Metrics",
    "Objective",
    "Progress",
    "Schedule",
    "Supervised",
    "Task",
    "make_task",
    "optimise",
    "train",
]
