"""`prepare`, which checks a `jraph.GraphsTuple` and turns it into a `Graph`.

This is where the edges are sorted, the degrees are counted and the sparse back end is chosen, so
that no layer has to do so.
"""

import dataclasses
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.graph.checks import (
    check_shapes,
    check_values,
    checked_kinds,
    checked_weights,
    looks_like_weights,
)
from jax_filler.graph.graph import Graph, GraphLike, Origin, mean_degree, row_totals
from jax_filler.graph.marks import NodeMarks
from jax_filler.graph.padding import Array, last_graphs_nodes, padding_nodes
from jax_filler.ops import SparseIndex, SparseMatrix

HostFeatures: TypeAlias = np.ndarray | scipy.sparse.csr_array

# Near this share of non-zeros, a CPU's sparse and dense products take equally long.
SPARSE_BELOW = 0.2
# Up to this many entries, a padded batch's features stay dense: their shape then never varies.
_MOST_DENSE_IN_A_BATCH = 1 << 20


def prepare(
    graph: GraphLike,
    *,
    padded: bool | None = None,
    sparse_features: bool | None = None,
    backend: str = "auto",
    weights: ArrayLike | bool | None = None,
    is_item: ArrayLike | None = None,
) -> Graph:
    """Checks a graph and builds its sparse index. Do it once, and pass the result around.

    Edges are used as given: nothing is symmetrised, and a repeated edge counts each time. Self
    loops are ignored, because each layer adds the one that its definition asks for. Under a trace,
    the index is built anew on every call. Values cannot be checked there, so a node id out of range
    turns all features and degrees into NaN.

    Args:
        graph: a `GraphsTuple` with `[nodes, features]` in `nodes`, dense or as a SciPy sparse
            matrix. A `Graph` is returned as it is.
        padded: whether `jraph.pad_with_graphs` added padding, which no fit or score then counts.
            By default it is recognised, also under a trace: the batch's last graph has no edge but
            self loops, and has zero features, a repeated loop or an empty graph after it.
        sparse_features: whether to store the features sparse. By default they are if under a fifth
            of them are non-zero, except in a small padded batch. In a padded batch the number of
            stored entries is rounded up, so that similar batches share a compiled program.
        backend: the sparse product's back end, one of `jax_filler.ops.BACKENDS`. It is chosen here,
            once, and `graph.index.backend` names it.
        weights: `[edges]`, each 0 or more, or True to use those in `graph.edges`. They multiply the
            messages of GCN, SAGE, SGC and GIN. With False, every edge counts alike. To train one of
            those models on a graph with a number for each edge, you must pass this option.
        is_item: a mask `[nodes]` of the items, for a graph of users and items. Links are then only
            drawn, ranked and proposed between the two kinds. A dataset's graph brings its own.

    Raises:
        InputError: for node ids out of range, features or weights that are not finite, negative
            weights, or wrong shapes.

    Example:
        >>> prepared = jf.prepare(data.graph)
        >>> model.apply(params, prepared).shape
        (2000, 6)
    """
    if isinstance(graph, Graph):
        options = sparse_features, weights, is_item
        if padded or backend != "auto" or any(option is not None for option in options):
            raise InputError("This graph is prepared already. Pass its `to_graphs_tuple()`.")
        return graph
    if isinstance(graph, jraph.GraphsTuple) and graph.senders is None and graph.receivers is None:
        graph = graph._replace(senders=np.zeros(0, np.int32), receivers=np.zeros(0, np.int32))
    check_shapes(graph)
    if padded and len(graph.n_node) < 2:
        raise InputError("padded=True, but there is no padding graph: use jraph.pad_with_graphs.")
    came_sparse = scipy.sparse.issparse(graph.nodes)
    is_array = came_sparse or isinstance(graph.nodes, jax.Array)
    given = (graph.nodes if is_array else np.asarray(graph.nodes)).dtype
    is_whole = given.kind in "biu" and not came_sparse
    facts: dict[str, Any] = {
        "feature_type": jax.dtypes.canonicalize_dtype(given).name if is_whole else None
    }
    marks = NodeMarks.among(graph.globals)
    if isinstance(graph.globals, NodeMarks):
        facts, graph = facts | marks.arrays(), graph._replace(globals=marks.later)
        facts["schema"] = marks.schema
    if padded is not False and len(graph.n_node) > 1 and "times" in facts:
        # `jraph.pad_with_graphs` does not know of the times, and so has not padded them.
        spare = max(graph.nodes.shape[0] - len(facts["times"]), 0)
        facts["times"] = np.pad(facts["times"], (0, spare))
    facts |= {} if is_item is None else {"is_item": is_item}
    facts |= checked_kinds(graph, facts)
    values = checked_weights(graph, weights)
    if any(unstable.is_traced(leaf) for leaf in jax.tree.leaves((graph, values, facts))):
        facts.pop("times", None)  # only the host reads them
        return dataclasses.replace(_traced(graph, values, padded, backend), **facts)

    with np.errstate(over="ignore"):
        # A copy, as SciPy sorts a matrix's entries in place.
        convert = partial(scipy.sparse.csr_array, copy=True) if came_sparse else np.asarray
        features: Any = convert(graph.nodes, dtype=np.float32)
    check_values(graph, features, facts.get("is_item"))
    node_mask = _real_nodes(graph._replace(nodes=features), padded, np)
    is_padded = not node_mask.all()
    if not is_padded and "times" in facts:  # Only padding may lack times.
        checked_kinds(graph, {"times": marks.arrays()["times"]})
    if sparse_features is None:
        sparse_features = _is_better_sparse(features, int(node_mask.sum()))
    if came_sparse and not sparse_features:
        features = features.toarray()
    # A tuple that a jitted function closes over is concrete, and must stay so here.
    with jax.ensure_compile_time_eval():
        built = _assemble(graph._replace(nodes=features), values, node_mask, backend, np)
        if is_padded and backend == "auto" and built.index.buckets is not None:
            # The buckets' shapes follow the degrees, so each batch would compile anew.
            built = dataclasses.replace(built, index=built.index.with_backend("segment"))
        if sparse_features:
            nodes = _sparse(features, int(node_mask.sum()), built.index.backend)
            built = dataclasses.replace(built, nodes=nodes)
        facts["link_times"] = marks.link_times(built.index.cols, built.index.rows)
        is_open = weights is None and looks_like_weights(graph.edges, is_padded)
        built = dataclasses.replace(
            built, may_have_weights=is_open, came_sparse=came_sparse, **facts
        )
        return jax.device_put(built)


def _real_nodes(graph: jraph.GraphsTuple, padded: bool | None, xp: ModuleType) -> Array:
    """Returns the mask `[nodes]` that is false for jraph's padding."""
    num_nodes = graph.nodes.shape[0]
    if padded is False or len(graph.n_node) < 2:
        return xp.ones(num_nodes, bool)
    structure = ("n_node", "senders", "receivers")
    graph = graph._replace(**{name: xp.asarray(getattr(graph, name)) for name in structure})
    if padded:
        return ~last_graphs_nodes(graph.n_node, num_nodes)
    return ~padding_nodes(graph, (graph.nodes != 0).sum(axis=1) == 0)


def _is_better_sparse(features: HostFeatures, real: int) -> bool:
    """Decides the features' default storage. Any rows after the first `real` are padding."""
    rows, width = features.shape
    if real < rows and rows * width <= _MOST_DENSE_IN_A_BATCH:
        return False
    entries = np.count_nonzero(features if isinstance(features, np.ndarray) else features.data)
    return int(entries) < SPARSE_BELOW * real * width


def _sparse(features: HostFeatures, real: int, backend: str) -> SparseMatrix:
    """Stores the features sparse. If rows after the first `real` are padding, so are some entries.

    There is room for a batch as dense as this one with no padding node, rounded up to a power of
    two. Batches from one dataset therefore get one size, or two if they straddle a power.
    """
    count, width = features.shape
    if real == count:
        return SparseMatrix.from_dense(features, backend=backend)
    rows, cols, values = scipy.sparse.find(scipy.sparse.csr_array(features))
    room = 1 << (len(values) * count // max(real, 1)).bit_length()
    spare = np.arange(room - len(values))
    rows, cols = np.r_[rows, real + spare % (count - real)], np.r_[cols, spare % width]
    index, order = SparseIndex.from_coordinates(rows, cols, (count, width), backend=backend)
    return SparseMatrix(index, jax.device_put(np.pad(values, (0, len(spare)))[np.asarray(order)]))


def _traced(
    graph: jraph.GraphsTuple, weights: ArrayLike | None, padded: bool | None, backend: str
) -> Graph:
    """Prepares a graph under a trace, where a bad id or a negative weight can only give NaN."""
    ids = jnp.concatenate([jnp.asarray(graph.senders), jnp.asarray(graph.receivers)])
    poison = jnp.where(((ids >= 0) & (ids < graph.nodes.shape[0])).all(), jnp.float32(1), jnp.nan)
    if weights is not None:
        weights = jnp.where(jnp.asarray(weights) >= 0, weights, jnp.nan)
    graph = graph._replace(nodes=poison * jnp.asarray(graph.nodes, jnp.float32))
    built = _assemble(graph, weights, _real_nodes(graph, padded, jnp), backend, jnp)
    return dataclasses.replace(built, degree=poison * built.degree)


def _assemble(
    graph: jraph.GraphsTuple, weights: Any, node_mask: Any, backend: str, xp: ModuleType
) -> Graph:
    """Builds the `Graph`, with a self loop for each node and all slots sorted by receiver.

    `xp` is NumPy on the host and `jax.numpy` under a trace.
    """
    num_nodes, num_edges = graph.nodes.shape[0], np.shape(graph.senders)[0]
    n_node, n_edge = xp.asarray(graph.n_node, np.int32), xp.asarray(graph.n_edge, np.int32)
    every_node = xp.arange(num_nodes, dtype=np.int32)
    receivers = xp.concatenate([xp.asarray(graph.receivers, np.int32), every_node])
    senders = xp.concatenate([xp.asarray(graph.senders, np.int32), every_node])
    index, order = SparseIndex.from_coordinates(
        receivers, senders, (num_nodes, num_nodes), backend=backend
    )
    order = xp.asarray(order)
    links = receivers != senders
    if len(n_node) > 1:
        links = links & node_mask[receivers] & node_mask[senders]
    links = links[order]
    loop_weights = None
    if weights is not None:
        looped = xp.where(receivers == senders, receivers, num_nodes)[:num_edges]
        loop_weights = _scattered(xp.ones(num_nodes + 1, np.float32), looped, weights)[:-1]
        weights = xp.concatenate([weights, xp.ones(num_nodes, np.float32)])[order]
    slots = _scattered(xp.empty_like(order), order, xp.arange(order.size, dtype=np.int32))
    degree = row_totals(index, links)
    origin = Origin(slots[:num_edges], graph.edges, graph.globals, n_node, n_edge)
    return Graph(
        nodes=graph.nodes,
        index=index,
        links=links,
        loops=order >= num_edges,
        degree=degree,
        mean_degree=mean_degree(degree, node_mask, origin),
        node_mask=node_mask,
        numbers=every_node,
        origin=origin,
        weights=weights,
        weight_sum=None if weights is None else row_totals(index, links * weights),
        loop_weights=loop_weights,
    )


def _scattered(
    array: jax.Array | np.ndarray, places: jax.Array | np.ndarray, values: ArrayLike
) -> Any:
    """Sets `array[places] = values` and returns the result. A NumPy array is changed in place."""
    if isinstance(array, jax.Array):
        return array.at[places].set(values)
    array[places] = values
    return array
