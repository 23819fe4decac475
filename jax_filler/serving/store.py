"""A graph on the host that changes in time proportional to the change."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jraph
import numpy as np
import scipy.sparse

from jax_filler.graph import Graph, prepare
from jax_filler.serving.arrays import Growing, Journal, Ragged
from jax_filler.serving.features import Rows, stored_rows
from jax_filler.serving.screening import Screening

# About what a node and an edge take beside the features, in entries of four bytes.
_NODE_SIZE, _EDGE_SIZE = 40, 6


class Nodes(NamedTuple):
    """A row for each node, in arrays or in `Growing` ones. The last two may be None."""

    numbers: Any
    is_item: Any
    profiles: Any = None


class Edges(NamedTuple):
    """Likewise for each edge. `data` is a pytree."""

    senders: Any
    receivers: Any
    weights: Any = None
    data: Any = None
    grades: Any = None

    def take(self, chosen: np.ndarray) -> "Edges":
        return _taken(self, chosen)


class Contents(NamedTuple):
    """A whole graph, in arrays of its own."""

    features: Rows
    nodes: Nodes
    edges: Edges
    globals: Any

    @classmethod
    def of(cls, graph: Graph) -> "Contents":
        """The nodes and edges that are present."""
        mask, present = np.asarray(graph.node_mask), graph.given_edges()
        index, origin = graph.index, graph.whole
        slots = np.asarray(origin.slots)[present]
        senders, receivers, weights = _taken((index.cols, index.rows, graph.weights), slots)
        edges = Edges(senders, receivers, weights, _taken(origin.edges, present))
        nodes = _taken(Nodes(graph.numbers, graph.is_item), mask)
        features, globals_ = graph.features_of(np.flatnonzero(mask)), jax.device_get(origin.globals)
        return cls(features, nodes, _among(edges, mask), globals_)

    def as_graph(self) -> Graph:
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
    """A node's row and an edge's number stay in place when it is removed, until `compacted`.

    It is a `Source` of blocks, whose slots' ids are the numbers of its edges. Its degrees count
    only the edges that a screen keeps. All that its methods are given is checked already.
    """

    # A neighbourhood is too small to be worth a layout or a timing.
    backend = "auto"

    def __init__(self, journal: Journal, contents: Contents, screening: Screening | None) -> None:
        self._journal, self.screening, self.globals = journal, screening, contents.globals
        count, (senders, receivers) = contents.features.shape[0], contents.edges[:2]

        def growing(values: Any) -> Growing:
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
        self.scratch = growing(np.zeros(count, np.int32))  # by node, for a request to write on
        self.num_nodes, self._links = count, 0
        self._count_degrees(np.arange(count))

    @property
    def num_rows(self) -> int:
        """With those of removed nodes."""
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
        """By edge. Without edges it has one entry all the same, for loops and padding to read."""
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
        """Their edges, node after node, and for each the position of its node in `nodes`."""
        return self._edges_in(self._into, nodes, screened)

    def edges_at(self, nodes: np.ndarray, screened: bool = True) -> np.ndarray:
        """In either direction, each once."""
        sides = (self._edges_in(side, nodes, screened)[0] for side in (self._into, self._out_of))
        return np.union1d(*sides)

    def edges_between(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        near = self.edges_into(np.unique(receivers), screened=False)[0]
        found = codes(self.senders[near], self.receivers[near])
        return near[np.isin(found, codes(senders, receivers))]

    def unscreened_degree(self) -> np.ndarray:
        """Of the present nodes."""
        is_link = self._is_edge.values & (self.senders != self.receivers)
        return np.bincount(self.receivers[is_link], minlength=self.num_rows)[self.is_node.values]

    def add_nodes(self, features: Rows, is_item: np.ndarray | None) -> None:
        count = features.shape[0]
        profiles = self.screening and self.screening.profiles(features)
        jax.tree.map(Growing.append, self.nodes, Nodes(np.full(count, -1), is_item, profiles))
        self.features.append(features)
        for column in (self._degree, self._weight_sum, self.scratch):
            column.append(np.zeros(count, int))
        for column in (self.is_node, self._loop_weights):
            column.append(np.ones(count, int))
        for side in (self._into, self._out_of):
            side.add_empty(count)
        self._journal.assign(self, num_nodes=self.num_nodes + count)

    def set_features(self, nodes: np.ndarray, features: Rows) -> None:
        self.features.write(nodes, features)
        if self.screening:
            self.nodes.profiles.write(nodes, self.screening.profiles(features))
            edges = self.edges_at(nodes, screened=False)
            old = self.edges.take(edges)
            new, is_kept = self._graded(old), self.screening.is_kept
            self.edges.grades.write(edges, new.grades)
            moved = old.receivers[is_kept[old.grades] != is_kept[new.grades]]
            self._count_degrees(np.union1d(moved, self._judged(old.grades, new.grades)))

    def remove_nodes(self, nodes: np.ndarray) -> None:
        """They are distinct and present, as are the edges that go in `change_edges`."""
        self.change_edges(self.edges_at(nodes, screened=False), self.edges.take(nodes[:0]))
        self.is_node.write(nodes, False)
        self._journal.assign(self, num_nodes=self.num_nodes - len(nodes))

    def change_edges(self, gone: np.ndarray, new: Edges) -> None:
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
            receivers = np.union1d(receivers, turned)
        self._count_degrees(receivers)

    def contents(self) -> Contents:
        mask = self.is_node.values
        edges = _among(self.edges.take(self._is_edge.values), mask)
        features = self.features.take(np.flatnonzero(mask))
        return Contents(features, _taken(self.nodes, mask), edges, self.globals)

    @property
    def is_wasteful(self) -> bool:
        """Whether a fifth of its memory is spent on what was removed."""
        node_size = _NODE_SIZE + self.features.size / max(self.num_rows, 1)
        used = node_size * self.num_nodes + _EDGE_SIZE * self._into.size
        return used < 0.8 * (node_size * self.num_rows + _EDGE_SIZE * len(self.senders))

    def compacted(self) -> Self:
        """The present nodes and edges, in the same order."""
        return type(self)(self._journal, self.contents(), self.screening)

    def _graded(self, edges: Edges) -> Edges:
        if self.screening is None:
            return edges
        return edges._replace(grades=self.screening.grades(self.nodes.profiles.values, *edges[:2]))

    def _judged(self, gone: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Takes in these grades. Returns the receivers of the edges whose verdict has turned."""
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
        """Returns the nodes whose lists have changed. Each stays in the order of arrival."""
        nodes = np.union1d(ends[gone], ends[added])
        listed = side.pools[0][side.of(nodes)[0]]
        edges = np.concatenate([listed[self._is_edge.values[listed]], added])
        owners = np.searchsorted(nodes, ends[edges])
        counts = np.bincount(owners, minlength=len(nodes))
        side.replace(nodes, counts, edges[np.argsort(owners, kind="stable")])
        return nodes

    def _count_degrees(self, nodes: np.ndarray) -> None:
        """From their edges, since a running sum of weights would gather rounding errors."""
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
    """One integer for each pair."""
    return senders.astype(np.int64) << 32 | receivers


def _taken(columns: Any, chosen: np.ndarray) -> Any:
    def take(column: Any) -> np.ndarray:
        return (column.values if isinstance(column, Growing) else np.asarray(column))[chosen]

    return jax.tree.map(take, columns)


def _among(edges: Edges, is_node: np.ndarray) -> Edges:
    """Those between the nodes of the mask, which are numbered anew."""
    edges = edges.take(is_node[edges.senders] & is_node[edges.receivers])
    rows = np.cumsum(is_node, dtype=np.int32) - 1
    return edges._replace(senders=rows[edges.senders], receivers=rows[edges.receivers])
