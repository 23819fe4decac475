"""The interface that all solvers share."""

from typing import ClassVar, NamedTuple

import jax

Ridge = float | jax.Array


class Solution(NamedTuple):
    """`weights [width, outputs]`, and whether an iterative solver reached its tolerance."""

    weights: jax.Array
    converged: jax.Array | bool = True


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
