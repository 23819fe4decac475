"""Drives compiled chunks of the loop from the host: checks, progress and errors."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
import optax

from jax_filler.errors import FitError, check_positive
from jax_filler.ops.bits import as_key
from jax_filler.training import seeds
from jax_filler.training.loop import LoopState, Objective, Schedule, adam, is_running
from jax_filler.training.task import Task

# Each chunk repeats the hoisted work once, so slow epochs still get several to a chunk.
_CHUNK_SECONDS, _MIN_CHUNK = 1.0, 5


class Progress(NamedTuple):
    """Where a run stands. With several seeds at once, `metrics` are their means."""

    epoch: int
    max_epochs: int
    metrics: Mapping[str, float]


class LoopOptions(TypedDict, total=False):
    """The options of every function that trains.

    Attributes:
        learning_rate: Adam's.
        weight_decay: an L2 term in the gradient, as in PyTorch's Adam.
        optimizer: any optax optimizer, in place of Adam and the two above.
        max_epochs: the most epochs to run.
        patience: stop after this many epochs without a better validation score.
        parallel_seeds: how many seeds `vmap` runs at once; 1 runs them one after another. By
            default 1 on a CPU, and elsewhere as many as fit in memory.
        progress: called with a `Progress` after each compiled chunk of epochs.
        track_robustness: a DropEdge rate. The history gains `validation_robustness`, the KL
            divergence of the predictions on the thinned graph from those on the intact one.
    """

    learning_rate: float
    weight_decay: float
    optimizer: optax.GradientTransformation | None
    max_epochs: int
    patience: int
    parallel_seeds: int | None
    progress: Callable[[Progress], None] | None
    track_robustness: float | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """The course of a run: `history["validation_accuracy"][i]` belongs to epoch `i + 1`.

    With several seeds every array has a leading seed axis, and NaN after a seed has stopped.

    Attributes:
        epochs: how many ran.
        best_epoch: the one whose weights were returned.
        metrics: `loss`, `validation_loss`, `validation_accuracy`, and those of the method.
    """

    epochs: np.ndarray
    best_epoch: np.ndarray
    metrics: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.metrics[name]


def optimise(
    objective: Objective,
    task: Task,
    key: jax.Array,
    *,
    learning_rate: float = 0.01,
    weight_decay: float = 0.0,
    optimizer: optax.GradientTransformation | None = None,
    max_epochs: int = 1000,
    patience: int = 100,
    parallel_seeds: int | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> tuple[Any, History]:
    """The weights with the best validation score, and the history. See `LoopOptions`."""
    check_positive("learning_rate", learning_rate)
    check_positive("weight_decay", weight_decay, or_zero=True)
    check_positive("max_epochs", max_epochs)
    check_positive("patience", patience)
    schedule = Schedule(optimizer or adam(learning_rate, weight_decay), max_epochs, patience)
    key = as_key(key)
    if key.ndim == 0:
        return _result(_run(objective, schedule, task, key, progress))

    if parallel_seeds is None:
        parallel_seeds = seeds.default_parallel_seeds(objective, task, key)
    check_positive("parallel_seeds", parallel_seeds)
    size, finished = min(parallel_seeds, len(key)), []
    for first in range(0, len(key), size):
        # The last chunk repeats a seed to keep its size, so nothing compiles twice.
        chunk = first if size == 1 else np.minimum(np.arange(first, first + size), len(key) - 1)
        state = _run(objective, schedule, seeds.take_task(task, chunk), key[chunk], progress)
        state = state._replace(weights=None, optimizer_state=None)
        finished += [state] if size == 1 else [seeds.take_seeds(state, i) for i in range(size)]
    return _result(seeds.stack_seeds(finished[: len(key)]))


def _run(
    objective: Objective,
    schedule: Schedule,
    task: Task,
    key: jax.Array,
    progress: Callable[[Progress], None] | None,
) -> LoopState:
    task = jax.device_put(task)
    state = seeds.start(objective, schedule, task, key)
    until, chunk = 0, _MIN_CHUNK
    while True:
        until, began = until + chunk, time.perf_counter()
        state = seeds.advance(objective, schedule, task, key, state, until)
        status = jax.device_get(
            state._replace(weights=None, optimizer_state=None, best_weights=None)
        )
        if status.diverged.any():
            epoch = max(status.epoch[status.diverged].min(), 1)
            raise FitError(
                f"The loss stopped being finite at epoch {epoch}. "
                "Lower the learning rate, or scale the features down."
            )
        if progress is not None:
            progress(_progress(status, schedule))
        if not is_running(schedule, status).any():
            return state
        fitting = int(chunk * _CHUNK_SECONDS / (time.perf_counter() - began))
        chunk = min(max(fitting, _MIN_CHUNK), schedule.max_epochs)


def _progress(status: LoopState, schedule: Schedule) -> Progress:
    latest = {
        name: float(np.take_along_axis(values, status.epoch[..., None], axis=-1).mean())
        for name, values in status.history.items()
    }
    return Progress(int(status.epoch.max()), schedule.max_epochs, latest)


def _result(state: LoopState) -> tuple[Any, History]:
    epochs = np.asarray(state.epoch)
    ran = np.arange(1, epochs.max() + 1) <= epochs[..., None]
    metrics = {
        name: np.where(ran, np.asarray(values)[..., 1 : epochs.max() + 1], np.float32("nan"))
        for name, values in state.history.items()
    }
    return state.best_weights, History(epochs, np.asarray(state.best_epoch), metrics)
