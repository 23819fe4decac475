"""`phi`, what a student reads. Which arrays it has shows what it does.

Sparse features are read as words: the square root of each, times the word's rarity, in rows of unit
length. Dense ones are standardised, and become their likeness to each of some landmarks,
`exp(sharpness (cosine - 1))`. Dense counts of words are first brought to unit length.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.core import Arrays
from jax_filler.graph import Features
from jax_filler.graph.features import keep_rows, linear, scale_rows, transposed_linear
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.ops import SparseMatrix
from jax_filler.ops.parts import sum_over_parts

MOST_LANDMARKS = 2048
BLOCK_ROWS = 4096
# An outlier in a new node's column counts as this many standard deviations at most.
FARTHEST = 30.0
# Over the landmarks' mean distance, which counts as at least `_CLOSEST` for rounding's sake.
_SHARPNESS, _CLOSEST = 2.5, 0.25
# Up to so many columns are also read as they are, at about the spread of a likeness.
MOST_DIRECT, _DIRECT_SCALE = 256, 0.05


def landmark_count(num_nodes: int) -> int:
    return min(max(num_nodes // 3 // 64 * 64, 64), MOST_LANDMARKS, num_nodes)


def fit_dense(rows: jax.Array, mask: jax.Array, landmarks: int, are_words: bool) -> Arrays:
    """From shuffled `rows`. The first become landmarks, and then move by one step of k-means."""
    arrays = {"word_scales": _mean_and_scales(rows, mask)[1]} if are_words else {}
    arrays["mean"], arrays["scales"] = _mean_and_scales(_by_length(arrays, rows), mask)
    # One more coordinate, so that a cosine tells a row's length too.
    arrays["height"] = jnp.sqrt(4 + jnp.count_nonzero(arrays["scales"])[None] / 4 * (not are_words))
    first = _direction(arrays, standardised(arrays, rows[:landmarks]))

    def nearest_sums(rows: jax.Array, mask: jax.Array) -> jax.Array:
        points = _direction(arrays, standardised(arrays, rows))
        nearest = linear(points, first.T).argmax(axis=1)
        return jax.ops.segment_sum(points * mask[:, None], nearest, landmarks)

    centres = _unit(first + sum_over_rows(nearest_sums, rows, mask))
    sharpness = _SHARPNESS / jnp.maximum(1 - (centres.mean(axis=0) ** 2).sum(), _CLOSEST)
    return arrays | {"landmarks": sharpness * centres.T, "shift": -sharpness[None]}


def _mean_and_scales(rows: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    h: Any = keep_rows(rows, mask)
    # In units of each column's largest entry, whose square may not fit in float32.
    largest, count = jnp.maximum(abs(h).max(axis=0), 1e-30), jnp.maximum(mask.sum(), 1)
    mean = (h / largest).sum(axis=0) / count
    spread = jnp.sqrt((jnp.where(mask[:, None], h / largest - mean, 0) ** 2).sum(axis=0) / count)
    # A column that varies by rounding alone is a constant.
    return mean * largest, jnp.where(spread > 1e-6, 1 / (spread * largest), 0)


def fit_sparse(h: Features, mask: jax.Array) -> Arrays:
    """From features that are zero outside the `mask`. A word that no node has gets no weight."""
    holders = transposed_linear(_entrywise(h, lambda v: 1.0 * (v != 0)), jnp.ones((len(mask), 1)))
    rarity = jnp.sqrt(1 + jnp.log(mask.sum() / jnp.maximum(holders[:, 0], 1)))
    return {"scales": column_scales(h), "rarity": jnp.where(holders[:, 0] > 0, rarity, 0)}


def _entrywise(h: Features, function: Callable[[jax.Array], jax.Array]) -> Features:
    """For a function that keeps zeros."""
    return h.with_values(function(h.values)) if isinstance(h, SparseMatrix) else function(h)


def _signed_root(values: jax.Array) -> jax.Array:
    return values * lax.rsqrt(jnp.where(values == 0, 1, abs(values)))


def phi(arrays: Arrays, h: Any) -> Any:
    if "mean" not in arrays:
        h = scale_columns(h, arrays["scales"])
        if "rarity" in arrays:  # students in files up to version 3 read the values themselves
            h = scale_columns(_entrywise(h, _signed_root), arrays["rarity"])
        squares = _entrywise(h, jnp.square)
        lengths = squares @ jnp.ones(h.shape[1], h.dtype)
        return scale_rows(h, lax.rsqrt(jnp.where(lengths > 0, lengths, 1)))
    z = standardised(arrays, h)
    likeness: Any = hidden(arrays, z)
    return jnp.concatenate([_DIRECT_SCALE * z, likeness], 1) if _is_direct(arrays) else likeness


def for_student(arrays: Arrays, weights: jax.Array) -> jax.Array:
    """The `kernel` for the weights of `phi`. A student reads the direct columns unscaled."""
    if "mean" not in arrays or not _is_direct(arrays):
        return weights
    return weights.at[: len(arrays["mean"])].multiply(_DIRECT_SCALE)


def ridge_shares(arrays: Arrays, width: int, has_trend: bool) -> jax.Array:
    """For each column of `phi`. A likeness levels off far out, so values need their trend whole."""
    direct = len(arrays["mean"]) * (has_trend and _is_direct(arrays))
    return jnp.where(jnp.arange(width) < direct, _DIRECT_SCALE**2, 1.0)


def standardised(arrays: Arrays, h: jax.Array) -> jax.Array:
    return jnp.clip(
        (_by_length(arrays, h) - arrays["mean"]) * arrays["scales"], -FARTHEST, FARTHEST
    )


def hidden(arrays: Arrays, z: jax.Array) -> jax.Array | None:
    """Students in files of version 2 have random ReLUs in place of landmarks, or neither."""
    if "landmarks" in arrays:
        return jnp.exp(linear(_direction(arrays, z), arrays["landmarks"]) + arrays["shift"])
    if "mixing" in arrays:
        return jnp.maximum(linear(z, arrays["mixing"]) + arrays["shift"], 0)
    return None


def _is_direct(arrays: Arrays) -> bool:
    return len(arrays["mean"]) <= MOST_DIRECT


def _by_length(arrays: Arrays, h: jax.Array) -> jax.Array:
    """How long a text is tells little of what it is about."""
    return _unit(h * arrays["word_scales"]) if "word_scales" in arrays else h


def _direction(arrays: Arrays, z: jax.Array) -> jax.Array:
    return _unit(lax.pad(z, arrays["height"].astype(z.dtype).squeeze(), [(0, 0, 0), (0, 1, 0)]))


def _unit(rows: jax.Array) -> jax.Array:
    squares = (rows**2).sum(axis=1, keepdims=True)
    return rows * lax.rsqrt(jnp.where(squares > 0, squares, 1))


def sum_over_rows(function: Callable[..., Any], *tables: Features) -> Any:
    """`function(*tables)`, by blocks. Rows of zeros, and so of false, must add nothing to it."""
    return sum_over_parts(functools.partial(_sum_by_blocks, function), *tables)


def _sum_by_blocks(function: Callable[..., Any], *tables: Features) -> Any:
    if tables[0].shape[0] <= BLOCK_ROWS:
        return function(*tables)
    blocks = jax.tree.map(as_blocks, tables)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *(b[0] for b in blocks)))

    def add(total: Any, block: Any) -> Any:
        return jax.tree.map(jnp.add, total, function(*block)), None

    return lax.scan(add, zeros, blocks)[0]


def as_blocks(rows: jax.Array) -> jax.Array:
    count = -(-len(rows) // BLOCK_ROWS)
    padded = jnp.pad(rows, [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1))
    return padded.reshape(count, -1, *rows.shape[1:])
