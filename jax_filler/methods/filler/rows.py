"""Chooses the sample of nodes on which a FILLER fit is measured for its report."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_filler.graph import Graph
from jax_filler.graph.partitioning.parts import Parts
from jax_filler.ops.rows import map_rows

# The measures serve only the report. Over all rows of a large graph they cost as much as the fit.
_MOST_ROWS = 1 << 14


def evenly_spaced(graph: Graph) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Picks at most `_MOST_ROWS` evenly spaced nodes to measure.

    It returns a mask over the picked rows, which is false for padding and hidden nodes, and a
    function that takes those rows from any `[nodes, ...]` array. On a partitioned graph, each
    device picks from its own part.
    """
    if not isinstance(graph, Parts):
        stride = -(-graph.num_nodes // _MOST_ROWS)
        return graph.node_mask[::stride], lambda rows: rows[::stride]

    def listed(mask: jax.Array) -> jax.Array:
        return jnp.flatnonzero(mask, size=min(len(mask), _MOST_ROWS), fill_value=-1)

    stride = -(-graph.whole_size[0] // _MOST_ROWS)
    places = map_rows(listed, graph.node_mask & (graph.sender_ids % stride == 0))
    return places >= 0, lambda rows: map_rows(lambda own, picked: own[picked], rows, places)


def once_measured(z: jax.Array, graph: Graph, *measured: jax.Array) -> jax.Array:
    """Returns `z`, made to depend on the picked rows of `measured` if the graph is partitioned.

    XLA must then take those rows first, and can free the full arrays. On a CPU it would otherwise
    take them last, and until then hold every array that the layer's output is computed from. The
    dependence is real: a NaN in those rows makes all of `z` NaN.
    """
    if not isinstance(graph, Parts):
        return z
    taken = map(evenly_spaced(graph)[1], measured)
    return jnp.where(jnp.array([jnp.isnan(rows).any() for rows in taken]).any(), jnp.nan, z)
