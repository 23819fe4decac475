"""The range of features that a student has seen. Beyond it, its say fades."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.core import Arrays
from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix

# A feature that leaves its range by this share of the range's width halves the student's say.
HALVING_EXCESS = 1 / 4


def fit_range(h: Features, mask: jax.Array) -> dict[str, jax.Array]:
    """Of each column, over the rows in `mask`. The others are zero."""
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
    """For each row, how far it lies outside the range. The student ignores a constant column."""
    low, high = lax.stop_gradient((arrays["low"], arrays["high"]))
    unit = jnp.where(high > low, HALVING_EXCESS * (high - low), jnp.inf)

    def squared(values: Any, columns: Any = ...) -> jax.Array:
        excess = jnp.maximum(jnp.maximum(low[columns] - values, values - high[columns]), 0)
        return jnp.minimum(excess / unit[columns], 1e9) ** 2

    if not isinstance(h, SparseMatrix):
        return squared(h).sum(axis=1)
    of_zero, columns = squared(0), h.index.cols
    entries = h.with_values(squared(h.values, columns) - of_zero[columns])
    return jnp.maximum(entries @ jnp.ones(h.shape[1], h.dtype) + of_zero.sum(), 0)
