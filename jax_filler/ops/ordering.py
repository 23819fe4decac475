"""Running two passes in turn, where XLA on a CPU would hold the arrays of both at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# With smaller arrays, memory does not matter and both cores are better kept busy.
_LARGE_ARRAY = 1 << 22


def after(scalars: Any, key: jax.Array, inputs: Any) -> jax.Array:
    """`key`, known only once `scalars` are, if `inputs` are large. A NaN among them changes it.

    XLA removes optimisation barriers before it schedules, so it takes a real dependence.
    """
    if all(jnp.size(leaf) < _LARGE_ARRAY for leaf in jax.tree.leaves(inputs)):
        return key
    words = lax.platform_dependent(
        jax.random.key_data(key),
        jnp.stack(jax.tree.leaves(scalars)),
        cpu=lambda words, scalars: words + jnp.isnan(scalars).any(),
        default=lambda words, scalars: words,
    )
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
