"""Separates the float arrays in a framework's pytree from its other leaves.

An Equinox module or an NNX state also holds counters, random keys and functions. Their adapters put
only the float arrays into the params, and rebuild the pytree before each call.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops.bits import is_key
from jax_filler.params.paths import named_leaves

Tree = TypeVar("Tree")
FloatArrays = Mapping[str, jax.Array | np.ndarray]


class FloatSplit(Generic[Tree]):
    """A pytree that is divided into its float arrays, by path, and all of its other leaves.

    The other leaves, such as counters, keys and functions, stay in this object. In the params they
    would break `grad` or `jit`.
    """

    def __init__(self, tree: Tree) -> None:
        leaves, self._structure = named_leaves(tree), jax.tree.structure(tree)
        self.floats: FloatArrays = {k: leaf for k, leaf in leaves.items() if _is_float_array(leaf)}
        self._others = leaves | dict.fromkeys(self.floats)

    def is_one_seed(self, floats: FloatArrays) -> bool:
        """Whether the tree is a stack of models, and these `floats` are those of one of them."""
        return any(np.ndim(floats[name]) < leaf.ndim for name, leaf in self.floats.items())

    def rebuild(self, floats: FloatArrays | None, is_one_seed: bool) -> Tree:
        """Returns the tree with these float arrays, which may be None if it has none.

        With `is_one_seed`, the other arrays lose their seed axis too.
        """
        leaves = [
            (floats or {})[name] if leaf is None else _shared(name, leaf) if is_one_seed else leaf
            for name, leaf in self._others.items()
        ]
        return jax.tree.unflatten(self._structure, leaves)


def _shared(name: str, leaf: object) -> object:
    """Returns the first seed's entry of a stacked array, which then serves every seed."""
    if not isinstance(leaf, jax.Array | np.ndarray) or not leaf.ndim:
        return leaf
    if is_key(leaf) or unstable.is_traced(leaf):
        return leaf[0]
    if ((values := np.asarray(leaf)) != values[0]).any():
        raise InputError(
            f"The stacked models differ in {name!r}, which is not a float array and so cannot be "
            "among the params. Attach each model on its own."
        )
    return values[0]


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)
