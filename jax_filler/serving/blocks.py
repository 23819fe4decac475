"""Cuts the neighbourhood of some nodes from a `Store`, for a model that is a stack of layers.

Each layer gets its own bipartite `Block`, as in neighbour sampling but with all neighbours kept, so
that a layer computes only the rows that the next one reads. Other models use `subgraphs`.
"""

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
    """The incoming edges and self loops of one layer's receivers, in CSR order. Each is a *slot*.

    Attributes:
        starts: `[receivers + 1]`, where each receiver's slots start.
        rows: `[slots]`, the position of each slot's receiver among the receivers.
        cols: `[slots]`, the position of each slot's sender among the senders.
        edges: `[slots]`, each slot's edge number in the store, or -1 for the self loop that every
            receiver gets.
    """

    starts: np.ndarray
    rows: np.ndarray
    cols: np.ndarray
    edges: np.ndarray


class LayerBlocks:
    """Builds the blocks for a model of `depth` layers, padded to one of a few sets of shapes.

    Each new set of shapes costs a compilation, so all shapes follow from one integer, the *tier*.
    Tier `t` has room for `TIER_STEP**t` requested nodes, and for `growth` times as many nodes with
    each hop, where `growth` is about the mean degree plus one. A request takes the lowest tier that
    it fits.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._growth, self._row_entries = depth, Typical(), Typical()

    def __call__(self, store: Store, ids: np.ndarray) -> Graph:
        """Returns the last layer's block, which holds the earlier blocks and the input features.

        Its first receivers are `ids`, which are distinct rows of the store. The result is valid
        only until the next call, because the buffer for dense features is reused.
        """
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
        """Returns the padded sizes of the tier that has room for `unit` requested nodes.

        They are the number of nodes within each distance, the number of slots in each hop, and the
        number of stored entries of sparse features.
        """
        growth = self._growth(max(store.mean_degree + 1, 2))
        row_entries = self._row_entries(2 * store.features.size / max(store.num_rows, 1) + 1)
        reach = [unit * growth**hops for hops in range(self._depth + 1)]
        rows = [min(count, ceiling(store.num_rows)) for count in reach]
        slots = [min(count, ceiling(store.num_rows + len(store.senders))) for count in reach[1:]]
        return rows, slots, min(reach[-1] * row_entries, ceiling(store.features.size))


class Typical:
    """An integer that tracks a statistic of the graph, but moves only when that doubles or halves.

    Padded shapes are derived from it, so that a slowly changing graph seldom causes a compilation.
    """

    def __init__(self) -> None:
        self._size = 0

    def __call__(self, present: Any) -> int:
        if not self._size / 2 < present < 2 * self._size:
            self._size = round(float(present))
        return self._size


def ceiling(count: int) -> int:
    """Returns the smallest power of two above `count`, so that a size changes only on doubling."""
    return 1 << int(count).bit_length()


def _expand(store: Store, receivers: np.ndarray) -> tuple[np.ndarray, _Hop]:
    """Returns the senders of these receivers and the hop that joins them.

    The senders begin with the receivers themselves.
    """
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
    """Numbers nodes without sorting them.

    Returns the distinct nodes of `first` and `others`, beginning with `first`, and the position of
    each of `others` among those. `places` is scratch space with an entry for each row of the store.
    It need not be cleared, because only the entries that are written here are read.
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
    """Makes a hop into a block that is padded to `receivers`, `senders` and `size` slots."""
    slots = Slots(
        *padded_pattern(hop.starts, hop.cols, receivers, size),
        links=padded(hop.rows != hop.cols, size),
        loops=padded(hop.edges < 0, size),
        ids=None if store.weights is None else padded(hop.edges, size),
    )
    node_mask = np.arange(receivers) < len(hop.starts) - 1
    ids = padded(nodes[:senders].astype(np.int32), senders)
    return make_block(store, slots, node_mask, senders=ids)
