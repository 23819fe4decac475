"""Least squares by conjugate gradients (CGLS), which only multiplies by `H` and its transpose."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix

# On the gradient's norm, relative to its norm at zero.
TOLERANCE = 1e-4
MAX_STEPS = 200
# Scaled up without a limit, a column of mere rounding errors would get a huge weight.
_SMALLEST_COLUMN = 1e-4


class _State(NamedTuple):
    step: jax.Array
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    progress: jax.Array  # for each column, the squared norm of the preconditioned gradient


class IterativeFactor(NamedTuple):
    """`H` itself, and the diagonal of `HᵀH`."""

    h: Features
    diagonal: jax.Array

    @classmethod
    def of(cls, h: Features) -> Self:
        if isinstance(h, SparseMatrix):
            ones = jnp.ones((h.shape[0], 1), h.dtype)
            return cls(h, h.with_values(h.values**2).transposed_matmul(ones)[:, 0])
        return cls(h, (h**2).sum(axis=0))

    @property
    def solver(self) -> str:
        return "iterative"

    @property
    def rank(self) -> None:
        return None

    def solve(
        self, targets: jax.Array, ridge: float | jax.Array = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self._solve(targets, ridge * self.diagonal.mean(), guess)

    def _solve(self, targets: jax.Array, damping: jax.Array, guess: jax.Array | None) -> jax.Array:
        h = self.h
        backward = h.transposed_matmul if isinstance(h, SparseMatrix) else lambda y: h.T @ y
        # Scaling the columns speeds convergence, but of many exact solutions it would pick another
        # than the pseudoinverse's. So it is left out where rows are too few to fix the solution.
        is_unique = (h.shape[0] >= h.shape[1]) | (damping > 0)
        sizes = jnp.maximum(self.diagonal, _SMALLEST_COLUMN * self.diagonal.mean()) + damping
        scaling = jnp.where(is_unique, _ratio(1.0, sizes), 1.0)[:, None]

        def curvature(direction: jax.Array, image: jax.Array) -> jax.Array:
            return _dots(image, image) + damping * _dots(direction, direction)

        def descent(solution: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
            gradient = backward(residual) - damping * solution
            return scaling * gradient, _dots(scaling * gradient, gradient)

        def step(state: _State) -> _State:
            image = h @ state.direction
            length = _ratio(state.progress, curvature(state.direction, image))
            # A column that has converged rests: further steps would only amplify rounding.
            length = jnp.where(state.progress > goal, length, 0)
            solution = state.solution + length * state.direction
            residual = state.residual - length * image
            downhill, progress = descent(solution, residual)
            direction = downhill + _ratio(progress, state.progress) * state.direction
            direction = jnp.where(progress > goal, direction, 0)
            return _State(state.step + 1, solution, residual, direction, progress)

        solution, residual = jnp.zeros((h.shape[1], targets.shape[1]), targets.dtype), targets
        goal = TOLERANCE**2 * descent(solution, residual)[1]
        if guess is not None:
            image = h @ guess
            factor = _ratio(_dots(image, targets), curvature(guess, image))
            solution, residual = factor * guess, targets - factor * image
        return lax.while_loop(
            lambda state: (state.step < MAX_STEPS) & (state.progress > goal).any(),
            step,
            _State(jnp.int32(0), solution, residual, *descent(solution, residual)),
        ).solution


def _dots(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first * second).sum(axis=0)


def _ratio(numerator: float | jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0)
