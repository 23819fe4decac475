"""A small graph with all that makes partitioning hard, whole and in four parts."""

import functools

import jax
import numpy as np

import jax_filler as jf
from tests import toy

KEY = jax.random.key(0)
NODES = 203


def plain(seed=0, nodes=NODES):
    """Shuffled communities, two hubs, one-way and repeated edges, self loops, isolated nodes."""
    rng = np.random.default_rng(seed)
    linked = nodes - 5
    first = rng.integers(linked, size=2 * nodes)
    second = (first + rng.integers(-6, 7, len(first))) % linked
    hubs = np.repeat([3, linked // 2], linked // 2)
    first, second = np.r_[first, hubs], np.r_[second, rng.integers(linked, size=len(hubs))]
    names = rng.permutation(nodes)
    senders, receivers = names[np.r_[first, second[20:]]], names[np.r_[second, first[20:]]]
    labels = np.argsort(names) * toy.CLASSES // nodes
    features = toy.features(nodes, seed) + np.eye(toy.CLASSES, 6, dtype=np.float32)[labels]
    return toy.graph_of(senders, receivers, features), labels


PLAIN, LABELS = plain()
SPLIT = jf.Split(*(np.arange(NODES) % 3 == part for part in range(3)))


@functools.cache
def graphs(**options):
    whole = jf.prepare(PLAIN, **options)
    return whole, jf.partition(PLAIN, jax.devices(), **options)


def on_both(run, tolerance=1e-4, **options):
    """Asserts that `run(graph)` gives the same for the whole graph and its parts."""
    expected, found = map(run, graphs(**options))
    toy.assert_close(found, expected, tolerance)
    return found
