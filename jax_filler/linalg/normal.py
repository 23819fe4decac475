"""Ridge regression from the normal equations `HᵀH W = Hᵀ targets` alone.

Both `HᵀH` and `Hᵀ targets` are sums over rows, so the rows of `H` need not all be in memory at
once. `ridge.py` searches for a ridge through this interface.
"""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_filler.linalg.factor import Ridge, Solution, least_damping


class NormalEquations(Protocol):
    """The matrix `HᵀH`, which `Gram` stores and `IterativeFactor` applies without forming it."""

    def times(self, weights: jax.Array) -> jax.Array:
        """Returns `HᵀH weights`."""
        ...

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        """Solves the problem of `Factor.solve`, given `right = Hᵀ targets` in place of targets."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gram:
    """Normal equations with a dense `matrix = HᵀH`, solved by a Cholesky factorisation."""

    matrix: jax.Array

    def times(self, weights: jax.Array) -> jax.Array:
        return self.matrix @ weights

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        diagonal = jnp.diag(self.matrix)
        damping = jnp.maximum(ridge * diagonal.mean(), least_damping(self.times, diagonal))
        identity = jnp.eye(len(right), dtype=right.dtype)
        damped = self.matrix + jnp.where(damping > 0, damping, 1) * identity
        return Solution(jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), right))
