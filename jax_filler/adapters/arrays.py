"""Separates the float arrays in a framework's pytree from its other leaves.

An Equinox module or an NNX state also holds counters, random keys and functions. Their adapters put
only the float arrays into the params, and rebuild the pytree before each call.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.params.paths import named_leaves

Tree = TypeVar("Tree")
FloatArrays = Mapping[str, jax.Array | np.ndarray]


def split_floats(tree: Tree) -> tuple[FloatArrays, Callable[[FloatArrays | None], Tree]]:
    """Returns the tree's float arrays by path, and a function that rebuilds it from such a dict.

    All other leaves, such as counters, keys and functions, stay in that function's closure. In the
    params they would break `grad` or `jit`. If the tree has no float arrays, the function also
    accepts None.
    """
    leaves, structure = named_leaves(tree), jax.tree.structure(tree)
    floats = {name: leaf for name, leaf in leaves.items() if _is_float_array(leaf)}
    rest = leaves | dict.fromkeys(floats)

    def rebuild(arrays: FloatArrays | None) -> Tree:
        given = arrays or {}
        filled = [given[name] if leaf is None else leaf for name, leaf in rest.items()]
        return jax.tree.unflatten(structure, filled)

    return floats, rebuild


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)
