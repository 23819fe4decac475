"""A neighbourhood for a stack of layers: a block for each, so that no row is computed in vain."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from jax_filler.graph import Block, Graph
from jax_filler.graph.block import Slots, make_block
from jax_filler.serving.features import padded, padded_pattern
from jax_filler.serving.store import Store

TIER_STEP = 3


class _Hop(NamedTuple):
    """The slots of some receivers, by row. A row's loop is the edge -1."""

    starts: np.ndarray
    rows: np.ndarray
    cols: np.ndarray
    edges: np.ndarray


class LayerBlocks:
    """All sizes follow from one tier, since each hop reaches about `growth` times as many nodes."""

    def __init__(self, depth: int) -> None:
        self._depth, self._growth, self._row_entries = depth, Typical(), Typical()

    def __call__(self, store: Store, ids: np.ndarray) -> Graph:
        """Its first receivers are `ids`, which are distinct. It is valid until the next call."""
        nodes, hops = ids, []
        for _ in range(self._depth):
            nodes, hop = _expand(store, nodes)
            hops.append(hop)
        needed = [len(ids), *(len(hop.cols) for hop in hops), store.features.entries_of(nodes)]
        for tier in itertools.count():
            rows, slots, entries = self._sizes(store, TIER_STEP**tier)
            if all(np.less_equal(needed, [rows[0], *slots, entries])):
                break
        last, *others = (
            _block(store, hop, nodes, rows[k], rows[k + 1], slots[k]) for k, hop in enumerate(hops)
        )
        features = store.features.padded(nodes, rows[-1], entries)
        return dataclasses.replace(last, nodes=features, earlier=tuple(reversed(others)))

    def _sizes(self, store: Store, unit: int) -> tuple[list[int], list[int], int]:
        """Rows at each distance, slots of each hop, and sparse features' entries."""
        growth = self._growth(max(store.mean_degree + 1, 2))
        row_entries = self._row_entries(2 * store.features.size / max(store.num_rows, 1) + 1)
        reach = [unit * growth**hops for hops in range(self._depth + 1)]
        rows = [min(count, ceiling(store.num_rows)) for count in reach]
        slots = [min(count, ceiling(store.num_rows + len(store.senders))) for count in reach[1:]]
        return rows, slots, min(reach[-1] * row_entries, ceiling(store.features.size))


class Typical:
    """A size that follows the graph's only when that has doubled or halved, to compile seldom."""

    def __init__(self) -> None:
        self._size = 0

    def __call__(self, present: Any) -> int:
        if not self._size / 2 < present < 2 * self._size:
            self._size = round(float(present))
        return self._size


def ceiling(count: int) -> int:
    """A power of two, so that a graph must double before a size changes."""
    return 1 << int(count).bit_length()


def _expand(store: Store, receivers: np.ndarray) -> tuple[np.ndarray, _Hop]:
    """Their senders, which begin with themselves."""
    loops = np.arange(len(receivers))
    edges, rows = store.edges_into(receivers)
    nodes, cols = _numbered(store.scratch.values, receivers, store.senders[edges])
    rows, cols = np.concatenate([rows, loops]), np.concatenate([cols, loops])
    edges = np.concatenate([edges, np.full(len(loops), -1)])
    order = np.argsort(rows, kind="stable")
    starts = np.append(0, np.cumsum(np.bincount(rows)))
    return nodes, _Hop(starts, rows[order], cols[order], edges[order])


def _numbered(
    places: np.ndarray, first: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes, from `first` on, and the place of each of `others`, with no sort.

    Of the scratch `places`, only what is written here is read.
    """
    positions = np.arange(len(others))
    places[others] = positions
    places[first] = -1
    nodes = np.concatenate([first, others[places[others] == positions]])
    places[nodes] = np.arange(len(nodes))
    return nodes, places[others]


def _block(
    store: Store, hop: _Hop, nodes: np.ndarray, receivers: int, senders: int, size: int
) -> Block:
    slots = Slots(
        *padded_pattern(hop.starts, hop.cols, receivers, size),
        links=padded(hop.rows != hop.cols, size),
        loops=padded(hop.edges < 0, size),
        ids=None if store.weights is None else padded(hop.edges, size),
    )
    node_mask = np.arange(receivers) < len(hop.starts) - 1
    ids = padded(nodes[:senders].astype(np.int32), senders)
    return make_block(store, slots, node_mask, senders=ids)
