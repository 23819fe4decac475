"""Operations on node features, whether they are stored dense or sparse."""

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
    """`h @ kernel`. With a `dtype` the factors are rounded to it, and the sums stay float32."""
    if isinstance(h, SparseMatrix):
        return h @ (kernel if dtype is None else kernel.astype(dtype))
    if dtype is None:
        return tall.matmul(h, kernel)
    product = jnp.dot(h.astype(dtype), kernel.astype(dtype), preferred_element_type=jnp.float32)
    return product.astype(dtype)


def transposed_linear(h: Features, rows: jax.Array) -> jax.Array:
    """`h.T @ rows`."""
    if isinstance(h, SparseMatrix):
        return h.transposed_matmul(rows)
    return tall.matmul(h, rows, transpose=True)


def column_squares(h: Features) -> jax.Array:
    """The diagonal of `h.T @ h`."""
    if isinstance(h, SparseMatrix):
        return h.with_values(h.values**2).transposed_matmul(jnp.ones(h.shape[0], h.dtype))
    return (h**2).sum(axis=0)


def checksum(h: Features, ids: jax.Array | None = None) -> jax.Array:
    """A uint32 of the entries and their places, the same for the sparse and the dense form.

    With `ids`, the rows count as those rows of another matrix.
    """
    values, (rows, cols) = h.values if isinstance(h, SparseMatrix) else h, _places(h, ids)
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values).astype("float32"), "uint32")
    places = rows.astype(jnp.uint32) * h.shape[1] + cols.astype(jnp.uint32)
    return jnp.where(values == 0, 0, bits.mix(bits.mix(places) + words)).sum(dtype=jnp.uint32)


@jax.jit
def identity(h: Features, mask: jax.Array) -> jax.Array:
    """By which a factorisation knows its features again."""
    return jnp.append(jnp.array(h.shape, jnp.uint32), checksum(keep_rows(h, mask)))


def are_exact_integers(values: jax.Array) -> jax.Array:
    """Whether these floats can be trusted to be the integers that they were made from."""
    return ((abs(values) < EXACT_INTEGERS) & (values == array_module(values).rint(values))).all()


def keep_rows(h: Features, mask: jax.Array) -> Features:
    """`h` with zeros in the rows where `mask` is false, whatever they held."""
    xp = array_module(mask, *jax.tree.leaves(h))
    if isinstance(h, SparseMatrix):
        return SparseMatrix(h.index, xp.where(h.index.at_rows(mask), h.values, 0))
    return xp.where(mask[:, None], h, 0)


def scale_rows(h: Features, scales: jax.Array) -> Features:
    if isinstance(h, SparseMatrix):
        return SparseMatrix(h.index, h.values * h.index.at_rows(scales))
    return h * scales[:, None]


def dropout(key: jax.Array, h: Features, rate: float, ids: jax.Array | None = None) -> Any:
    """Dropout that gives the same result for the sparse and the dense form.

    With `ids`, the rows of `h` are dropped as those rows of a larger matrix would be.
    """
    if ids is None and not isinstance(h, SparseMatrix):
        return bits.dropout(key, h, rate)
    rows, cols = _places(h, ids)
    positions = rows.astype(jnp.uint32) * h.shape[1], cols
    if isinstance(h, SparseMatrix):
        return h.with_values(bits.dropout(key, h.values, rate, *positions))
    return bits.dropout(key, h, rate, *positions)


def _places(h: Features, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry. Those of a dense matrix broadcast to its shape."""
    if isinstance(h, SparseMatrix):
        return h.index.rows if ids is None else h.index.at_rows(ids), h.index.cols
    rows, cols = jnp.indices(h.shape, jnp.uint32, sparse=True)
    return rows if ids is None else ids[:, None], cols
