"""The feature map `phi`, which turns a node's features into the input of a student's regression.

There are two maps, and the names of the fitted arrays tell which one applies:

- Sparse features are treated as word counts. Each entry becomes its signed square root times the
  word's `rarity`, and each row is brought to unit length.
- Dense features, whose arrays include a `mean`, are standardised and compared with *landmarks*,
  which are typical rows. Each landmark gives one column, the row's *likeness* to it:
  `exp(sharpness (cosine - 1))`. Dense word counts are first brought to unit length. If there are at
  most `MOST_DIRECT` features, the standardised ones are also passed on, as *direct* columns.

The landmarks come in *tiers*, each of which covers all rows more finely than the one before. A
student keeps only as many tiers as it needs.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler.graph import Features
from jax_filler.graph.features import dense, keep_rows, linear, scale_rows, transposed_linear
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.ops import SparseMatrix
from jax_filler.ops.rows import sum_rows
from jax_filler.params import Arrays
from jax_filler.support.constants import FARTHEST

BLOCK_ROWS = 4096
# The number of landmarks at the end of each tier.
_TIERS = (64, 192, 512, 1024)
_K_MEANS_STEPS, _K_MEANS_ROWS = 4, 16_384
# The sharpness is `_SHARPNESS` over the landmarks' mean cosine distance from each other. That
# distance counts as at least `_CLOSEST`, to limit rounding errors.
_SHARPNESS, _CLOSEST = 2.5, 0.25
# Direct columns are scaled down to about the spread of a likeness, as both share one ridge.
MOST_DIRECT, _DIRECT_SCALE = 256, 0.05

Sums = TypeVar("Sums")  # any pytree of arrays
SomeFeatures = TypeVar("SomeFeatures", bound=Features)


def landmark_tiers(num_nodes: int) -> tuple[int, ...]:
    """Returns the number of landmarks at the end of each tier, up to a third of the nodes."""
    return min(_TIERS[0], num_nodes), *(end for end in _TIERS[1:] if 3 * end <= num_nodes)


def fit_dense(rows: jax.Array, mask: jax.Array, tiers: tuple[int, ...], are_words: bool) -> Arrays:
    """Returns the arrays of `phi` for dense features, from the shuffled `rows` in `mask`.

    The first rows become the landmarks, and each tier of them is then moved by k-means.
    `are_words` says that the rows are word counts, whose length is to be ignored.
    """
    arrays = {"word_scales": _mean_and_scales(rows, mask)[1]} if are_words else {}
    arrays["mean"], arrays["scales"] = _mean_and_scales(_by_length(arrays, rows), mask)
    # A constant extra coordinate makes the cosine depend on a row's length too.
    arrays["height"] = jnp.sqrt(4 + jnp.count_nonzero(arrays["scales"])[None] / 4 * (not are_words))
    points = _direction(arrays, standardised(arrays, rows[:_K_MEANS_ROWS]))
    counted = cast(jax.Array, keep_rows(points, mask[:_K_MEANS_ROWS]))

    def nearest_sums(centres: jax.Array, points: jax.Array) -> jax.Array:
        cosines = linear(points, centres.T)
        by_tier = (cosines[:, start:end] for start, end in itertools.pairwise((0, *tiers)))
        is_nearest = [tier == tier.max(axis=1, keepdims=True) for tier in by_tier]
        return transposed_linear(points, jnp.concatenate(is_nearest, axis=1, dtype=points.dtype)).T

    def step(_: jax.Array, centres: jax.Array) -> jax.Array:
        return _unit(centres + sum_over_rows(functools.partial(nearest_sums, centres), counted))

    centres = lax.fori_loop(0, _K_MEANS_STEPS, step, points[: tiers[-1]])
    sharpness = _SHARPNESS / jnp.maximum(1 - (centres.mean(axis=0) ** 2).sum(), _CLOSEST)
    return arrays | {"landmarks": sharpness * centres.T, "shift": -sharpness[None]}


def _mean_and_scales(rows: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each column's mean and inverse standard deviation, which is 0 if it is constant."""
    h = cast(jax.Array, keep_rows(rows, mask))
    # Columns are divided by their largest entry first, since its square may overflow float32.
    largest, count = jnp.maximum(abs(h).max(axis=0), 1e-30), jnp.maximum(mask.sum(), 1)
    mean = (h / largest).sum(axis=0) / count
    spread = jnp.sqrt((jnp.where(mask[:, None], h / largest - mean, 0) ** 2).sum(axis=0) / count)
    # A column that varies by rounding alone is a constant.
    return mean * largest, jnp.where(spread > 1e-6, 1 / (spread * largest), 0)


def fit_sparse(h: Features, mask: jax.Array, are_counts: bool) -> Arrays:
    """Returns the arrays of `phi` for sparse features, which must be zero outside the `mask`.

    A word's `rarity` is `sqrt(1 + log(nodes / nodes with the word))`, or 0 if no node has it.
    Unless the values `are_counts`, they are read as they are, and there is no rarity.
    """
    if not are_counts:
        return {"scales": column_scales(h)}
    holders = transposed_linear(_entrywise(h, lambda v: 1.0 * (v != 0)), jnp.ones((len(mask), 1)))
    rarity = jnp.sqrt(1 + jnp.log(mask.sum() / jnp.maximum(holders[:, 0], 1)))
    return {"scales": column_scales(h), "rarity": jnp.where(holders[:, 0] > 0, rarity, 0)}


def _entrywise(h: Features, function: Callable[[jax.Array], jax.Array]) -> Features:
    """Applies `function` to each entry of a dense or sparse matrix. It must map zero to zero."""
    return h.with_values(function(h.values)) if isinstance(h, SparseMatrix) else function(h)


def _signed_root(values: jax.Array) -> jax.Array:
    return values * lax.rsqrt(jnp.where(values == 0, 1, abs(values)))


def phi(arrays: Arrays, h: SomeFeatures) -> SomeFeatures:
    """Maps the features `h [rows, features]` to the regression's input.

    With the arrays of `fit_sparse` the result has the shape and storage of `h`. With those of
    `fit_dense` it is dense: any direct columns, and then one column for each landmark.
    """
    if "mean" not in arrays:
        return cast(SomeFeatures, _as_words(arrays, h))
    z = standardised(arrays, dense(h))
    columns = cast(jax.Array, hidden(arrays, z))
    if _is_direct(arrays):
        columns = jnp.concatenate([_DIRECT_SCALE * z, columns], axis=1)
    return cast(SomeFeatures, columns)


def _as_words(arrays: Arrays, h: Features) -> Features:
    h = scale_columns(h, arrays["scales"])
    if "rarity" in arrays:
        h = scale_columns(_entrywise(h, _signed_root), arrays["rarity"])
    lengths = _entrywise(h, jnp.square) @ jnp.ones(h.shape[1], h.dtype)
    return scale_rows(h, lax.rsqrt(jnp.where(lengths > 0, lengths, 1)))


def for_student(arrays: Arrays, weights: jax.Array) -> jax.Array:
    """Converts the regression's `weights` on `phi` into the `kernel` that a student stores.

    A student reads the direct columns unscaled, so their scale is moved into the kernel.
    """
    if "mean" not in arrays or not _is_direct(arrays):
        return weights
    return weights.at[: len(arrays["mean"])].multiply(_DIRECT_SCALE)


def with_fewer_landmarks(student: Arrays, count: int) -> Arrays:
    """Returns the student with only its first `count` landmarks. The others must have no weight."""
    if (spare := student["landmarks"].shape[1] - count) == 0:
        return student
    # On the host, where slicing compiles nothing.
    kernel, landmarks = (np.asarray(student[name]) for name in ("kernel", "landmarks"))
    kept = {"kernel": kernel[:-spare], "landmarks": landmarks[:, :-spare]}
    return {**student, **jax.device_put(kept)}


def ridge_shares(arrays: Arrays, width: int, has_trend: bool) -> jax.Array:
    """Returns `[width]`: the factor on the ridge penalty for each column of `phi`.

    A likeness levels off far from the landmarks, so only the direct columns can carry a linear
    trend. With `has_trend`, as for unbounded outputs, they are penalised as if they had not been
    scaled down.
    """
    direct = len(arrays["mean"]) * (has_trend and _is_direct(arrays))
    return jnp.where(jnp.arange(width) < direct, _DIRECT_SCALE**2, 1.0)


def standardised(arrays: Arrays, h: jax.Array) -> jax.Array:
    """Returns the dense features in standard deviations from their means, clipped at `FARTHEST`."""
    return jnp.clip(
        (_by_length(arrays, h) - arrays["mean"]) * arrays["scales"], -FARTHEST, FARTHEST
    )


def hidden(arrays: Arrays, z: jax.Array) -> jax.Array | None:
    """Returns the nonlinear columns of `phi` for the standardised rows `z`: their likenesses.

    Students in files of version 2 have random ReLU features in place of landmarks, or have neither,
    in which case the result is None.
    """
    if "landmarks" in arrays:
        return jnp.exp(linear(_direction(arrays, z), arrays["landmarks"]) + arrays["shift"])
    if "mixing" in arrays:
        return jnp.maximum(linear(z, arrays["mixing"]) + arrays["shift"], 0)
    return None


def _is_direct(arrays: Arrays) -> bool:
    return len(arrays["mean"]) <= MOST_DIRECT


def _by_length(arrays: Arrays, h: jax.Array) -> jax.Array:
    """Brings rows of word counts to unit length, since a text's length says little of its topic."""
    return _unit(h * arrays["word_scales"]) if "word_scales" in arrays else h


def _direction(arrays: Arrays, z: jax.Array) -> jax.Array:
    """Appends the constant `height` to each row of `z`, and brings the rows to unit length."""
    return _unit(lax.pad(z, arrays["height"].astype(z.dtype).squeeze(), [(0, 0, 0), (0, 1, 0)]))


def _unit(rows: jax.Array) -> jax.Array:
    squares = (rows**2).sum(axis=1, keepdims=True)
    return rows * lax.rsqrt(jnp.where(squares > 0, squares, 1))


def sum_over_rows(
    function: Callable[..., Sums], *tables: jax.Array, where: jax.Array | None = None
) -> Sums:
    """Computes `function(*tables)`, which must be a sum over rows, one block of rows at a time.

    This bounds the memory, and also works on a partitioned graph. The blocks are padded, so a row
    that is zero or false in every table must add nothing to the sum. With a mask `where`, only its
    rows count, and the work grows with their number alone.
    """
    mask = jnp.ones(len(tables[0]), bool) if where is None else where
    return sum_rows(functools.partial(_sum_by_blocks, function), mask, *tables)


def _sum_by_blocks(function: Callable[..., Sums], mask: jax.Array, *tables: jax.Array) -> Sums:
    count = -(-len(mask) // BLOCK_ROWS)
    size = -(-len(mask) // count)
    # The places beyond the end pad the last blocks.
    places = jnp.flatnonzero(mask, size=count * size, fill_value=len(mask)).reshape(count, size)

    def of_block(number: jax.Array | int) -> Sums:
        return function(*(t.at[places[number]].get(mode="fill", fill_value=0) for t in tables))

    def add(number: jax.Array, total: Sums) -> Sums:
        return jax.tree.map(jnp.add, total, of_block(number))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, 0))
    return lax.fori_loop(0, -(-mask.sum() // size), add, zeros)


def as_blocks(rows: jax.Array) -> jax.Array:
    """Reshapes `rows` to `[blocks, at most BLOCK_ROWS, ...]`, with zeros as padding at the end."""
    count = -(-len(rows) // BLOCK_ROWS)
    padded = jnp.pad(rows, [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1))
    return padded.reshape(count, -1, *rows.shape[1:])
