"""Converts the graphs of PyG, SciPy and NetworkX to `jraph.GraphsTuple`s.

The conversions do not tidy the edges: a directed graph stays directed, and self loops stay.
Features become float32, and the ids of nodes int32.
"""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import jraph
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jax_filler.adapters.tensors import to_numpy
from jax_filler.errors import InputError
from jax_filler.graph.checks import check_shapes, check_values
from jax_filler.graph.periods import are_too_late, with_edges, with_test_period, with_times
from jax_filler.support.pyg_modules import ends_of

if TYPE_CHECKING:
    import networkx
    import pandas
    from torch_geometric.data import Data

Matrix: TypeAlias = Union[ArrayLike, scipy.sparse.sparray, "pandas.DataFrame"]


def graph_from_pyg(data: "Data", *, time: str | None = "time") -> jraph.GraphsTuple:
    """Converts a PyG `Data` or `Batch` to a `GraphsTuple`, without its labels and masks.

    `edge_attr` or `edge_weight` becomes `edges`. If the data has both, `edges` is a dict under
    those two names. In place of `edge_index` the data may have `adj_t`, whose values are the
    weights unless all are 1. Built-in models use weights after `prepare(graph, weights=True)`.

    Args:
        data: the graph.
        time: the name of the attribute with the nodes' times, or None to leave them out. If `data`
            has that attribute, the graph carries those times and `edge_time`. If its `test_mask`
            then holds the latest nodes, the graph is split by time as a dataset is: no fit sees the
            test period, and no edge leads back from it. The times of a `Batch` or of a sampled
            batch are left out.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> pair = Data(x=torch.eye(2), edge_index=torch.tensor([[0], [1]]))
        >>> jf.adapters.graph_from_pyg(pair).receivers.tolist()
        [1]
    """
    if hasattr(data, "node_types"):
        raise InputError("This is a heterogeneous graph. Pass its `to_homogeneous()`.")
    given = {
        name: getattr(data, name, None) for name in ("x", "edge_index", "edge_attr", "edge_weight")
    }
    if given["edge_index"] is None and getattr(data, "adj_t", None) is not None:
        *pair, values = ends_of(data.adj_t)
        given["edge_index"] = np.stack([to_numpy(ids) for ids in pair])
        if values is not None and (values != 1).any():
            given["edge_weight" if values.ndim == 1 else "edge_attr"] = values
    for name in ("x", "edge_index"):
        if given[name] is None:
            raise InputError(f"Expected a PyG Data object with `{name}`, but there is none.")
    ends = to_numpy(given["edge_index"])
    if ends.ndim != 2 or len(ends) != 2:
        raise InputError(f"edge_index must have the shape [2, edges], but has {list(ends.shape)}.")
    edges = {
        name: to_numpy(values)
        for name in ("edge_attr", "edge_weight")
        if (values := given[name]) is not None
    }
    for name, array in edges.items():
        if array.shape[:1] != ends.shape[1:]:
            raise InputError(f"There are {ends.shape[1]} edges, but {name} is {list(array.shape)}.")
    graph = _checked_graph(
        data.x, ends, edges if len(edges) > 1 else next(iter(edges.values()), None)
    )
    if getattr(data, "ptr", None) is None:
        return graph if time is None else _timed(graph, data, time)
    starts = to_numpy(data.ptr)
    owner = np.searchsorted(starts, ends[0], side="right") - 1
    if (np.diff(owner) < 0).any():
        raise InputError("The edges of a Batch must be listed graph by graph: sort edge_index.")
    n_edge = np.bincount(owner, minlength=len(starts) - 1)
    return graph._replace(n_node=np.diff(starts).astype(np.int32), n_edge=n_edge.astype(np.int32))


class PygTimes(NamedTuple):
    """The times that a PyG `Data` carries.

    Attributes:
        nodes: `[nodes]`, the time of each node.
        edges: `[edges]`, the time of each edge, or None if the data has no `edge_time`.
        test_from: the time at which the test period begins, or None if there is no `test_mask`.
    """

    nodes: np.ndarray
    edges: np.ndarray | None
    test_from: float | None


def pyg_times(data: "Data", time: str = "time") -> PygTimes | None:
    """Reads the times of `data`, where `time` names the attribute with the nodes' times.

    Returns None if the nodes have no times, or if the data is a sampled batch. It also returns
    None, with a warning, if the test nodes do not all come after the training and validation nodes.
    """
    # PyG also keeps the times of edges under the name `time`, and `batch_size` marks a sample.
    if not (hasattr(data, time) and time in data and data.is_node_attr(time)):
        if time != "time":
            raise InputError(f"The Data has no attribute {time!r} with a time for each node.")
        return None
    if "batch_size" in data:
        return None
    node_time = to_numpy(data[time]).ravel()
    edge_time = to_numpy(data.edge_time).ravel() if "edge_time" in data else None
    if "test_mask" not in data:
        return PygTimes(node_time, edge_time, None)
    if (test_from := _start_of_testing(data, node_time)) is None:
        warnings.warn(
            f"The test nodes do not all come after the training and validation nodes in `{time}`, "
            "so the times are left out, and a fit sees the nodes and edges of all times. Leave "
            "them out yourself if that is meant.",
            stacklevel=4,
        )
        return None
    return PygTimes(node_time, edge_time, test_from)


def _timed(graph: jraph.GraphsTuple, data: "Data", time: str) -> jraph.GraphsTuple:
    """Returns the graph with the times of `data`, and with the test period that its masks show."""
    if (times := pyg_times(data, time)) is None:
        return graph
    node_time, edge_time, test_from = times
    timed = with_times(graph, node_time, edge_time)
    if test_from is None:
        return timed
    if edge_time is not None:  # each edge is judged alone, as two nodes may be joined many times
        earliest = np.maximum(node_time[graph.senders], node_time[graph.receivers])
        timed = with_edges(timed, ~are_too_late(edge_time, earliest, test_from))
    return with_test_period(timed, node_time >= test_from, data.is_directed())


def _start_of_testing(data: "Data", node_time: np.ndarray) -> float | None:
    """Returns the earliest test node's time, or None unless the masks split the nodes by time.

    They do if all training and validation nodes come before every test node.
    """
    test = to_numpy(data.test_mask).astype(bool)
    others = [to_numpy(data[name]) for name in ("train_mask", "val_mask") if name in data]
    if {mask.shape for mask in (test, *others)} != {node_time.shape} or not test.any():
        return None
    start, fitted = node_time[test].min(), np.any(others, axis=0) if others else ~test
    return None if (node_time[fitted] >= start).any() else start


def graph_from_scipy(adjacency: Matrix, features: Matrix) -> jraph.GraphsTuple:
    """Builds the graph in which each non-zero `adjacency[i, j]` is an edge from `i` to `j`.

    Args:
        adjacency: a sparse or dense matrix `[nodes, nodes]`. Its values become the graph's `edges`,
            of shape `[edges, 1]`.
        features: a sparse or dense matrix `[nodes, features]`.

    Example:
        >>> pair = jf.adapters.graph_from_scipy(np.array([[0, 1], [0, 0]]), np.eye(2))
        >>> pair.senders.tolist(), pair.receivers.tolist()
        ([0], [1])
    """
    table: Any = adjacency
    if hasattr(table, "loc"):  # a DataFrame, which names its nodes
        adjacency = _by_node(table.T, list(table.index)).T
        features = _by_node(features, list(table.index))
    features = to_numpy(features)
    shape = list(np.shape(adjacency))
    if features.ndim != 2 or shape != [len(features)] * 2:
        raise InputError(
            "adjacency must be [nodes, nodes] and features [nodes, features], but they are "
            f"{shape} and {list(features.shape)}."
        )
    matrix = scipy.sparse.csr_array(adjacency, dtype=np.float32, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    entries = matrix.tocoo()
    return _checked_graph(features, np.stack(entries.coords), entries.data[:, None])


def graph_from_networkx(
    network: "networkx.Graph",
    features: Matrix | str | Sequence[str],
    *,
    edge_features: str | Sequence[str] = (),
) -> jraph.GraphsTuple:
    """Converts a NetworkX graph to a `GraphsTuple`, with its nodes in the order of `list(network)`.

    Args:
        network: any kind of NetworkX graph. An undirected edge becomes an edge in each direction,
            and parallel edges are all kept.
        features: the name of a node attribute, several such names, an array `[nodes, features]` in
            the order of the nodes, or a DataFrame indexed by node.
        edge_features: the names of the edge attributes that become `edges`, such as `"weight"`.

    Example:
        >>> import networkx
        >>> jf.adapters.graph_from_networkx(networkx.path_graph(3), np.eye(3)).n_edge.tolist()
        [4]
    """
    if not hasattr(network, "is_directed") or not hasattr(network, "adj"):
        raise InputError(f"Expected a NetworkX graph, but got {type(network).__name__}.")
    rows = {node: row for row, node in enumerate(network)}
    if isinstance(features, str) or (
        isinstance(features, list | tuple) and all(isinstance(name, str) for name in features)
    ):
        features = _attributes("Node", network.nodes(data=True), features)
    features = to_numpy(_by_node(features, list(rows)))
    if features.shape[:1] != (len(rows),):
        raise InputError(
            f"The graph has {len(rows)} nodes, but features is {list(features.shape)}."
        )
    links = list(network.edges(data=True))
    if not network.is_directed():
        links += [(second, first, data) for first, second, data in links if first != second]
    ends = np.array([(rows[first], rows[second]) for first, second, _ in links], np.int64)
    edges = None
    if edge_features:
        edges = _attributes("Edge", (((u, v), data) for u, v, data in links), edge_features)
    return _checked_graph(features, ends.reshape(-1, 2).T, edges)


def _by_node(table: Any, nodes: list[Hashable]) -> Any:
    """Returns a DataFrame with its rows in the order of `nodes`, and any other table unchanged.

    A DataFrame whose index is just 0, 1, 2, ... and names none of the nodes also keeps its order.
    """
    if not hasattr(table, "loc"):
        return table
    missing = [node for node in nodes if node not in table.index]
    if len(missing) == len(nodes) and list(table.index) == list(range(len(table))):
        return table
    if missing or not table.index.is_unique:
        cause = f"lacks the node {missing[0]!r}" if missing else "has a node twice"
        raise InputError(f"The DataFrame's index {cause}. To go by position, pass its to_numpy().")
    return table.loc[nodes]


def _attributes(
    what: str, items: Iterable[tuple[Hashable, Mapping[str, object]]], names: str | Sequence[str]
) -> np.ndarray:
    """Returns a float32 row for each node or edge in `items`, with its named attributes in turn.

    An attribute may be a number or a vector. `what` is "Node" or "Edge", for error messages.
    """
    names = [names] if isinstance(names, str) else list(names)
    rows: list[list[np.ndarray]] = []
    for item, data in items:
        row = []
        for position, name in enumerate(names):
            if data.get(name) is None:
                raise InputError(f"{what} {item!r} has no attribute {name!r}.")
            try:
                row.append(to_numpy(data[name]).astype(np.float32).reshape(-1))
            except (TypeError, ValueError):
                raise InputError(f"{what} {item!r}: {name!r} is not numeric.") from None
            if rows and len(row[-1]) != len(rows[0][position]):
                raise InputError(
                    f"{what} {item!r}: {name!r} has {len(row[-1])} values, but "
                    f"{len(rows[0][position])} elsewhere."
                )
        rows.append(row)
    if not rows or not names:
        return np.zeros((len(rows), len(names)), np.float32)
    return np.stack([np.concatenate(row) for row in rows])


def _checked_graph(
    features: Matrix, ends: np.ndarray, edges: np.ndarray | dict[str, np.ndarray] | None
) -> jraph.GraphsTuple:
    """Builds and validates one graph. `ends` is `[2, edges]`: the senders, then the receivers."""
    nodes, (senders, receivers) = to_numpy(features), ends
    if nodes.dtype.kind not in "biuf":
        raise InputError(f"The features must be numbers, but are {nodes.dtype}.")
    with np.errstate(over="ignore"):
        nodes = nodes.astype(np.float32, copy=False)
    graph = jraph.GraphsTuple(
        nodes=nodes,
        edges=edges,
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=np.array(nodes.shape[:1], np.int32),
        n_edge=np.array([len(senders)], np.int32),
    )
    check_shapes(graph)
    check_values(graph, nodes)  # before int32 can wrap a bad id around
    return graph._replace(senders=senders.astype(np.int32), receivers=receivers.astype(np.int32))
