"""The mutable graph behind a `Predictor`, held in host memory.

A `Store` keeps each node's incoming and outgoing edges and its degree up to date. A change takes
time that depends on the nodes it touches, not on the size of the graph, unless it alters a screen's
verdict. Nodes are addressed by row and edges by number. `LiveGraph` adds the caller's ids and the
validation.

A *screen* is the correction that drops edges which look wrong. It gives each node a *profile*, a
unit vector made from its features, and each edge a *grade*, a bin of the likeness of its ends'
profiles. Its *verdict* says which grades are dropped, and depends on how many edges have each. The
*journal* is the undo log that makes a request atomic.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import chex
import jax
import jraph
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jax_filler.graph import Graph, prepare
from jax_filler.serving.arrays import Growing, Journal, Ragged
from jax_filler.serving.features import Rows, stored_rows
from jax_filler.serving.screening import Screening
from jax_filler.support import sets

# The approximate memory of a node and of an edge, without features, in units of four bytes.
_NODE_SIZE, _EDGE_SIZE = 40, 6


class NodeColumns(NamedTuple):
    """The columns that have a row for each node: `Growing` arrays in a `Store`, else plain arrays.

    Attributes:
        numbers: each node's row in a table of stored outputs, as in `Graph.numbers`. It is -1 for a
            node without one, as for every node that was added later.
        is_item: whether each node is an item, or None if the graph has one kind of node.
        unfit: `[nodes, bytes]`, with a bit for each column of the schema, the highest bit first. It
            is set if the node's cell had no feature of its own, such as a new category.
        profiles: the screen's profile of each node, or None without a screen.
    """

    numbers: Any
    is_item: Any
    unfit: Any = None
    profiles: Any = None


class EdgeColumns(NamedTuple):
    """The columns that have a row for each edge: `Growing` arrays in a `Store`, else plain arrays.

    Attributes:
        senders: the row of each edge's sender.
        receivers: the row of each edge's receiver.
        weights: each edge's weight, or None if the graph is unweighted.
        data: the pytree `graph.edges`, or None.
        grades: the screen's grade of each edge, or None without a screen.
    """

    senders: Any
    receivers: Any
    weights: Any = None
    data: chex.ArrayTree | None = None
    grades: Any = None

    def take(self, chosen: np.ndarray) -> "EdgeColumns":
        """Returns the edges that an index array or a mask selects, in plain arrays."""
        return _taken(self, chosen)


class Contents(NamedTuple):
    """A whole graph in plain host arrays of its own, without removed nodes or edges."""

    features: Rows
    nodes: NodeColumns
    edges: EdgeColumns
    globals: chex.ArrayTree | None

    @classmethod
    def of(cls, graph: Graph) -> "Contents":
        """Copies the nodes and edges that are present in a prepared graph."""
        mask, present = np.asarray(graph.node_mask), graph.given_edges()
        index, origin = graph.index, graph.whole
        slots = np.asarray(origin.slots)[present]
        senders, receivers, weights = _taken((index.cols, index.rows, graph.weights), slots)
        edges = EdgeColumns(senders, receivers, weights, _taken(origin.edges, present))
        nodes = _taken(NodeColumns(graph.numbers, graph.is_item), mask)
        features, globals_ = graph.features_of(np.flatnonzero(mask)), jax.device_get(origin.globals)
        return cls(features, nodes, _among(edges, mask), globals_)

    def as_graph(self) -> Graph:
        """Returns the contents as a prepared `Graph` that a model can run on."""
        senders, receivers, weights, data, _ = self.edges
        counts = np.array([[self.features.shape[0]], [len(senders)]])
        graph = prepare(
            jraph.GraphsTuple(self.features, data, receivers, senders, self.globals, *counts),
            sparse_features=scipy.sparse.issparse(self.features),
            weights=False if weights is None else weights,
        )
        marks = jax.device_put({"numbers": self.nodes.numbers, "is_item": self.nodes.is_item})
        return dataclasses.replace(graph, **marks)


class Store:
    """A graph whose nodes and edges can be added, changed and removed in place.

    Removing a node or an edge only marks it as absent, so rows and edge numbers stay valid until
    `compacted` builds a new store. Every change goes through the journal. The methods do not
    validate their arguments, which must have been checked already.

    The store implements `graph.block.Source`, so blocks can be cut from it. Their slot ids are its
    edge numbers. Its degrees count only the edges that the screen keeps, if there is a screen.
    """

    # A neighbourhood is too small to repay a special sparse layout, or timing the back ends.
    backend = "auto"

    def __init__(self, journal: Journal, contents: Contents, screening: Screening | None) -> None:
        self._journal, self.screening, self.globals = journal, screening, contents.globals
        count, (senders, receivers) = contents.features.shape[0], contents.edges[:2]

        def growing(values: np.ndarray) -> Growing:
            return Growing(journal, values)

        def by_end(ends: np.ndarray) -> Ragged:
            order = np.argsort(ends, kind="stable").astype(np.int32)
            return Ragged(journal, np.bincount(ends, minlength=count), order)

        self.features = stored_rows(journal, contents.features)
        self.nodes, self.edges = jax.tree.map(growing, (contents.nodes, contents.edges))
        self.is_node, self._is_edge = (growing(np.ones(n, bool)) for n in (count, len(senders)))
        self._into, self._out_of = by_end(receivers), by_end(senders)
        self._degree, self._weight_sum, self._loop_weights = map(
            growing, np.zeros((3, count), np.float32)
        )
        self.scratch = growing(np.zeros(count, np.int32))  # for a request's own use, by node
        self.num_nodes, self._links = count, 0
        self._count_degrees(np.arange(count))

    @property
    def num_rows(self) -> int:
        """The number of rows, including those of removed nodes."""
        return len(self.degree)

    @property
    def senders(self) -> np.ndarray:
        return self.edges.senders.values

    @property
    def receivers(self) -> np.ndarray:
        return self.edges.receivers.values

    @property
    def degree(self) -> np.ndarray:
        return self._degree.values

    @property
    def numbers(self) -> np.ndarray:
        return self.nodes.numbers.values

    @property
    def is_item(self) -> np.ndarray | None:
        return None if self.nodes.is_item is None else self.nodes.is_item.values

    @property
    def mean_degree(self) -> np.float32:
        return np.float32(self._links / max(self.num_nodes, 1))

    @property
    def weights(self) -> np.ndarray | None:
        """The weight of each edge by its number, or None if the graph is unweighted.

        With no edges it still has one entry, which a block's self loops and padding can index.
        """
        if self.edges.weights is None:
            return None
        return self.edges.weights.values if len(self.senders) else np.ones(1, np.float32)

    @property
    def weight_sum(self) -> np.ndarray | None:
        return None if self.edges.weights is None else self._weight_sum.values

    @property
    def loop_weights(self) -> np.ndarray | None:
        return None if self.edges.weights is None else self._loop_weights.values

    def edges_into(self, nodes: np.ndarray, screened: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of the edges into `nodes`, and their receivers' indices in it.

        The edges come node after node. If `screened` is true, the edges that the screen drops are
        left out.
        """
        return self._edges_in(self._into, nodes, screened)

    def edges_at(self, nodes: np.ndarray, screened: bool = True) -> np.ndarray:
        """Returns the edges into or out of `nodes`, sorted and each one once."""
        sides = (self._edges_in(side, nodes, screened)[0] for side in (self._into, self._out_of))
        return sets.distinct(*sides)

    def edges_between(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """Returns the edges that join these pairs of nodes, including any that the screen drops."""
        near = self.edges_into(sets.distinct(receivers), screened=False)[0]
        found = codes(self.senders[near], self.receivers[near])
        return near[sets.are_in(found, codes(senders, receivers))]

    def unscreened_degree(self) -> np.ndarray:
        """Returns each present node's in-degree, counting the edges that the screen drops too."""
        is_link = self._is_edge.values & (self.senders != self.receivers)
        return np.bincount(self.receivers[is_link], minlength=self.num_rows)[self.is_node.values]

    def add_nodes(
        self, features: Rows, is_item: np.ndarray | None, unfit: np.ndarray | None
    ) -> None:
        """Appends nodes without edges, which get the next rows."""
        count = features.shape[0]
        profiles = self.screening and self.screening.profiles(features)
        jax.tree.map(
            Growing.append, self.nodes, NodeColumns(np.full(count, -1), is_item, unfit, profiles)
        )
        self.features.append(features)
        for column in (self._degree, self._weight_sum, self.scratch):
            column.append(np.zeros(count, int))
        for column in (self.is_node, self._loop_weights):
            column.append(np.ones(count, int))
        for side in (self._into, self._out_of):
            side.add_empty(count)
        self._journal.assign(self, num_nodes=self.num_nodes + count)

    def set_features(self, nodes: np.ndarray, features: Rows) -> None:
        """Overwrites these nodes' features, and has the screen grade their edges again."""
        self.features.write(nodes, features)
        if self.screening:
            self.nodes.profiles.write(nodes, self.screening.profiles(features))
            edges = self.edges_at(nodes, screened=False)
            old = self.edges.take(edges)
            new, is_kept = self._graded(old), self.screening.is_kept
            self.edges.grades.write(edges, new.grades)
            moved = old.receivers[is_kept[old.grades] != is_kept[new.grades]]
            self._count_degrees(sets.distinct(moved, self._judged(old.grades, new.grades)))

    def remove_nodes(self, nodes: np.ndarray) -> None:
        """Removes `nodes` and all their edges. The nodes must be distinct and present."""
        self.change_edges(self.edges_at(nodes, screened=False), self.edges.take(nodes[:0]))
        self.is_node.write(nodes, False)
        self._journal.assign(self, num_nodes=self.num_nodes - len(nodes))

    def change_edges(self, gone: np.ndarray, new: EdgeColumns) -> None:
        """Removes the edges numbered `gone`, which must be distinct and present, and adds `new`."""
        if not len(gone) + len(new.senders):
            return
        added, new = len(self.senders) + np.arange(len(new.senders)), self._graded(new)
        jax.tree.map(Growing.append, self.edges, new)
        self._is_edge.append(np.ones(len(added), bool))
        self._is_edge.write(gone, False)
        self._list_again(self._out_of, self.senders, gone, added)
        receivers = self._list_again(self._into, self.receivers, gone, added)
        if self.screening:
            turned = self._judged(self.edges.grades.values[gone], new.grades)
            receivers = sets.distinct(receivers, turned)
        self._count_degrees(receivers)

    def contents(self) -> Contents:
        """Returns a copy of the present nodes and edges, with the nodes renumbered from 0."""
        mask = self.is_node.values
        edges = _among(self.edges.take(self._is_edge.values), mask)
        features = self.features.take(np.flatnonzero(mask))
        return Contents(features, _taken(self.nodes, mask), edges, self.globals)

    @property
    def is_wasteful(self) -> bool:
        """Whether removed nodes and edges take more than a fifth of the store's memory."""
        node_size = _NODE_SIZE + self.features.size / max(self.num_rows, 1)
        used = node_size * self.num_nodes + _EDGE_SIZE * self._into.size
        return used < 0.8 * (node_size * self.num_rows + _EDGE_SIZE * len(self.senders))

    def compacted(self) -> Self:
        """Returns a new store with only the present nodes and edges, in the same order."""
        return type(self)(self._journal, self.contents(), self.screening)

    def _graded(self, edges: EdgeColumns) -> EdgeColumns:
        """Returns the edges with the screen's grades, or as they are if there is no screen."""
        if self.screening is None:
            return edges
        return edges._replace(grades=self.screening.grades(self.nodes.profiles.values, *edges[:2]))

    def _judged(self, gone: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Tells the screen the grades of removed and of added edges.

        Returns the receivers of the edges whose verdict has changed, whose degrees are out of date.
        """
        assert self.screening is not None
        turned = self.screening.count(gone, added)
        return self.receivers[turned[self.edges.grades.values] if turned.any() else slice(0)]

    def _edges_in(
        self, side: Ragged, nodes: np.ndarray, screened: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        places, counts = side.of(nodes)
        edges, owners = side.pools[0][places], np.repeat(np.arange(len(nodes)), counts)
        if not (screened and self.screening):
            return edges, owners
        is_kept = self.screening.is_kept[self.edges.grades.values[edges]]
        return edges[is_kept], owners[is_kept]

    def _list_again(
        self, side: Ragged, ends: np.ndarray, gone: np.ndarray, added: np.ndarray
    ) -> np.ndarray:
        """Updates the adjacency lists of one direction, and returns the nodes whose lists changed.

        `ends` has each edge's node on that side. A list stays in the order in which its edges came.
        """
        nodes = sets.distinct(ends[gone], ends[added])
        listed = side.pools[0][side.of(nodes)[0]]
        edges = np.concatenate([listed[self._is_edge.values[listed]], added])
        owners = np.searchsorted(nodes, ends[edges])
        counts = np.bincount(owners, minlength=len(nodes))
        side.replace(nodes, counts, edges[np.argsort(owners, kind="stable")])
        return nodes

    def _count_degrees(self, nodes: np.ndarray) -> None:
        """Recomputes these nodes' degrees, weight sums and self loop weights from their edges.

        A running sum of weights would accumulate rounding errors.
        """
        edges, owners = self.edges_into(nodes)
        is_link = self.senders[edges] != nodes[owners]
        degree = np.bincount(owners[is_link], minlength=len(nodes))
        change = int(degree.sum() - self.degree[nodes].sum(dtype=float))
        self._journal.assign(self, _links=self._links + change)
        self._degree.write(nodes, degree)
        if self.edges.weights is not None:
            weights, of_loops = self.edges.weights.values[edges], np.ones(len(nodes))
            of_loops[owners[~is_link]] = weights[~is_link]
            self._weight_sum.write(nodes, np.bincount(owners, weights * is_link, len(nodes)))
            self._loop_weights.write(nodes, of_loops)


def codes(senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
    """Packs each pair of rows into one int64, so that edges can be sorted and compared."""
    return senders.astype(np.int64) << 32 | receivers


def _taken(columns: object, chosen: np.ndarray) -> Any:
    """Selects the `chosen` rows of each array, plain or `Growing`, in a pytree."""

    def take(column: Growing | ArrayLike) -> np.ndarray:
        return (column.values if isinstance(column, Growing) else np.asarray(column))[chosen]

    return jax.tree.map(take, columns)


def _among(edges: EdgeColumns, is_node: np.ndarray) -> EdgeColumns:
    """Returns the edges between the nodes of the mask, with those nodes renumbered from 0."""
    edges = edges.take(is_node[edges.senders] & is_node[edges.receivers])
    rows = np.cumsum(is_node, dtype=np.int32) - 1
    return edges._replace(senders=rows[edges.senders], receivers=rows[edges.receivers])
