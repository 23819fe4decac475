"""Removing edges at random: an exact share for evaluation, or DropEdge for a training step.

Each edge's random number is a hash of the key and the ids of its two ends. So both directions of an
edge always go together, and a partition loses the same edges as the whole graph.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.errors import InputError, check_rate
from jax_filler.graph.changes import graph_change
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.preparation import prepare
from jax_filler.graph.sampling import Sample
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
        graph: a directed or an undirected graph.
        rate: a share between 0 and 1. It may be traced.
        key: the random key that decides which edges go.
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
    touching = None if touching is None else graph.distribute(touching)
    share: Any = rate if unstable.is_traced(rate) else np.asarray(rate)
    return _drop_share(graph, share.astype(np.float32), bits.as_key(key), touching)


@graph_change
def thin_edges(graph: Graph, rate: float | jax.Array, key: jax.Array) -> Graph:
    """Applies DropEdge in training: each edge goes independently, with probability `rate`."""
    if isinstance(graph, Sample):
        return graph.thinned(rate, key)
    draws = bits.pair_bits(key, *graph.ends())
    return graph.with_links(graph.links & bits.survives(draws, rate))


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
