"""The direct solvers of least squares, which decompose the small matrix `HᵀH`.

A tall `H` is thus read twice and never decomposed itself. For a wide `H`, the matrix `H Hᵀ` takes
its place. `GramSvd` finds the singular values, and gives the pseudoinverse. `Gram` damps the
problem and uses Cholesky's factorisation, which is a much smaller program on a TPU.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph.features import Features, dense
from jax_filler.linalg.factor import CUTOFF, Factor, Ridge, Solution, least_damping
from jax_filler.ops import tall


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GramSvd:
    """The decomposition `gram = V diag(squares) Vᵀ`, which gives the pseudoinverse of `H`.

    Attributes:
        gram: `HᵀH`, or `H Hᵀ`.
        squares: The squares of the singular values of `H`, in ascending order.
        v: The eigenvectors of `gram`, as columns.
    """

    gram: jax.Array
    squares: jax.Array
    v: jax.Array

    @classmethod
    def of(cls, gram: jax.Array) -> Self:
        # The gradient of `eigh` is stopped: it is not finite where two singular values are equal.
        return cls(gram, *jnp.linalg.eigh(lax.stop_gradient(gram)))

    @property
    def rank(self) -> jax.Array:
        return (self.squares > CUTOFF**2 * self.squares[-1]).sum()

    def solve(self, right: jax.Array, ridge: Ridge, width: int) -> jax.Array:
        """Solves `(gram + ridge m I) x = right`, where `m` is the mean eigenvalue of `HᵀH`.

        `width` is the number of columns of `H`.
        """
        damping = ridge * jnp.trace(self.gram) / width
        largest = jnp.where(self.squares[-1] <= 0, 1, self.squares[-1])
        relative = jnp.maximum(lax.stop_gradient(self.squares + damping) / largest, CUTOFF**2)
        # Directions fade in between the cutoff and twice that. With a sharp cutoff, devices would
        # disagree on a direction that lies near it.
        inverse = jnp.clip(jnp.sqrt(relative) / CUTOFF - 1, 0, 1) / relative / largest

        def solved(right: jax.Array) -> jax.Array:
            return self.v @ (inverse[:, None] * (self.v.T @ right))

        # One step of refinement carries the gradient that the decomposition does not.
        first = lax.stop_gradient(solved(right))
        return first + solved(right - self.gram @ first - damping * first)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gram:
    """Normal equations with a dense `matrix = HᵀH`, solved by a Cholesky factorisation."""

    matrix: jax.Array
    rank: ClassVar[None] = None

    def times(self, weights: jax.Array) -> jax.Array:
        return self.matrix @ weights

    def solve(self, right: jax.Array, ridge: Ridge, width: int) -> jax.Array:
        """Solves the problem of `GramSvd.solve`, with a ridge of at least `least_damping`."""
        diagonal = jnp.diag(self.matrix)
        damping = jnp.maximum(ridge * diagonal.sum() / width, least_damping(self.times, diagonal))
        identity = jnp.eye(len(right), dtype=right.dtype)
        damped = self.matrix + jnp.where(damping > 0, damping, 1) * identity
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), right)

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        return Solution(self.solve(right, ridge, len(right)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DirectFactor(Factor):
    """The solvers `"svd"` and `"cholesky"`.

    Attributes:
        h: `[rows, width]`, the matrix, in dense form.
        gram: `HᵀH`, or `H Hᵀ` if there are fewer rows than columns.
    """

    h: jax.Array
    gram: GramSvd | Gram

    @classmethod
    def of(cls, h: Features, solver: str) -> Self:
        matrix = dense(h)
        gram = tall.gram(matrix if len(matrix) >= matrix.shape[1] else matrix.T)
        return cls(matrix, GramSvd.of(gram) if solver == "svd" else Gram(gram))

    @property
    def solver(self) -> str:  # type: ignore[override]
        return "svd" if isinstance(self.gram, GramSvd) else "cholesky"

    @property
    def rank(self) -> jax.Array | None:
        return self.gram.rank

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        rows, width = self.h.shape
        if rows < width:
            return Solution(self.h.T @ self.gram.solve(targets, ridge, width))
        return Solution(self.gram.solve(tall.matmul(self.h, targets, transpose=True), ridge, width))
