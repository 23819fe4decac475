"""A neighbourhood for a stack of layers: a block for each, so that no row is computed in vain."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from jax_filler.graph import Block, Graph
from jax_filler.graph.block import Slots, make_block
from jax_filler.ops import SparseIndex, SparseMatrix
from jax_filler.serving.store import Store

TIER_STEP = 3
_ALIGNMENT = 64


class _Hop(NamedTuple):
    """The slots of some receivers, by row. A row's loop is the edge -1."""

    starts: np.ndarray
    rows: np.ndarray
    cols: np.ndarray
    edges: np.ndarray


class LayerBlocks:
    """All sizes follow from one tier, since each hop reaches about `growth` times as many nodes."""

    def __init__(self, store: Store, depth: int) -> None:
        self._store, self._depth = store, depth
        self._growth = max(round(float(store.mean_degree)) + 1, 2)
        self._row_entries = 2 * store.features.size // max(store.num_nodes, 1) + 1
        self._places = np.empty(0, np.int32)  # by node; only what a request writes is read
        self._room = np.empty((0, store.features.width), np.float32)

    def __call__(self, ids: np.ndarray) -> Graph:
        """Its first receivers are `ids`, which are distinct. It is valid until the next call."""
        store, nodes, hops = self._store, ids, []
        for _ in range(self._depth):
            nodes, hop = self._expand(nodes)
            hops.append(hop)
        entries = store.features.entries(nodes) if store.features.is_sparse else None
        needed = [len(ids), *(len(hop.cols) for hop in hops), len(entries[0]) if entries else 0]
        for tier in itertools.count():
            rows, slots, most_entries = self._sizes(TIER_STEP**tier)
            if all(np.less_equal(needed, [rows[0], *slots, most_entries])):
                break
        features: Any
        if entries:
            values, columns, starts = entries
            pattern = _padded_pattern(starts, columns, rows[-1], most_entries)
            index = SparseIndex(*pattern, (rows[-1], store.features.width))
            features = SparseMatrix(index, _padded(values, most_entries))  # type: ignore[arg-type]
        else:
            features = store.features.write(nodes, self._room_for(rows[-1]))
        last, *others = (
            self._block(hop, nodes, rows[k], rows[k + 1], slots[k]) for k, hop in enumerate(hops)
        )
        return dataclasses.replace(last, nodes=features, earlier=tuple(reversed(others)))

    def _room_for(self, count: int) -> np.ndarray:
        """Reused, and aligned so that a CPU needs no copy. No edge leads to a row that is stale."""
        if len(self._room) < count:
            size = count * self._room.shape[1]
            flat = np.zeros(size + _ALIGNMENT // 4, np.float32)
            self._room = flat[-flat.ctypes.data % _ALIGNMENT // 4 :][:size].reshape(count, -1)
        return self._room[:count]

    def _expand(self, receivers: np.ndarray) -> tuple[np.ndarray, _Hop]:
        """Their senders, which begin with themselves."""
        store, loops = self._store, np.arange(len(receivers))
        edges, rows = store.into.of(receivers)
        nodes, cols = self._numbered(receivers, store.senders[edges])
        rows, cols = np.concatenate([rows, loops]), np.concatenate([cols, loops])
        edges = np.concatenate([edges, np.full(len(loops), -1)])
        order = np.argsort(rows, kind="stable")
        starts = np.append(0, np.cumsum(np.bincount(rows)))
        return nodes, _Hop(starts, rows[order], cols[order], edges[order])

    def _numbered(self, first: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct nodes, from `first` on, and the place of each of `others`, with no sort."""
        if len(self._places) < self._store.num_nodes:
            self._places = np.empty(ceiling(self._store.num_nodes), np.int32)
        places, positions = self._places, np.arange(len(others))
        places[others] = positions
        places[first] = -1
        nodes = np.concatenate([first, others[places[others] == positions]])
        places[nodes] = np.arange(len(nodes))
        return nodes, places[others]

    def _sizes(self, unit: int) -> tuple[list[int], list[int], int]:
        """Rows at each distance, slots of each hop, and sparse features' entries."""
        store = self._store
        reach = [unit * self._growth**hops for hops in range(self._depth + 1)]
        rows = [min(count, ceiling(store.num_nodes)) for count in reach]
        slots = [min(count, ceiling(store.num_nodes + len(store.senders))) for count in reach[1:]]
        return rows, slots, min(reach[-1] * self._row_entries, ceiling(store.features.size))

    def _block(
        self, hop: _Hop, nodes: np.ndarray, receivers: int, senders: int, size: int
    ) -> Block:
        slots = Slots(
            *_padded_pattern(hop.starts, hop.cols, receivers, size),
            links=_padded(hop.rows != hop.cols, size),
            loops=_padded(hop.edges < 0, size),
            ids=None if self._store.weights is None else _padded(hop.edges, size),
        )
        node_mask = np.arange(receivers) < len(hop.starts) - 1
        ids = _padded(nodes[:senders].astype(np.int32), senders)
        return make_block(self._store, slots, node_mask, senders=ids)


def ceiling(count: int) -> int:
    """A power of two, so that a graph must double before a size changes."""
    return 1 << int(count).bit_length()


def _padded_pattern(
    starts: np.ndarray, cols: np.ndarray, num_rows: int, size: int
) -> tuple[Any, Any, Any]:
    """An index's `indptr`, `rows` and `cols`."""
    rows = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
    return (
        _padded(starts.astype(np.int32), num_rows + 1, starts[-1]),
        _padded(rows, size, num_rows - 1),
        _padded(cols.astype(np.int32), size),
    )


def _padded(values: np.ndarray, size: int, fill: Any = 0) -> np.ndarray:
    padded = np.full(size, fill, values.dtype)
    padded[: len(values)] = values
    return padded
