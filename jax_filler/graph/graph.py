"""The prepared graph that layers compute on."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_filler.graph.features import Features, are_exact_integers, dense, keep_rows, linear
from jax_filler.graph.pairs import are_among, checked_pairs
from jax_filler.ops import SparseIndex, SparseMatrix, row_sum, spmm


class Origin(NamedTuple):
    """What it takes to give the caller's `GraphsTuple` back."""

    slots: jax.Array  # [edges]: where in the index each of the caller's edges went
    edges: Any
    globals: Any
    n_node: jax.Array
    n_edge: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Graph:
    """A graph as `jax_filler.prepare` returns it: a pytree, accepted wherever a tuple is.

    Messages flow from senders (the index's columns) to receivers (its rows), and degrees are
    in-degrees. The index has a slot for each given edge, and one more for each node's own loop.
    Dropping an edge clears its slot in `links`, so no shape changes.

    Layers also run on *blocks*, the bipartite parts of a graph that sampling and `in_blocks` make.
    Those written with `own` work on both.

    Attributes:
        nodes: `[senders, features]`, dense or sparse.
        index: the pattern of the adjacency matrix, `[receivers, senders]`.
        links: `[slots]`, true for each present edge between two different nodes.
        loops: `[slots]`, true for each node's own loop. Given self loops are in neither mask.
        degree: `[senders]`, the number of links into each node.
        mean_degree: of the graph that each node belongs to; a scalar if there is only one.
        node_mask: `[receivers]`, false for padding and hidden nodes.
        origin: the caller's edge order and data.
        weights: `[slots]`, each edge's weight, if `prepare` was asked to use them.
        strength: `[senders]`, with weights, their sum over the links into each node.
        feature_type: that of the features as they were given, if they were integers or booleans.
    """

    nodes: Features
    index: SparseIndex
    links: jax.Array
    loops: jax.Array
    degree: jax.Array
    mean_degree: jax.Array
    node_mask: jax.Array
    origin: Origin | None = None
    _: dataclasses.KW_ONLY
    weights: jax.Array | None = None
    strength: jax.Array | None = None
    feature_type: str | None = dataclasses.field(default=None, metadata={"static": True})

    # A whole graph has none of a block's places in another.
    targets = link_scale = sender_ids = slot_ids = None

    def __new__(cls, *fields: Any, **named: Any) -> Any:
        """A block's fields make a block."""
        from jax_filler.graph.block import OWN_FIELDS, Block

        is_block = cls is Graph and (len(fields) > 8 or not OWN_FIELDS.isdisjoint(named))
        return super().__new__(Block if is_block else cls)

    @property
    def num_nodes(self) -> int:
        """The number of receivers, padding included."""
        return self.index.shape[0]

    @property
    def whole(self) -> Origin:
        """`origin`, for operations that make no sense on a block."""
        if self.origin is None:
            raise TypeError("This needs a whole graph, but got a block of one.")
        return self.origin

    def for_layers(self, count: int) -> Sequence["Graph"]:
        """What each layer of a stack computes on. A sample has another block for each."""
        return [self] * count

    def own(self, values: jax.Array) -> jax.Array:
        """The receivers' rows of an array over the senders."""
        return values[: self.num_nodes]

    def own_linear(
        self, h: Features, kernel: jax.Array, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """The receivers' rows of `h @ kernel`."""
        if isinstance(h, SparseMatrix):
            return self.own(linear(h, kernel, dtype))
        return linear(self.own(h), kernel, dtype)

    def link_weights(self, *, loop: float = 0.0, weighted: bool = True) -> jax.Array:
        """`[slots]`: the adjacency matrix `A + loop I`, or a sampled block's estimate of it."""
        values = self._link_values(weighted)
        weights = jnp.where(self.links, values, 0.0) + jnp.where(self.loops, loop, 0.0)
        return weights.astype(jnp.float32)

    def given_loops(self) -> jax.Array:
        """`[slots]`: the weights of the self loops among the caller's edges, and 0 elsewhere."""
        receivers = self.own(jnp.arange(self.index.shape[1]))[self.index.rows]
        is_given = (receivers == self.index.cols) & ~self.loops & ~self.links
        return jnp.where(is_given, 1.0 if self.weights is None else self.weights, 0.0)

    def _link_values(self, weighted: bool) -> Any:
        return self.weights if weighted and self.weights is not None else 1.0

    def weighted_degree(self) -> jax.Array:
        """`[senders]`: the sum of the weights into each node. Without weights, the degree."""
        return self.degree if self.strength is None else self.strength

    def propagate(self, weights: jax.Array, values: jax.Array) -> jax.Array:
        """For each receiver, the sum over its slots of the weight times the sender's values."""
        return spmm(self.index, weights, values)

    def with_links(self, links: jax.Array) -> Self:
        """The graph with only these links, and its degrees counted anew."""
        degree = row_sum(self.index, links.astype(jnp.float32))
        mean = mean_degree(degree, self.node_mask, self.whole.n_node)
        strength = None if self.weights is None else row_sum(self.index, links * self.weights)
        return dataclasses.replace(
            self, links=links, degree=degree, mean_degree=mean, strength=strength
        )

    def link_fields(self) -> dict[str, Any]:
        """All that `with_links` changes: what to return from `jit`, which would copy the rest."""
        return {
            name: getattr(self, name) for name in ("links", "degree", "mean_degree", "strength")
        }

    def without_links(self, pairs: ArrayLike) -> Self:
        """The graph without the edges between `pairs [count, 2]`, both ways. Not for `jit`."""
        pairs = checked_pairs("pairs", pairs, self.num_nodes)
        gone = are_among(np.asarray(self.index.rows), np.asarray(self.index.cols), pairs)
        return self.with_links(self.links & ~gone)

    def without_edges(self) -> Self:
        """The graph with every node isolated."""
        return dataclasses.replace(self, **jax.tree.map(jnp.zeros_like, self.link_fields()))

    def without_nodes(self, hidden: jax.Array | np.ndarray) -> Self:
        """The graph in which the `hidden` nodes are padding: no features, edges or weight."""
        kept = self.node_mask & ~hidden
        graph = dataclasses.replace(self, nodes=keep_rows(self.nodes, kept), node_mask=kept)
        shown = ~jnp.asarray(hidden)
        return graph.with_links(self.links & shown[self.index.rows] & shown[self.index.cols])

    def to_graphs_tuple(self) -> jraph.GraphsTuple:
        """A plain tuple of the edges that are present, in their given order. Not for `jit`."""
        origin = self.whole
        slots = np.asarray(origin.slots)
        senders, receivers = np.asarray(self.index.cols)[slots], np.asarray(self.index.rows)[slots]
        present = np.asarray(self.links)[slots] | (senders == receivers)
        owner = np.repeat(np.arange(len(origin.n_edge)), np.asarray(origin.n_edge))
        nodes = dense(self.nodes)
        if self.feature_type and are_exact_integers(nodes):
            nodes = nodes.astype(self.feature_type)
        return jraph.GraphsTuple(
            nodes=nodes,
            edges=jax.tree.map(lambda values: values[present], origin.edges),
            senders=senders[present],
            receivers=receivers[present],
            globals=origin.globals,
            n_node=np.asarray(origin.n_node),
            n_edge=np.bincount(owner[present], minlength=len(origin.n_edge)).astype(np.int32),
        )


@jax.jit
def mean_degree(degree: jax.Array, node_mask: jax.Array, n_node: jax.Array) -> jax.Array:
    """Links per node in each node's own graph; a scalar where there is one graph."""
    if len(n_node) == 1:
        return degree.sum() / jnp.maximum(node_mask.sum(dtype=jnp.float32), 1)
    owner = jnp.repeat(jnp.arange(len(n_node)), n_node, total_repeat_length=degree.size)
    links, nodes = (
        jax.ops.segment_sum(values, owner, len(n_node), indices_are_sorted=True)
        for values in (degree, node_mask.astype(jnp.float32))
    )
    return (links / jnp.maximum(nodes, 1))[owner]


GraphLike: TypeAlias = Graph | jraph.GraphsTuple
