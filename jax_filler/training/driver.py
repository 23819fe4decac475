"""`optimise`, through which every method that trains runs the loop.

It plans the run: which devices it uses, whether it samples batches, and how many seeds train at
once. It then hands each group of seeds to `chunks.run_group`, and stacks their results.
"""

from collections.abc import Callable
from contextlib import nullcontext

import jax
import numpy as np
import optax

from jax_filler.graph.sharding import Devices, from_first_host
from jax_filler.graph.stream import Stream
from jax_filler.heads import DEFAULT_HEAD
from jax_filler.ops import backends
from jax_filler.ops.bits import as_key, take_keys
from jax_filler.training import memory, seeds
from jax_filler.training.batching import Batched, NeighborSampling, with_neighbours
from jax_filler.training.chunks import run_group
from jax_filler.training.data import TrainingData
from jax_filler.training.history import History, Progress
from jax_filler.training.hosts import naming_lost_hosts
from jax_filler.training.loop import LoopState, Objective, Schedule, adam
from jax_filler.training.options import Resumable
from jax_filler.training.placement import Placement, group_size


@naming_lost_hosts()
def optimise(
    objective: Objective,
    data: TrainingData,
    key: jax.Array,
    *,
    learning_rate: float = 0.01,
    weight_decay: float = 0.0,
    optimizer: optax.GradientTransformation | None = None,
    max_epochs: int = 1000,
    patience: int | None = 100,
    parallel_seeds: int | None = None,
    progress: Callable[[Progress], None] | None = None,
    batching: NeighborSampling | Stream | None = None,
    devices: Devices | None = None,
    checkpoint: Resumable | None = None,
) -> tuple[optax.Params, History]:
    """Minimises `objective`, and returns the weights that validated best, with the history.

    `key` is one key or a batch of them. With a batch, `data` and both results have a leading seed
    axis. `LoopOptions` describes the other arguments. If `batching` is a `Stream`, the steps are
    taken on its batches, and `data` serves for validation.
    """
    # An epoch of batches takes so long that checking for a stop after each one costs nothing.
    stride = backends.this_platform().loop_stride if batching is None else 1
    schedule = Schedule(
        optimizer or adam(learning_rate, weight_decay), max_epochs, patience, stride
    )
    key = as_key(key)
    placement = Placement.of(data.graph, devices, key.size, has_batches=batching is not None)
    stream, sampling = (batching, None) if isinstance(batching, Stream) else (None, batching)
    data = data if sampling is None else with_neighbours(data, objective, sampling)
    data = placement.put_graph(data)

    def planned(first: int, size: int) -> tuple[Objective, Schedule, TrainingData, jax.Array]:
        """Returns the objective, schedule, data and keys for `size` seeds from `first` on.

        The arrays are already placed on the run's devices.
        """
        # The last group repeats a seed to keep its size, so nothing compiles twice.
        group = first if size == 1 else np.minimum(np.arange(first, first + size), key.size - 1)
        run = (
            (seeds.take_training_data(data, group), take_keys(key, group))
            if key.ndim
            else (data, key)
        )
        batched = (
            objective if sampling is None else Batched.of(objective, sampling, *run, placement)
        )
        head = getattr(objective, "head", DEFAULT_HEAD)
        return batched, schedule, placement.put_group(run[0], head), placement.put(run[1])

    def share_of_memory(size: int) -> float:
        """Returns the share of free memory that `size` seeds need, or 0 if that is unknown.

        It compiles the loop to get the figure, and the run reuses that compilation.
        """
        if (free := memory.free_bytes()) is None:
            return 0.0
        run, mesh = planned(0, size), placement.seeds
        lowered = seeds.advance.lower(*run, seeds.start(*run, mesh=mesh), 1, mesh=mesh)
        return float(from_first_host(np.float32(memory.share_of(lowered, free)), placement.hosts))

    size = 1
    if key.size > 1 and stream is None and not placement.runs_seeds_in_turn:
        size = group_size(key.size, placement.lanes, parallel_seeds, share_of_memory)
    adam_settings = None if optimizer else (learning_rate, weight_decay)
    identity = objective, schedule, adam_settings, batching, data, key, size
    ends: list[LoopState] = []
    store = checkpoint.resumption(placement.hosts, *identity) if checkpoint else nullcontext()
    with store as resumption:
        for first in range(0, key.size, size):
            run: tuple[Objective, Schedule, TrainingData, jax.Array] = planned(first, size)
            end = run_group(*run, placement, stream, resumption, progress)
            ends += [end] if size == 1 else [seeds.take_seeds(end, seed) for seed in range(size)]
    end = seeds.stack_seeds(ends[: key.size]) if key.ndim else ends[0]
    return jax.device_put(end.best_weights), History.of(end)
