"""Taking the float arrays out of a framework's pytree, and putting them back."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core.paths import named_leaves


def split_floats(tree: Any) -> tuple[dict[str, Any], Callable[[Mapping[str, Any] | None], Any]]:
    """The float arrays by path, and a function that rebuilds the tree from such a dict.

    Counters, keys and functions stay in that function: in params they would break `grad` or `jit`.
    """
    leaves, structure = named_leaves(tree), jax.tree.structure(tree)
    floats = {name: leaf for name, leaf in leaves.items() if _is_float_array(leaf)}
    rest = leaves | dict.fromkeys(floats)

    def rebuild(arrays: Mapping[str, Any] | None) -> Any:
        given = arrays or {}
        filled = [given[name] if leaf is None else leaf for name, leaf in rest.items()]
        return jax.tree.unflatten(structure, filled)

    return floats, rebuild


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)
