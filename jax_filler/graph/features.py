"""Operations on node features, whether they are stored dense or sparse."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_filler.ops import SparseMatrix, bits

Features = jax.Array | SparseMatrix


def dense(h: Features) -> jax.Array:
    return h.todense() if isinstance(h, SparseMatrix) else h


def linear(h: Features, kernel: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`h @ kernel`. With a `dtype` the factors are rounded to it, and the sums stay float32."""
    if dtype is None:
        return h @ kernel
    if isinstance(h, SparseMatrix):
        return h @ kernel.astype(dtype)
    product = jnp.dot(h.astype(dtype), kernel.astype(dtype), preferred_element_type=jnp.float32)
    return product.astype(dtype)


def keep_rows(h: Features, mask: jax.Array) -> Features:
    """`h` with zeros in the rows where `mask` is false, whatever they held."""
    if isinstance(h, SparseMatrix):
        return h.with_values(jnp.where(mask[h.index.rows], h.values, 0))
    return jnp.where(mask[:, None], h, 0)


def dropout(key: jax.Array, h: Features, rate: float) -> Features:
    """Dropout that gives the same result for the sparse and the dense form."""
    if not isinstance(h, SparseMatrix):
        return bits.dropout(key, h, rate)
    positions = h.index.rows.astype(jnp.uint32) * h.shape[1] + h.index.cols.astype(jnp.uint32)
    return h.with_values(bits.dropout(key, h.values, rate, positions))
