"""The range of each feature in the training graph, and how far a node lies outside it.

A student of unbounded outputs cannot be trusted to extrapolate. `Backfill` therefore divides the
student's weight by `1 + squared_excess`.
"""

from types import EllipsisType

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix
from jax_filler.params import Arrays
from jax_filler.support.constants import HALVING_EXCESS


def fit_range(h: Features, mask: jax.Array) -> dict[str, jax.Array]:
    """Returns each column's minimum `low` and maximum `high`, over the rows in `mask`.

    The other rows of `h` must be zero. The implicit zeros of a sparse matrix count as values.
    """
    if not isinstance(h, SparseMatrix):
        rows = mask[:, None]
        return {
            "low": h.min(axis=0, where=rows, initial=jnp.inf),
            "high": h.max(axis=0, where=rows, initial=-jnp.inf),
        }
    columns, zeros = h.index.cols, jnp.zeros(h.shape[1], h.dtype)
    is_entry = h.index.at_rows(mask) & (h.values != 0)
    has_zero = zeros.at[columns].add(is_entry) < mask.sum()
    lowest = jnp.where(has_zero, 0, jnp.inf).at[columns].min(jnp.where(is_entry, h.values, jnp.inf))
    highest = (
        -jnp.where(has_zero, 0, jnp.inf).at[columns].min(jnp.where(is_entry, -h.values, jnp.inf))
    )
    return {"low": lowest, "high": highest}


def squared_excess(arrays: Arrays, h: Features) -> jax.Array:
    """Returns `[rows]`: the squared distance by which each row lies outside the fitted ranges.

    A column's excess is measured in units of `HALVING_EXCESS` times the width of its range. A
    column that was constant adds nothing, since the student ignores it.
    """
    low, high = lax.stop_gradient((arrays["low"], arrays["high"]))
    unit = jnp.where(high > low, HALVING_EXCESS * (high - low), jnp.inf)

    def squared(values: jax.Array | float, columns: jax.Array | EllipsisType = ...) -> jax.Array:
        excess = jnp.maximum(jnp.maximum(low[columns] - values, values - high[columns]), 0)
        return jnp.minimum(excess / unit[columns], 1e9) ** 2

    if not isinstance(h, SparseMatrix):
        return squared(h).sum(axis=1)
    of_zero, columns = squared(0), h.index.cols
    entries = h.with_values(squared(h.values, columns) - of_zero[columns])
    return jnp.maximum(entries @ jnp.ones(h.shape[1], h.dtype) + of_zero.sum(), 0)
