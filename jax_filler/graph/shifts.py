"""Removing edges at random: an exact share for evaluation, or DropEdge for a training step.

Each edge's random number is a hash of the key and the ids of its two ends. So both directions of an
edge always go together, and a partition loses the same edges as the whole graph.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jraph
import numpy as np

from jax_filler import unstable
from jax_filler.errors import InputError, check_rate
from jax_filler.graph.changes import graph_change
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.padding import could_be_padded, with_edges_in_padding
from jax_filler.graph.preparation import prepare
from jax_filler.graph.programs import takes_graphs
from jax_filler.graph.sampling import Sample
from jax_filler.ops import bits
from jax_filler.ops.host import array_module

AnyGraph = TypeVar("AnyGraph", Graph, jraph.GraphsTuple)


def drop_edges(
    graph: GraphLike,
    rate: float | jax.Array,
    *,
    key: jax.Array,
    touching: jax.Array | np.ndarray | None = None,
) -> Graph:
    """Removes the share `rate` of the edges, chosen at random. No shape changes.

    With the same key, a higher rate removes the same edges and more.

    Args:
        graph: a directed or an undirected graph.
        rate: a share between 0 and 1. It may be traced.
        key: the random key that decides which edges go. With a batch of keys, every array of the
            result has that batch's axes in front, for `jax.vmap`.
        touching: a mask `[nodes]`. If it is given, only edges with an end at such a node can go,
            and `rate` is a share of those.

    Example:
        >>> thinned = jf.drop_edges(graph, 0.5, key=key)
        >>> round(float(thinned.mean_degree) / float(graph.mean_degree), 2)
        0.5
    """
    check_rate("The share of edges to drop", rate)
    graph = prepare(graph)
    if touching is not None and (touching.shape != (graph.num_nodes,) or touching.dtype != bool):
        raise InputError(f"`touching` must be a boolean mask over the {graph.num_nodes} nodes.")
    if bits.as_key(key).ndim:
        return jax.vmap(lambda one: drop_edges(graph, rate, key=one, touching=touching))(key)
    share: Any = rate if unstable.is_traced(rate) else np.asarray(rate)
    return _drop_share(graph, share.astype(np.float32), bits.as_key(key), touching)


def thin_edges(graph: AnyGraph, rate: float | jax.Array, key: jax.Array) -> AnyGraph:
    """Applies DropEdge (Rong et al., 2020): each edge goes with probability `rate`.

    It is pure, and returns a graph of the type and the shapes that it was given. Both directions of
    an edge go together, and self loops stay.

    Args:
        graph: a prepared `Graph`, or a `GraphsTuple` from `jraph.pad_with_graphs`. In the tuple,
            dropped edges become edges of the padding graph, so any jraph model can run on the
            result without being attached.
        rate: a probability between 0 and 1. It may be traced.
        key: the random key that decides which edges go. With a batch of keys, every array of the
            result has that batch's axes in front, for `jax.vmap`.

    Raises:
        InputError: for a tuple without padding. Under a trace, where only a batch of one graph can
            be refused, its float features become NaN.

    Example:
        >>> import jraph
        >>> batch = jraph.pad_with_graphs(data.graph, n_node=2048, n_edge=32768)
        >>> thinned = jax.jit(jf.thin_edges)(batch, 1.0, key)
        >>> thinned.n_edge.tolist()
        [0, 32768]
    """
    check_rate("The share of edges to drop", rate)
    if bits.as_key(key).ndim:
        return jax.vmap(lambda one: thin_edges(graph, rate, one))(key)
    if isinstance(graph, Graph):
        return _thin_links(graph, rate, key)
    if not isinstance(graph, jraph.GraphsTuple) or not jax.tree.leaves(graph.nodes):
        raise InputError("Expected a prepared Graph, or a jraph.GraphsTuple with node features.")
    num_nodes = len(jax.tree.leaves(graph.nodes)[0])
    edges = graph._replace(nodes=None, globals=None)
    with jax.ensure_compile_time_eval():
        is_padded = len(graph.n_node) > 1 and could_be_padded(edges, num_nodes)
    if not unstable.is_traced(is_padded) and not is_padded:
        raise InputError(
            "This GraphsTuple has no padding graph to take the dropped edges. Pad it with "
            "`jraph.pad_with_graphs`, or pass `prepare(graph)` and get a `Graph` back."
        )
    # Without padding, the dropped edges get an id out of range, which JAX's segment sums ignore.
    thinned = _thin_tuple(edges, rate, key, num_nodes - jnp.asarray(is_padded, jnp.int32))
    nodes = (
        graph.nodes if not unstable.is_traced(is_padded) else _nan_unless(is_padded, graph.nodes)
    )
    return thinned._replace(nodes=nodes, globals=graph.globals)


@jax.jit(inline=True)
def _thin_tuple(
    graph: jraph.GraphsTuple, rate: float | jax.Array, key: jax.Array, spare_node: jax.Array
) -> jraph.GraphsTuple:
    survives = bits.survives(bits.pair_bits(key, graph.senders, graph.receivers), rate)
    return with_edges_in_padding(graph, survives | (graph.senders == graph.receivers), spare_node)


def _nan_unless(is_valid: bool | jax.Array | np.ndarray, tree: object) -> object:
    """Returns the pytree, with NaN in all of its float arrays unless `is_valid`."""

    def spoil(leaf: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(is_valid, leaf, jnp.nan) if is_float else leaf

    return jax.tree.map(spoil, tree)


@graph_change
def _thin_links(graph: Graph, rate: float | jax.Array, key: jax.Array) -> Graph:
    if isinstance(graph, Sample):
        return graph.thinned(rate, key)
    draws = bits.pair_bits(key, *graph.ends())
    return graph.with_links(graph.links & bits.survives(draws, rate))


@takes_graphs(by_node=("touching",), returns="graph")
@graph_change
def _drop_share(
    graph: Graph, rate: jax.Array, key: jax.Array, touching: jax.Array | np.ndarray | None
) -> Graph:
    """Removes the share `rate` of the eligible links, taking those with the lowest hashes."""
    (cols, rows), among = graph.ends(), graph.links
    if touching is not None:
        among = among & (graph.index.at_rows(touching) | graph.index.at_cols(touching))  # type: ignore[arg-type]
    xp = array_module(among)
    quota = xp.round(rate * among.sum(dtype=np.int32).astype(np.float32)).astype(np.int32)
    if xp is jnp:
        draws = bits.pair_bits(key, cols, rows)
        gone = among & ((draws < _quantile(draws, among, quota)) | (rate >= 1))
        return graph.with_links(graph.links & ~gone)
    slots, links = np.flatnonzero(among)[: None if quota else 0], np.array(graph.links)
    if rate < 1 and quota < len(slots):
        draws = bits.pair_bits(key, cols[slots], rows[slots])
        slots = slots[draws < np.partition(draws, quota)[quota]]
    links[slots] = False
    return graph.with_links(links)


def _quantile(draws: jax.Array, among: jax.Array, rank: jax.Array) -> jax.Array:
    """Returns `sort(draws[among])[rank]` by two 16-bit histograms, as XLA's sort is far slower."""
    value = jnp.uint32(0)
    for shift in (16, 0):
        digits = ((draws >> shift) & 0xFFFF).astype(jnp.int32)
        counts = jnp.zeros(2**16, jnp.int32).at[jnp.where(among, digits, 2**16)].add(1, mode="drop")
        below = (jnp.cumsum(counts) <= rank)[:-1]
        value |= below.sum(dtype=jnp.uint32) << shift
        rank -= jnp.where(below, counts[:-1], 0).sum(dtype=jnp.int32)
        among &= draws >> shift == value >> shift
    return value
