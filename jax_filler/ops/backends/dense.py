"""The back end that makes the sparse matrix dense.

It suits small graphs, on devices whose matrix units are faster than their gathers.
"""

import jax
import jax.numpy as jnp

from jax_filler.ops.backends.segment import Segment, is_real
from jax_filler.ops.pattern import Pattern

# The default would round float32 to bfloat16 on TPU, and the back ends would disagree.
_PRECISION = jax.lax.Precision.HIGHEST
_MAX_CELLS = 1 << 28


class Dense(Segment):
    """Computes `spmm` and `sddmm` as dense products, in `n_rows * n_cols` floats for each head."""

    name = "dense"

    @property
    def description(self) -> str:
        return "dense products"

    def suits(self, index: Pattern, heads: int = 1) -> bool:
        return index.shape[0] * index.shape[1] * heads <= _MAX_CELLS

    def spmm(
        self, index: Pattern, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        rows = jnp.where(is_real(index), index.rows, index.shape[0])
        matrix = jnp.zeros((values.shape[1], *index.shape), values.dtype)
        matrix = matrix.at[:, rows, index.cols].add(values.T, mode="drop")
        formula = "hji,jhf->ihf" if transpose else "hij,jhf->ihf"
        out = jnp.einsum(formula, matrix, x.astype(values.dtype), precision=_PRECISION)
        return out.astype(x.dtype)

    def sddmm(self, index: Pattern, a: jax.Array, b: jax.Array) -> jax.Array:
        dtype = jnp.promote_types(a.dtype, jnp.float32)
        dots = jnp.einsum("ihf,jhf->hij", a.astype(dtype), b.astype(dtype), precision=_PRECISION)
        return jnp.where(is_real(index), dots.at[:, index.rows, index.cols].get(mode="clip"), 0).T
