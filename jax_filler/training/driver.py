"""Drives compiled chunks of the loop from the host: checks, progress and errors."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
import optax

from jax_filler.errors import FitError, InputError, check_positive
from jax_filler.graph.sample import Neighbours
from jax_filler.graph.sharding import Devices, from_first_host, to_host
from jax_filler.ops import backends
from jax_filler.ops.bits import as_key
from jax_filler.training import memory, seeds
from jax_filler.training.batching import Batched, NeighborSampling, check_batching
from jax_filler.training.grouping import group_size
from jax_filler.training.loop import LoopState, Objective, Schedule, adam, is_running
from jax_filler.training.placement import Placement
from jax_filler.training.resuming import Resumption, Store, describe_optimizer, digest
from jax_filler.training.task import Task

# Each chunk repeats the hoisted work once, so slow epochs still get several to a chunk, unless
# that would hold up progress and checkpoints for long.
_CHUNK_SECONDS, _SEVERAL_EPOCHS, _LONGEST_SECONDS = 1.0, 5, 20.0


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
        parallel_seeds: how many seeds `vmap` runs at once on each device; 1 runs them one after
            another. By default 1 on a CPU, and elsewhere as many as fit in memory.
        progress: called with a `Progress` after each compiled chunk of epochs.
        track_robustness: a DropEdge rate. The history gains `validation_robustness`, the KL
            divergence of the predictions on the thinned graph from those on the intact one.
        batching: a `NeighborSampling`. By default each epoch is one step on the whole graph.
        devices: a list of devices, of this host or of several. A batch of keys is spread over
            them; with `batching` and fewer keys than devices, each batch of nodes is.
        checkpoint: a `Checkpoints`, with which the same call resumes an interrupted run.
    """

    learning_rate: float
    weight_decay: float
    optimizer: optax.GradientTransformation | None
    max_epochs: int
    patience: int
    parallel_seeds: int | None
    progress: Callable[[Progress], None] | None
    track_robustness: float | None
    batching: NeighborSampling | None
    devices: Devices | None
    checkpoint: Store | None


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
    batching: NeighborSampling | None = None,
    devices: Devices | None = None,
    checkpoint: Store | None = None,
) -> tuple[Any, History]:
    """The weights with the best validation score, and the history. See `LoopOptions`."""
    check_positive("learning_rate", learning_rate)
    check_positive("weight_decay", weight_decay, or_zero=True)
    check_positive("max_epochs", max_epochs)
    check_positive("patience", patience)
    if parallel_seeds is not None:
        check_positive("parallel_seeds", parallel_seeds)
    if checkpoint is not None and not hasattr(checkpoint, "every_seconds"):
        raise InputError(f"checkpoint must be jax_filler.Checkpoints(folder), not {checkpoint!r}.")
    # An epoch of batches is long enough that a look at the condition costs nothing.
    stride = backends.this_platform().loop_stride if batching is None else 1
    schedule = Schedule(
        optimizer or adam(learning_rate, weight_decay), max_epochs, patience, stride
    )
    key = as_key(key)
    placement = Placement.of(devices, key.size, has_batches=batching is not None)
    if batching is not None:
        check_batching(objective, batching)
        if task.variation is not None:
            raise InputError("Sampled batches need one graph for all seeds. Train them in turn.")
        task = task._replace(neighbours=Neighbours.of(task.graph))
    graph, neighbours = placement.put((task.graph, task.neighbours))
    task = task._replace(graph=graph, neighbours=neighbours)

    def planned(task: Task, key: jax.Array) -> Objective:
        if batching is None:
            return objective
        return Batched.of(objective, batching, task, key, placement)

    def share_of_memory(size: int) -> float:
        group = np.minimum(np.arange(size), len(key) - 1)
        own = seeds.take_task(task, group), key[group]
        return _share_of_memory(planned(*own), schedule, *own, placement)

    size = 1
    if key.size > 1 and placement.batches is None:
        size = group_size(len(key), placement.lanes, parallel_seeds, share_of_memory)

    def settings() -> dict[str, Any]:
        return {
            "objective": objective,
            "optimizer": f"Adam at rate {float(learning_rate)} with decay {float(weight_decay)}"
            if optimizer is None
            else describe_optimizer(optimizer),
            "max_epochs": max_epochs,
            "patience": patience,
            "batching": batching,
            "key": digest(key),
            "number of seeds at once": size,
            "graph": digest((task.graph, task.variation)),
            "labelling or split": digest((task.labels, task.train, task.validation)),
            "starting point": digest(task.params),
        }

    resumption = Resumption(checkpoint, settings, placement.hosts)

    def run(task: Task, key: jax.Array) -> LoopState:
        return _run(planned(task, key), schedule, task, key, placement, resumption, progress)

    if key.ndim == 0:
        state = run(task, key)
    else:
        finished = []
        for first in range(0, len(key), size):
            # The last group repeats a seed to keep its size, so nothing compiles twice.
            group = first if size == 1 else np.minimum(np.arange(first, first + size), len(key) - 1)
            state = run(seeds.take_task(task, group), key[group])
            finished += [state] if size == 1 else [seeds.take_seeds(state, i) for i in range(size)]
        state = seeds.stack_seeds(finished[: len(key)])
    resumption.close()
    return _result(state)


def _share_of_memory(
    objective: Objective, schedule: Schedule, task: Task, key: jax.Array, placement: Placement
) -> float:
    """By the compiler's own figure. The run then finds the program compiled."""
    free = memory.free_bytes()
    if free is None:
        return 0.0
    task, key = placement.put((task, key))
    state = seeds.start(objective, schedule, task, key, mesh=placement.seeds)
    lowered = seeds.advance.lower(objective, schedule, task, key, state, 1, mesh=placement.seeds)
    return float(from_first_host(np.float32(memory.share_of(lowered, free)), placement.hosts))


def _run(
    objective: Objective,
    schedule: Schedule,
    task: Task,
    key: jax.Array,
    placement: Placement,
    resumption: Resumption,
    progress: Callable[[Progress], None] | None,
) -> LoopState:
    """One seed or a group of them, to its end. Only the best weights are kept, on the host."""
    task, key = placement.put((task, key))
    state = resumption.restore(seeds.start(objective, schedule, task, key, mesh=placement.seeds))
    status, chunk = _status(state), schedule.stride
    while (running := is_running(schedule, status)).any():
        until, began = max(int(status.epoch[running].max()) + chunk, 1), time.perf_counter()
        state = seeds.advance(objective, schedule, task, key, state, until, mesh=placement.seeds)
        status = _status(state)
        if status.diverged.any():
            epoch = max(status.epoch[status.diverged].min(), 1)
            raise FitError(
                f"The loss stopped being finite at epoch {epoch}. "
                "Lower the learning rate, or scale the features down."
            )
        chunk = min(_next_chunk((time.perf_counter() - began) / chunk), schedule.max_epochs)
        chunk = int(from_first_host(np.int32(chunk + -chunk % schedule.stride), placement.hosts))
        resumption.advanced(state)
        if progress is not None:
            progress(_progress(status, schedule))
    resumption.finished(state)
    return status._replace(best_weights=to_host(state.best_weights))


def _status(state: LoopState) -> LoopState:
    return to_host(state._replace(weights=None, optimizer_state=None, best_weights=None))


def _next_chunk(epoch_seconds: float) -> int:
    several = min(_SEVERAL_EPOCHS, int(_LONGEST_SECONDS / epoch_seconds))
    return max(int(_CHUNK_SECONDS / epoch_seconds), several, 1)


def _progress(status: LoopState, schedule: Schedule) -> Progress:
    epochs = np.asarray(status.epoch)[..., None]
    latest = {
        name: float(np.take_along_axis(np.asarray(values), epochs, axis=-1).mean())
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
    history = History(epochs, np.asarray(state.best_epoch), metrics)
    return jax.device_put(state.best_weights), history
