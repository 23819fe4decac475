"""The correction at the output, and the features `phi` that its student reads.

student(x) = phi(x) W + b
prediction = (1 - w) link(model(graph)) + w student(x)        w = k / (k + degree)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler import core
from jax_filler.core import Arrays, Site, SiteShape
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, keep_rows, linear, scale_rows
from jax_filler.heads import HEADS, head_named
from jax_filler.linalg import SVD_MAX_WIDTH
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.ops import SparseMatrix

RANDOM_FEATURES = 1024
BLOCK_ROWS = 4096
# An outlier in a new node's column counts as this many standard deviations at most.
FARTHEST = 30.0
# A feature that leaves its range by this share of the range's width halves the student's say.
HALVING_EXCESS = 1 / 4


@core.register_kind
class Backfill(core.Kind):
    """The student's `kernel` and `bias`, the arrays of `phi`, and the `strength` k.

    The task, which decides how outputs are blended, is the name of one more scalar. Values and
    embeddings have no bounds, so for them it also has each column's range, `low` to `high`.
    """

    name = "backfill"
    at_output = True
    settings = ("strength", *HEADS)

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, strength = site.graph, lax.stop_gradient(arrays["strength"])
        share = strength / jnp.maximum(strength + graph.own(graph.degree), 1e-30)
        share = jnp.where(graph.node_mask, share, 0)
        if "low" in arrays:
            share /= 1 + graph.own(_squared_excess(arrays, site.h))
        head = head_named(_task(arrays))
        return head.blend(value, student(arrays, site.h, graph), share[:, None])

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        if not ({"kernel", "bias", "strength", "scales"} <= arrays.keys() and _task(arrays)):
            return False
        outputs = jax.ShapeDtypeStruct((1, site.width), "float32")
        predictions = jax.eval_shape(head_named(_task(arrays)).link, outputs)
        found = jnp.shape(arrays["scales"]), jnp.shape(arrays["bias"])
        return found == ((site.input_widths[-1],), predictions.shape[1:])

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, "strength": 0 * arrays["strength"] + strength}

    def describe(self, arrays: Arrays) -> str:
        strengths = np.unique(arrays["strength"])
        return f"backfill with strength {', '.join(f'{value:g}' for value in strengths)}"


def _task(arrays: Arrays) -> str:
    return next((task for task in HEADS if task in arrays), "")


def student(arrays: Arrays, h: Features, graph: Graph) -> jax.Array:
    """Its predictions for the graph's receivers."""
    if "mixing" not in arrays:
        return graph.receiver_linear(phi(arrays, h), arrays["kernel"]) + arrays["bias"]

    # The two parts of `phi` are multiplied apart, which saves a copy of both.
    def predictions(rows: jax.Array) -> jax.Array:
        z, kernel = _standardised(arrays, rows), arrays["kernel"]
        direct, mixed = kernel[: z.shape[1]], kernel[z.shape[1] :]
        return linear(z, direct) + linear(_random_relus(arrays, z), mixed)

    return _by_blocks(predictions, graph.own(dense(h))) + arrays["bias"]


def fit_phi(h: Any, mask: jax.Array, is_sparse: bool) -> dict[str, Any]:
    """From the rows in `mask`. What `phi` does shows in which arrays it has."""
    h, count = keep_rows(h, mask), jnp.maximum(mask.sum(), 1)
    if is_sparse:
        return {"scales": column_scales(h)}
    h, width = dense(h), h.shape[1]
    # In units of each column's largest entry, whose square may not fit in float32.
    largest = jnp.maximum(abs(h).max(axis=0), 1e-30)
    mean = (h / largest).sum(axis=0) / count
    spread = jnp.sqrt((jnp.where(mask[:, None], h / largest - mean, 0) ** 2).sum(axis=0) / count)
    # A column that varies by rounding alone is a constant.
    arrays: Any = {
        "mean": mean * largest,
        "scales": jnp.where(spread > 1e-6, 1 / (spread * largest), 0),
    }
    if width > SVD_MAX_WIDTH:
        return arrays
    normal = np.random.default_rng(0).standard_normal((width + 1, RANDOM_FEATURES), np.float32)
    return arrays | {"mixing": normal[1:] / np.float32(width**0.5), "shift": normal[0] / 2}


def phi(arrays: Arrays, h: Features) -> Any:
    """Sparse features get rows of unit length. Dense ones are standardised, with random ReLUs."""
    if "mean" not in arrays:
        h = scale_columns(h, arrays["scales"])
        squares = h.with_values(h.values**2) if isinstance(h, SparseMatrix) else h**2
        lengths = squares @ jnp.ones(h.shape[1], h.dtype)
        return scale_rows(h, lax.rsqrt(jnp.where(lengths > 0, lengths, 1)))
    z = _standardised(arrays, dense(h))
    return jnp.concatenate([z, _random_relus(arrays, z)], 1) if "mixing" in arrays else z


def _standardised(arrays: Arrays, h: jax.Array) -> jax.Array:
    return jnp.clip((h - arrays["mean"]) * arrays["scales"], -FARTHEST, FARTHEST)


def _random_relus(arrays: Arrays, z: jax.Array) -> jax.Array:
    return jnp.maximum(linear(z, arrays["mixing"]) + arrays["shift"], 0)


def fit_range(h: Features, mask: jax.Array) -> dict[str, jax.Array]:
    """Of each column, over the rows in `mask`. The others are zero."""
    if not isinstance(h, SparseMatrix):
        rows = mask[:, None]
        return {
            "low": h.min(axis=0, where=rows, initial=jnp.inf),
            "high": h.max(axis=0, where=rows, initial=-jnp.inf),
        }
    columns, zeros = h.index.cols, jnp.zeros(h.shape[1], h.dtype)
    is_entry = mask[h.index.rows] & (h.values != 0)
    has_zero = zeros.at[columns].add(is_entry) < mask.sum()
    lowest = jnp.where(has_zero, 0, jnp.inf).at[columns].min(jnp.where(is_entry, h.values, jnp.inf))
    highest = (
        -jnp.where(has_zero, 0, jnp.inf).at[columns].min(jnp.where(is_entry, -h.values, jnp.inf))
    )
    return {"low": lowest, "high": highest}


def _squared_excess(arrays: Arrays, h: Features) -> jax.Array:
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


def sum_over_rows(
    function: Callable[..., Any], arrays: Arrays, h: Features, mask: jax.Array, *others: jax.Array
) -> Any:
    """`function(phi(h), *others)`, a sum over the rows in `mask`. A wide `phi` goes by blocks."""

    def over(h: Any, mask: jax.Array, *others: jax.Array) -> Any:
        return function(keep_rows(phi(arrays, h), mask), *others)

    if "mixing" not in arrays or h.shape[0] <= BLOCK_ROWS:
        return over(h, mask, *others)
    rows, count = (dense(h), mask, *others), -(-len(mask) // BLOCK_ROWS)
    size = -(-len(mask) // count)

    def block(number: Any) -> Any:
        # The last block starts early, and masks what it repeats, so that nothing is padded.
        start = jnp.minimum(number * size, len(mask) - size)
        h, is_counted, *rest = (lax.dynamic_slice_in_dim(array, start, size) for array in rows)
        return over(h, is_counted & (start + jnp.arange(size) >= number * size), *rest)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, 0))
    return lax.fori_loop(0, count, lambda k, total: jax.tree.map(jnp.add, total, block(k)), zeros)


def _by_blocks(function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    count = rows.shape[0]
    if jax.export.is_symbolic_dim(count) or count <= BLOCK_ROWS:
        return function(rows)
    return lax.collapse(lax.map(function, _as_blocks(rows)), 0, 2)[:count]


def _as_blocks(rows: jax.Array) -> jax.Array:
    count = -(-len(rows) // BLOCK_ROWS)
    padded = jnp.pad(rows, [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1))
    return padded.reshape(count, -1, *rows.shape[1:])
