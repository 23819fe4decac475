"""Cheap random bits for dropout and edge dropping, and the handling of their keys.

`jax.random.bernoulli` costs more than the rest of a small GNN's epoch. These bits are a keyed
integer hash of each entry's position: a few instructions that XLA fuses into their consumer. They
are the same on every device, and for the sparse and the dense form of a matrix. Outside a trace,
new keys are derived in NumPy, so that nothing is compiled.
"""

import math
import zlib
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops.host import array_module

Words = TypeVar("Words", jax.Array, np.ndarray)

_GOLDEN, _FIRST, _SECOND = (np.uint32(m) for m in (0x9E3779B1, 0x7FEB352D, 0x846CA68B))


def as_key(key: jax.Array) -> jax.Array:
    """Returns `key` as a typed key, wrapping the raw array of `jax.random.PRNGKey` if need be."""
    if not hasattr(key, "dtype"):
        raise InputError(f"key must be a JAX key, such as jax.random.key(0), but is {key!r}.")
    return key if is_key(key) else jax.random.wrap_key_data(jax.device_put(key))


def is_key(array: object) -> bool:
    """Whether `array` holds typed keys, such as `jax.random.key` makes."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_words(key: jax.Array) -> jax.Array | np.ndarray:
    """Returns the uint32 words of a key, as a NumPy array unless they are traced."""
    words = jax.random.key_data(as_key(key))
    return words if unstable.is_traced(words) else np.asarray(words)


def take_keys(keys: jax.Array, positions: int | np.ndarray) -> jax.Array:
    """Returns `keys[positions]`, without compiling a program if the keys are concrete."""
    return _key_like(keys, key_words(keys)[positions])


def named_key(key: jax.Array, name: str) -> jax.Array:
    """Derives from `key` a separate key for the use that `name` describes.

    It serves the purpose of `jax.random.fold_in`, and is cheaper to compile and to run.
    """
    words = key_words(key)
    salt = np.arange(1, words.shape[-1] + 1, dtype=np.uint32) * np.uint32(zlib.crc32(name.encode()))
    return _key_like(key, mix(mix(words ^ salt) + words[..., ::-1] * _GOLDEN))


def _key_like(key: jax.Array, words: jax.Array | np.ndarray) -> jax.Array:
    words = jax.device_put(words) if isinstance(words, np.ndarray) else words
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(as_key(key)))


def position_bits(key: jax.Array, *terms: jax.Array) -> jax.Array:
    """Hashes each position with `key` into a uint32 whose high bits are uniform.

    The positions are the sum of the integer arrays `terms`, which broadcast against each other.
    """
    bits, second = _salts(key)
    # The key goes in first: XLA would lift a table of all positions out of a loop, and store it.
    for term in terms:
        bits = term.astype(jnp.uint32) * _GOLDEN + bits
    bits = ((bits ^ (bits >> 16)) * _FIRST) ^ second
    return (bits ^ (bits >> 15)) * _SECOND


def pair_bits(key: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    """Returns a uniform uint32 for each edge, which is the same for both of its directions."""
    xp = array_module(senders, receivers)
    low, high = xp.minimum(senders, receivers), xp.maximum(senders, receivers)
    return mix(mix(position_bits(key, low)) + high.astype(jnp.uint32) * _GOLDEN)


def survives(bits: jax.Array, rate: float | jax.Array) -> jax.Array:
    """Turns random `bits` into a mask that is True with probability `1 - rate`.

    The mask is True everywhere at rate 0, and nowhere at rate 1.
    """
    lowest = array_module(bits, rate).asarray(rate * 2**24).astype(jnp.int32)
    return (bits >> 8).astype(jnp.int32) >= lowest


def is_zero(rate: float | jax.Array) -> bool:
    """Returns whether a rate is known to be 0, so that its draws can be left out of a program."""
    return not unstable.is_traced(rate) and bool(rate == 0)


def dropout(
    key: jax.Array, values: jax.Array, rate: float | jax.Array, *positions: jax.Array
) -> jax.Array:
    """Zeroes each entry of `values` with probability `rate`, and divides the rest by `1 - rate`.

    `positions` are integer arrays that broadcast to `values`. Entries for which they have the same
    sum are dropped together. By default all entries are independent.
    """
    if is_zero(rate):
        return values
    terms = positions or _offsets(values.shape)
    return jnp.where(survives(position_bits(key, *terms), rate), values * (1 / (1 - rate)), 0)


def _offsets(shape: tuple[int, ...]) -> list[jax.Array]:
    """Returns one array for each axis, whose broadcast sum numbers the entries row by row."""
    ranges = jnp.indices(shape, jnp.uint32, sparse=True)
    strides = (np.uint32(math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape)))
    return [steps * stride for steps, stride in zip(ranges, strides, strict=True)]


@np.errstate(over="ignore")  # NumPy warns when a scalar wraps around
def _salts(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Derives from a key the two uint32 words that `position_bits` mixes into its hash."""
    words = key_words(key)
    first = mix(mix(words[0] + _GOLDEN) ^ words[-1])
    return first, mix(first + words[0] + _GOLDEN)


def mix(bits: Words) -> Words:
    """Scrambles each uint32 word of a NumPy or JAX array with an invertible integer hash."""
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 15)) * _SECOND
    return bits ^ (bits >> 16)
