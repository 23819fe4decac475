"""The times at which a graph's nodes and edges arrived, and which messages those times allow.

Times are stored as ranks among the distinct node times. The *test period* holds the latest nodes of
a graph that is split by time. Edges are filtered so that one forward pass scores each of those
nodes on the graph that existed when it arrived. `past.py` removes them before a fit.
"""

import dataclasses
from typing import TypeVar

import jax
import jraph
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.marks import ON_ARRIVAL, LaterNodes, NodeMarks, late_rows
from jax_filler.graph.pairs import least_by_pair
from jax_filler.ops.host import Array, array_module, numpy_or_jit

__all__ = [
    "LaterNodes",
    "are_too_late",
    "heard_on_arrival",
    "times_of",
    "with_edges",
    "with_test_period",
    "with_times",
]

SomeGraph = TypeVar("SomeGraph", Graph, jraph.GraphsTuple)


def times_of(graph: GraphLike) -> np.ndarray | None:
    """Returns the `[nodes]` int32 ranks of the nodes' times, from 0, or None if there are none."""
    if isinstance(graph, Graph):
        return None if graph.times is None else np.asarray(graph.times)
    return NodeMarks.among(graph.globals).arrays().get("times")


def with_times(
    graph: SomeGraph, node_time: ArrayLike | None, edge_time: ArrayLike | None = None
) -> SomeGraph:
    """Returns the graph with a record of when its nodes arrived. No node or edge is removed.

    Args:
        graph: a `GraphsTuple` or a prepared graph.
        node_time: `[nodes]`, as numbers or as NumPy dates. If it is None, a node arrives with its
            first edge, and the ranks are those among the edges' times, so they order all edges.
        edge_time: `[edges]` in the same unit, in the order in which the edges were given. Without
            it, each edge is as old as its later node. A repeated edge counts from its first time.
    """
    count = graph.num_nodes if isinstance(graph, Graph) else np.shape(graph.nodes)[0]
    late = None
    if node_time is not None or edge_time is None:
        distinct, ranks = np.unique(_checked("node_time", node_time, count), return_inverse=True)
        times = ranks.astype(np.int32)
    if edge_time is not None:
        ends = _given_ends(graph)
        came = _checked("edge_time", edge_time, len(ends[0]))
        if node_time is None:
            distinct, times = _first_edge_ranks(count, ends, came)
        late = late_rows(*ends, _link_times(distinct, times, ends, came))
    if isinstance(graph, Graph):
        timed = NodeMarks().with_times(times, late)
        if not timed.has_late_edges:  # the index of a divided graph would have to be put together
            return graph.with_time_ranks(times, None)
        return graph.with_time_ranks(times, timed.link_times(graph.index.cols, graph.index.rows))
    if not isinstance(graph.globals, NodeMarks | LaterNodes | None):
        raise InputError("This tuple has `globals` of its own. Call `prepare` on it first.")
    return graph._replace(globals=NodeMarks.among(graph.globals).with_times(times, late))


def with_test_period(
    graph: jraph.GraphsTuple, is_later: np.ndarray, directed: bool
) -> jraph.GraphsTuple:
    """Marks the `is_later` nodes as the test period, and keeps the edges of `heard_on_arrival`.

    The graph must have times already. `directed` is stored in its `LaterNodes`.
    """
    marks = NodeMarks.among(graph.globals)
    senders, receivers = _given_ends(graph)
    times, link_times = marks.arrays()["times"], marks.link_times(senders, receivers)
    graph = with_edges(graph, heard_on_arrival(times, is_later, senders, receivers, link_times))
    marks = dataclasses.replace(marks, later=LaterNodes.of(is_later, directed))
    return graph._replace(globals=marks)


def with_edges(graph: jraph.GraphsTuple, kept: np.ndarray) -> jraph.GraphsTuple:
    """Returns a single graph with only the edges in the mask `kept`."""
    senders, receivers = _given_ends(graph)
    return graph._replace(
        senders=senders[kept],
        receivers=receivers[kept],
        edges=jax.tree.map(lambda values: values[kept], graph.edges),
        n_edge=np.array([kept.sum()], np.int32),
    )


def are_too_late(came: np.ndarray, earliest: np.ndarray, test_from: float) -> np.ndarray:
    """Returns the mask of the edges that arrived in the test period and later than both their ends.

    `came` has each edge's time, `earliest` the time from which both its ends existed, and
    `test_from` is when the test period starts.
    """
    return (came >= test_from) & (came > earliest)


@numpy_or_jit()
def heard_on_arrival(
    times: Array, new: Array, senders: Array, receivers: Array, link_times: Array | None
) -> Array:
    """Returns the mask of the edges with which one pass scores each `new` node as it arrived.

    From the first new node's time on, messages pass only forwards in time or within one time, and
    only along edges that came with their later node. No old node gets a message from a new one.
    """
    start = times.min(where=new, initial=np.iinfo(times.dtype).max)
    order = array_module(times).maximum(times, start)
    heard = (order[senders] <= order[receivers]) & (new[receivers] | ~new[senders])
    return heard if link_times is None else heard & (link_times < start)


def _given_ends(graph: GraphLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns the senders and receivers of all the caller's edges, in their given order."""
    if not isinstance(graph, Graph):
        return np.asarray(graph.senders), np.asarray(graph.receivers)
    slots = np.asarray(graph.whole.slots)
    return np.asarray(graph.index.cols)[slots], np.asarray(graph.index.rows)[slots]


def _first_edge_ranks(
    count: int, ends: tuple[np.ndarray, np.ndarray], came: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges' distinct times, and for each node the rank of its first edge's time.

    A node without edges comes after all others.
    """
    distinct, ranks = np.unique(came, return_inverse=True)
    times = np.full(count, len(distinct), np.int32)
    for nodes in ends:
        np.minimum.at(times, nodes, ranks.astype(np.int32))
    return distinct, times


def _link_times(
    distinct: np.ndarray, times: np.ndarray, ends: tuple[np.ndarray, np.ndarray], came: np.ndarray
) -> np.ndarray | None:
    """Returns each edge's value of `Graph.link_times`, or None if no edge is later than its nodes.

    `distinct` has the time of each rank, `times` the nodes' ranks, and `came` the edges' times.
    """
    if (came.dtype.kind == "M") != (distinct.dtype.kind == "M"):
        raise InputError("node_time and edge_time must both be dates, or both be numbers.")
    is_late = came > distinct[np.maximum(times[ends[0]], times[ends[1]])]
    if not is_late.any():
        return None
    ranks = np.where(is_late, np.searchsorted(distinct, came, "right") - 1, ON_ARRIVAL)
    return least_by_pair(ends, ranks, ends, ON_ARRIVAL)


def _checked(name: str, given: ArrayLike | None, count: int) -> np.ndarray:
    values = np.asarray(given)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "iufM":
        raise InputError(
            f"{name} must hold {count:,} numbers or dates, but is {values.dtype} of shape "
            f"{values.shape}."
        )
    if not (is_known := np.isfinite(values.ravel())).all():
        raise InputError(f"{name} has no time in place {is_known.argmin()}. Fill it in.")
    return values.ravel()
