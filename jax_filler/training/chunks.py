"""The host's side of training one group of seeds.

The compiled loop is called for a chunk of epochs at a time. Between two chunks the host checks for
divergence, reports progress and saves checkpoints. The length of the chunks follows the measured
speed, and changes no result.
"""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np

from jax_filler.errors import FitError
from jax_filler.graph.sharding import from_first_host, to_host
from jax_filler.graph.stream import Stream
from jax_filler.support.progress import working
from jax_filler.training import memory, seeds, streams
from jax_filler.training.data import TrainingData
from jax_filler.training.history import Progress
from jax_filler.training.loop import LoopState, Objective, Schedule, is_running
from jax_filler.training.options import Resuming
from jax_filler.training.placement import Placement

# A chunk should take about a second. Each one repeats the work that was hoisted out of the loop,
# so slow epochs still get several to a chunk, unless that delays progress and checkpoints for long.
_CHUNK_SECONDS, _SEVERAL_EPOCHS, _LONGEST_SECONDS = 1.0, 5, 20.0


def run_group(
    objective: Objective,
    schedule: Schedule,
    data: TrainingData,
    key: jax.Array,
    placement: Placement,
    stream: Stream | None,
    resumption: Resuming | None,
    progress: Callable[[Progress], None] | None,
) -> LoopState:
    """Trains one group of seeds until all have stopped, and returns the final state on the host.

    The result has the best weights, but neither the latest weights nor the optimizer's state. With
    a `resumption`, the group starts from its checkpoint if it has one, and saves new ones on the
    way. With a `stream`, the group is one seed, and takes its steps on the stream's batches.
    """
    state = seeds.start(objective, schedule, data, key, mesh=placement.seeds)
    state = placement.put_state(state)
    state = resumption.restore(state) if resumption else state
    run, mesh = (objective, schedule, data, key), placement.seeds
    if stream is None:
        memory.check_program("Training", seeds.advance, *run, state, 1, mesh=mesh)
        advance = functools.partial(seeds.advance, *run, mesh=mesh)
    else:
        advance = functools.partial(streams.advance, stream, *run)
    status, chunk, is_compiled = _status(state), schedule.stride, False
    with working() as work:
        while (running := is_running(schedule, status)).any():
            until, began = max(int(status.epoch[running].max()) + chunk, 1), time.perf_counter()
            state = advance(state, until)
            status = _status(state)
            _check_finite(status)
            epoch_seconds = (time.perf_counter() - began) / chunk
            chunk = min(next_chunk(epoch_seconds), schedule.max_epochs)
            chunk += -chunk % schedule.stride
            chunk = int(from_first_host(np.int32(chunk), placement.hosts))
            if resumption:
                resumption.advanced(state, is_end=not is_running(schedule, status).any())
            report = Progress.of(status, schedule, epoch_seconds if is_compiled else None)
            is_compiled = True
            if progress is None:
                shown = objective.stop_on if schedule.patience else "loss"
                score = f"{shown.replace('_', ' ')} {report.metrics[shown]:.3g}"
                work.update(f"epoch {report.epoch}, {score}", report.seconds_left)
            else:
                progress(report)
    return status._replace(best_weights=to_host(state.best_weights))


def _check_finite(status: LoopState) -> None:
    if status.diverged.any():
        epoch = max(status.epoch[status.diverged].min(), 1)
        raise FitError(
            f"The loss stopped being finite at epoch {epoch}. "
            "Lower the learning rate, or scale the features down."
        )


def next_chunk(epoch_seconds: float) -> int:
    """Returns how many epochs the next compiled call should run, given the time that one takes."""
    several = min(_SEVERAL_EPOCHS, int(_LONGEST_SECONDS / epoch_seconds))
    return max(int(_CHUNK_SECONDS / epoch_seconds), several, 1)


def _status(state: LoopState) -> LoopState:
    """Returns the state's counters and history on the host, without any of its large arrays."""
    return to_host(state._replace(weights=None, optimizer_state=None, best_weights=None))
