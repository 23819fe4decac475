"""Ridge regression with an intercept, from the normal equations alone.

The rows need not exist at once. Squaring costs half the digits, so the ridge must not be 0.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jax_filler.linalg.factor import Ridge, Solution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gram:
    """`HᵀH` of centred columns. `IterativeFactor` has the same two methods, for a sparse `H`."""

    matrix: jax.Array

    @classmethod
    def centred(cls, products: jax.Array, mean: jax.Array, count: jax.Array) -> Self:
        """From `HᵀH` and the columns' means, over `count` rows."""
        return cls(products - count * jnp.outer(mean, mean))

    def times(self, weights: jax.Array) -> jax.Array:
        return self.matrix @ weights

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        mean = jnp.diag(self.matrix).mean()
        damping = jnp.where(mean > 0, ridge * mean, 1)
        damped = self.matrix + damping * jnp.eye(len(right), dtype=right.dtype)
        return Solution(jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), right))
