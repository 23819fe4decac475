"""Code that runs in NumPy on the host, where JAX would compile a program for each operation."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np


def array_module(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of the arrays is JAX's, traced or not. Otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
