"""Removing and adding edges. Both directions of an edge always go together."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.errors import InputError, check_positive, check_rate
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.preparation import prepare
from jax_filler.graph.sample import Sample
from jax_filler.ops import bits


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
    """
    check_rate("The share of edges to drop", rate)
    graph = prepare(graph)
    if touching is not None and (touching.shape != (graph.num_nodes,) or touching.dtype != bool):
        raise InputError(f"`touching` must be a boolean mask over the {graph.num_nodes} nodes.")
    changed = _drop_share(graph, jnp.float32(rate), key, touching)
    return dataclasses.replace(graph, **changed)


def thin_edges(graph: Graph, rate: float | jax.Array, key: jax.Array) -> Graph:
    """DropEdge for a training step: each edge goes with probability `rate`, on its own."""
    if isinstance(graph, Sample):
        return graph.thinned(rate, key)
    draws = bits.pair_bits(key, graph.index.cols, graph.index.rows)
    return graph.with_links(graph.links & bits.survives(draws, rate))


def add_edges(graph: GraphLike, share: float, *, key: jax.Array) -> Graph:
    """Adds undirected edges between random unlinked nodes, `share` times as many as there are.

    The arrays grow, so this runs on the host. The new edges come last, with zero edge features.
    In a weighted graph they have the mean weight.
    """
    check_positive("The share of edges to add", share, or_zero=True)
    graph = prepare(graph)
    if len(graph.whole.n_node) != 1:
        raise InputError("add_edges takes a single graph, neither batched nor padded.")
    plain = dataclasses.replace(graph, nodes=jnp.zeros((graph.num_nodes, 0))).to_graphs_tuple()
    count = round(share * np.count_nonzero(graph.links) / 2)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(bits.as_key(key))))
    low, high = _unlinked_pairs(rng, plain.senders, plain.receivers, graph.node_mask, count)
    weights = None
    if graph.weights is not None:
        slots, links = np.asarray(graph.whole.slots), np.asarray(graph.links)
        is_loop = np.asarray(graph.index.rows == graph.index.cols)
        weights = np.asarray(graph.weights)[slots[(links | is_loop)[slots]]]
        weights = np.pad(weights, (0, 2 * count), "mean") if count else weights
    grown = prepare(
        plain._replace(
            senders=np.concatenate([plain.senders, low, high]),
            receivers=np.concatenate([plain.receivers, high, low]),
            edges=jax.tree.map(lambda values: _append_zeros(values, 2 * count), plain.edges),
            n_edge=plain.n_edge + 2 * count,
        ),
        backend=graph.index.backend,
        weights=weights,
    )
    kept = {name: getattr(graph, name) for name in ("nodes", "node_mask", "feature_type")}
    grown = dataclasses.replace(grown, **kept)
    return grown.with_links(grown.links)


def drop_among(graph: Graph, among: jax.Array, rate: float | jax.Array, key: jax.Array) -> Graph:
    """Removes the share `rate` of the links marked in `among`, a mask over the slots."""
    draws = bits.pair_bits(key, graph.index.cols, graph.index.rows)
    quota = jnp.round(rate * among.sum(dtype=jnp.int32)).astype(jnp.int32)

    # Two histograms find the quantile, 16 bits at a time; XLA's sort takes many times longer.
    threshold, undecided = jnp.uint32(0), among
    for shift in (16, 0):
        digits = ((draws >> shift) & 0xFFFF).astype(jnp.int32)
        bins = jnp.where(undecided, digits, 2**16)
        counts = jnp.zeros(2**16, jnp.int32).at[bins].add(1, mode="drop")
        below = (jnp.cumsum(counts) <= quota)[:-1]
        threshold |= below.sum(dtype=jnp.uint32) << shift
        quota -= jnp.where(below, counts[:-1], 0).sum(dtype=jnp.int32)
        undecided &= draws >> shift == threshold >> shift
    return graph.with_links(graph.links & ~(among & ((draws < threshold) | (rate >= 1))))


@jax.jit
def _drop_share(
    graph: Graph, rate: jax.Array, key: jax.Array, touching: jax.Array | None
) -> dict[str, jax.Array]:
    among = graph.links
    if touching is not None:
        among &= touching[graph.index.rows] | touching[graph.index.cols]
    return drop_among(graph, among, rate, key).link_fields()


def _unlinked_pairs(
    rng: np.random.Generator,
    senders: np.ndarray,
    receivers: np.ndarray,
    node_mask: jax.Array,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    size, nodes = len(node_mask), np.flatnonzero(node_mask)

    def encode(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        codes = np.minimum(first, second).astype(np.int64) * size + np.maximum(first, second)
        return codes[first != second]

    taken = np.unique(encode(senders, receivers))
    free = len(nodes) * (len(nodes) - 1) // 2 - len(taken)
    if count > free:
        raise InputError(f"Cannot add {count} edges: only {free} pairs of nodes are unlinked.")
    chosen = np.zeros(0, np.int64)
    while len(chosen) < count:
        drawn = encode(*rng.choice(nodes, (2, 2 * count)))
        chosen = np.union1d(chosen, drawn[~np.isin(drawn, taken)])
    return np.divmod(rng.permutation(chosen)[:count], size)


def _append_zeros(values: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([values, np.zeros((count, *values.shape[1:]), values.dtype)])
