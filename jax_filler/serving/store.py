"""A graph on the host that takes new nodes and edges in time proportional to their number."""

import collections
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jax_filler.graph import Graph
from jax_filler.ops import SparseMatrix


class Growing:
    """An array with room to spare at its end."""

    def __init__(self, values: Any) -> None:
        self._room, self._count = np.array(values), len(values)

    @property
    def values(self) -> np.ndarray:
        return self._room[: self._count]

    def append(self, values: Any) -> None:
        end = self._count + len(values)
        if end > len(self._room):
            room = np.empty((end + end // 4, *self._room.shape[1:]), self._room.dtype)
            room[: self._count], self._room = self.values, room
        self._room[self._count : end], self._count = values, end


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges from each start, one after the other."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class Incidence:
    """For each node, the edges that have it at one of their ends: `ends [edges]`."""

    def __init__(self, ends: np.ndarray, num_nodes: int) -> None:
        self.ends = Growing(ends.astype(np.int32))
        self._sort(num_nodes)

    def _sort(self, num_nodes: int) -> None:
        ends = self.ends.values
        self._order = np.argsort(ends, kind="stable").astype(np.int32)
        self._starts = np.r_[0, np.cumsum(np.bincount(ends, minlength=num_nodes))]
        self._recent: dict[int, list[int]] = collections.defaultdict(list)
        self._has_recent = Growing(np.zeros(num_nodes, bool))

    def append(self, ends: np.ndarray, num_nodes: int) -> None:
        first = len(self.ends.values)
        self.ends.append(ends)
        # Sorting again only after a share of growth keeps the cost for each edge constant.
        if first + len(ends) > 1.05 * len(self._order) + 1000:
            self._sort(num_nodes)
            return
        self._has_recent.append(np.zeros(num_nodes - len(self._has_recent.values), bool))
        self._has_recent.values[ends] = True
        for edge, node in enumerate(ends.tolist(), first):
            self._recent[node].append(edge)

    def of(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their edges, and for each the position of its node in `nodes`."""
        starts, ends = (self._starts.take(at, mode="clip") for at in (nodes, nodes + 1))
        edges = [self._order[spans(starts, ends - starts)]]
        places = [np.repeat(np.arange(len(nodes)), ends - starts)]
        for place in np.flatnonzero(self._has_recent.values[nodes]):
            edges.append(np.array(self._recent[nodes[place]]))
            places.append(np.full(len(edges[-1]), place))
        return np.concatenate(edges), np.concatenate(places)


class FeatureRows:
    """Dense or sparse, as the graph had them."""

    def __init__(self, features: Any) -> None:
        self.width, self.is_sparse = features.shape[1], isinstance(features, SparseMatrix)
        if self.is_sparse:
            self._starts, self._columns = (
                Growing(features.index.indptr),
                Growing(features.index.cols),
            )
        self._values = Growing(features.values if self.is_sparse else features)

    @property
    def size(self) -> int:
        """The number of entries that are stored."""
        return self._values.values.size

    def append(self, rows: np.ndarray) -> None:
        if self.is_sparse:
            is_entry = rows != 0
            self._starts.append(self.size + np.cumsum(is_entry.sum(axis=1)))
            self._columns.append(np.flatnonzero(is_entry) % self.width)
            rows = rows[is_entry]
        self._values.append(rows)

    def entries(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of sparse rows: the values, their columns, and where each row starts."""
        starts = self._starts.values[nodes]
        counts = self._starts.values[nodes + 1] - starts
        places = spans(starts, counts)
        indptr = np.append(0, np.cumsum(counts))
        return self._values.values[places], self._columns.values[places], indptr

    def dense(self, nodes: np.ndarray, count: int) -> np.ndarray:
        """With rows of zeros up to `count`."""
        return self.write(nodes, np.zeros((count, self.width), np.float32))

    def write(self, nodes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Into the first of `rows`."""
        if self.is_sparse:
            sparse = scipy.sparse.csr_array(self.entries(nodes), (len(nodes), self.width))
            sparse.toarray(out=rows[: len(nodes)])
        else:
            self._values.values.take(nodes, axis=0, out=rows[: len(nodes)], mode="clip")
        return rows


class Store:
    """The edges that are present in `graph`, with all that a model may read of them.

    It is a `Source` of blocks, whose slots' ids are the numbers of its edges.
    """

    # A neighbourhood is too small to be worth a layout or a timing.
    backend = "auto"

    def __init__(self, graph: Graph) -> None:
        graph, present = jax.device_get(graph), graph.given_edges()
        slots, index = graph.whole.slots[present], graph.index
        self.features, self.is_node = FeatureRows(graph.nodes), Growing(graph.node_mask)
        self.into = Incidence(np.asarray(index.rows[slots]), graph.num_nodes)
        self.out_of = Incidence(np.asarray(index.cols[slots]), graph.num_nodes)
        self.edge_data = jax.tree.map(lambda values: Growing(values[present]), graph.whole.edges)
        self.globals = graph.whole.globals
        self._numbers, self.is_item = Growing(graph.numbers), None
        self._degree, self._weight_sum = Growing(graph.degree), Growing(graph.weighted_degree())
        self._weights = None if graph.weights is None else Growing(graph.weights[slots])
        self._loop_weights = None if graph.weights is None else Growing(graph.loop_weights)
        self._links, self._nodes = np.count_nonzero(graph.links), np.count_nonzero(graph.node_mask)

    @property
    def num_nodes(self) -> int:
        return len(self.degree)

    @property
    def senders(self) -> np.ndarray:
        return self.out_of.ends.values

    @property
    def receivers(self) -> np.ndarray:
        return self.into.ends.values

    @property
    def degree(self) -> np.ndarray:
        return self._degree.values

    @property
    def numbers(self) -> np.ndarray:
        return self._numbers.values

    @property
    def mean_degree(self) -> np.float32:
        return np.float32(self._links / max(int(self._nodes), 1))

    @property
    def weights(self) -> np.ndarray | None:
        """By edge. Without edges it has one entry all the same, for loops and padding to read."""
        if self._weights is None:
            return None
        return self._weights.values if len(self.senders) else np.ones(1, np.float32)

    @property
    def weight_sum(self) -> np.ndarray | None:
        return None if self._weights is None else self._weight_sum.values

    @property
    def loop_weights(self) -> np.ndarray | None:
        return None if self._loop_weights is None else self._loop_weights.values

    def append(self, rows: np.ndarray, pairs: np.ndarray, weights: np.ndarray, data: Any) -> None:
        """All of it is checked already."""
        self.features.append(rows)
        self._numbers.append(np.full(len(rows), -1))
        for values, fill in ((self.is_node, True), (self._degree, 0), (self._weight_sum, 0)):
            values.append(np.full(len(rows), fill))
        (senders, receivers), is_link = pairs.T, pairs[:, 0] != pairs[:, 1]
        self.out_of.append(senders, self.num_nodes)
        self.into.append(receivers, self.num_nodes)
        np.add.at(self.degree, receivers, is_link)
        np.add.at(self._weight_sum.values, receivers, is_link * weights)
        if self._weights is not None and self._loop_weights is not None:
            self._weights.append(weights)
            self._loop_weights.append(np.ones(len(rows)))
            self._loop_weights.values[receivers[~is_link]] = weights[~is_link]
        jax.tree.map(Growing.append, self.edge_data, data)
        self._links, self._nodes = self._links + is_link.sum(), self._nodes + len(rows)
