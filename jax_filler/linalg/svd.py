"""The pseudoinverse, by QR over blocks of rows and an SVD of what remains."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph.features import Features, dense
from jax_filler.graph.sharding import AXIS, SPLIT, WHOLE

# Relative to the largest singular value. `jnp.linalg.pinv`'s own cutoff grows with the number of
# rows, until it drops everything.
CUTOFF = 1e-5
# Blocks of this height stay in a CPU's cache, and keep the rounding independent of the row count.
_BLOCK_ROWS = 2048


class SvdFactor(NamedTuple):
    """`H = Q_1 ... Q_n U diag(singular) Vᵀ`, with block-diagonal `Q`s `[blocks, rows, width]`."""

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
                basis, triangles = _factorise_blocks(remainder, blocks)
                bases.append(basis)
                remainder = triangles.reshape(-1, width)
            return cls(tuple(bases), *jnp.linalg.svd(remainder, full_matrices=False))

    @property
    def kept(self) -> jax.Array:
        # Negated, so that the NaN of a failed SVD reaches the solution and is noticed.
        return ~(self.singular <= CUTOFF * self.singular[0])

    @property
    def solver(self) -> str:
        return "svd"

    @property
    def rank(self) -> jax.Array:
        return self.kept.sum()

    def solve(
        self, targets: jax.Array, ridge: float | jax.Array = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            for basis in self.bases:
                projected = jnp.einsum("brw,bro->bwo", basis, _in_blocks(targets, len(basis)))
                targets = _on_every_device(projected).reshape(-1, targets.shape[1])
            # In units of the largest value, whose square may not fit in float32.
            largest = jnp.where(self.singular[0] > 0, self.singular[0], 1)
            relative = self.singular / largest
            damping = ridge * (relative**2).sum() / self.vt.shape[1]
            inverse = jnp.where(self.kept, relative / (relative**2 + damping) / largest, 0)
            return self.vt.T @ (inverse[:, None] * (self.u.T @ targets))


def _factorise_blocks(matrix: jax.Array, blocks: int) -> tuple[jax.Array, jax.Array]:
    """QR of each block. The devices that `in_blocks` or `replicate` put `matrix` on share them."""
    factorise = functools.partial(lax.map, jnp.linalg.qr)
    mesh = jax.typeof(matrix).sharding.mesh
    if AXIS not in mesh.auto_axes or blocks < mesh.size:
        return factorise(_in_blocks(matrix, blocks))
    shared = jax.shard_map(factorise, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT)
    basis, triangles = shared(_in_blocks(matrix, blocks + -blocks % mesh.size))
    return basis, _on_every_device(triangles)


def _on_every_device(array: jax.Array) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    if AXIS not in mesh.auto_axes:
        return array
    return lax.with_sharding_constraint(array, jax.sharding.NamedSharding(mesh, WHOLE))


def _in_blocks(matrix: jax.Array, blocks: int) -> jax.Array:
    """Equal blocks of rows. The zero rows that fill the last change no solution."""
    padded = jnp.pad(matrix, ((0, -len(matrix) % blocks), (0, 0)))
    return padded.reshape(blocks, -1, matrix.shape[1])
