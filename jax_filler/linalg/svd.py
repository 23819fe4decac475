"""The pseudoinverse. A tall matrix takes three matrix products and a small SVD."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph.features import Features, dense
from jax_filler.graph.sharding import shared_by_rows
from jax_filler.linalg.factor import Factor, Ridge, Solution
from jax_filler.ops import tall

# Relative to the largest singular value. `jnp.linalg.pinv`'s own cutoff grows with the number of
# rows, until it drops everything.
CUTOFF = 1e-5
# A float32 Gram matrix tells singular values from rounding down to this share of the largest.
_RESOLVED = 1e-3
# With fewer rows for each column, one SVD is quicker than three small decompositions.
_TALL = 4


def factorise_by_svd(h: Features) -> Factor:
    matrix = dense(h)
    if len(matrix) >= _TALL * matrix.shape[1]:
        return TallFactor.of(shared_by_rows(matrix))
    return SvdFactor(*jnp.linalg.svd(matrix, full_matrices=False))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SvdFactor(Factor):
    """`H = U diag(singular) Vᵀ`."""

    solver = "svd"

    u: jax.Array
    singular: jax.Array
    vt: jax.Array

    @property
    def kept(self) -> jax.Array:
        # Negated, so that the NaN of a failed SVD reaches the solution and is noticed.
        return ~(self.singular <= CUTOFF * self.singular[0])

    @property
    def rank(self) -> jax.Array:
        return self.kept.sum()

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        # In units of the largest value, whose square may not fit in float32.
        largest = _or_one(self.singular[0])
        relative = jnp.where(self.kept, self.singular / largest, 0)
        damping = ridge * (relative**2).sum() / self.vt.shape[1]
        inverse = relative / jnp.where(self.kept, relative**2 + damping, 1) / largest
        return Solution(self.vt.T @ (inverse[:, None] * (self.u.T @ targets)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TallFactor(Factor):
    """`H`, whitened by its own Gram matrix, so that a second one resolves what the first cannot.

    The small decompositions pass no gradient. They only find a basis in which the normal equations
    are nearly diagonal, and `attempt` solves those for what they really are.

    Attributes:
        white: `[rows, width]`. No direction is stretched `1 / _RESOLVED` times more than another.
        basis: `white basis` is the kept part of `U`, and zero elsewhere.
        to_weights: `H to_weights` is the same.
        gram: of `white basis`, near the identity on the kept directions.
        mean: the mean eigenvalue of `HᵀH`, over `unit²`.
        unit: near the largest singular value.
    """

    solver = "svd"

    white: jax.Array
    basis: jax.Array
    to_weights: jax.Array
    gram: jax.Array
    mean: jax.Array
    unit: jax.Array

    @classmethod
    def of(cls, h: jax.Array) -> "TallFactor":
        first = tall.gram(h)
        vectors, roots, _ = _spectrum(first)
        whitening, unit = vectors / roots, roots[-1]
        white = tall.matmul(h, whitening)
        second = tall.gram(white)
        rotation, lengths, is_resolved = _spectrum(second)
        # `h` is an orthonormal matrix times this, and so has its singular values.
        small = (rotation * jnp.where(is_resolved, lengths, 0)).T @ (vectors * (roots / unit)).T
        svd = SvdFactor(*jnp.linalg.svd(small))
        basis = (rotation / lengths) @ (svd.u * svd.kept)
        # Whitening magnifies the rounding along what is dropped, where the weights must be zero.
        dropped, to_weights = svd.vt * ~svd.kept[:, None], whitening @ basis
        to_weights -= dropped.T @ (dropped @ to_weights)
        mean = (jnp.diag(first) / unit**2).mean()
        return cls(white, basis, to_weights, basis.T @ second @ basis, mean, unit)

    @property
    def rank(self) -> jax.Array:
        return self.basis.any(axis=0).sum()

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        relative = self.unit * self.to_weights
        normal = self.gram + ridge * self.mean * (relative.T @ relative)
        right = self.basis.T @ tall.matmul(self.white, targets, transpose=True)
        diagonal = _or_one(jnp.diag(normal))[:, None]
        solution = right / diagonal
        for _ in range(3):
            solution += (right - normal @ solution) / diagonal
        return Solution(self.to_weights @ solution)


def _spectrum(gram: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Eigenvectors, the rising roots of their values, and which of those are above the floor."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(gram))
    floor = _RESOLVED**2 * _or_one(values[-1])
    return vectors, jnp.sqrt(jnp.maximum(values, floor)), values > floor


def _or_one(values: jax.Array) -> jax.Array:
    return jnp.where(values <= 0, 1, values)
