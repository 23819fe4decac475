"""The pseudoinverse, by QR over blocks of rows and an SVD of what remains."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph.features import Features, dense

# Relative to the largest singular value. `jnp.linalg.pinv`'s own cutoff grows with the number of
# rows, until it drops everything.
CUTOFF = 1e-5
# Blocks of this height stay in a CPU's cache, and keep the rounding independent of the row count.
_BLOCK_ROWS = 2048


class SvdFactor(NamedTuple):
    """`H = Q_1 ... Q_n U diag(singular) Vᵀ`; each `Q` is block-diagonal, `[blocks, rows, width]`."""

    bases: tuple[jax.Array, ...]
    u: jax.Array
    singular: jax.Array
    vt: jax.Array

    @classmethod
    def of(cls, h: Features) -> Self:
        remainder, bases = dense(h), []
        width = remainder.shape[1]
        with jax.default_matmul_precision("highest"):
            while len(remainder) > 2 * width:
                blocks = -(-len(remainder) // max(_BLOCK_ROWS, 8 * width))
                basis, triangles = lax.map(jnp.linalg.qr, _in_blocks(remainder, blocks))
                bases.append(basis)
                remainder = triangles.reshape(-1, width)
            return cls(tuple(bases), *jnp.linalg.svd(remainder, full_matrices=False))

    @property
    def kept(self) -> jax.Array:
        # Negated, so that the NaN of a failed SVD reaches the solution and is noticed.
        return ~(self.singular <= CUTOFF * self.singular[0])

    @property
    def rank(self) -> jax.Array:
        return self.kept.sum()

    def solve(
        self, targets: jax.Array, ridge: float | jax.Array = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            for basis in self.bases:
                projected = jnp.einsum("brw,bro->bwo", basis, _in_blocks(targets, len(basis)))
                targets = projected.reshape(-1, targets.shape[1])
            # In units of the largest value, whose square may not fit in float32.
            largest = jnp.where(self.singular[0] > 0, self.singular[0], 1)
            relative = self.singular / largest
            damping = ridge * (relative**2).sum() / self.vt.shape[1]
            inverse = jnp.where(self.kept, relative / (relative**2 + damping) / largest, 0)
            return self.vt.T @ (inverse[:, None] * (self.u.T @ targets))


def _in_blocks(matrix: jax.Array, blocks: int) -> jax.Array:
    """Equal blocks of rows. The zero rows that fill the last change no solution."""
    padded = jnp.pad(matrix, ((0, -len(matrix) % blocks), (0, 0)))
    return padded.reshape(blocks, -1, matrix.shape[1])
