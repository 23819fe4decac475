"""Lets one function run in NumPy on arrays that are on the host, and compiled on a device's.

On a CPU, NumPy has finished most small jobs before XLA would have compiled them, and it reads JAX's
arrays without a copy. On an accelerator the arrays should stay where they are, and only small
results should cross the bus. So such work is written once, for the library of its arguments.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # NumPy's or JAX's
Function = TypeVar("Function", bound=Callable[..., object])


def array_module(*arrays: object) -> ModuleType:
    """Returns `jax.numpy` if any argument is a JAX array or a tracer, and NumPy otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def numpy_or_jit(*static_argnums: int) -> Callable[[Function], Function]:
    """Decorates a function that is written for both libraries, and takes arguments by position.

    It is called as it is if no argument holds a JAX array. Otherwise it runs as one compiled
    program, with products at full precision, and its results stay on the device.
    """

    def decorate(function: Function) -> Function:
        exact = jax.default_matmul_precision("highest")(function)
        compiled = jax.jit(exact, static_argnums=static_argnums)

        @functools.wraps(function)
        def run(*args: object) -> object:
            return (function if array_module(*jax.tree.leaves(args)) is np else compiled)(*args)

        return cast(Function, run)

    return decorate


def beside(model: Array, arrays: Any) -> Any:
    """Puts a pytree of NumPy arrays on the device if `model` is there, to send them only once."""
    return arrays if array_module(model) is np else jax.device_put(arrays)


def widened(array: Array) -> Array:
    """Returns a NumPy array in float64. A device's stays as it is."""
    return array.astype(np.float64) if array_module(array) is np else array


def finite_rows(array: Array) -> np.ndarray:
    """Returns, on the host, the mask of the rows that hold only finite numbers."""
    return np.asarray(_finite_rows(array))


@numpy_or_jit()
def _finite_rows(array: Array) -> Array:
    return array_module(array).isfinite(array).all(axis=tuple(range(1, array.ndim)))


def mapped(function: Callable[[Array], Array], rows: Array) -> Array:
    """Stacks the function's results for each of the `rows`, as `lax.map` does."""
    if array_module(rows) is np:
        return np.stack([function(row) for row in rows])
    return jax.lax.map(function, rows)


def tally(ids: Array, weights: Array, length: int) -> Array:
    """Returns `[length]` with the sum of the `weights` for each id, as `bincount` does."""
    xp, ids, weights = array_module(ids, weights), ids.ravel(), 1.0 * weights.ravel()
    return xp.bincount(ids, weights, **{"minlength" if xp is np else "length": length})
