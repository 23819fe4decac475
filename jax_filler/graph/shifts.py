"""Removing and adding edges. Both directions of an edge always go together."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np

from jax_filler import unstable
from jax_filler.errors import InputError, check_positive, check_rate
from jax_filler.graph.changes import graph_change
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.preparation import prepare
from jax_filler.graph.sample import Sample
from jax_filler.ops import bits
from jax_filler.ops.host import array_module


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
        graph: directed or not.
        rate: between 0 and 1. It may be traced.
        key: decides which edges go.
        touching: `[nodes]`; if given, only edges with an end at such a node count and can go.

    Example:
        >>> thinned = jf.drop_edges(graph, 0.5, key=key)
        >>> round(float(thinned.mean_degree) / float(graph.mean_degree), 2)
        0.5
    """
    check_rate("The share of edges to drop", rate)
    graph = prepare(graph)
    if touching is not None and (touching.shape != (graph.num_nodes,) or touching.dtype != bool):
        raise InputError(f"`touching` must be a boolean mask over the {graph.num_nodes} nodes.")
    share: Any = rate if unstable.is_traced(rate) else np.asarray(rate)
    return _drop_share(graph, share.astype(np.float32), bits.as_key(key), touching)


@graph_change
def thin_edges(graph: Graph, rate: float | jax.Array, key: jax.Array) -> Graph:
    """DropEdge for a training step: each edge goes independently, with probability `rate`."""
    if isinstance(graph, Sample):
        return graph.thinned(rate, key)
    draws = bits.pair_bits(key, graph.index.cols, graph.index.rows)
    return graph.with_links(graph.links & bits.survives(draws, rate))


def add_edges(graph: GraphLike, share: float, *, key: jax.Array, room: float = 0.0) -> Graph:
    """Adds undirected edges between random unlinked nodes, `share` times as many as there are.

    The arrays grow, so this runs on the host. The new edges come last, with zero edge features.
    In a weighted graph they have the mean weight.

    Args:
        graph: a single one.
        share: 0 or more.
        key: decides which edges come.
        room: a share to make room for. With the same key, all shares up to it give graphs of one
            shape, which share compiled programs. A higher one adds the same edges and more.

    Example:
        >>> noisy = jf.add_edges(graph, 0.5, key=key)
        >>> round(float(noisy.mean_degree) / float(graph.mean_degree), 2)
        1.5
    """
    check_positive("The share of edges to add", share, or_zero=True)
    check_positive("room", room, or_zero=True)
    graph = prepare(graph)
    if len(graph.whole.n_node) != 1:
        raise InputError("add_edges takes a single graph, neither batched nor padded.")
    no_features: Any = np.zeros((graph.num_nodes, 0))
    plain = dataclasses.replace(graph, nodes=no_features, is_item=None).to_graphs_tuple()
    count, most = (round(s * np.count_nonzero(graph.links) / 2) for s in (share, max(share, room)))
    rng = np.random.default_rng(bits.key_words(key))
    low, high = _unlinked_pairs(rng, plain, np.asarray(graph.node_mask), count, most)
    added, weights = 2 * len(low), None
    if graph.weights is not None:
        weights = np.asarray(graph.weights)[np.asarray(graph.whole.slots)[graph.given_edges()]]
        weights = np.pad(weights, (0, added), "mean") if added else weights
    grown = prepare(
        plain._replace(
            senders=np.concatenate([plain.senders, low, high]),
            receivers=np.concatenate([plain.receivers, high, low]),
            edges=jax.tree.map(lambda values: _append_zeros(values, added), plain.edges),
            n_edge=plain.n_edge + added,
        ),
        backend=graph.index.backend,
        weights=weights,
    )
    links = np.array(grown.links)
    links[np.asarray(grown.whole.slots)[len(plain.senders) :].reshape(2, -1)[:, count:]] = False
    names = "nodes node_mask numbers is_item feature_type may_have_weights came_sparse"
    kept = {name: getattr(graph, name) for name in names.split()}
    return dataclasses.replace(grown, **kept).with_links(links)


@graph_change
def _drop_share(
    graph: Graph, rate: jax.Array, key: jax.Array, touching: jax.Array | np.ndarray | None
) -> Graph:
    rows, cols, among = graph.index.rows, graph.index.cols, graph.links
    if touching is not None:
        among = among & (touching[rows] | touching[cols])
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
    """`sort(draws[among])[rank]`, by two histograms of 16 bits: XLA's sort takes far longer."""
    value = jnp.uint32(0)
    for shift in (16, 0):
        digits = ((draws >> shift) & 0xFFFF).astype(jnp.int32)
        counts = jnp.zeros(2**16, jnp.int32).at[jnp.where(among, digits, 2**16)].add(1, mode="drop")
        below = (jnp.cumsum(counts) <= rank)[:-1]
        value |= below.sum(dtype=jnp.uint32) << shift
        rank -= jnp.where(below, counts[:-1], 0).sum(dtype=jnp.int32)
        among &= draws >> shift == value >> shift
    return value


def _unlinked_pairs(
    rng: np.random.Generator, graph: jraph.GraphsTuple, node_mask: np.ndarray, least: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of `most` pairs in random order, or of all that there are."""
    size, nodes = len(node_mask), np.flatnonzero(node_mask)

    def encode(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        codes = np.minimum(first, second).astype(np.int64) * size + np.maximum(first, second)
        return codes[first != second]

    taken = np.unique(encode(graph.senders, graph.receivers))
    free = len(nodes) * (len(nodes) - 1) // 2 - len(taken)
    if least > free:
        raise InputError(f"Cannot add {least} edges: only {free} pairs of nodes are unlinked.")
    chosen, count = np.zeros(0, np.int64), min(most, free)
    while len(chosen) < count:
        drawn = encode(*rng.choice(nodes, (2, 2 * count)))
        chosen = np.union1d(chosen, drawn[~np.isin(drawn, taken)])
    return np.divmod(rng.permutation(chosen)[:count], size)


def _append_zeros(values: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([values, np.zeros((count, *values.shape[1:]), values.dtype)])
