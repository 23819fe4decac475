"""Ridge regression from the normal equations alone, so that the rows need not exist at once."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_filler.linalg.factor import Ridge, Solution, least_damping


class NormalEquations(Protocol):
    """`HᵀH`, written out as in `Gram` or implied as in `IterativeFactor`."""

    def times(self, weights: jax.Array) -> jax.Array:
        """`HᵀH weights`."""
        ...

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        """As `Factor.solution`, from `right = Hᵀ targets`."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gram:
    """The `matrix` `HᵀH`, solved by Cholesky's method."""

    matrix: jax.Array

    def times(self, weights: jax.Array) -> jax.Array:
        return self.matrix @ weights

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        diagonal = jnp.diag(self.matrix)
        damping = jnp.maximum(ridge * diagonal.mean(), least_damping(self.times, diagonal))
        identity = jnp.eye(len(right), dtype=right.dtype)
        damped = self.matrix + jnp.where(damping > 0, damping, 1) * identity
        return Solution(jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), right))
