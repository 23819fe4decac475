"""Backfill's correction at the model's output, and the forward pass of its student.

    student(x) = phi(x) kernel + bias
    prediction = (1 - w) link(model(graph)) + w student(x)        w = strength / (strength + degree)

`x` is a node's features, and `phi` is the feature map in `feature_map`. `link` is the task's map
from outputs to predictions, such as a softmax. The mixture is converted back: logits stay logits.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.core.kinds import feature_map as features
from jax_filler.core.kinds.length import student_offsets
from jax_filler.core.kinds.ranges import squared_excess
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, linear
from jax_filler.heads import HEADS, head_named
from jax_filler.ops.rows import map_rows
from jax_filler.params import Arrays


class Backfill(Kind):
    """The correction that mixes a student's prediction into the model's, more so at low degrees.

    Its arrays are the student's `kernel` and `bias`, those of `phi`, and the scalar `strength`. The
    task, which decides how outputs are mixed, is stored as the name of one more scalar.

    Regression outputs and embeddings are unbounded, so for them there may also be each feature's
    range, `low` to `high`, outside which the student's weight fades.
    """

    name = "backfill"
    at_output = True
    settings = ("strength", *HEADS)

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, strength = site.graph, lax.stop_gradient(arrays["strength"])
        if site.unread is None:
            predictions, votes = student(arrays, site.h, graph), strength
        else:
            predictions, votes = _with_new_neighbours(arrays, site.h, graph, site.unread)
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
    """Returns the task that a correction was fitted for, which is the name of one of its scalars.

    The result is empty if there is no such scalar.
    """
    return next((task for task in HEADS if task in arrays), "")


def student(arrays: Arrays, h: Features, graph: Graph) -> jax.Array:
    """Returns the student's predictions for the graph's receivers, `[receivers, outputs]`."""
    if "mean" in arrays:
        in_blocks = functools.partial(_by_blocks, functools.partial(_of_dense, arrays))
        predictions = map_rows(in_blocks, graph.own(dense(h)))
    else:
        predictions = graph.receiver_linear(features.phi(arrays, h), arrays["kernel"])
    return predictions + arrays["bias"] + graph.own(student_offsets(arrays, graph))


def for_senders(
    arrays: Arrays, h: Features, graph: Graph, is_needed: jax.Array | None = None
) -> jax.Array:
    """Returns the student's predictions for the graph's senders, which are the first rows of `h`.

    With a mask `is_needed [senders]`, the work on dense features grows only with the number of
    nodes in the mask. The other rows of the result are then arbitrary.
    """
    count = graph.degree.shape[0]
    if "mean" not in arrays:
        predictions = linear(features.phi(arrays, h), arrays["kernel"])[:count]
    else:
        over_rows: Callable[..., jax.Array] = _by_blocks if is_needed is None else _where_needed
        rows = [dense(h)[:count], *([] if is_needed is None else [is_needed])]
        of_rows = functools.partial(over_rows, functools.partial(_of_dense, arrays))
        predictions = map_rows(of_rows, *rows)
    return predictions + arrays["bias"] + student_offsets(arrays, graph)


def _with_new_neighbours(
    arrays: Arrays, h: Features, graph: Graph, is_new: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Averages the student's predictions over each node and its neighbours, among the new nodes.

    The model has not read the nodes in `is_new`, so their students stand in for them. A new node's
    own prediction has the weight `strength`, and each new neighbour's has the weight 1. The results
    are the weighted means `[receivers, outputs]` and the sums of the weights `[receivers]`.
    """
    guesses = jnp.where(is_new[:, None], for_senders(arrays, h, graph, is_new), 0)
    weights = graph.link_weights(loop=lax.stop_gradient(arrays["strength"]), weighted=False)
    votes = graph.propagate(weights, is_new[:, None].astype(jnp.float32))
    return graph.propagate(weights, guesses) / jnp.where(votes > 0, votes, 1), votes[:, 0]


# With few columns the landmarks' weights are large and cancel, which bfloat16 cannot follow.
@jax.default_matmul_precision("high")
def _of_dense(arrays: Arrays, rows: jax.Array) -> jax.Array:
    """Returns the student's predictions for dense `rows`, without the bias.

    The direct and the nonlinear columns of `phi` are multiplied separately, which saves the copy
    that concatenating them would make.
    """
    z, kernel = features.standardised(arrays, rows), arrays["kernel"]
    if (hidden := features.hidden(arrays, z)) is None:
        return linear(z, kernel)
    direct, rest = jnp.split(kernel, [len(kernel) - hidden.shape[1]])
    return linear(hidden, rest) + (linear(z, direct) if len(direct) else 0)


def _by_blocks(function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """Applies a row-wise `function` to one block of rows at a time, to bound its memory."""
    count = rows.shape[0]
    if jax.export.is_symbolic_dim(count) or count <= features.BLOCK_ROWS:
        return function(rows)
    blocks = -(-count // features.BLOCK_ROWS)
    size = -(-count // blocks)

    def fill(number: jax.Array, results: jax.Array) -> jax.Array:
        # JAX moves the last block back to fit, so the rows need no padded copy.
        block = function(lax.dynamic_slice_in_dim(rows, number * size, size))
        return lax.dynamic_update_slice_in_dim(results, block, number * size, 0)

    whole = jax.eval_shape(function, rows)
    return lax.fori_loop(0, blocks, fill, jnp.zeros_like(rows, whole.dtype, whole.shape))


def _where_needed(
    function: Callable[[jax.Array], jax.Array], rows: jax.Array, is_needed: jax.Array
) -> jax.Array:
    """Applies a row-wise `function` to the rows in `is_needed`. The others' results are arbitrary.

    The needed rows are packed into the first blocks, and the remaining blocks are skipped.
    """
    count = rows.shape[0]
    if jax.export.is_symbolic_dim(count) or count <= features.BLOCK_ROWS:
        return function(rows)
    blocks = features.as_blocks(jnp.flatnonzero(is_needed, size=count))
    zeros = jnp.zeros_like(jax.eval_shape(function, rows[blocks[0]]))

    def block(picked: jax.Array, is_used: jax.Array) -> jax.Array:
        return lax.cond(is_used, lambda: function(rows[picked]), lambda: zeros)

    is_used = jnp.arange(len(blocks)) * blocks.shape[1] < is_needed.sum()
    packed = lax.collapse(lax.map(lambda both: block(*both), (blocks, is_used)), 0, 2)
    return packed[jnp.maximum(jnp.cumsum(is_needed) - 1, 0)]
