"""The seed axis: the one place where code for a single seed is run for a batch of keys.

With a batch of keys, params and results have a leading axis with an entry for each seed. `start`
and `advance` map the training loop over that axis, as one program. `for_each_seed` calls a fit that
needs the host once for each seed. All other code handles one seed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jax_filler import unstable
from jax_filler.core import Params
from jax_filler.graph.sharding import SPLIT, WHOLE, Tree
from jax_filler.ops.bits import as_key, is_key, take_keys
from jax_filler.params.staleness import as_fitted, check_not_stale
from jax_filler.training import loop
from jax_filler.training.data import TrainingData, check_seed_axis
from jax_filler.training.loop import LoopState, Objective, Schedule

Report = TypeVar("Report")
_AXES: list[Any] = [None if name in ("graph", "neighbours") else 0 for name in TrainingData._fields]
_SEED_AXES = TrainingData(*_AXES)


@jax.jit(static_argnums=(0, 1), static_argnames="mesh", compiler_options=unstable.QUICK_COMPILATION)
def start(
    objective: Objective,
    schedule: Schedule,
    data: TrainingData,
    key: jax.Array,
    mesh: Mesh | None = None,
) -> LoopState:
    """Runs `loop.start` for one key or a batch of them, which a `mesh` spreads over its devices."""

    def run(data: TrainingData, key: jax.Array) -> LoopState:
        return loop.start(objective, schedule, data.of_one_seed(), key)

    return _over_seeds(run, (_SEED_AXES, 0), key, mesh)(data, key)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="mesh")
def advance(
    objective: Objective,
    schedule: Schedule,
    data: TrainingData,
    key: jax.Array,
    state: LoopState,
    until: int,
    mesh: Mesh | None = None,
) -> LoopState:
    """Runs `loop.advance` for the seeds of `start`. A seed that has stopped stays as it is."""

    def run(data: TrainingData, key: jax.Array, state: LoopState, until: int) -> LoopState:
        return loop.advance(objective, schedule, data.of_one_seed(), key, state, until)

    return _over_seeds(run, (_SEED_AXES, 0, 0, None), key, mesh)(data, key, state, until)


def _over_seeds(
    run: Callable[..., LoopState], axes: tuple[object, ...], key: jax.Array, mesh: Mesh | None
) -> Callable[..., LoopState]:
    """Maps `run` over the seeds. `axes` gives the seed axis of its arguments, as for `vmap`."""
    if key.ndim == 0:
        return run
    if mesh is None:
        return jax.vmap(run, axes)

    def by_axis(
        shared: Callable[..., object], per_seed: Callable[..., object], *trees: object
    ) -> Any:
        def apply(axis: int | None, *parts: object) -> object:
            return (shared if axis is None else per_seed)(*parts)

        return jax.tree.map(apply, axes, *trees, is_leaf=lambda axis: axis is None)

    def only_seed(*arguments: object) -> LoopState:
        first = functools.partial(jax.tree.map, lambda leaf: leaf[0])
        state = run(*by_axis(lambda tree: tree, first, arguments))
        return jax.tree.map(lambda leaf: leaf[None], state)

    # The devices exchange nothing, so there is nothing for `check_vma` to check.
    return jax.shard_map(
        only_seed if len(key) == mesh.size else jax.vmap(run, axes),
        mesh=mesh,
        in_specs=by_axis(lambda: WHOLE, lambda: SPLIT),
        out_specs=SPLIT,
        check_vma=False,
    )


def take_seeds(tree: Tree, seeds: int | np.ndarray) -> Tree:
    """Returns the entries of one seed, or of several, from a pytree with a leading seed axis."""

    def take(leaf: jax.Array) -> jax.Array | np.ndarray:
        # On the host, since indexing a device array compiles a program for each shape.
        return take_keys(leaf, seeds) if is_key(leaf) else np.asarray(np.asarray(leaf)[seeds])

    return jax.tree.map(take, tree)


def take_training_data(data: TrainingData, seeds: int | np.ndarray) -> TrainingData:
    """Does `take_seeds` for a run's data, whose graph all seeds share."""
    if isinstance(data.variation, tuple):
        data = data._replace(graph=data.variation[seeds], variation=None)
    rest = take_seeds(data._replace(graph=None, neighbours=None), seeds)  # type: ignore[arg-type]
    return rest._replace(graph=data.graph, neighbours=data.neighbours)


def stack_seeds(trees: Sequence[Tree]) -> Tree:
    """Stacks pytrees of one structure along a new leading seed axis."""
    return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *trees))


def for_each_seed(
    fit: Callable[[Params, jax.Array, int], tuple[Params, Report]], params: Params, keys: jax.Array
) -> tuple[Params, Report | list[Report]]:
    """Calls a quick `fit(params, key, position)` for each seed in turn, and stacks the params.

    Corrections that stay must belong to the base weights, which the result then records.
    """
    check_seed_axis(params, keys.shape)

    def recorded(params: Params, key: jax.Array, seed: int) -> tuple[Params, Report]:
        check_not_stale(params)
        fitted, report = fit(params, key, seed)
        return as_fitted(fitted), report

    if keys.ndim == 0:
        return recorded(params, keys, 0)
    fits = [recorded(take_seeds(params, s), take_keys(keys, s), s) for s in range(len(keys))]
    return stack_seeds([fitted for fitted, _ in fits]), [report for _, report in fits]


def of_one_seed(fitted: tuple[Params, Report | list[Report]]) -> tuple[Params, Report]:
    """Returns the result of a fit that was given a single key, and so made a single report."""
    params, report = fitted
    assert not isinstance(report, list)
    return params, report


def keys_or_default(key: jax.Array | None) -> jax.Array:
    """Returns the caller's key or keys, or a fixed single key if there is none."""
    return as_key(jax.random.key(0) if key is None else key)
