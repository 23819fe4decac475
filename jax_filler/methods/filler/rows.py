"""The rows on which a fit is measured."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_filler.graph import Graph
from jax_filler.graph.parts import Parts
from jax_filler.ops.parts import in_each_part

# The measures are only reported, and over all rows of a large graph cost as much as the fit.
_MOST_ROWS = 1 << 14


def evenly_spaced(graph: Graph) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """The mask of the rows that are measured, and the function that takes those rows."""
    if not isinstance(graph, Parts):
        stride = -(-graph.num_nodes // _MOST_ROWS)
        return graph.node_mask[::stride], lambda rows: rows[::stride]

    def listed(mask: jax.Array) -> jax.Array:
        return jnp.flatnonzero(mask, size=min(len(mask), _MOST_ROWS), fill_value=-1)

    stride = -(-graph.whole_size[0] // _MOST_ROWS)
    places = in_each_part(listed, graph.node_mask & (graph.sender_ids % stride == 0))
    return places >= 0, lambda rows: in_each_part(operator.getitem, rows, places)


def once_measured(z: jax.Array, graph: Graph, *measured: jax.Array) -> jax.Array:
    """`z`, on a partition known only once those rows of the others are taken. A NaN there spreads.

    XLA on a CPU would take them last, and till then hold all that the layer's output is made of.
    """
    if not isinstance(graph, Parts):
        return z
    taken = map(evenly_spaced(graph)[1], measured)
    return jnp.where(jnp.array([jnp.isnan(rows).any() for rows in taken]).any(), jnp.nan, z)
