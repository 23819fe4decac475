"""The checks that `prepare` makes of a `GraphsTuple`. Each raises an `InputError` with the cause.

Values are checked on the host, before JAX can silently clamp a bad id or truncate it to int32.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jraph
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError

MAX_SLOTS = 2**31 - 1


def check_shapes(graph: jraph.GraphsTuple) -> None:
    """Checks types and shapes. It reads no values, and so also works under a trace."""
    if not isinstance(graph, jraph.GraphsTuple):
        raise InputError(
            f"Expected a jraph.GraphsTuple or a prepared Graph, but got {type(graph).__name__}."
        )
    shape = getattr(graph.nodes, "shape", None)
    is_array = hasattr(graph.nodes, "__array__") or scipy.sparse.issparse(graph.nodes)
    if shape is None or len(shape) != 2 or not is_array:
        found = type(graph.nodes).__name__ + ("" if shape is None else f" of shape {shape}")
        raise InputError(f"graph.nodes must be an array [nodes, features], but is {found}.")
    senders, receivers = np.shape(graph.senders), np.shape(graph.receivers)
    if len(senders) != 1 or senders != receivers:
        raise InputError(
            "graph.senders and graph.receivers must both have the shape [edges], but have "
            f"{senders} and {receivers}."
        )
    for name in ("senders", "receivers"):
        ids = getattr(graph, name)
        dtype = ids.dtype if isinstance(ids, jax.Array) else np.asarray(ids).dtype
        if senders[0] and not np.issubdtype(dtype, np.integer):
            raise InputError(f"graph.{name} must hold integer node ids, but holds {dtype}.")
    if not jax.export.is_symbolic_dim(slots := senders[0] + shape[0]) and slots > MAX_SLOTS:
        raise InputError(f"A graph can have at most {MAX_SLOTS:,} nodes and edges together.")


def check_values(
    graph: jraph.GraphsTuple,
    features: np.ndarray | scipy.sparse.csr_array,
    is_item: np.ndarray | None = None,
) -> None:
    """Checks the counts, the node ids, and that the float32 `features` are finite.

    With `is_item`, it also checks that every edge but a self loop joins a user and an item.
    """
    num_nodes = features.shape[0]
    for name, size in (("n_node", num_nodes), ("n_edge", len(graph.senders))):
        counts = np.asarray(getattr(graph, name))
        if counts.ndim != 1 or counts.sum() != size or (counts < 0).any():
            raise InputError(
                f"graph.{name} must list a count for each graph, adding up to {size}, "
                f"but is {counts}."
            )
    if len(graph.n_node) != len(graph.n_edge):
        raise InputError("graph.n_node and graph.n_edge must list the same number of graphs.")
    for name in ("senders", "receivers"):
        _check_ids(name, np.asarray(getattr(graph, name)), num_nodes)
    if is_item is not None:
        senders, receivers, is_item = map(np.asarray, (graph.senders, graph.receivers, is_item))
        if (alike := (is_item[senders] == is_item[receivers]) & (senders != receivers)).any():
            edge = alike.argmax()
            raise InputError(
                f"Edge {edge} joins the nodes {senders[edge]} and {receivers[edge]}, which are "
                "of one kind. With `is_item`, every edge must join a user and an item."
            )
    # Two reductions find NaN and infinity without a mask of the features' size.
    if features.size and not np.isfinite([features.min(), features.max()]).all():
        entries = scipy.sparse.coo_array(features)
        node, column = (axis[np.isfinite(entries.data).argmin()] for axis in entries.coords)
        raise InputError(
            f"Feature {column} of node {node} is {features[node, column]} in float32. "
            "Replace missing and infinite features, for example by 0 or the column's mean."
        )


def checked_kinds(
    graph: jraph.GraphsTuple, marks: Mapping[str, ArrayLike]
) -> dict[str, np.ndarray]:
    """Checks that the per-node arrays in `marks` have one entry for each of the graph's nodes.

    Returns:
        A dictionary with `is_item` as a checked NumPy mask, or an empty one if `is_item` is missing
            or traced.
    """
    count = graph.nodes.shape[0]
    for name in marks.keys() & {"numbers", "is_item", "times"}:
        if np.shape(marks[name]) != (count,):
            raise InputError(
                f"The graph has {count} nodes, but its `{name}` has the shape "
                f"{np.shape(marks[name])}. Pass one for these nodes, and no `globals` of others."
            )
    if (is_item := marks.get("is_item")) is None or unstable.is_traced(is_item):
        return {}
    if (is_item := np.asarray(is_item)).dtype != bool or is_item.all() or not is_item.any():
        raise InputError("is_item must be a boolean mask, with some users and some items.")
    return {"is_item": is_item}


def looks_like_weights(edges: Any, is_padded: bool) -> bool:
    """Returns whether concrete edge features are one number for each edge, and not all 1.

    In a padded batch the shape alone decides, so that all batches of a stream get the same answer.
    """
    is_column = getattr(edges, "ndim", 0) > 0 and edges.shape[1:] in ((), (1,))
    return is_column and (is_padded or bool((np.asarray(edges) != 1).any()))


def checked_weights(graph: jraph.GraphsTuple, weights: Any) -> jax.Array | np.ndarray | None:
    """Converts the `weights` option of `prepare` to `[edges]` in float32, or to None."""
    if weights is None or weights is False:
        return None
    name, values = ("graph.edges", graph.edges) if weights is True else ("weights", weights)
    values = values if unstable.is_traced(values) else np.asarray(values)
    count = len(graph.senders)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biufV":
        raise InputError(
            f"{name} must hold a weight for each of the {count} edges, but is {values.dtype} of "
            f"shape {values.shape}."
        )
    with np.errstate(over="ignore"):
        values = values.ravel().astype(np.float32)
    if not unstable.is_traced(values) and (wrong := ~(np.isfinite(values) & (values >= 0))).any():
        raise InputError(
            f"{name}[{wrong.argmax()}] is {values[wrong][0]} in float32, but an edge's weight must "
            "be finite and 0 or more."
        )
    return values


def _check_ids(name: str, ids: np.ndarray, num_nodes: int) -> None:
    if not ids.size:
        return
    if ids.min() < 0 or ids.max() >= num_nodes:
        edge = np.flatnonzero((ids < 0) | (ids >= num_nodes))[0]
        raise InputError(
            f"graph.{name}[{edge}] is {ids[edge]}, but the graph has {num_nodes} nodes. "
            f"Number the nodes from 0 to {num_nodes - 1}."
        )
