"""The prepared graph that layers compute on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike, DTypeLike

from jax_filler.errors import InputError
from jax_filler.graph.changes import graph_change
from jax_filler.graph.features import Features, are_exact_integers, dense, keep_rows, linear
from jax_filler.graph.marks import LaterNodes, NodeMarks, late_rows
from jax_filler.graph.pairs import are_among, checked_pairs
from jax_filler.ops import SparseIndex, SparseMatrix, row_sum, spmm
from jax_filler.ops.host import array_module

RowMap = Callable[[Features, jax.Array], jax.Array]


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
    in-degrees. The index has a slot for each given edge, and one more for each node's loop.
    Dropping an edge clears its slot in `links`, so no shape changes.

    Layers also run on *blocks*, the bipartite parts of a graph that sampling and `in_blocks` make.
    Those written with `own` work on both.

    Attributes:
        nodes: `[senders, features]`, dense or sparse.
        index: the pattern of the adjacency matrix, `[receivers, senders]`.
        links: `[slots]`, true for each present edge between two different nodes.
        degree: `[senders]`, the number of links into each node.
        mean_degree: of the graph that each node belongs to; a scalar if there is only one.
        node_mask: `[receivers]`, false for padding and hidden nodes.
        numbers: `[senders]`, each node's row in a table of stored outputs; -1 if it counts as new.
        is_item: `[senders]`, where every edge joins a user and an item: true for the items.
        weights: `[slots]`, each edge's weight, if `prepare` was asked to use them.
        times: `[senders]`, the rank of each node's time of arrival, if the graph has times.
        link_times: `[slots]`, if some edges came after both their nodes: for those the rank of the
            last node's time that had been reached by then, and -1 for all others.

    Example:
        >>> hidden = np.arange(graph.num_nodes) < 100
        >>> int(np.max(graph.without_nodes(hidden).degree[:100]))
        0
    """

    nodes: Features
    index: SparseIndex
    links: jax.Array
    loops: jax.Array  # [slots]: the loop that each node gets. Given self loops are in neither mask
    degree: jax.Array
    mean_degree: jax.Array
    node_mask: jax.Array
    numbers: jax.Array
    is_item: jax.Array | None = None
    origin: Origin | None = None
    weights: jax.Array | None = None
    weight_sum: jax.Array | None = None  # [senders]: of the weights of the links into each node
    loop_weights: jax.Array | None = None  # [senders]: that of each node's given self loop, or 1
    times: jax.Array | None = None
    link_times: jax.Array | None = None
    # Whether `graph.edges` could be weights, and the caller did not say.
    may_have_weights: bool = dataclasses.field(default=False, metadata={"static": True})
    # That of the features as they were given, if they were integers or booleans.
    feature_type: str | None = dataclasses.field(default=None, metadata={"static": True})
    # Whether they were given as a SciPy matrix, and so may be too many to write out.
    came_sparse: bool = dataclasses.field(default=False, metadata={"static": True})

    # Only a `Block` has places in another graph.
    receiver_rows = link_scale = sender_ids = slot_ids = None

    @property
    def num_nodes(self) -> int:
        """The number of receivers, padding included."""
        return self.index.shape[0]

    @property
    def backend(self) -> str:
        """The name of the back end that `prepare` chose."""
        return self.index.backend

    @property
    def whole(self) -> Origin:
        """`origin`, for operations that make no sense on a block."""
        if self.origin is None:
            raise TypeError("This needs a whole graph, but got a block of one.")
        return self.origin

    def kinds(self, purpose: str) -> jax.Array:
        """`is_item`, for what was fitted on users and items."""
        if self.is_item is None:
            raise InputError(
                f"This model's {purpose} was fitted on users and items, but the graph does not say "
                "which nodes are which. Pass `is_item` to `prepare`."
            )
        return self.is_item

    def for_layers(self, count: int) -> Sequence["Graph"]:
        """What each layer of a stack computes on. A sample has another block for each."""
        return [self] * count

    @property
    def parts(self) -> "Graph":
        """What compiled code computes on. Only a partitioned graph gives another than itself."""
        return self

    def with_parts(self, parts: "Graph") -> "Graph":
        """The graph whose `parts` these are."""
        return parts

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        """On the host: where these nodes lie among those of `parts`."""
        return nodes

    def collect(self, rows: jax.Array) -> jax.Array:
        """An array over the nodes of `parts`, as one over this graph's."""
        return rows

    def distribute(self, rows: jax.Array | np.ndarray) -> jax.Array:
        """An array over this graph's nodes, as one over those of `parts`."""
        return rows  # type: ignore[return-value]

    def node_ids(self) -> jax.Array:
        """`[senders]`: their numbers in the whole graph, by which all draws go."""
        return jnp.arange(self.index.shape[1]) if self.sender_ids is None else self.sender_ids

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """`[slots]` each: the `node_ids` of the sender and of the receiver."""
        if (ids := self.sender_ids) is None:
            return self.index.cols, self.index.rows
        return self.index.at_cols(ids), self.index.at_rows(self.own(ids))

    def own(self, values: jax.Array) -> jax.Array:
        """The receivers' rows of an array over the senders."""
        return values[: self.num_nodes]

    def receiver_linear(
        self, h: Features, kernel: jax.Array, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """The receivers' rows of `h @ kernel`."""
        if isinstance(h, SparseMatrix):
            return self.own(linear(h, kernel, dtype))
        return linear(self.own(h), kernel, dtype)

    def link_weights(self, *, loop: ArrayLike = 0.0, weighted: bool = True) -> jax.Array:
        """`[slots]`: the adjacency matrix `A + loop I`, or a sampled block's estimate of it."""
        values = self._link_values(weighted)
        weights = jnp.where(self.links, values, 0.0) + jnp.where(self.loops, loop, 0.0)
        return weights.astype(jnp.float32)

    def given_loops(self) -> jax.Array:
        """`[slots]`: the weights of the self loops among the caller's edges, and 0 elsewhere."""
        receivers = self.index.at_rows(self.own(jnp.arange(self.index.shape[1])))
        is_given = (receivers == self.index.cols) & ~self.loops & ~self.links
        return jnp.where(is_given, 1.0 if self.weights is None else self.weights, 0.0)

    def _link_values(self, weighted: bool) -> Any:
        return self.weights if weighted and self.weights is not None else 1.0

    def weighted_degree(self) -> jax.Array:
        """`[senders]`: the sum of the weights into each node. Without weights, the degree."""
        return self.degree if self.weight_sum is None else self.weight_sum

    def propagate(self, weights: jax.Array, values: jax.Array) -> jax.Array:
        """For each receiver, the sum over its slots of the weight times the sender's values."""
        return spmm(self.index, weights, values)

    def propagate_mapped(
        self, weights: jax.Array, values: jax.Array, h: Features, mapping: RowMap, kernel: jax.Array
    ) -> jax.Array:
        """`propagate`, where `values` is `mapping(h, kernel)`, so that either may travel."""
        return self.propagate(weights, values)

    @graph_change
    def with_links(self, links: jax.Array | np.ndarray) -> Self:
        """The graph with only these links, and its degrees counted anew."""
        degree = row_totals(self.index, links)
        return dataclasses.replace(
            self,
            links=links,  # type: ignore[arg-type]
            degree=degree,
            mean_degree=self._mean_of(degree),
            weight_sum=None
            if self.weights is None
            else row_totals(self.index, links * self.weights),
        )

    def _mean_of(self, degree: jax.Array) -> jax.Array:
        return mean_degree(degree, self.node_mask, self.whole)

    def without_links(self, pairs: ArrayLike) -> Self:
        """The graph without the edges between `pairs [count, 2]`, both ways. Not for `jit`."""
        pairs = checked_pairs("pairs", pairs, self.num_nodes)
        gone = are_among(np.asarray(self.index.rows), np.asarray(self.index.cols), pairs)
        return self.with_links(np.asarray(self.links) & ~gone)

    @graph_change
    def without_edges(self) -> Self:
        """The graph with every node isolated."""
        counts = {n: getattr(self, n) for n in ("links", "degree", "mean_degree", "weight_sum")}
        zeros_like = array_module(self.links).zeros_like
        return dataclasses.replace(self, **jax.tree.map(zeros_like, counts))

    @graph_change
    def without_nodes(self, hidden: jax.Array | np.ndarray) -> Self:
        """The graph in which the `hidden` nodes are padding: no features, edges or weight."""
        kept = self.node_mask & ~hidden
        graph = dataclasses.replace(self, nodes=keep_rows(self.nodes, kept), node_mask=kept)
        is_cut = self.index.at_rows(hidden) | self.index.at_cols(hidden)  # type: ignore[arg-type]
        return graph.with_links(self.links & ~is_cut)

    @graph_change
    def as_new(self, nodes: jax.Array | np.ndarray) -> Self:
        """The graph in which no table of stored outputs knows the nodes of this mask."""
        return dataclasses.replace(self, numbers=array_module(nodes).where(nodes, -1, self.numbers))

    def features_of(self, nodes: np.ndarray) -> np.ndarray | scipy.sparse.csr_array:
        """On the host: the rows of these nodes."""
        h: Any = jax.device_get(self.nodes)
        if isinstance(h, SparseMatrix):
            h = scipy.sparse.csr_array((h.values, h.index.cols, h.index.indptr), h.shape)
        return h[nodes]

    def given_edges(self) -> np.ndarray:
        """`[edges]`, on the host: which of the caller's edges are present. Its self loops are."""
        links, rows, cols = map(np.asarray, (self.links, self.index.rows, self.index.cols))
        return (links | (rows == cols))[np.asarray(self.whole.slots)]

    def to_graphs_tuple(self) -> jraph.GraphsTuple:
        """A plain tuple of the edges that are present, in their given order. Not for `jit`."""
        origin, present = jax.device_get(self.whole), self.given_edges()
        owner = np.repeat(np.arange(len(origin.n_edge)), origin.n_edge)
        nodes: Any = jax.device_get(self.nodes)
        if self.came_sparse and isinstance(nodes, SparseMatrix):
            entries = nodes.values, nodes.index.cols, nodes.index.indptr
            nodes = scipy.sparse.csr_array(entries, nodes.shape)
        nodes = dense(nodes)
        if self.feature_type and are_exact_integers(nodes):
            nodes = nodes.astype(self.feature_type)
        late = late_rows(self.index.cols, self.index.rows, self.link_times)
        later = NodeMarks.among(origin.globals).later
        marks = NodeMarks.of(self.numbers, self.is_item, self.times, late, later)
        return jraph.GraphsTuple(
            nodes=nodes,
            edges=jax.tree.map(lambda values: values[present], origin.edges),
            senders=np.asarray(self.index.cols)[origin.slots[present]],
            receivers=np.asarray(self.index.rows)[origin.slots[present]],
            globals=marks if origin.globals is later else origin.globals,
            n_node=origin.n_node,
            n_edge=np.bincount(owner[present], minlength=len(origin.n_edge)).astype(np.int32),
        )


def row_totals(index: SparseIndex, values: Any) -> Any:
    """`[nodes]` in float32: the sum over each row of a whole graph, in NumPy for NumPy's values."""
    if array_module(values) is jnp:
        return row_sum(index, values.astype(jnp.float32))
    # Every row has its loop's slot, so none is empty, as `reduceat` requires.
    dtype = np.int32 if values.dtype == bool else np.float64
    return np.add.reduceat(values, np.asarray(index.indptr)[:-1], dtype=dtype).astype(np.float32)


def mean_degree(degree: Any, node_mask: Any, origin: Origin) -> Any:
    """Links per node in each node's graph; a scalar where there is one graph.

    A test period is left out, or each node would know of those that came after it.
    """
    xp, n_node, count = array_module(degree), origin.n_node, len(origin.n_node)
    if isinstance(origin.globals, LaterNodes):
        node_mask = node_mask & ~origin.globals.mask(len(degree))
        degree = degree * node_mask
    if count == 1:
        return xp.asarray(degree.sum() / xp.maximum(node_mask.sum(dtype=np.float32), 1))
    owner: Any
    links: Any
    nodes: Any
    if xp is np:
        owner = np.repeat(np.arange(count), n_node)
        links, nodes = (np.float32(np.bincount(owner, v, count)) for v in (degree, node_mask))
    else:
        owner = jnp.repeat(jnp.arange(count), n_node, total_repeat_length=degree.size)
        links, nodes = (
            jax.ops.segment_sum(values, owner, count, indices_are_sorted=True)
            for values in (degree, node_mask.astype(jnp.float32))
        )
    return (links / xp.maximum(nodes, 1))[owner]


GraphLike: TypeAlias = Graph | jraph.GraphsTuple
