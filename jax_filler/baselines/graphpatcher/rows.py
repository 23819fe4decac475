"""Rows of feature tables, gathered and stacked only after their product with a kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix


class Rows:
    """A table, or the rows `ids` of another `Rows`, that multiplies by each kernel only once.

    XLA would merge repeated products too, but not the products that their gradients take.
    """

    def __init__(self, source: "Features | Rows", ids: jax.Array | None = None) -> None:
        self._source: Any = source
        self._ids = ids
        self._products: dict[int, tuple[Any, jax.Array]] = {}

    @property
    def shape(self) -> tuple[int, int]:
        count, width = self._source.shape
        return count if self._ids is None else len(self._ids), width

    @property
    def is_sparse(self) -> bool:
        return (
            isinstance(self._source, SparseMatrix) if self._ids is None else self._source.is_sparse
        )

    def values(self) -> Any:
        """The rows of a dense table."""
        return self._source if self._ids is None else self._source.values()[self._ids]

    def __matmul__(self, kernel: Any) -> jax.Array:
        if id(kernel) not in self._products:
            if self.is_sparse and self._ids is not None:
                product = (self._source @ kernel)[self._ids]
            else:
                product = self.values() @ kernel
            # The entry keeps `kernel` alive, so that no other array can take its id.
            self._products[id(kernel)] = kernel, product
        return self._products[id(kernel)][1]


class StackedRows(SparseMatrix):
    """Parts of feature tables, one below the other, without building the stack.

    A layer only multiplies a sparse input by its kernels. Doing so part by part keeps features
    sparse, and computes each part's product once, however many stacks hold it.
    """

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts = parts

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def __matmul__(self, kernel: Any) -> jax.Array:
        return jnp.concatenate([(part @ kernel).astype(kernel.dtype) for part in self.parts])


def stack(parts: Sequence[Rows], *, features: bool) -> Features:
    """A layer's input: lazily for the wide node features, and as an array for hidden states."""
    return StackedRows(parts) if features else jnp.concatenate([part.values() for part in parts])
