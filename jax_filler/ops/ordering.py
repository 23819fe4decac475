"""Makes XLA run two passes of a model one after the other, to save memory on a CPU.

An epoch has a validation pass and a training pass. Neither needs the other's results, so XLA would
hold the arrays of both at once.
"""

import jax
import jax.numpy as jnp
from jax import lax

# With smaller arrays, memory does not matter and both cores are better kept busy.
_LARGE_ARRAY = 1 << 22


def after(scalars: object, key: jax.Array, inputs: object) -> jax.Array:
    """Returns `key`, made to depend on `scalars`, so that whatever uses it runs after them.

    XLA removes optimisation barriers before it schedules, so the dependence has to be real: the key
    changes if any of the scalars is NaN. It is only added on a CPU, and only if the pytree `inputs`
    has a large array.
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
