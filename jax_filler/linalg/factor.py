"""The interface that all solvers share."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

Ridge = float | jax.Array

# No solver follows a singular value below this share of the largest. It would take large weights
# that cancel each other, and they no longer do once an accelerator has rounded a product's factors.
CUTOFF = 3e-3


class Solution(NamedTuple):
    """`weights [width, outputs]`, and whether an iterative solver reached its tolerance."""

    weights: jax.Array
    converged: jax.Array | bool = True


def least_damping(times: Callable[[jax.Array], jax.Array], diagonal: jax.Array) -> jax.Array:
    """The ridge that bounds weights as `CUTOFF` does, for a solver that sees no singular values.

    `times` multiplies by `HᵀH`. Its largest eigenvalue is estimated from below.
    """

    def power_step(_: int, vector: jax.Array) -> jax.Array:
        unit = vector / jnp.maximum(abs(vector).max(), 1e-30)
        return times(unit / jnp.maximum(jnp.linalg.norm(unit), 1))

    image = jax.lax.stop_gradient(jax.lax.fori_loop(0, 3, power_step, diagonal[:, None]))
    unit = jnp.maximum(jax.lax.stop_gradient(diagonal).max(), 1e-30)  # its square may overflow
    return (CUTOFF / 2) ** 2 * unit * jnp.maximum(jnp.linalg.norm(image / unit), 1)


class Factor:
    """A matrix `H [rows, width]`, ready for least squares. Subclasses are pytrees."""

    solver: ClassVar[str]

    @property
    def rank(self) -> jax.Array | None:
        """How many directions of `H` the solution uses, if the solver knows."""
        return None

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        """`solve`, for a subclass to define. It may count on products at full precision."""
        raise NotImplementedError

    def solution(
        self, targets: jax.Array, ridge: Ridge = 0.0, guess: jax.Array | None = None
    ) -> Solution:
        with jax.default_matmul_precision("highest"):
            return self.attempt(targets, ridge, guess)

    def solve(
        self, targets: jax.Array, ridge: Ridge = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        """The `W [width, outputs]` that minimises `|H W - targets|² + ridge m |W|²`.

        `m` is the mean eigenvalue of `HᵀH`, so `ridge` does not depend on the features' scale.
        A `guess`, right up to a factor for each column, saves an iterative solver its steps.
        """
        return self.solution(targets, ridge, guess).weights
