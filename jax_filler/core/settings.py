"""Numbers that travel in the params, but that no optimizer may change."""

from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler import unstable


@jax.tree_util.register_pytree_node_class
class Setting:
    """A small array that is part of a pytree's structure, and so is none of its leaves.

    A weight decay would shrink a leaf, even one without a gradient. Only while it is traced, or has
    a seed axis, is the value a leaf.

    Attributes:
        value: the array.
        ndim: how many axes it has for one seed.
    """

    def __init__(self, value: Any, ndim: int) -> None:
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic | float)
        self._is_fixed = is_array and not unstable.is_traced(value) and np.ndim(value) == ndim
        self.value, self.ndim = np.asarray(value, np.float32) if self._is_fixed else value, ndim

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        if self._is_fixed:
            return (), (self.ndim, self.value.shape, self.value.tobytes())
        return (self.value,), (self.ndim,)

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], leaves: tuple[Any, ...]) -> Self:
        if leaves:
            return cls(leaves[0], structure[0])
        ndim, shape, data = structure
        return cls(np.frombuffer(data, np.float32).reshape(shape), ndim)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return f"Setting({self.value})"


def value_of(array: Setting | ArrayLike) -> Any:
    return array.value if isinstance(array, Setting) else array


def as_arrays(tree: Any) -> Any:
    """The pytree with each `Setting` as a plain leaf, so that one program serves all values."""
    return jax.tree.map(value_of, tree, is_leaf=lambda node: isinstance(node, Setting))
