"""Running several seeds as one program."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_filler.training import loop
from jax_filler.training.loop import LoopState, Objective, Schedule
from jax_filler.training.task import Task

_SEED_AXES = Task(graph=None, labels=0, train=0, validation=0, params=0)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(0, 1))
def start(objective: Objective, schedule: Schedule, task: Task, key: jax.Array) -> LoopState:
    """`loop.start` for one key or a batch of them."""
    run = functools.partial(loop.start, objective, schedule)
    return (jax.vmap(run, (_SEED_AXES, 0)) if key.ndim else run)(task, key)


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(
    objective: Objective,
    schedule: Schedule,
    task: Task,
    key: jax.Array,
    state: LoopState,
    until: int,
) -> LoopState:
    """`loop.advance` for one key or a batch of them. A seed that has stopped stays as it is."""
    run = functools.partial(loop.advance, objective, schedule)
    return (jax.vmap(run, (_SEED_AXES, 0, 0, None)) if key.ndim else run)(task, key, state, until)


def take_seeds(tree: Any, seeds: int | np.ndarray) -> Any:
    """One seed, or several, of a pytree with a leading seed axis."""

    def take(leaf: Any) -> Any:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        # On the host, since indexing a device array compiles a program for each shape.
        return leaf[seeds] if is_key else np.asarray(np.asarray(leaf)[seeds])

    return jax.tree.map(take, tree)


def take_task(task: Task, seeds: int | np.ndarray) -> Task:
    return Task(task.graph, *take_seeds(tuple(task[1:]), seeds))


def stack_seeds(trees: Sequence[Any]) -> Any:
    """Pytrees of one structure as one, with a leading seed axis."""
    return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *trees))


def default_parallel_seeds(objective: Objective, task: Task, key: jax.Array) -> int:
    """How many of the seeds to run at once.

    One on a CPU, where a batch is no faster per seed and must wait for its slowest. Elsewhere
    as many as fit in the device's memory, in chunks of equal size.
    """
    statistics = jax.local_devices()[0].memory_stats()
    if jax.default_backend() == "cpu" or not statistics:
        return 1
    free = statistics["bytes_limit"] - statistics["bytes_in_use"]
    return seeds_that_fit(len(key), step_bytes(objective, take_task(task, 0), key[0]), free)


def seeds_that_fit(count: int, bytes_per_seed: int, free_bytes: int) -> int:
    chunks = math.ceil(count / max(free_bytes // max(bytes_per_seed, 1), 1))
    return math.ceil(count / chunks)


def step_bytes(objective: Objective, task: Task, key: jax.Array) -> int:
    """A generous estimate of one seed's memory: every array of its loss, as if none were fused."""

    def loss(task: Task, key: jax.Array) -> Any:
        weights, batches = objective.init(task, key), objective.batches(task, key)
        if batches is None:
            return objective.loss(weights, task, key)
        return objective.batch_loss(weights, task, jax.tree.map(lambda b: b[0], batches), key)

    equations = jax.make_jaxpr(loss)(task, key).eqns
    return sum(4 * var.aval.size for equation in equations for var in equation.outvars)
