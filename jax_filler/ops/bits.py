"""Cheap random bits for dropout and edge dropping.

`jax.random.bernoulli` costs more than the rest of a small GNN's epoch. These bits are a keyed
integer hash of each entry's position: a few instructions that XLA fuses into their consumer.
They are the same on every device, and for the sparse and the dense form of a matrix.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.errors import InputError

_GOLDEN, _FIRST, _SECOND = (np.uint32(m) for m in (0x9E3779B1, 0x7FEB352D, 0x846CA68B))


def as_key(key: jax.Array) -> jax.Array:
    """A typed key, also for the raw arrays of `jax.random.PRNGKey`."""
    if not hasattr(key, "dtype"):
        raise InputError(f"key must be a JAX key, such as jax.random.key(0), but is {key!r}.")
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if typed else jax.random.wrap_key_data(key)


def named_key(key: jax.Array, name: str) -> jax.Array:
    """The key of one named use. Cheaper to compile and run than `jax.random.fold_in`."""
    key = as_key(key)
    words = jax.random.key_data(key)
    salt = np.arange(1, words.shape[-1] + 1, dtype=np.uint32) * np.uint32(zlib.crc32(name.encode()))
    mixed = mix(mix(words ^ salt) + words[..., ::-1] * _GOLDEN)
    return jax.random.wrap_key_data(mixed, impl=jax.random.key_impl(key))


def position_bits(key: jax.Array, *terms: jax.Array) -> jax.Array:
    """A uint32 for each position, the sum of `terms`. Its high bits are uniform."""
    bits, second = _words(key)
    # The key goes in first: XLA would lift a table of all positions out of a loop, and store it.
    for term in terms:
        bits = term.astype(jnp.uint32) * _GOLDEN + bits
    bits = ((bits ^ (bits >> 16)) * _FIRST) ^ second
    return (bits ^ (bits >> 15)) * _SECOND


def pair_bits(key: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    """A uniform uint32 for each edge, the same for both of its directions."""
    low, high = jnp.minimum(senders, receivers), jnp.maximum(senders, receivers)
    return mix(mix(position_bits(key, low)) + high.astype(jnp.uint32) * _GOLDEN)


def survives(bits: jax.Array, rate: float | jax.Array) -> jax.Array:
    """True with probability `1 - rate`: always at rate 0, never at rate 1."""
    return (bits >> 8).astype(jnp.int32) >= jnp.asarray(rate * 2**24).astype(jnp.int32)


def dropout(
    key: jax.Array, values: jax.Array, rate: float, positions: jax.Array | None = None
) -> jax.Array:
    """Zeroes a share `rate` of `values` and rescales the rest.

    Entries at the same one of `positions` fall together; by default each has its own.
    """
    if rate == 0:
        return values
    terms = _offsets(values.shape) if positions is None else [positions]
    return jnp.where(survives(position_bits(key, *terms), rate), values * (1 / (1 - rate)), 0)


def _offsets(shape: tuple[int, ...]) -> list[jax.Array]:
    """For each axis a thin array. Broadcast and summed, they number the entries row by row."""
    ranges = jnp.indices(shape, jnp.uint32, sparse=True)
    strides = (np.uint32(math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape)))
    return [steps * stride for steps, stride in zip(ranges, strides, strict=True)]


def _words(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    words = jax.random.key_data(as_key(key))
    first = mix(mix(words[0] + _GOLDEN) ^ words[-1])
    return first, mix(first + words[0] + _GOLDEN)


def mix(bits: jax.Array) -> jax.Array:
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 15)) * _SECOND
    return bits ^ (bits >> 16)
