"""Training: one early-stopping loop that serves every loss, for one seed or for many.

A method states its loss as an `Objective`. `optimise`, in `driver`, plans the run's devices,
batches and groups of seeds. `chunks` drives each group from the host, and `loop` is the pure
function that is compiled. `supervised` builds the public `train` on top of them.
"""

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
