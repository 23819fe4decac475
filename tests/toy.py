"""Tiny graphs, models and weights that several test folders share."""

import functools
from typing import NamedTuple

import jax
import jraph
import numpy as np

import jax_filler as jf
from jax_filler.core import as_arrays
from jax_filler.models import GAT, GCN, GIN, SAGE, SGC

CLASSES = 3
FIVE = {
    "gcn": GCN((8,), CLASSES),
    "sage": SAGE((8,), CLASSES),
    "sgc": SGC((8,), CLASSES),
    "gat": GAT((8,), CLASSES, heads=2),
    "gin": GIN((8,), CLASSES),
}


def graph_of(senders, receivers, nodes):
    return jraph.GraphsTuple(
        nodes=nodes,
        edges=None,
        senders=np.asarray(senders, np.int64),
        receivers=np.asarray(receivers, np.int64),
        globals=None,
        n_node=np.array([len(nodes)]),
        n_edge=np.array([len(senders)]),
    )


def features(count, seed=0, width=6):
    """Half of them are zero."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, width)) * (rng.random((count, width)) < 0.5)).astype(np.float32)


def path():
    """0-1-2 in both directions, and the isolated node 3."""
    return graph_of([0, 1, 1, 2], [1, 0, 2, 1], features(4))


def ring(count=50):
    here, there = np.arange(count), (np.arange(count) + 1) % count
    return graph_of(np.r_[here, there], np.r_[there, here], features(count))


def random_graph(seed=0, *, nodes=20, edges=60, directed=False):
    """Without loops or repeats, in no order. The last node is isolated."""
    rng = np.random.default_rng(seed)
    pairs = np.argwhere(~np.eye(nodes - 1, dtype=bool) if directed else np.tri(nodes - 1, k=-1))
    pairs = rng.permutation(pairs)[: edges if directed else edges // 2]
    if not directed:
        pairs = rng.permutation(np.r_[pairs, pairs[:, ::-1]])
    return graph_of(*pairs.T, features(nodes, seed))


def adjacency(graph):
    """Dense, `[receivers, senders]`, without self loops."""
    if isinstance(graph, jf.Graph):
        graph = graph.to_graphs_tuple()
    matrix = np.zeros((len(graph.nodes),) * 2)
    np.add.at(matrix, (np.asarray(graph.receivers), np.asarray(graph.senders)), 1)
    np.fill_diagonal(matrix, 0)
    return matrix


def randomised(tree, seed=0, scale=0.4):
    """Random arrays of the same shapes, so that no bias or buffer is zero."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: np.float32(rng.normal(0, scale, leaf.shape)), tree)


@functools.cache
def random_params(model, seed=0):
    """For six features. Nothing is compiled."""
    return randomised(jax.eval_shape(model.init, jax.random.key(0), jf.prepare(path())), seed)


class Problem(NamedTuple):
    """Unpacks into the arguments of `train`."""

    graph: jf.Graph
    labels: np.ndarray
    split: jf.Split


@functools.cache
def problem():
    """60 nodes whose features and edges both tell their class. Nodes 50 and up are isolated."""
    rng = np.random.default_rng(0)
    nodes = np.arange(60)
    labels = nodes % CLASSES
    chance = np.where(labels[:, None] == labels, 0.25, 0.02) * (nodes < 50)[:, None]
    high, low = np.nonzero(np.tril(rng.random((60, 60)) < chance, -1))
    signal = 1.5 * np.eye(CLASSES, 6, dtype=np.float32)[labels]
    graph = graph_of(np.r_[high, low], np.r_[low, high], features(60) + signal)
    split = jf.Split(nodes < 18, (nodes >= 18) & (nodes < 39), nodes >= 39)
    return Problem(jf.prepare(graph), labels, split)


def assert_close(actual, expected, tolerance=1e-4):
    """For arrays or pytrees. NaN equals nothing."""
    actual, expected = as_arrays((actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(left) == np.shape(right)
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)


def seed_of(tree, seed):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[seed], tree)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
