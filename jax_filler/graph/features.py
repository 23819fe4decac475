"""Operations on a feature matrix `h [nodes, features]`, whether it is stored dense or sparse.

Layers and fits call these, so that they need no branch of their own for a `SparseMatrix`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_filler.ops import SparseMatrix, bits, tall
from jax_filler.ops.host import array_module

Features = jax.Array | SparseMatrix
EXACT_INTEGERS = 2**24


def dense(h: Features) -> jax.Array:
    return h.todense() if isinstance(h, SparseMatrix) else h


def linear(h: Features, kernel: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns `h @ kernel`. With a `dtype`, factors are rounded to it but summed in float32."""
    if isinstance(h, SparseMatrix):
        return h @ (kernel if dtype is None else kernel.astype(dtype))
    if dtype is None:
        return tall.matmul(h, kernel)
    product = jnp.dot(h.astype(dtype), kernel.astype(dtype), preferred_element_type=jnp.float32)
    return product.astype(dtype)


def transposed_linear(h: Features, rows: jax.Array) -> jax.Array:
    """Returns `h.T @ rows`, where `rows` has a row for each node."""
    if isinstance(h, SparseMatrix):
        return h.transposed_matmul(rows)
    return tall.matmul(h, rows, transpose=True)


def column_squares(h: Features) -> jax.Array:
    """Returns each column's sum of squares, which is the diagonal of `h.T @ h`."""
    if isinstance(h, SparseMatrix):
        return h.with_values(h.values**2).transposed_matmul(jnp.ones(h.shape[0], h.dtype))
    return (h**2).sum(axis=0)


def checksum(h: Features, ids: jax.Array | None = None) -> jax.Array:
    """Hashes the entries and their positions to a uint32, equal for the sparse and dense forms.

    With `ids`, row `i` is hashed as if it were row `ids[i]` of a larger matrix.
    """
    values, (rows, cols) = h.values if isinstance(h, SparseMatrix) else h, _places(h, ids)
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values).astype("float32"), "uint32")
    places = rows.astype(jnp.uint32) * h.shape[1] + cols.astype(jnp.uint32)
    return jnp.where(values == 0, 0, bits.mix(bits.mix(places) + words)).sum(dtype=jnp.uint32)


@jax.jit
def identity(h: Features, mask: jax.Array) -> jax.Array:
    """Returns a fingerprint of `h`: its shape, and a checksum of the rows in `mask`.

    A stored factorisation keeps it, to check that it is reused on the same features.
    """
    return jnp.append(jnp.array(h.shape, jnp.uint32), checksum(keep_rows(h, mask)))


def are_exact_integers(values: jax.Array) -> jax.Array:
    """Returns whether all values are whole and below 2^24 in size, where float32 is exact."""
    return ((abs(values) < EXACT_INTEGERS) & (values == array_module(values).rint(values))).all()


def keep_rows(h: Features, mask: jax.Array) -> Features:
    """Returns `h` with zeros in the rows where `mask` is false, even if they held NaN."""
    xp = array_module(mask, *jax.tree.leaves(h))
    if isinstance(h, SparseMatrix):
        return SparseMatrix(h.index, xp.where(h.index.at_rows(mask), h.values, 0))
    return xp.where(mask[:, None], h, 0)


def scale_rows(h: Features, scales: jax.Array) -> Features:
    if isinstance(h, SparseMatrix):
        return SparseMatrix(h.index, h.values * h.index.at_rows(scales))
    return h * scales[:, None]


def dropout(
    key: jax.Array, h: Features, rate: float | jax.Array, ids: jax.Array | None = None
) -> Any:
    """Applies dropout, with the same result for the sparse and the dense form of `h`.

    With `ids`, row `i` loses the entries that row `ids[i]` of a larger matrix would.
    """
    if ids is None and not isinstance(h, SparseMatrix):
        return bits.dropout(key, h, rate)
    rows, cols = _places(h, ids)
    positions = rows.astype(jnp.uint32) * h.shape[1], cols
    if isinstance(h, SparseMatrix):
        return h.with_values(bits.dropout(key, h.values, rate, *positions))
    return bits.dropout(key, h, rate, *positions)


def _places(h: Features, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Returns the row and the column of each entry. For a dense `h` they broadcast to its shape."""
    if isinstance(h, SparseMatrix):
        return h.index.rows if ids is None else h.index.at_rows(ids), h.index.cols
    rows, cols = jnp.indices(h.shape, jnp.uint32, sparse=True)
    return rows if ids is None else ids[:, None], cols
