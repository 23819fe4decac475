"""Training on a stream: one compiled step for each batch, driven from the host.

All else is as on one graph. The run's `TrainingData` is the stream's bounded sample, which decides
the task and its statistics, and on which each epoch is validated.
"""

import collections
import functools

import jax
import numpy as np

from jax_filler.core import output_width
from jax_filler.errors import InputError
from jax_filler.graph.stream import Batch, Stream
from jax_filler.heads import Head
from jax_filler.heads.masks import present_rows
from jax_filler.training import loop
from jax_filler.training.data import TrainingData
from jax_filler.training.loop import Carry, LoopState, Metrics, Objective, Schedule


def advance(
    stream: Stream,
    objective: Objective,
    schedule: Schedule,
    data: TrainingData,
    key: jax.Array,
    state: LoopState,
    until: int,
) -> LoopState:
    """Does `loop.advance` for one seed, with an epoch being one pass over the stream.

    The `objective` must be a `ModelObjective`. Random draws depend on the key, the epoch and the
    batch's position in the stream.
    """
    # `loop.start` leaves room for steps that run ahead of validation, which these do not.
    state = state._replace(epoch=jax.device_put(np.maximum(np.asarray(state.epoch), 0)))
    model, head, covers = (getattr(objective, name) for name in ("model", "head", "batches_over"))
    width = output_width(model, data.params if "params" in data.params else None, data.graph)
    while _goes_on(schedule, state, until):
        carry, steps = (state.weights, state.optimizer_state), 0
        totals: dict[str, float] = collections.defaultdict(float)
        for position, batch in enumerate(stream):
            part = _data_of(batch, position, data, head, width)
            if covers == "all" or part.train.any():
                carry, metrics = _step(objective, schedule, part, carry, key, state.epoch, position)
                steps += 1
                # Reading the metrics waits for the step, so no queue of batches can build up.
                for name, value in jax.device_get(metrics).items():
                    totals[name] += float(value)
        if not steps:
            raise InputError("A later pass over the stream had no labelled training row.")
        trained = {name: np.float32(total / steps) for name, total in totals.items()}
        state = _end_epoch(objective, schedule, data, state, carry, trained)
    return state


def _goes_on(schedule: Schedule, state: LoopState, until: int) -> bool:
    large = dict.fromkeys(("weights", "optimizer_state", "best_weights", "history"))
    status = jax.device_get(state._replace(**large))  # type: ignore[arg-type]
    return bool(loop.is_running(schedule, status) and status.epoch < until)


def _data_of(
    batch: Batch, position: int, run: TrainingData, head: Head, width: int
) -> TrainingData:
    """Returns the data of one step, which has no labels but those of its training rows."""
    if batch.labels is None or batch.split is None:
        raise InputError(f"Batch {position} of the stream has no labels and no split.")
    # With a row of zeros, a batch that happens to hold only 1s and unknowns is not taken for one
    # whose two classes are -1 and 1.
    padded = np.concatenate([batch.labels, np.zeros_like(batch.labels[:1])])
    labels = head.checked(padded, len(padded))[:-1]
    train = np.asarray(batch.split.train) & head.known(labels)
    train &= present_rows(head, labels, batch.graph)
    if train.any():
        head.check_width(labels[train], width)
    targets = head.targets(labels, train, batch.graph)
    return TrainingData(batch.graph, targets, train, None, None, run.statistics, run.params)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    objective: Objective,
    schedule: Schedule,
    data: TrainingData,
    carry: Carry,
    key: jax.Array,
    epoch: jax.Array,
    position: int,
) -> tuple[Carry, Metrics]:
    key = jax.random.fold_in(jax.random.fold_in(key, epoch), position)
    derived = jax.value_and_grad(objective.loss, has_aux=True)(carry[0], data, key)
    return loop.take_step(schedule, carry, derived)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _end_epoch(
    objective: Objective,
    schedule: Schedule,
    data: TrainingData,
    state: LoopState,
    carry: Carry,
    trained: Metrics,
) -> LoopState:
    validated = objective.validate(carry[0], data)
    return loop.after_epoch(objective, schedule, state, (*carry, trained, validated))
