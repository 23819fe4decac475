"""`Graph`, the prepared graph that layers compute on, and the words used for its parts.

The adjacency matrix is stored as a sparse index whose shape never changes. A *slot* is one entry of
that index. A *link* is a slot that holds a present edge between two different nodes, and a *loop*
is the slot of the self loop that every node gets. `preparation.py` builds a `Graph`. Its subclasses
are `Block`, and those in `partitioning`, for graphs that are divided among devices.
"""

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
from jax_filler.ops import SparseIndex, SparseMatrix, describe_backend, row_sum, spmm
from jax_filler.ops.host import array_module

RowMap = Callable[[Features, jax.Array], jax.Array]


class Origin(NamedTuple):
    """The parts of the caller's `GraphsTuple` that are needed to rebuild it from a `Graph`.

    `edges`, `n_node` and `n_edge` are the tuple's. So is `globals`, except that of a `NodeMarks`
    only the test period is kept there.
    """

    slots: jax.Array  # [edges]: where in the index each of the caller's edges went
    edges: object
    globals: object
    n_node: jax.Array
    n_edge: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Graph:
    """A graph as `jax_filler.prepare` returns it: a pytree, accepted wherever a `GraphsTuple` is.

    Messages flow from senders (the index's columns) to receivers (its rows), and degrees are
    in-degrees. The index has an entry, called a *slot*, for each given edge, and one more for each
    node's self loop. A *link* is a present edge between two different nodes. Dropping an edge
    clears its slot in `links`, so no shape changes.

    Layers also run on *blocks*, the bipartite subgraphs that sampling and `in_blocks` make. In a
    whole graph every node is both a sender and a receiver, but in a block only some of the senders
    are receivers. A layer works on both if it selects the receivers' rows with `own`.

    Attributes:
        nodes: `[senders, features]`, the node features, dense or sparse.
        index: the sparsity pattern of the adjacency matrix, `[receivers, senders]`.
        links: `[slots]`, true for each present edge between two different nodes.
        degree: `[senders]`, the number of links into each node.
        mean_degree: `[senders]`, the mean degree of the graph that each node belongs to. It is a
            scalar unless several graphs are batched.
        node_mask: `[receivers]`, false for padding and hidden nodes.
        numbers: `[senders]`, each node's row in a table of stored outputs, or -1 for a new node.
        is_item: `[senders]`, true for the items, in a graph whose edges all join a user and an
            item.
        weights: `[slots]`, each edge's weight, if `prepare` was asked to use them.
        times: `[senders]`, the rank of each node's time of arrival, if the graph has times.
        link_times: `[slots]`, present only if some edges came later than both their nodes. For such
            an edge it holds the rank of the latest node time up to the edge's own, and otherwise
            -1.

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
    weight_sum: jax.Array | None = None  # [senders]: the sum of incoming links' weights
    loop_weights: jax.Array | None = None  # [senders]: a given self loop's weight, or else 1
    times: jax.Array | None = None
    link_times: jax.Array | None = None
    # Whether `graph.edges` could be weights, and the caller did not say.
    may_have_weights: bool = dataclasses.field(default=False, metadata={"static": True})
    # The dtype in which the features were given, if they were integers or booleans.
    feature_type: str | None = dataclasses.field(default=None, metadata={"static": True})
    # Whether the features were given as a SciPy matrix, and so may be too large to make dense.
    came_sparse: bool = dataclasses.field(default=False, metadata={"static": True})

    # How the features and edges were read from their files. Only `datasets` looks into it.
    schema: str | None = dataclasses.field(default=None, repr=False, metadata={"static": True})

    # These relate a graph to a larger one. `Block` and `Parts` set them.
    receiver_rows = link_scale = sender_ids = slot_ids = None

    @property
    def num_nodes(self) -> int:
        """The number of receivers, padding included."""
        return self.index.shape[0]

    @property
    def num_features(self) -> int:
        """The number of columns of `nodes`."""
        return self.nodes.shape[1]

    @property
    def is_weighted(self) -> bool:
        """Whether the edges have weights."""
        return self.weights is not None

    @property
    def is_divided(self) -> bool:
        """Whether a layer sees only some of the rows at once: a block's, or one device's."""
        return False

    @property
    def fits_a_tuple(self) -> bool:
        """Whether `to_graphs_tuple` is cheap, loses no weights, and gives dense features."""
        return not (self.is_divided or self.is_weighted or self.came_sparse)

    @property
    def backend(self) -> str:
        """The name of the back end that `prepare` chose."""
        return self.index.backend

    @property
    def whole(self) -> Origin:
        """The graph's `origin`. It raises on a block, so operations on whole graphs read this."""
        if self.origin is None:
            raise TypeError("This needs a whole graph, but got a block of one.")
        return self.origin

    def kinds(self, purpose: str) -> jax.Array:
        """Returns `is_item`, or raises an error which says that the model's `purpose` needs it."""
        if self.is_item is None:
            raise InputError(
                f"This model's {purpose} was fitted on users and items, but the graph does not say "
                "which nodes are which. Pass `is_item` to `prepare`."
            )
        return self.is_item

    def for_layers(self, count: int) -> Sequence["Graph"]:
        """Returns the graph that each of `count` layers computes on. In a sample they differ."""
        return [self] * count

    def describe_backend(self) -> str:
        """Returns a short phrase for the back end that multiplies by the adjacency matrix."""
        return describe_backend(self.index)

    def has_features_of(self, other: "Graph") -> bool:
        """Returns whether both graphs share one array of features, as after `drop_edges`."""
        return self.nodes is other.nodes

    def graph_mask(self) -> jax.Array:
        """Returns the `[graphs]` mask of the graphs of a batch that have a node in `node_mask`."""
        xp, n_node = array_module(self.node_mask), self.whole.n_node
        ends, seen = xp.cumsum(n_node), xp.pad(xp.cumsum(self.node_mask), (1, 0))
        return seen[ends] > seen[ends - n_node]

    def later_nodes(self) -> np.ndarray | None:
        """Returns the `[nodes]` mask of the test period, or None if the graph has none."""
        period = self.origin and self.origin.globals
        return period.mask(self.num_nodes) if isinstance(period, LaterNodes) else None

    def spaced_rows(self, most: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """Picks at most `most` evenly spaced nodes, as a sample to measure on.

        It returns a mask over the picked rows, which is false for padding and hidden nodes, and a
        function that takes those rows from any `[nodes, ...]` array.
        """
        stride = -(-self.num_nodes // most)
        return self.node_mask[::stride], lambda rows: rows[::stride]

    def after_reading(self, values: jax.Array, samples: Sequence[jax.Array]) -> jax.Array:
        """Returns `values`, and may make XLA take the `samples` from `spaced_rows` before them."""
        return values

    def node_ids(self) -> jax.Array:
        """Returns the `[senders]` ids in the whole graph, on which all random draws are based."""
        return jnp.arange(self.index.shape[1]) if self.sender_ids is None else self.sender_ids

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """Returns the `node_ids` of each slot's sender and of its receiver, `[slots]` each."""
        if (ids := self.sender_ids) is None:
            return self.index.cols, self.index.rows
        return self.index.at_cols(ids), self.index.at_rows(self.own(ids))

    def own(self, values: jax.Array) -> jax.Array:
        """Selects the receivers' rows from an array that has a row for each sender."""
        return values[: self.num_nodes]

    def receiver_linear(
        self, h: Features, kernel: jax.Array, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Returns the receivers' rows of `h @ kernel`, where `h` has a row for each sender."""
        if isinstance(h, SparseMatrix):
            return self.own(linear(h, kernel, dtype))
        return linear(self.own(h), kernel, dtype)

    def link_weights(self, *, loop: ArrayLike = 0.0, weighted: bool = True) -> jax.Array:
        """Returns the `[slots]` entries of `A + loop I`, where `A` is the adjacency matrix.

        In a sampled block the entries are scaled up to estimate the whole graph's sums. If
        `weighted` is false, edge weights are ignored.
        """
        values = self._link_values(weighted)
        weights = jnp.where(self.links, values, 0.0) + jnp.where(self.loops, loop, 0.0)
        return weights.astype(jnp.float32)

    def given_loops(self) -> jax.Array:
        """Returns `[slots]` with the weights of the self loops that the caller gave, and else 0."""
        receivers = self.index.at_rows(self.own(jnp.arange(self.index.shape[1])))
        is_given = (receivers == self.index.cols) & ~self.loops & ~self.links
        return jnp.where(is_given, 1.0 if self.weights is None else self.weights, 0.0)

    def _link_values(self, weighted: bool) -> jax.Array | float:
        return self.weights if weighted and self.weights is not None else 1.0

    def weighted_degree(self) -> jax.Array:
        """Returns the `[senders]` sums of incoming edge weights, or without weights the degrees."""
        return self.degree if self.weight_sum is None else self.weight_sum

    def propagate(self, weights: jax.Array, values: jax.Array) -> jax.Array:
        """Returns `A @ values`, where the adjacency matrix `A` has the entries `weights`."""
        return spmm(self.index, weights, values)

    def propagate_mapped(
        self, weights: jax.Array, values: jax.Array, h: Features, mapping: RowMap, kernel: jax.Array
    ) -> jax.Array:
        """Returns `propagate(weights, values)`, for `values` that equal `mapping(h, kernel)`.

        A divided graph uses this to send the narrower of `h` and `values` between devices.
        """
        return self.propagate(weights, values)

    @graph_change
    def with_links(self, links: jax.Array | np.ndarray) -> Self:
        """Returns the graph whose links are the mask `links [slots]`, with degrees recounted."""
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
        """Returns the graph without the edges of `pairs [count, 2]`, both ways. Do not jit it."""
        pairs = checked_pairs("pairs", pairs, self.num_nodes)
        gone = are_among(np.asarray(self.index.rows), np.asarray(self.index.cols), pairs)
        return self.with_links(np.asarray(self.links) & ~gone)

    @graph_change
    def without_edges(self) -> Self:
        """Returns the graph with every node isolated."""
        counts = {n: getattr(self, n) for n in ("links", "degree", "mean_degree", "weight_sum")}
        zeros_like = array_module(self.links).zeros_like
        return dataclasses.replace(self, **jax.tree.map(zeros_like, counts))

    @graph_change
    def without_nodes(self, hidden: jax.Array | np.ndarray) -> Self:
        """Returns the graph in which the nodes of the mask `hidden` have become padding.

        They have no features or edges and are not in `node_mask`, so means over the nodes omit
        them.
        """
        kept = self.node_mask & ~hidden
        graph = dataclasses.replace(self, nodes=keep_rows(self.nodes, kept), node_mask=kept)
        is_cut = self.index.at_rows(hidden) | self.index.at_cols(hidden)  # type: ignore[arg-type]
        return graph.with_links(self.links & ~is_cut)

    @graph_change
    def as_new(self, nodes: jax.Array | np.ndarray) -> Self:
        """Returns the graph in which no table of stored outputs knows the nodes of this mask."""
        return dataclasses.replace(self, numbers=array_module(nodes).where(nodes, -1, self.numbers))

    def with_features(self, nodes: np.ndarray | scipy.sparse.sparray) -> "Graph":
        """Returns the graph with its features replaced by `nodes`, a NumPy or a SciPy matrix."""
        if not isinstance(nodes, np.ndarray):
            nodes = SparseMatrix.from_dense(nodes, backend=self.backend)
        return dataclasses.replace(self, nodes=jax.device_put(nodes))

    def with_time_ranks(self, times: np.ndarray, link_times: np.ndarray | None) -> Self:
        """Returns the graph with these `times` and `link_times`."""
        ranks = jax.device_put({"times": times, "link_times": link_times})
        return dataclasses.replace(self, **ranks)

    def on_host(self) -> "Graph":
        """Returns the graph with each array in one piece, which one process can read."""
        return self

    def rebuilt(
        self, change: Callable[["Graph"], "Graph"], kept: np.ndarray | None = None
    ) -> "Graph":
        """Applies a `change` that builds a new index on the host, and keeps the graph's placement.

        If the change removes nodes, `kept` is the mask of those that stay.
        """
        return change(self)

    def features_of(self, nodes: np.ndarray) -> np.ndarray | scipy.sparse.csr_array:
        """Returns these nodes' features on the host, in NumPy or, if stored sparse, in SciPy."""
        h: np.ndarray | SparseMatrix | scipy.sparse.csr_array = jax.device_get(self.nodes)
        if isinstance(h, SparseMatrix):
            h = scipy.sparse.csr_array((h.values, h.index.cols, h.index.indptr), h.shape)
        return h[nodes]

    def given_edges(self) -> np.ndarray:
        """Returns a NumPy mask `[edges]` of the caller's edges that are present.

        Self loops always count as present.
        """
        links, rows, cols = map(np.asarray, (self.links, self.index.rows, self.index.cols))
        return (links | (rows == cols))[np.asarray(self.whole.slots)]

    def to_graphs_tuple(self) -> jraph.GraphsTuple:
        """Returns a `GraphsTuple` of the present edges, in given order. It cannot be jitted."""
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
        marks = NodeMarks.of(self.numbers, self.is_item, self.times, late, later, self.schema)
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
    """Sums `values [slots]` over each row of a whole graph's index, giving `[nodes]` in float32.

    It runs in NumPy if `values` is a NumPy array.
    """
    if array_module(values) is jnp:
        return row_sum(index, values.astype(jnp.float32))
    # Every row has its loop's slot, so none is empty, as `reduceat` requires.
    dtype = np.int32 if values.dtype == bool else np.float64
    return np.add.reduceat(values, np.asarray(index.indptr)[:-1], dtype=dtype).astype(np.float32)


def mean_degree(
    degree: jax.Array | np.ndarray, node_mask: jax.Array | np.ndarray, origin: Origin
) -> Any:
    """Returns the mean degree of each node's graph: `[nodes]` in a batch, and otherwise a scalar.

    The nodes of a test period are left out, or the mean would tell each node about later ones.
    """
    xp, n_node, count = array_module(degree), origin.n_node, len(origin.n_node)
    if isinstance(origin.globals, LaterNodes):
        node_mask = node_mask & ~origin.globals.mask(len(degree))
        degree = degree * node_mask
    if count == 1:
        return xp.asarray(degree.sum() / xp.maximum(node_mask.sum(dtype=np.float32), 1))
    owner: jax.Array | np.ndarray
    links: ArrayLike
    nodes: ArrayLike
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
