"""Rescales feature columns whose units are far from those of the others, before a regression.

Features come in any units. Without this, a column of timestamps would drown a column of flags, and
would alone set the size of the ridge, which is relative to the mean eigenvalue of `HᵀH`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix

# Columns within this factor of the median are not rescaled, which follows the papers.
_ORDINARY = 32.0


def column_scales(h: Features) -> jax.Array:
    """Returns a factor for each column of `h`, `[width]`, which is 1 for an ordinary column."""
    return scales_for(column_sizes(h))


def column_sizes(h: Features) -> jax.Array:
    """Returns the largest absolute entry of each column of `h`, `[width]`."""
    h = lax.stop_gradient(h)
    if isinstance(h, SparseMatrix):
        return jnp.zeros(h.shape[1], h.dtype).at[h.index.cols].max(jnp.abs(h.values))
    return jnp.abs(h).max(axis=0, initial=0)


def scales_for(largest: jax.Array) -> jax.Array:
    """Returns the factors that bring columns whose size is far from the median to the median."""
    # The median is an actual column's size, so that of two columns far apart, one stays as it is.
    typical = jnp.nanquantile(jnp.where(largest > 0, largest, jnp.nan), 0.5, method="lower")
    is_odd = (largest > _ORDINARY * typical) | ((largest > 0) & (_ORDINARY * largest < typical))
    return jnp.where(is_odd, typical / largest, 1)


def scale_columns(h: Features, scales: jax.Array) -> Features:
    """Multiplies each column of `h`, dense or sparse, by its entry of `scales [width]`."""
    if isinstance(h, SparseMatrix):
        return h.with_values(h.values * scales[h.index.cols])
    return h * scales
