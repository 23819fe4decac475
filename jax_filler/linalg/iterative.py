"""Least squares by conjugate gradients on the normal equations.

This solver only multiplies by `H` and its transpose, so it suits features that are sparse or too
wide for the solvers of `direct.py`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features
from jax_filler.graph.features import column_squares, linear, transposed_linear
from jax_filler.linalg.factor import Factor, Ridge, Solution, least_damping

# A solve ends when the norm of the loss's gradient is this share of its norm at zero weights.
TOLERANCE = 1e-4
MAX_STEPS = 1000  # Citeseer, with nearly as many nodes as features, takes over 400
# Scaled up without a limit, a column of mere rounding errors would get a huge weight.
_SMALLEST_COLUMN = 1e-4
# A residual that the matrix shrinks by this much lies in its null space, so no step can reduce it.
_NULL = 1e-4

Operator = Callable[[jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IterativeFactor(Factor):
    """The iterative solver, which keeps `H` as it is and decomposes nothing.

    Attributes:
        h: `[rows, width]`, the matrix, dense or sparse.
        diagonal: `[width]`, the diagonal of `HᵀH`, by which the solver scales the columns.
        centre: `[width]`, or None. If it is given, the columns are centred implicitly, by
            subtracting `centre centreᵀ` from `HᵀH`.
    """

    solver = "iterative"

    h: Features
    diagonal: jax.Array
    centre: jax.Array | None = None

    @classmethod
    def of(cls, h: Features) -> Self:
        return cls(h, column_squares(h))

    @classmethod
    def centred(cls, h: Features, mean: jax.Array, count: jax.Array) -> Self:
        """Returns the factor of `h` less its column means `mean`, for targets that are centred.

        The means are never subtracted from `h` itself, so a sparse matrix stays sparse. They are
        taken over `count` of its rows, and all other rows must be zero.
        """
        return cls(h, jnp.maximum(column_squares(h) - count * mean**2, 0), jnp.sqrt(count) * mean)

    def times(self, weights: jax.Array) -> jax.Array:
        """Returns `HᵀH weights`, without forming `HᵀH`."""
        product = transposed_linear(self.h, linear(self.h, weights))
        if self.centre is None:
            return product
        return product - jnp.outer(self.centre, self.centre @ weights)

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        return self.solve_normal(transposed_linear(self.h, targets), ridge, guess)

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        """Solves the problem of `Factor.solve`, given `right = Hᵀ targets` in place of targets."""
        h, mean = self.h, self.diagonal.mean()
        damping = jnp.maximum(ridge * mean, least_damping(self.times, self.diagonal))
        # Scaling the columns speeds convergence, but of many exact solutions it would pick another
        # than the pseudoinverse's. So it is left out where rows are too few to fix the solution.
        is_unique = (h.shape[0] >= h.shape[1]) | (ridge > 0)
        sizes = jnp.where(is_unique, jnp.maximum(self.diagonal, _SMALLEST_COLUMN * mean), mean)
        sizes = jnp.where(self.diagonal > 0, sizes, 0) + ridge * mean
        scale = jnp.sqrt(_ratio(1.0, lax.stop_gradient(sizes)))[:, None]

        def normal(scaled: jax.Array, damping: jax.Array = damping) -> jax.Array:
            weights = scale * scaled
            return scale * (self.times(weights) + damping * weights)

        def solve_transposed(_: Operator, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
            # A cotangent has components in the null space, which `least_damping` would blow up.
            undamped = functools.partial(normal, damping=ridge * mean)
            return _solve(undamped, cotangent, start=jnp.zeros_like(cotangent), is_solvable=False)

        right = scale * right
        start = jnp.zeros_like(right)
        if guess is not None:
            start = _ratio(guess, scale)
            start = lax.stop_gradient(
                start * _ratio(_dots(start, right), _dots(start, normal(start)))
            )
        # Derivatives are further solves, since a loop of unknown length has no gradient.
        solved, converged = lax.custom_linear_solve(
            normal,
            right,
            solve=functools.partial(_solve, start=start, is_solvable=True),
            transpose_solve=solve_transposed,
            symmetric=True,
            has_aux=True,
        )
        return Solution(scale * solved, converged)


class _State(NamedTuple):
    """The state of the loop in `_solve`. Each column of the arrays is a separate problem."""

    step: jax.Array
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    image: jax.Array  # the operator applied to the direction
    size: jax.Array  # the residual's inner product with itself, or 0 for a finished column


def _solve(
    operator: Operator, right: jax.Array, *, start: jax.Array, is_solvable: bool
) -> tuple[jax.Array, jax.Array]:
    """Solves `operator(x) = right` for each column, and returns `x` and whether all converged.

    The operator must be positive semidefinite, with a diagonal near 1. If `is_solvable`, the method
    is conjugate gradients. The system for a gradient may have no exact solution, and conjugate
    gradients would then diverge. It is solved by conjugate residuals, which differ only in the
    inner product.
    """
    goal = TOLERANCE**2 * _dots(right, right)

    def turn(state: _State) -> _State:
        image, left = operator(state.residual), _dots(state.residual, state.residual)
        # A finished column takes no more steps, since they would only amplify rounding errors.
        goes_on = left > goal
        if not is_solvable:
            goes_on &= _dots(image, image) > _NULL**2 * left
        size = jnp.where(goes_on, left if is_solvable else _dots(state.residual, image), 0)
        kept = _ratio(size, state.size)
        direction, image = state.residual + kept * state.direction, image + kept * state.image
        length = _ratio(size, _dots(direction if is_solvable else image, image))
        solution, residual = state.solution + length * direction, state.residual - length * image
        return _State(state.step + 1, solution, residual, direction, image, size)

    zeros, residual = jnp.zeros_like(right), right - operator(start)
    # A start that is no better than zero is dropped. That happens in the solve for a derivative.
    is_better = _dots(residual, residual) < _dots(right, right)
    start, residual = jnp.where(is_better, start, 0), jnp.where(is_better, residual, right)
    end = lax.while_loop(
        lambda state: (state.step < MAX_STEPS) & (state.size > 0).any(),
        turn,
        _State(jnp.int32(0), start, residual, zeros, zeros, jnp.ones_like(goal)),
    )
    return end.solution, (_dots(end.residual, end.residual) <= goal).all()


def _dots(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the dot product of each pair of corresponding columns."""
    return (first * second).sum(axis=0)


def _ratio(numerator: float | jax.Array, denominator: jax.Array) -> jax.Array:
    """Divides, but gives 0 with a finite gradient where the denominator is not positive."""
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0)
