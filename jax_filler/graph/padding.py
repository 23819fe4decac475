"""Recognising the padding of `jraph.pad_with_graphs`, and moving dropped edges into it.

jraph gives a batch a fixed shape by appending one *padding graph*, which holds all spare nodes and
edges, and then graphs without any node. The spare features are zero, and every spare edge is a self
loop of the first spare node. All functions here run in NumPy or under a trace.
"""

import jax
import jax.numpy as jnp
import jraph
import numpy as np

from jax_filler.ops.host import array_module

Array = jax.Array | np.ndarray


def last_graph(n_node: Array) -> Array:
    """Returns the position of the last graph that has nodes, which is where jraph pads."""
    xp = array_module(n_node)
    return xp.max(xp.where(n_node > 0, xp.arange(len(n_node)), 0))


def last_graphs_nodes(n_node: Array, num_nodes: int) -> Array:
    """Returns the mask `[nodes]` of the nodes of `last_graph`."""
    xp = array_module(n_node)
    n_node = xp.asarray(n_node)
    return xp.arange(num_nodes) >= num_nodes - n_node[last_graph(n_node)]


def could_be_padded(graph: jraph.GraphsTuple, num_nodes: int) -> Array:
    """Whether the last graph follows another and has no edge but self loops, as padding does."""
    xp = array_module(graph.n_node, graph.senders, graph.receivers)
    senders, receivers = xp.asarray(graph.senders, np.int32), xp.asarray(graph.receivers, np.int32)
    is_last = xp.asarray(last_graphs_nodes(graph.n_node, num_nodes))
    is_linked = (senders != receivers) & (is_last[senders] | is_last[receivers])
    return ~is_last.all() & ~is_linked.any()


def padding_nodes(graph: jraph.GraphsTuple, is_blank: Array) -> Array:
    """Returns the mask `[nodes]` of jraph's padding, which is all false for an unpadded batch.

    `is_blank [nodes]` is true where all features are zero. The last graph is padding if it has no
    edge but self loops, and one more sign that real data does not have: blank nodes only, a
    repeated loop at its first node, or an empty graph after it. The last two signs remain if the
    features were transformed after padding.
    """
    xp = array_module(graph.n_node, graph.senders, graph.receivers, is_blank)
    is_last = xp.asarray(last_graphs_nodes(graph.n_node, len(is_blank)))
    loops = (xp.asarray(graph.senders) == is_last.argmax()).sum()
    has_sign = (is_blank | ~is_last).all() | (loops > 1) | (xp.asarray(graph.n_node)[-1] == 0)
    return is_last & has_sign & could_be_padded(graph, len(is_blank))


def with_edges_in_padding(
    graph: jraph.GraphsTuple, present: jax.Array, spare_node: jax.Array | int
) -> jraph.GraphsTuple:
    """Moves each edge that is not `present [edges]` into the padding graph. No shape changes.

    The present edges come first, in their order. The others follow as self loops of `spare_node`,
    and keep their features, on which the model is known to be finite.
    """
    # Counting moves the present edges to the front in order. XLA's sort takes many times longer.
    before = jnp.append(0, jnp.cumsum(present, dtype=jnp.int32))
    given, count = jnp.arange(present.size, dtype=jnp.int32), before[-1]
    positions = jnp.where(present, before[:-1], count + given - before[:-1])
    order = jnp.zeros_like(given).at[positions].set(given, unique_indices=True)

    def moved(ids: Array) -> jax.Array:
        ids = jnp.asarray(ids)
        return jnp.where(given < count, ids[order], spare_node).astype(ids.dtype)

    n_edge = jnp.diff(before[jnp.cumsum(graph.n_edge)], prepend=0)
    return graph._replace(
        edges=jax.tree.map(lambda values: jnp.asarray(values)[order], graph.edges),
        senders=moved(graph.senders),
        receivers=moved(graph.receivers),
        n_edge=n_edge.at[last_graph(graph.n_node)].add(present.size - count),
    )
