"""Operations on node features, whether they are stored dense or sparse."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_filler.ops import SparseMatrix, bits, tall

Features = jax.Array | SparseMatrix


def dense(h: Features) -> jax.Array:
    return h.todense() if isinstance(h, SparseMatrix) else h


def linear(h: Features, kernel: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`h @ kernel`. With a `dtype` the factors are rounded to it, and the sums stay float32."""
    if isinstance(h, SparseMatrix):
        return h @ (kernel if dtype is None else kernel.astype(dtype))
    if dtype is None:
        return tall.matmul(h, kernel)
    product = jnp.dot(h.astype(dtype), kernel.astype(dtype), preferred_element_type=jnp.float32)
    return product.astype(dtype)


def keep_rows(h: Features, mask: jax.Array) -> Features:
    """`h` with zeros in the rows where `mask` is false, whatever they held."""
    if isinstance(h, SparseMatrix):
        return h.with_values(jnp.where(mask[h.index.rows], h.values, 0))
    return jnp.where(mask[:, None], h, 0)


def dropout(key: jax.Array, h: Features, rate: float, ids: jax.Array | None = None) -> Any:
    """Dropout that gives the same result for the sparse and the dense form.

    With `ids`, the rows of `h` are dropped as those rows of a larger matrix would be.
    """

    def positions(rows: jax.Array, cols: jax.Array) -> jax.Array:
        return rows.astype(jnp.uint32) * h.shape[1] + cols.astype(jnp.uint32)

    if isinstance(h, SparseMatrix):
        rows = h.index.rows if ids is None else ids[h.index.rows]
        return h.with_values(bits.dropout(key, h.values, rate, positions(rows, h.index.cols)))
    if ids is None:
        return bits.dropout(key, h, rate)
    return bits.dropout(key, h, rate, positions(ids[:, None], jnp.arange(h.shape[1])))
