"""`partition`, and `Partitioned`, which shows its result whole and in the original order.

It wraps the sharded `Parts` that compiled code reads, and converts arrays between the two orders.
Code that knows nothing of partitions therefore gives right results on it, at a cost in host memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, Unpack, cast

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError, check_not_traced
from jax_filler.graph.features import Features, dense
from jax_filler.graph.graph import Graph, GraphLike, Origin
from jax_filler.graph.marks import LaterNodes
from jax_filler.graph.partitioning.layout import CutOptions, PartsLayout, cut, in_host_memory
from jax_filler.graph.partitioning.parts import BUILT_IN_ONLY, Parts, assemble
from jax_filler.graph.preparation import prepare
from jax_filler.graph.programs import Divided
from jax_filler.graph.sharding import Devices, mesh_of, replicate
from jax_filler.ops import SparseIndex, SparseMatrix
from jax_filler.ops.index import sorted_index
from jax_filler.ops.rows import BY_PART, PARTS, over_mesh, sharded_like, take_rows


class _Collected:
    """A descriptor for an attribute of `Partitioned` that is assembled from the parts when read.

    `how` names the method that assembles it, or is None if the parts' value serves as it is. A
    NumPy result is made read-only and cached.
    """

    def __init__(self, how: str | None) -> None:
        self._how = how

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, graph: "Partitioned | None", owner: type | None = None) -> Any:
        if graph is None:
            return self
        value = getattr(graph.parts, self._name)
        if value is not None and self._how is not None:
            value = getattr(graph, self._how)(value)
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
            vars(graph)[self._name] = value
        return value


@jax.tree_util.register_pytree_node_class
class Partitioned(Graph, Divided):
    """The `Graph` that `partition` returns. Its arrays are divided among several devices.

    Reading an attribute assembles it on the host, in the caller's order of nodes. If the devices
    belong to several hosts, all of them must read it. The models and fits read only `parts`.
    """

    nodes: _Collected = _Collected("_collect_features")
    degree: _Collected = _Collected("collect")
    node_mask: _Collected = _Collected("collect")
    numbers: _Collected = _Collected("collect")
    is_item: _Collected = _Collected("collect")
    weight_sum: _Collected = _Collected("collect")
    loop_weights: _Collected = _Collected("collect")
    times: _Collected = _Collected("collect")
    link_times: _Collected = _Collected("collect_slots")
    links: _Collected = _Collected("collect_slots")
    loops: _Collected = _Collected("collect_slots")
    weights: _Collected = _Collected("collect_slots")
    mean_degree: _Collected = _Collected(None)
    may_have_weights: _Collected = _Collected(None)
    feature_type: _Collected = _Collected(None)
    came_sparse: _Collected = _Collected(None)
    schema: _Collected = _Collected(None)
    num_features: _Collected = _Collected(None)
    is_weighted: _Collected = _Collected(None)
    is_divided: _Collected = _Collected(None)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @classmethod
    def of(cls, layout: PartsLayout, mesh: Mesh, backend: str) -> Self:
        """Puts the parts of a `layout` on the devices of `mesh`."""
        parts = assemble(layout.description, layout.arrays, mesh, backend)
        return cls(dataclasses.replace(parts, schema=layout.schema))

    def __repr__(self) -> str:
        nodes, slots = self.parts.whole_size
        return f"Partitioned({nodes:,} nodes, {slots - nodes:,} edges, {self.mesh.size} devices)"

    def tree_flatten(self) -> tuple[tuple[Parts], None]:
        return (self.parts,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Parts]) -> Self:
        return cls(*children)

    @property
    def parts(self) -> Parts:
        return self._parts

    @property
    def mesh(self) -> Mesh:
        return self.parts.mesh

    @property
    def num_nodes(self) -> int:
        return self.parts.whole_size[0]

    @property
    def backend(self) -> str:
        return self.parts.backend

    def describe_backend(self) -> str:
        return self.parts.describe_backend()

    def has_features_of(self, other: Graph) -> bool:
        return isinstance(other, Partitioned) and self.parts.has_features_of(other.parts)

    def with_parts(self, parts: object) -> Self:
        return type(self)(cast(Parts, parts))

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        return np.concatenate(list(_parts_on_host(self.parts.places)))[nodes]

    def features_of(self, nodes: np.ndarray) -> np.ndarray | scipy.sparse.csr_array:
        if isinstance(self.parts.nodes, SparseMatrix):
            return super().features_of(nodes)
        rows = np.resize(self.rows_of(nodes), len(nodes) + -len(nodes) % self.mesh.size)
        taken = _take_rows(self.parts.nodes, rows)
        return np.concatenate(list(_parts_on_host(taken)))[: len(nodes)]

    def collect(self, rows: jax.Array) -> Any:
        """Puts the rows of `parts` in the whole graph's order, in NumPy unless traced."""
        if unstable.is_traced(rows) or unstable.is_traced(self.parts.places):
            return take_rows(rows, self.parts.places)[: self.num_nodes]
        return _put_together(rows, self.members, self.num_nodes)

    def distribute(self, rows: jax.Array | np.ndarray, fill: float = 0) -> jax.Array:
        """Shards an array over the whole graph's nodes like `parts`, with `fill` in the padding."""
        if unstable.is_traced(rows) or unstable.is_traced(self.parts.sender_ids):
            ids, spare = self.parts.sender_ids, self.parts.num_nodes - self.num_nodes
            rows = jnp.pad(rows, [(0, spare)] + [(0, 0)] * (rows.ndim - 1), constant_values=fill)
            return take_rows(sharded_like(ids, rows), jnp.where(ids < 0, self.num_nodes, ids))
        return _dealt(np.asarray(rows), self.parts.sender_ids, fill)

    def distribute_slots(self, values: ArrayLike) -> jax.Array:
        """Shards an array over the whole graph's slots like `parts`. It cannot be traced."""
        if unstable.is_traced(values):
            raise InputError(BUILT_IN_ONLY)
        return _dealt(np.asarray(values), self.parts.slot_ids, 0)

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """The ids of each part's nodes, in the order of that part's rows."""
        return _real_ids(self.parts.sender_ids)

    def owners(self) -> np.ndarray:
        """Returns `[nodes]` with each node's part, which is its device's position in the mesh."""
        owners = np.zeros(self.num_nodes, np.int32)
        for part, ids in enumerate(self.members):
            owners[ids] = part
        return owners

    def later_nodes(self) -> np.ndarray | None:
        return None if self.parts.is_later is None else self.collect(self.parts.is_later)

    @functools.cached_property
    def index(self) -> SparseIndex:
        with jax.ensure_compile_time_eval():
            senders, receivers = map(self.collect_slots, self.parts.ends())
        index, _ = sorted_index(receivers, senders, (self.num_nodes,) * 2)
        return dataclasses.replace(index, backend=self.backend)

    @property
    def origin(self) -> Origin:
        edges = self.collect_slots(self.parts.edge_ids)
        slots: Any = np.zeros(len(edges) - self.num_nodes, np.int32)
        slots[edges[edges >= 0]] = np.flatnonzero(edges >= 0)
        later = self.later_nodes()
        period = None if later is None else LaterNodes.of(later, self.parts.is_directed)
        counts: Any = np.array([[self.num_nodes], [len(slots)]], np.int32)
        return Origin(slots, None, period, *counts)

    def on_host(self) -> Graph:
        """Assembles the whole graph as a plain `Graph` on the host."""
        return Graph(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(Graph)}
        )

    def rebuilt(self, change: Callable[[Graph], Graph], kept: np.ndarray | None = None) -> Self:
        """Changes the whole graph in host memory, and puts each node on the device that it had."""
        with in_host_memory():
            owners = self.owners() if kept is None else self.owners()[kept]
            layout = cut(change(self.on_host()), self.mesh.size, owners)
            return self.of(layout, self.mesh, self.backend)

    def with_features(self, nodes: np.ndarray | scipy.sparse.sparray) -> Self:
        if isinstance(nodes, np.ndarray):
            return self.with_parts(dataclasses.replace(self.parts, nodes=self.distribute(nodes)))
        return self.rebuilt(lambda whole: whole.with_features(nodes))

    def with_time_ranks(self, times: np.ndarray, link_times: np.ndarray | None) -> Self:
        by_slot = None if link_times is None else self.distribute_slots(link_times)
        parts = dataclasses.replace(self.parts, times=self.distribute(times), link_times=by_slot)
        return self.with_parts(parts)

    def to_graphs_tuple(self) -> jraph.GraphsTuple:
        return self.on_host().to_graphs_tuple()

    def with_links(self, links: jax.Array | np.ndarray) -> Self:
        return self.with_parts(self.parts.with_links(self.distribute_slots(links)))

    def without_nodes(self, hidden: jax.Array | np.ndarray) -> Self:
        return self.with_parts(self.parts.without_nodes(self.distribute(hidden)))

    def as_new(self, nodes: jax.Array | np.ndarray) -> Self:
        return self.with_parts(self.parts.as_new(self.distribute(nodes)))

    def collect_slots(self, values: jax.Array) -> np.ndarray:
        """Puts an array over the slots of `parts` in the whole graph's order, on the host."""
        if unstable.is_traced(values):
            raise InputError(BUILT_IN_ONLY)
        return _put_together(values, _real_ids(self.parts.slot_ids), self.parts.whole_size[1])

    def _collect_features(self, h: Features) -> Features:
        if not isinstance(h, SparseMatrix) or unstable.is_traced(h.values):
            return self.collect(dense(h))
        with jax.ensure_compile_time_eval():
            entries = h.values, h.index.at_rows(self.parts.sender_ids), h.index.cols
        values, rows, cols = (np.concatenate(list(_parts_on_host(array))) for array in entries)
        is_entry, shape = values != 0, (self.num_nodes, h.shape[1])
        table = scipy.sparse.csr_array((values[is_entry], (rows[is_entry], cols[is_entry])), shape)
        index, order = sorted_index(table.tocoo().row, table.indices, shape)
        return SparseMatrix(dataclasses.replace(index, backend=self.backend), table.data[order])


def partition(graph: GraphLike, devices: Devices, **options: Unpack[CutOptions]) -> Graph:
    """Divides a graph among `devices`, each of which holds only its own nodes and their edges.

    The built-in models, `train`, `drop_edges`, `evaluate`, the fits and `harden` take the result as
    any other graph, and give the same results within rounding. Outputs come back as NumPy arrays,
    in the nodes' original order. Edge features and globals, which those functions do not read, are
    not kept.

    METIS makes the cut if it is installed, as the extra `metis`. Otherwise each part is a range of
    node ids, which saves little memory unless neighbours have close ids.

    Args:
        graph: a single graph, neither batched nor padded. A `GraphsTuple` is never put on one
            device as a whole. Every host must pass the same graph; to spare them that, see
            `save_parts`.
        devices: the devices of this host or of several. With one device, the result is a plain
            `Graph` on it.
        **options: for a `GraphsTuple`, the options of `prepare`. For a cut of your own, pass
            `owners [nodes]`, the position of each node's device in `devices`.

    Example:
        >>> parts = jf.partition(data.graph, jax.devices())
        >>> np.allclose(model.apply(params, parts), model.apply(params, graph), atol=0.05)
        True
    """
    check_not_traced("partition", "`model.apply` with its result", graph)
    if (mesh := mesh_of(devices, PARTS)) is None:
        raise InputError("devices must be a list such as jax.devices(), but is None.")
    rest: dict[str, Any] = dict(options)
    owners = rest.pop("owners", None)
    if mesh.size == 1:
        graph = graph.on_host() if isinstance(graph, Graph) else graph
        return replicate(prepare(graph, **rest), devices)
    backend = graph.backend if isinstance(graph, Graph) else rest.pop("backend", "auto")
    layout = cut(graph, mesh.size, owners, **rest)
    return Partitioned.of(layout, mesh, backend)


_take_rows = jax.jit(take_rows)


def _real_ids(ids: jax.Array) -> list[np.ndarray]:
    """Returns each part's ids on the host, without the -1s that pad its end."""
    with jax.ensure_compile_time_eval():
        return [part[part >= 0] for part in _parts_on_host(ids)]


def _put_together(values: jax.Array, ids: list[np.ndarray], count: int) -> np.ndarray:
    """Copies each part's rows of `values` to the rows `ids[part]` of one NumPy array."""
    whole = np.empty((count, *values.shape[1:]), values.dtype)
    with jax.ensure_compile_time_eval():
        for part, places in zip(_parts_on_host(values), ids, strict=True):
            whole[places] = part[: len(places)]
    return whole


def _dealt(values: np.ndarray, ids: jax.Array, fill: float) -> jax.Array:
    """Returns `values[ids]`, sharded like `ids`, with `fill` where an id is -1.

    Each host builds only the rows of its own devices.
    """

    def of_device(shard: jax.Shard) -> jax.Array:
        places = np.asarray(shard.data)
        rows = values[places]
        rows[places < 0] = fill
        return jax.device_put(rows, shard.device)

    sharding = NamedSharding(ids.sharding.mesh, BY_PART)  # type: ignore[attr-defined]
    with jax.ensure_compile_time_eval():
        parts = list(map(of_device, ids.addressable_shards))
    return jax.make_array_from_single_device_arrays(ids.shape + values.shape[1:], sharding, parts)


def _parts_on_host(array: jax.Array) -> Iterator[np.ndarray]:
    """Yields each device's rows of a sharded array in turn. All hosts must call this.

    Rows travel one part at a time, so no device ever has to hold the whole array.
    """
    mesh = array.sharding.mesh  # type: ignore[attr-defined]
    array = _in_parts(array, mesh)
    at_hand = {shard.device: shard.data for shard in array.addressable_shards}
    for part, device in enumerate(mesh.devices):
        yield np.asarray(_one_part(array, part, mesh) if mesh.is_multi_process else at_hand[device])


def _in_parts(array: jax.Array, mesh: Mesh) -> jax.Array:
    sharding = NamedSharding(mesh, BY_PART)
    is_so = array.sharding.is_equivalent_to(sharding, array.ndim)
    return array if is_so else jax.device_put(array, sharding)


@functools.partial(jax.jit, static_argnums=2)
def _one_part(array: jax.Array, part: int, mesh: Mesh) -> jax.Array:
    """Copies one part's rows to every device, as a sum in which all other parts give zeros."""

    def sent(own: jax.Array, is_wanted: jax.Array) -> jax.Array:
        return jax.lax.psum(jnp.where(is_wanted, own, 0), PARTS).astype(own.dtype)

    return over_mesh(mesh, sent, result=PartitionSpec())(array, np.arange(mesh.size) == part)
