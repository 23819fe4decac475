"""Presents a `Graph` to a user's model as a `GraphsTuple` that is padded in jraph's way.

A `Graph` drops edges by masking them, but a user's model knows of no mask. So the real graphs are
followed by one more, with a single spare node, and each dropped edge becomes a self loop of that
node. No shape changes when edges are dropped.

The spare node copies a real node's features and always has a loop, so that a computation that is
finite on the real nodes is finite on it too. A NaN in its row would reach the weights' gradients.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import jraph
from jax import lax
from jax.typing import ArrayLike

from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense
from jax_filler.graph.padding import last_graph, last_graphs_nodes, with_edges_in_padding
from jax_filler.ops import SparseMatrix


def with_spare_row(rows: ArrayLike) -> jax.Array:
    """Appends a copy of the first row, or zeros if there is none. No gradient flows through it."""
    rows = jnp.asarray(rows)
    spare = rows[:1] if rows.shape[0] else jnp.zeros((1, *rows.shape[1:]), rows.dtype)
    return jnp.concatenate([rows, lax.stop_gradient(spare)])


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedFeatures:
    """The node features with the spare node's row, which is appended only when it is needed.

    A product with a kernel pads its result instead, so the features are not copied and stay sparse.
    """

    features: Features

    def todense(self) -> jax.Array:
        return with_spare_row(dense(self.features))

    def times(self, kernel: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
        """Returns the padded features times `kernel`, of shape `[nodes + 1, width]`."""
        if isinstance(self.features, SparseMatrix):
            return with_spare_row(self.features @ kernel)
        return with_spare_row(jnp.matmul(self.features, kernel, precision=precision))


@functools.partial(jax.jit, inline=True)
def padded_tuple(graph: Graph) -> jraph.GraphsTuple:
    """Returns the padded `GraphsTuple` with `nodes=None`, for the caller to fill in.

    The edges that are present come first, in their original order. Self loops that the user's graph
    had always count as present. The dropped edges and one more follow, as loops of the spare node.
    """
    origin = graph.whole
    senders, receivers = graph.index.cols[origin.slots], graph.index.rows[origin.slots]
    present = jnp.append(graph.links[origin.slots] | (senders == receivers), False)
    n_node = jnp.append(origin.n_node, 1)
    if len(origin.n_node) > 1:
        # If the batch has a padding graph already, the spare node joins it and the new graph stays
        # empty. A model that calls `jraph.get_node_padding_mask` then finds all of the padding.
        is_last = last_graphs_nodes(origin.n_node, graph.num_nodes)
        joins = (~(graph.node_mask & is_last).any()).astype(n_node.dtype)
        n_node = n_node.at[last_graph(origin.n_node)].add(joins).at[-1].add(-joins)
    extended = jraph.GraphsTuple(
        nodes=None,
        edges=jax.tree.map(with_spare_row, origin.edges),
        senders=with_spare_row(senders),
        receivers=with_spare_row(receivers),
        globals=jax.tree.map(lambda values: _pad_globals(values, origin.n_node), origin.globals),
        n_node=n_node,
        n_edge=jnp.append(origin.n_edge, 1),
    )
    return with_edges_in_padding(extended, present, graph.num_nodes)


def _pad_globals(values: jax.Array, n_node: jax.Array) -> jax.Array:
    """Adds a row for the padding graph, if `values` has a row for each graph."""
    return with_spare_row(values) if jnp.shape(values)[:1] == n_node.shape else values
