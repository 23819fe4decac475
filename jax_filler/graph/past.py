"""Removes the test period from a graph that is split by time, so that no fit can see the future.

Such a graph carries a `LaterNodes` mark. Training and fitting functions are decorated with
`sees_only_the_past`, so their callers can pass the whole graph.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jraph
import numpy as np
import scipy.sparse

from jax_filler.errors import InputError
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.marks import NodeMarks
from jax_filler.graph.preparation import prepare
from jax_filler.graph.split import Split

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def sees_only_the_past(fit: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a fit so that its `graph`, `labels` and `split` first pass through `past_only`."""
    signature = inspect.signature(fit)

    @functools.wraps(fit)
    def on_the_past(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call, names = signature.bind(*args, **kwargs), ("graph", "labels", "split")
        if isinstance(call.arguments["graph"], list) and call.arguments.get("labels") is None:
            return fit(*args, **kwargs)  # a stream, whose batches are cut as they are read
        past = past_only(*(call.arguments.get(name) for name in names))
        call.arguments.update({n: v for n, v in zip(names, past, strict=True) if v is not None})
        return fit(*call.args, **call.kwargs)

    return on_the_past


def past_only(graph: Any, labels: Any = None, split: Split | None = None) -> tuple[Any, Any, Any]:
    """Returns the graph, its labels and its split without the nodes of the test period.

    `graph` may also be a list of graphs over the same nodes. The nodes are removed rather than
    masked, because their number would otherwise change the random draws. If the graph has no test
    period, all three come back as they are.
    """
    first = graph[0] if isinstance(graph, list) and graph else graph
    if (later := _later_nodes(first)) is None:
        return graph, labels, split
    rows = [np.shape(labels)[:1]] * (labels is not None) + [np.shape(m)[-1:] for m in split or ()]
    if set(rows) - {later.shape}:
        raise InputError(
            f"A graph that is split by time needs labels and masks for its {len(later):,} nodes."
        )
    if split is not None:
        if (later & (np.asarray(split.train, bool) | np.asarray(split.validation, bool))).any():
            raise InputError(
                "This split trains or validates on nodes of the graph's test period. To fit on "
                "all periods, read tables without `time=`, and an .npz with `ignore='node_time'`."
            )
        split = Split(*(np.asarray(mask)[..., ~later] for mask in split))
    graph = [_cut(one, ~later) for one in graph] if isinstance(graph, list) else _cut(graph, ~later)
    return graph, None if labels is None else np.asarray(labels)[~later], split


def _later_nodes(graph: object) -> np.ndarray | None:
    """Returns the mask of the test period, or None if there is none or all of it is hidden."""
    if isinstance(graph, jraph.GraphsTuple) and (period := NodeMarks.among(graph.globals).later):
        return period.mask(np.shape(graph.nodes)[0])
    if isinstance(graph, Graph) and (later := graph.later_nodes()) is not None:
        return later if (later & np.asarray(graph.node_mask)).any() else None
    return None


def _cut(graph: GraphLike, kept: np.ndarray) -> GraphLike:
    """Returns the subgraph of the nodes in the mask `kept`, as the same type of graph."""
    if not isinstance(graph, Graph):
        return _subgraph(graph, kept)[0]
    return graph.rebuilt(functools.partial(_prepared_subgraph, kept=kept), kept)


def _prepared_subgraph(graph: Graph, kept: np.ndarray) -> Graph:
    """Returns the `kept` nodes of a prepared graph, with their weights and their dropped edges."""
    # Dropped edges keep their slots, so that graphs that had the same index still do.
    index, slots = jax.device_get(graph.index), np.asarray(graph.whole.slots)
    plain, inside = _subgraph(graph.with_links(index.rows != index.cols).to_graphs_tuple(), kept)
    weights = None if graph.weights is None else np.asarray(graph.weights)[slots[inside]]
    past = prepare(plain, backend=graph.backend, weights=weights)
    links = np.zeros(past.links.shape, bool)
    links[np.asarray(past.whole.slots)] = np.asarray(graph.links)[slots[inside]]
    return past.with_links(links).without_nodes(~np.asarray(graph.node_mask)[kept])


def _subgraph(graph: jraph.GraphsTuple, kept: np.ndarray) -> tuple[jraph.GraphsTuple, np.ndarray]:
    """Returns the `kept` nodes as a single graph, and the mask of the edges between them."""
    senders, receivers = np.asarray(graph.senders), np.asarray(graph.receivers)
    inside, position = kept[senders] & kept[receivers], np.cumsum(kept, dtype=np.int32) - 1
    as_rows: Callable[..., np.ndarray | scipy.sparse.csr_array] = (
        scipy.sparse.csr_array if scipy.sparse.issparse(graph.nodes) else np.asarray
    )
    subgraph = jraph.GraphsTuple(
        nodes=as_rows(graph.nodes)[kept],
        edges=jax.tree.map(lambda values: np.asarray(values)[inside], graph.edges),
        senders=position[senders[inside]],
        receivers=position[receivers[inside]],
        globals=NodeMarks.among(graph.globals).of_subgraph(kept),
        n_node=np.array([kept.sum()], np.int32),
        n_edge=np.array([inside.sum()], np.int32),
    )
    return subgraph, inside
