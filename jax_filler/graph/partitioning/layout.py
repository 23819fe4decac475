"""Builds the NumPy arrays of each part of a partitioned graph, following the plan of `cutting.py`.

`parts.py` puts these arrays on devices, and `save_parts` writes them to one file a part.
"""

import functools
import warnings
import zlib
from contextlib import AbstractContextManager
from typing import Any, TypedDict

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.marks import LaterNodes
from jax_filler.graph.partitioning import cutting
from jax_filler.graph.preparation import prepare
from jax_filler.ops import SparseMatrix
from jax_filler.ops.index import sorted_index

# The per-node arrays of a `Graph`, each with the value that its padding holds.
NODE_ARRAYS = {
    "degree": 0,
    "node_mask": False,
    "numbers": -1,
    "is_item": False,
    "weight_sum": 0,
    "loop_weights": 1,
    "times": 0,
}
SLOT_ARRAYS = ("links", "loops", "weights", "link_times")
_MOST_PARTS = 2**16
# A smaller graph takes little memory, however it is cut.
_LARGE_GRAPH = 100_000


class CutOptions(TypedDict, total=False):
    """The keywords of `partition`: `owners`, which it describes, and those of `prepare`."""

    owners: np.ndarray | None
    sparse_features: bool | None
    backend: str
    weights: ArrayLike | bool | None
    is_item: ArrayLike | None


class Description(TypedDict):
    """The facts that all parts of one graph share, as plain values that JSON can hold."""

    parts: int
    nodes: int
    slots: int
    features: int
    hub_slots: int
    mean_degree: float
    may_have_weights: bool
    feature_type: str | None
    came_sparse: bool
    is_directed: bool
    checksum: int


class PartsLayout:
    """A graph on the host that is cut into `count` parts, whose arrays it builds on request.

    `owners [nodes]` gives each node's part. By default `cutting.choose_owners` decides.

    Attributes:
        hubs: the ids of the hubs.
        halos: for each part, the nodes that it reads from other parts.
        route: how the halos' rows are exchanged.
        rows: the number of nodes that every part is padded to.
        slots: the number of slots that every part is padded to.
        description: the facts that all parts share, and that their files hold.
        schema: the graph's `schema`.
    """

    def __init__(self, graph: Graph, count: int, owners: np.ndarray | None = None) -> None:
        if len(graph.whole.n_node) != 1:
            raise InputError("Only a single graph can be partitioned, neither batched nor padded.")
        if count > (most := min(graph.num_nodes, _MOST_PARTS)):
            raise InputError(f"This graph has {most:,} parts at most, and not {count:,}.")
        index: Any = graph.index
        self._graph: Any = graph
        owners = cutting.choose_owners(index, count) if owners is None else owners
        self._owners = owners.astype(np.uint16)
        self._members = cutting.groups(self._owners, count)
        self._places = cutting.ranks(self._owners)
        self._is_hub = cutting.find_hubs(index.indptr, count)
        self.hubs = np.flatnonzero(self._is_hub)
        self._slots = cutting.groups(self._owners[cutting.holders(index, self._is_hub)], count)
        self.halos = [self._halo(part) for part in range(count)]
        self.route = cutting.plan_route(self.halos, self._owners, self._places)
        self.rows, self.slots = _padded_size(self._members), _padded_size(self._slots)
        self._edge_ids = np.full(index.nnz, -1, np.int32)
        self._edge_ids[graph.whole.slots] = np.arange(len(graph.whole.slots), dtype=np.int32)
        period = graph.whole.globals
        self._later = period.mask(graph.num_nodes) if isinstance(period, LaterNodes) else None
        self.schema = graph.schema
        self.description = Description(
            parts=count,
            nodes=graph.num_nodes,
            slots=index.nnz,
            features=graph.nodes.shape[1],
            hub_slots=max(int(self._is_hub[index.rows[ids]].sum()) for ids in self._slots),
            mean_degree=float(graph.mean_degree),
            may_have_weights=graph.may_have_weights,
            feature_type=graph.feature_type,
            came_sparse=graph.came_sparse,
            is_directed=isinstance(period, LaterNodes) and bool(period.directed),
            checksum=_checksum(
                self._owners, graph.nodes, index.cols, graph.links, graph.weights, graph.times
            ),
        )

    def arrays(self, part: int) -> dict[str, np.ndarray]:
        """Returns one part's arrays by name. They have the same shapes in every part."""
        graph, members = self._graph, self._members[part]
        arrays, slots = self._adjacency(part)
        for name in SLOT_ARRAYS:
            if (values := getattr(graph, name)) is not None:
                arrays[name] = _padded(values[slots], self.slots)
        for name, fill in NODE_ARRAYS.items():
            if (values := getattr(graph, name)) is not None:
                arrays[name] = _padded(values[members], self.rows, fill)
        if self._later is not None:
            arrays["is_later"] = _padded(self._later[members], self.rows)
        in_order = slice(part * self.rows, (part + 1) * self.rows)
        places = self._owners[in_order].astype(np.int32) * self.rows + self._places[in_order]
        arrays |= {
            "sender_ids": _padded(members, self.rows, -1),
            "slot_ids": _padded(slots, self.slots, -1),
            "edge_ids": _padded(self._edge_ids[slots], self.slots, -1),
            "places": _padded(places, self.rows),
            **{f"route.{hop}": table[part] for hop, table in enumerate(self.route.hops)},
        }
        if len(self.hubs):
            is_own = self._owners[self.hubs] == part
            arrays["hubs"] = np.where(is_own, self._places[self.hubs], np.int32(self.rows))
        return arrays | self._features(part)

    def _halo(self, part: int) -> np.ndarray:
        is_read = np.zeros(len(self._owners), bool)
        is_read[self._graph.index.cols[self._slots[part]]] = True
        return np.flatnonzero(is_read & (self._owners != part))

    def _adjacency(self, part: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns a part's local index as arrays, and its slots' positions in the whole one."""
        index, slots, hubs = self._graph.index, self._slots[part], len(self.hubs)
        rows, cols = self._places + np.int32(hubs), self._places.copy()
        rows[self.hubs] = np.arange(hubs)
        cols[self.halos[part]] = self.rows + self.route.arrivals[part]
        shape = hubs + self.rows, self.rows + self.route.halo_rows
        ends = rows[index.rows[slots]], cols[index.cols[slots]]
        arrays, order = _index_arrays("index", *ends, shape, self.slots)
        return arrays, slots[order]

    def _features(self, part: int) -> dict[str, np.ndarray]:
        h, members = self._graph.nodes, self._members[part]
        if not isinstance(h, SparseMatrix):
            rows = np.zeros((self.rows, h.shape[1]), h.dtype)
            np.take(h, members, axis=0, out=rows[: len(members)], mode="clip")
            return {"nodes": rows}
        entries, size = self._feature_entries[part], max(map(len, self._feature_entries))
        ends = self._places[h.index.rows[entries]], h.index.cols[entries]
        arrays, _ = _index_arrays("nodes", *ends, (self.rows, h.shape[1]), max(size, 1))
        return arrays | {"nodes.values": _padded(h.values[entries], max(size, 1))}

    @functools.cached_property
    def _feature_entries(self) -> list[np.ndarray]:
        return cutting.groups(self._owners[self._graph.nodes.index.rows], len(self._members))


def _padded_size(parts: list[np.ndarray]) -> int:
    """Returns the size that all parts are padded to, which leaves padding in at least one.

    An array in the whole graph's order is then too short to be mistaken for one over the parts.
    """
    sizes = list(map(len, parts))
    return max(sizes) + (min(sizes) == max(sizes))


def _checksum(*trees: object) -> int:
    arrays = map(np.ascontiguousarray, jax.tree.leaves(trees))
    return functools.reduce(lambda total, array: zlib.crc32(array.data, total), arrays, 0)


def _padded(values: jax.Array | np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    return np.pad(values, (0, size - len(values)), constant_values=fill)


def _index_arrays(
    name: str, rows: ArrayLike, cols: ArrayLike, shape: tuple[int, int], size: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Builds the arrays of a sparse index and its transpose, padded to `size` entries.

    Returns:
        The arrays, whose keys start with `name`, and the order into which the entries were sorted.
    """
    index: Any
    index, order = sorted_index(rows, cols, shape)
    arrays = {
        "indptr": index.indptr,
        "rows": _padded(index.rows, size, shape[0] - 1),
        "cols": _padded(index.cols, size),
        "transposed.indptr": index.transposed.indptr,
        "transposed.rows": _padded(index.transposed.rows, size),
        "transposed.order": _padded(index.transposed.order, size, size - 1),
    }
    return {f"{name}.{field}": array for field, array in arrays.items()}, order


def cut(
    graph: GraphLike, count: int, owners: np.ndarray | None = None, **options: Any
) -> PartsLayout:
    """Prepares a graph in host memory and lays it out in `count` parts, without placing them."""
    graph = graph.on_host() if isinstance(graph, Graph) else graph
    with in_host_memory():
        # Naming a back end keeps `prepare` from timing them all on the whole graph.
        options = options if isinstance(graph, Graph) else {**options, "backend": "segment"}
        whole = jax.device_get(prepare(graph, **options))
    layout = PartsLayout(whole, count, None if owners is None else _checked(owners, whole, count))
    halo = max(map(len, layout.halos)) / layout.rows
    if owners is None and not cutting.has_metis() and whole.num_nodes > _LARGE_GRAPH and halo > 0.5:
        warnings.warn(
            f"Cut into ranges, a part reads {halo:.1f} times its own number of nodes from others. "
            'METIS would save memory and time: pip install "jax-filler[metis]".',
            stacklevel=3,
        )
    return layout


def in_host_memory() -> AbstractContextManager[object]:
    """Returns a context in which new JAX arrays are placed on the CPU, if JAX may use it."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # as with `JAX_PLATFORMS=cuda`
        return jax.default_device(None)


def _checked(owners: ArrayLike, graph: Graph, count: int) -> np.ndarray:
    owners = np.asarray(owners)
    is_list = owners.shape == (graph.num_nodes,) and owners.dtype.kind in "iu"
    if not (is_list and owners.min() >= 0 and owners.max() < count):
        raise InputError(
            f"owners must hold a whole number from 0 to {count - 1} for each of the "
            f"{graph.num_nodes:,} nodes."
        )
    return owners
