"""Cuts the neighbourhood of some nodes from a `Store`, for a model whose layers are unknown.

Such a model, as from `jax_filler.adapters`, takes a whole graph. So it gets a small subgraph,
padded as jraph pads a batch: with a second graph that holds the spare nodes and edges. `count_hops`
measures how far that subgraph must reach. A stack of layers uses `blocks` instead.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jraph
import numpy as np

from jax_filler.core import Model, Params, predict
from jax_filler.datasets.matrices import as_dense
from jax_filler.errors import InputError
from jax_filler.graph import Graph, prepare
from jax_filler.serving.arrays import Journal
from jax_filler.serving.blocks import TIER_STEP, Typical, ceiling
from jax_filler.serving.features import padded
from jax_filler.serving.store import Contents, Store
from jax_filler.support import sets

_MOST_HOPS = 16
_PROBE_RUNGS = 2 * _MOST_HOPS + 8
_FEWEST_NODES = 256
# Beyond this many hops, or with a coarser tolerance as in half precision, the probe could miss
# that the outermost nodes' degrees matter. `count_hops` then adds one hop.
_HEARD_CLEARLY, _FINEST = 3, 3e-6


class Subgraphs:
    """Builds the subgraph of all edges into or out of the nodes that are under `hops` steps away.

    It is padded to one of a few sizes, which are `TIER_STEP` times apart, to limit compilations.
    """

    def __init__(self, hops: int) -> None:
        self._hops, self._edges_per_node = hops, Typical()

    def __call__(self, store: Store, ids: np.ndarray) -> Graph:
        """Returns the subgraph. Its first nodes are `ids`, which are distinct rows of the store."""
        nodes, chosen = _neighbourhood(store, ids, self._hops)
        by_id, edges = np.argsort(nodes), store.edges.take(chosen)
        edges_per_node = self._edges_per_node(max(store.mean_degree, 2))
        for tier in itertools.count():
            unit = _FEWEST_NODES * TIER_STEP**tier
            rows = min(unit, ceiling(store.num_rows))
            slots = min(unit * edges_per_node, ceiling(len(store.senders)))
            if len(nodes) < rows and len(chosen) <= slots:
                break

        def places(ends: np.ndarray) -> np.ndarray:
            found = by_id[np.searchsorted(nodes[by_id], ends)].astype(np.int32)
            return padded(found, slots, len(nodes))

        data, weights = jax.tree.map(lambda rows: padded(rows, slots), (edges.data, edges.weights))
        plain = jraph.GraphsTuple(
            nodes=padded(as_dense(store.features.take(nodes)), rows),
            edges=data,
            senders=places(edges.senders),
            receivers=places(edges.receivers),
            globals=jax.tree.map(_with_padding_graph, store.globals),
            n_node=np.array([len(nodes), rows - len(nodes)]),
            n_edge=np.array([len(chosen), slots - len(chosen)]),
        )
        graph = prepare(
            plain, padded=True, sparse_features=False, backend="segment", weights=weights
        )
        of_nodes: Any = {"numbers": store.numbers, "is_item": store.is_item}
        of_nodes = jax.tree.map(lambda column: padded(column[nodes], rows), of_nodes)
        return dataclasses.replace(graph, **of_nodes | {"mean_degree": store.mean_degree})


def _with_padding_graph(values: np.ndarray) -> np.ndarray:
    """Repeats a global feature that has one row, so that the padding graph has a row too."""
    return np.concatenate([values, values]) if np.shape(values)[:1] == (1,) else values


def _neighbourhood(store: Store, ids: np.ndarray, hops: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nodes within `hops` steps, `ids` first, and the edges that reach them."""
    nodes, frontier, edges = ids, ids, []
    for _ in range(hops):
        edges.append(store.edges_at(frontier))
        frontier = sets.without(np.r_[store.senders[edges[-1]], store.receivers[edges[-1]]], nodes)
        nodes = np.r_[nodes, frontier]
    return nodes, sets.distinct(np.concatenate(edges))


def count_hops(model: Model, params: Params, store: Store) -> int:
    """Measures how many hops a subgraph needs for the model to give the whole graph's outputs.

    The probe is a long ladder graph. The result is the smallest number of hops at which the
    subgraph around the ladder's middle gives the same outputs there as the whole ladder, plus one
    if the comparison is too coarse to be sure. A distant node's influence may be too faint to
    measure, so the features beyond the subgraph are also set to NaN in the whole ladder.

    Raises:
        InputError: if `_MOST_HOPS` hops are not enough, as for a model that pools over the graph.
    """
    ladder = _ladder(store)
    ids = np.arange(_PROBE_RUNGS - 2, _PROBE_RUNGS + 2)
    probe = Store(Journal(), Contents.of(ladder), None)
    # If the model takes its features in another type than floats, one NaN spoils all its outputs.
    looks_up = getattr(model, "_feature_type", None) is not None
    tolerance = max(_FINEST, 4 * getattr(model, "_rounding", 0))
    with jax.default_matmul_precision("highest"):
        for hops in range(1, _MOST_HOPS + 1):
            is_near = np.isin(np.arange(ladder.num_nodes), _neighbourhood(probe, ids, hops)[0])
            nodes: Any = np.where(is_near[:, None] | looks_up, ladder.nodes, np.nan)  # type: ignore[arg-type]
            whole, local = (
                np.asarray(predict(model, params, graph))
                for graph in (dataclasses.replace(ladder, nodes=nodes), Subgraphs(hops)(probe, ids))
            )
            if abs(local[: len(ids)] - whole[ids]).max() <= tolerance * abs(whole[ids]).max():
                return hops + (hops > _HEARD_CLEARLY or tolerance > _FINEST)
    raise InputError(
        f"This model's output for a node depends on more than the nodes within {_MOST_HOPS} hops, "
        "as with pooling over the graph. Use `model.apply` on the whole graph."
    )


def _ladder(store: Store) -> Graph:
    """Builds the probe graph: two long undirected paths, joined by one-way rungs here and there.

    Its features and edge data are taken from some of the store's nodes and edges.
    """
    rng, rails = np.random.default_rng(0), np.arange(2 * _PROBE_RUNGS - 2)
    rungs = np.arange(0, 2 * _PROBE_RUNGS, 2)[rng.random(_PROBE_RUNGS) < 0.7]
    senders, receivers = np.r_[rails, rails + 2, rungs], np.r_[rails + 2, rails, rungs + 1]

    def repeated(rows: np.ndarray, count: int) -> np.ndarray:
        """Repeats `rows` to fill `count`. Without any it gives ones: zeros could hide a hop."""
        shape = count, *rows.shape[1:]
        return np.resize(rows[:count], shape) if len(rows) else np.ones(shape, rows.dtype)

    nodes = rng.permutation(np.flatnonzero(store.is_node.values))[: 2 * _PROBE_RUNGS]
    features = repeated(as_dense(store.features.take(nodes)), 2 * _PROBE_RUNGS)
    data = jax.tree.map(lambda column: repeated(column.values, len(senders)), store.edges.data)
    counts = np.array([[len(features)], [len(senders)]])
    ladder = prepare(
        jraph.GraphsTuple(features, data, receivers, senders, store.globals, *counts),
        sparse_features=False,
        weights=None if store.weights is None else np.ones(len(senders)),
    )
    is_item: Any = None if store.is_item is None else np.arange(len(features)) % 2 == 1
    return dataclasses.replace(ladder, is_item=is_item)
