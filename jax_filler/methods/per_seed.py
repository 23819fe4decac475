"""Closed-form fits for a batch of keys. They are quick, and run one after another."""

from collections.abc import Callable
from typing import TypeVar

import jax

from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.training.seeds import stack_seeds, take_seeds
from jax_filler.training.task import check_seed_axis

Report = TypeVar("Report")


def for_each_seed(
    fit: Callable[[Params, jax.Array, int], tuple[Params, Report]], params: Params, keys: jax.Array
) -> tuple[Params, list[Report]]:
    """Calls `fit(params, key, position)` for each seed, and stacks the params again."""
    if keys.ndim != 1 or not len(keys):
        raise InputError(f"Pass one key or a list of keys, not an array of shape {keys.shape}.")
    check_seed_axis(params, len(keys))
    fits = [fit(take_seeds(params, seed), keys[seed], seed) for seed in range(len(keys))]
    return stack_seeds([fitted for fitted, _ in fits]), [report for _, report in fits]
