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
from jax_filler.graph.features import dense, keep_rows, linear, scale_rows, transposed_linear
from jax_filler.heads import HEADS, head_named
from jax_filler.linalg import SVD_MAX_WIDTH
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.ops import SparseMatrix, tall

RANDOM_FEATURES = 1024
BLOCK_ROWS = 4096
# An outlier in a new node's column counts as this many standard deviations at most.
FARTHEST = 30.0


@core.register_kind
class Backfill(core.Kind):
    """The student's `kernel` and `bias`, the arrays of `phi`, and the `strength` k.

    The task, which decides how outputs are blended, is the name of one more scalar.
    """

    name = "backfill"
    at_output = True
    settings = ("strength", *HEADS)

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, strength = site.graph, lax.stop_gradient(arrays["strength"])
        share = strength / jnp.maximum(strength + graph.own(graph.degree), 1e-30)
        head = head_named(_task(arrays))
        return head.blend(value, student(arrays, site.h, graph), share[:, None])

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        if not ({"kernel", "bias", "strength", "scales"} <= arrays.keys() and _task(arrays)):
            return False
        outputs = jax.ShapeDtypeStruct((1, site.width), "float32")
        predictions = jax.eval_shape(head_named(_task(arrays)).link, outputs)
        found = jnp.shape(arrays["scales"]), jnp.shape(arrays["bias"])
        return found == ((site.input_widths[-1],), predictions.shape[1:])

    def at_strength(self, arrays: Arrays, strength: Any) -> Arrays:
        return {**arrays, "strength": jnp.float32(strength)}

    def describe(self, arrays: Arrays) -> str:
        strengths = np.unique(arrays["strength"])
        return f"backfill with strength {', '.join(f'{own:g}' for own in strengths)}"


def _task(arrays: Arrays) -> str:
    return next((task for task in HEADS if task in arrays), "")


def student(arrays: Arrays, h: Features, graph: Graph) -> jax.Array:
    """Its predictions for the graph's receivers."""
    if "mixing" not in arrays:
        return graph.own_linear(phi(arrays, h), arrays["kernel"]) + arrays["bias"]
    rows = graph.own(dense(h))
    return _by_blocks(lambda own: linear(phi(arrays, own), arrays["kernel"]), rows) + arrays["bias"]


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
    z = jnp.clip((dense(h) - arrays["mean"]) * arrays["scales"], -FARTHEST, FARTHEST)
    if "mixing" not in arrays:
        return z
    return jnp.concatenate([z, jnp.maximum(linear(z, arrays["mixing"]) + arrays["shift"], 0)], 1)


def correlate(arrays: Arrays, h: Features, mask: jax.Array, others: jax.Array | None) -> jax.Array:
    """`phi(h)ᵀ others`, or `phi(h)ᵀ phi(h)` for None, over the rows in `mask`."""

    def over(h: Any, mask: jax.Array, others: Any) -> jax.Array:
        features: Any = keep_rows(phi(arrays, h), mask)
        return tall.gram(features) if others is None else transposed_linear(features, others)

    if "mixing" not in arrays or h.shape[0] <= BLOCK_ROWS:
        return over(h, mask, others)
    blocks = jax.tree.map(_as_blocks, (dense(h), mask, others))
    total = jax.eval_shape(over, *jax.tree.map(lambda own: own[0], blocks))
    return lax.scan(lambda total, own: (total + over(*own), None), jnp.zeros_like(total), blocks)[0]


def _by_blocks(function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    count = rows.shape[0]
    if jax.export.is_symbolic_dim(count) or count <= BLOCK_ROWS:
        return function(rows)
    return lax.collapse(lax.map(function, _as_blocks(rows)), 0, 2)[:count]


def _as_blocks(rows: jax.Array) -> jax.Array:
    count = -(-len(rows) // BLOCK_ROWS)
    padded = jnp.pad(rows, [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1))
    return padded.reshape(count, -1, *rows.shape[1:])
