"""A neighbourhood for any model: a small graph, padded in jraph's way."""

import dataclasses
import itertools
from typing import Any

import jax
import jraph
import numpy as np

from jax_filler.core import Model, Params, predict
from jax_filler.errors import InputError
from jax_filler.graph import Graph, prepare
from jax_filler.serving.blocks import TIER_STEP, ceiling
from jax_filler.serving.store import Growing, Store

_MOST_HOPS = 16
_PROBE_RUNGS = 2 * _MOST_HOPS + 8
_FEWEST_NODES = 256
# Further away, or in half precision, the probe could miss that the last nodes' degrees count.
_HEARD_CLEARLY, _FINEST = 3, 3e-6


class Subgraphs:
    """All edges, in either direction, of the nodes that are under `hops` steps away."""

    def __init__(self, store: Store, hops: int) -> None:
        self._store, self._hops = store, hops
        self._edges_per_node = max(round(float(store.mean_degree)), 2)

    def __call__(self, ids: np.ndarray) -> Graph:
        """Its first nodes are `ids`, which are distinct."""
        store, (nodes, edges) = self._store, _neighbourhood(self._store, ids, self._hops)
        by_id = np.argsort(nodes)
        for tier in itertools.count():
            unit = _FEWEST_NODES * TIER_STEP**tier
            rows = min(unit, ceiling(store.num_nodes))
            slots = min(unit * self._edges_per_node, ceiling(len(store.senders)))
            if len(nodes) < rows and len(edges) <= slots:
                break

        def ends(of_all: np.ndarray) -> np.ndarray:
            places = by_id[np.searchsorted(nodes[by_id], of_all[edges])].astype(np.int32)
            return np.pad(places, (0, slots - len(edges)), constant_values=len(nodes))

        def of_edges(table: np.ndarray) -> np.ndarray:
            values = table[edges]
            return np.pad(values, [(0, slots - len(edges))] + [(0, 0)] * (values.ndim - 1))

        padded = jraph.GraphsTuple(
            nodes=store.features.dense(nodes, rows),
            edges=jax.tree.map(lambda table: of_edges(table.values), store.edge_data),
            senders=ends(store.senders),
            receivers=ends(store.receivers),
            globals=jax.tree.map(_with_padding_graph, store.globals),
            n_node=np.array([len(nodes), rows - len(nodes)]),
            n_edge=np.array([len(edges), slots - len(edges)]),
        )
        weights = None if store.weights is None else of_edges(store.weights)
        graph = prepare(
            padded, padded=True, sparse_features=False, backend="segment", weights=weights
        )
        return dataclasses.replace(graph, mean_degree=store.mean_degree)  # type: ignore[arg-type]


def _with_padding_graph(values: Any) -> Any:
    return np.concatenate([values, values]) if np.shape(values)[:1] == (1,) else values


def _neighbourhood(store: Store, ids: np.ndarray, hops: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, frontier, edges = ids, ids, []
    for _ in range(hops):
        edges += [side.of(frontier)[0] for side in (store.into, store.out_of)]
        frontier = np.setdiff1d(np.r_[store.senders[edges[-2]], store.receivers[edges[-1]]], nodes)
        nodes = np.r_[nodes, frontier]
    return nodes, np.unique(np.concatenate(edges))


def count_hops(model: Model, params: Params, store: Store) -> int:
    """The fewest that give the whole graph's result in the middle of a long ladder.

    What comes from far along a ladder is faint, so all beyond the hops is also made NaN.
    """
    ladder = _ladder(store)
    ids, probe = np.arange(_PROBE_RUNGS - 2, _PROBE_RUNGS + 2), Store(ladder)
    looks_up = getattr(model, "_feature_type", None) is not None  # any NaN then spoils all outputs
    tolerance = max(_FINEST, 4 * getattr(model, "_rounding", 0))
    with jax.default_matmul_precision("highest"):
        for hops in range(1, _MOST_HOPS + 1):
            is_near = np.isin(np.arange(ladder.num_nodes), _neighbourhood(probe, ids, hops)[0])
            nodes: Any = np.where(is_near[:, None] | looks_up, ladder.nodes, np.nan)  # type: ignore[arg-type]
            whole, local = (
                np.asarray(predict(model, params, graph))
                for graph in (dataclasses.replace(ladder, nodes=nodes), Subgraphs(probe, hops)(ids))
            )
            if abs(local[: len(ids)] - whole[ids]).max() <= tolerance * abs(whole[ids]).max():
                return hops + (hops > _HEARD_CLEARLY or tolerance > _FINEST)
    raise InputError(
        f"This model's output for a node depends on more than the nodes within {_MOST_HOPS} hops, "
        "as with pooling over the graph. Use `model.apply` on the whole graph."
    )


def _ladder(store: Store) -> Graph:
    """With one-way rungs here and there, and the data of some real nodes and edges."""
    rng, rails = np.random.default_rng(0), np.arange(2 * _PROBE_RUNGS - 2)
    rungs = np.arange(0, 2 * _PROBE_RUNGS, 2)[rng.random(_PROBE_RUNGS) < 0.7]
    senders, receivers = np.r_[rails, rails + 2, rungs], np.r_[rails + 2, rails, rungs + 1]
    nodes = rng.choice(np.flatnonzero(store.is_node.values), 2 * _PROBE_RUNGS)

    def of_edges(table: Growing) -> np.ndarray:
        return np.resize(table.values[: len(senders)], (len(senders), *table.values.shape[1:]))

    features, data = (
        store.features.dense(nodes, len(nodes)),
        jax.tree.map(of_edges, store.edge_data),
    )
    counts = np.array([[len(nodes)], [len(senders)]])
    return prepare(
        jraph.GraphsTuple(features, data, receivers, senders, store.globals, *counts),
        sparse_features=False,
        weights=None if store.weights is None else np.ones(len(senders)),
    )
