"""Lazy selections and stacks of feature rows, which save GraphPatcher repeated products.

GraphPatcher runs a model's first layer many times, on the same wide node features with different
patches. Here each table is multiplied by a kernel once, and the narrower products are stacked. Rows
of a sparse table are also selected only after the product.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix


class Rows:
    """A table, or the rows `ids` of another `Rows`, which caches its product with each kernel.

    XLA would merge repeated products by itself, but not the products in their gradients.
    """

    def __init__(self, source: "Features | Rows", ids: jax.Array | None = None) -> None:
        self._source: Any = source
        self._ids = ids
        self._products: dict[int, tuple[jax.Array, jax.Array]] = {}

    @property
    def shape(self) -> tuple[int, int]:
        count, width = self._source.shape
        return count if self._ids is None else len(self._ids), width

    @property
    def is_sparse(self) -> bool:
        return (
            isinstance(self._source, SparseMatrix) if self._ids is None else self._source.is_sparse
        )

    def values(self) -> jax.Array:
        """Returns the rows as an array. The underlying table must be dense."""
        return self._source if self._ids is None else self._source.values()[self._ids]

    def __matmul__(self, kernel: jax.Array) -> jax.Array:
        if id(kernel) not in self._products:
            if self.is_sparse and self._ids is not None:
                product = (self._source @ kernel)[self._ids]
            else:
                product = self.values() @ kernel
            # The entry keeps `kernel` alive, so that no other array can take its id.
            self._products[id(kernel)] = kernel, product
        return self._products[id(kernel)][1]


class StackedRows(SparseMatrix):
    """Several `Rows`, one below the other, as a matrix that is never built.

    It passes for a `SparseMatrix`, because all that a layer does with a sparse input is to multiply
    it by its kernels. Doing so part by part keeps sparse features sparse, and computes each part's
    product once, however many stacks hold that part.
    """

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self._parts), self._parts[0].shape[1]

    def __matmul__(self, kernel: Any) -> jax.Array:
        return jnp.concatenate([(part @ kernel).astype(kernel.dtype) for part in self._parts])


def stack(parts: Sequence[Rows], *, features: bool) -> Features:
    """Stacks `parts` as a layer's input: lazily if they are node `features`, else as an array."""
    return StackedRows(parts) if features else jnp.concatenate([part.values() for part in parts])
