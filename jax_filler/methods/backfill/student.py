"""The correction at the output, and its student.

student(x) = phi(x) W + b
prediction = (1 - w) link(model(graph)) + w student(x)        w = k / (k + degree)
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler import core
from jax_filler.core import Arrays, Site, SiteShape
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, linear
from jax_filler.heads import HEADS, head_named
from jax_filler.methods.backfill import features
from jax_filler.methods.backfill.ranges import squared_excess
from jax_filler.ops.parts import in_each_part


@core.register_kind
class Backfill(core.Kind):
    """The student's `kernel` and `bias`, the arrays of `phi`, and the `strength` k.

    The task, which decides how outputs are blended, is the name of one more scalar. Values and
    embeddings have no bounds, so for them it may also have each column's range, `low` to `high`.
    Among users and items, the items have an `item_bias` on top.
    """

    name = "backfill"
    at_output = True
    settings = ("strength", *HEADS)

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, strength = site.graph, lax.stop_gradient(arrays["strength"])
        if site.is_stored is None:
            predictions, votes = student(arrays, site.h, graph), strength
        else:
            predictions, votes = _with_new_neighbours(arrays, site.h, graph, ~site.is_stored)
        share = votes / jnp.maximum(strength + graph.own(graph.degree), 1e-30)
        share = jnp.where(graph.node_mask & (strength > 0), jnp.minimum(share, 1), 0)
        if "low" in arrays:
            share /= 1 + graph.own(squared_excess(arrays, site.h))
        return head_named(task_in(arrays)).blend(value, predictions, share[:, None])

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        if not ({"kernel", "bias", "strength", "scales"} <= arrays.keys() and task_in(arrays)):
            return False
        outputs = jax.ShapeDtypeStruct((1, site.width), "float32")
        predictions = jax.eval_shape(head_named(task_in(arrays)).link, outputs)
        found = jnp.shape(arrays["scales"]), jnp.shape(arrays["bias"])
        return found == ((site.input_widths[-1],), predictions.shape[1:])

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, "strength": 0 * arrays["strength"] + strength}

    def describe(self, arrays: Arrays) -> str:
        strengths = np.unique(arrays["strength"])
        return f"backfill with strength {', '.join(f'{value:g}' for value in strengths)}"


def task_in(arrays: Arrays) -> str:
    """The task that a correction was fitted for, which is the name of one of its scalars."""
    return next((task for task in HEADS if task in arrays), "")


def student(arrays: Arrays, h: Features, graph: Graph) -> jax.Array:
    """Its predictions for the graph's receivers."""
    if "mean" in arrays:
        in_blocks = functools.partial(_by_blocks, functools.partial(_of_dense, arrays))
        predictions = in_each_part(in_blocks, graph.own(dense(h)))
    else:
        predictions = graph.receiver_linear(features.phi(arrays, h), arrays["kernel"])
    return predictions + _bias(arrays, graph, graph.own)


def for_senders(
    arrays: Arrays, h: Features, graph: Graph, is_needed: jax.Array | None = None
) -> jax.Array:
    """Its predictions for the graph's senders, which are the first rows of `h`.

    With a mask `is_needed`, the cost follows the nodes in it, and the other rows hold anything.
    """
    count = graph.degree.shape[0]
    if "mean" not in arrays:
        predictions = linear(features.phi(arrays, h), arrays["kernel"])[:count]
    else:
        over_rows: Callable[..., jax.Array] = _by_blocks if is_needed is None else _where_needed
        rows = [dense(h)[:count], *([] if is_needed is None else [is_needed])]
        of_rows = functools.partial(over_rows, functools.partial(_of_dense, arrays))
        predictions = in_each_part(of_rows, *rows)
    return predictions + _bias(arrays, graph, lambda all: all)


def _with_new_neighbours(
    arrays: Arrays, h: Features, graph: Graph, is_new: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean student of a node, which has k votes, and its new neighbours; and their votes."""
    guesses = jnp.where(is_new[:, None], for_senders(arrays, h, graph, is_new), 0)
    weights = graph.link_weights(loop=lax.stop_gradient(arrays["strength"]), weighted=False)
    votes = graph.propagate(weights, is_new[:, None].astype(jnp.float32))
    return graph.propagate(weights, guesses) / jnp.where(votes > 0, votes, 1), votes[:, 0]


def _bias(arrays: Arrays, graph: Graph, rows: Callable[[jax.Array], jax.Array]) -> jax.Array:
    if "item_bias" not in arrays:
        return arrays["bias"]
    return arrays["bias"] + rows(graph.kinds("backfill"))[:, None] * arrays["item_bias"]


# With few columns the landmarks' weights are large and cancel, which bfloat16 cannot follow.
@jax.default_matmul_precision("high")
def _of_dense(arrays: Arrays, rows: jax.Array) -> jax.Array:
    """The two parts of `phi` are multiplied apart, which saves a copy of both."""
    z, kernel = features.standardised(arrays, rows), arrays["kernel"]
    if (hidden := features.hidden(arrays, z)) is None:
        return linear(z, kernel)
    direct, rest = jnp.split(kernel, [len(kernel) - hidden.shape[1]])
    return linear(hidden, rest) + (linear(z, direct) if len(direct) else 0)


def _by_blocks(function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    count = rows.shape[0]
    if jax.export.is_symbolic_dim(count) or count <= features.BLOCK_ROWS:
        return function(rows)
    return lax.collapse(lax.map(function, features.as_blocks(rows)), 0, 2)[:count]


def _where_needed(
    function: Callable[[jax.Array], jax.Array], rows: jax.Array, is_needed: jax.Array
) -> jax.Array:
    """As `_by_blocks`, at a cost that follows the rows needed. The others hold anything."""
    count = rows.shape[0]
    if jax.export.is_symbolic_dim(count) or count <= features.BLOCK_ROWS:
        return function(rows)
    blocks = features.as_blocks(jnp.flatnonzero(is_needed, size=count))
    zeros = jnp.zeros_like(jax.eval_shape(function, rows[blocks[0]]))

    def block(picked: jax.Array, is_used: jax.Array) -> Any:
        return lax.cond(is_used, lambda: function(rows[picked]), lambda: zeros)

    is_used = jnp.arange(len(blocks)) * blocks.shape[1] < is_needed.sum()
    packed = lax.collapse(lax.map(lambda both: block(*both), (blocks, is_used)), 0, 2)
    return packed[jnp.maximum(jnp.cumsum(is_needed) - 1, 0)]
