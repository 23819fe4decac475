"""Least squares by the pseudoinverse, from the singular values and singular vectors of `H`.

The singular values and right singular vectors come from the eigendecomposition of the small matrix
`HᵀH`, so a tall `H` is read twice and never decomposed itself. For a wide `H`, the matrix `H Hᵀ`
and the left singular vectors take their place.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph.features import Features, dense
from jax_filler.linalg.factor import CUTOFF, Factor, Ridge, Solution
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
class SvdFactor(Factor):
    """The direct solver.

    Attributes:
        h: `[rows, width]`, the matrix, in dense form.
        svd: The decomposition of `HᵀH`, or of `H Hᵀ` if there are fewer rows than columns.
    """

    solver = "svd"

    h: jax.Array
    svd: GramSvd

    @classmethod
    def of(cls, h: Features) -> Self:
        matrix = dense(h)
        gram = tall.gram(matrix if len(matrix) >= matrix.shape[1] else matrix.T)
        return cls(matrix, GramSvd.of(gram))

    @property
    def rank(self) -> jax.Array:
        return self.svd.rank

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        rows, width = self.h.shape
        if rows < width:
            return Solution(self.h.T @ self.svd.solve(targets, ridge, width))
        return Solution(self.svd.solve(tall.matmul(self.h, targets, transpose=True), ridge, width))
