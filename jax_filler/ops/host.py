"""Lets one function run in JAX under a trace, and in NumPy on arrays that are on the host.

Outside a trace, JAX would compile a separate program for each operation, which NumPy avoids.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np


def array_module(*arrays: object) -> ModuleType:
    """Returns `jax.numpy` if any argument is a JAX array or a tracer, and NumPy otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
