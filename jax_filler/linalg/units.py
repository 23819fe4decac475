"""Features come in any units: a timestamp beside a flag must not drown it, nor take the ridge."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features
from jax_filler.ops import SparseMatrix

# Within this factor of the median, columns are left alone, as the papers have them.
_ORDINARY = 32.0


def column_scales(h: Features) -> jax.Array:
    """`[width]`: 1, or what brings a column's largest entry to the median of all columns'."""
    h = lax.stop_gradient(h)
    if isinstance(h, SparseMatrix):
        largest = jnp.zeros(h.shape[1], h.dtype).at[h.index.cols].max(jnp.abs(h.values))
    else:
        largest = jnp.abs(h).max(axis=0, initial=0)
    # An actual column's, so that of two far apart, one stays as it is.
    typical = jnp.nanquantile(jnp.where(largest > 0, largest, jnp.nan), 0.5, method="lower")
    is_odd = (largest > _ORDINARY * typical) | ((largest > 0) & (_ORDINARY * largest < typical))
    return jnp.where(is_odd, typical / largest, 1)


def scale_columns(h: Features, scales: jax.Array) -> Features:
    if isinstance(h, SparseMatrix):
        return h.with_values(h.values * scales[h.index.cols])
    return h * scales
