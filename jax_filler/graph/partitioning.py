"""`partition`, which divides a graph among devices so that none has to hold all of it.

It works in two steps, which saving and loading parts also use: `cut` lays out the parts on the
host, and `assemble` puts them on the devices. `cutting.py` defines parts, halos and hubs.
"""

import dataclasses
import json
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypedDict, Unpack

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_choice, check_not_traced
from jax_filler.graph import cutting
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.layout import NODE_ARRAYS, SLOT_ARRAYS, Description, Layout
from jax_filler.graph.partitioned import Partitioned
from jax_filler.graph.parts import Parts
from jax_filler.graph.preparation import prepare
from jax_filler.graph.sharding import Devices, from_each_host, mesh_of, replicate, replicate_on
from jax_filler.ops import BACKENDS, SparseIndex, SparseMatrix, backends
from jax_filler.ops.buckets import Buckets
from jax_filler.ops.parts import BY_PART, PARTS
from jax_filler.ops.pattern import Transposed
from jax_filler.ops.split_index import SplitIndex

Arrays = dict[str, Any]

# A smaller graph takes little memory, however it is cut.
_LARGE_GRAPH = 100_000


class CutOptions(TypedDict, total=False):
    """The keywords of `partition`: `owners`, which it describes, and those of `prepare`."""

    owners: np.ndarray | None
    sparse_features: bool | None
    backend: str
    weights: ArrayLike | bool | None
    is_item: ArrayLike | None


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
        graph = graph.on_host() if isinstance(graph, Partitioned) else graph
        return replicate(prepare(graph, **rest), devices)
    backend = graph.backend if isinstance(graph, Graph) else rest.pop("backend", "auto")
    layout = cut(graph, mesh.size, owners, **rest)
    return assemble(layout.description, layout.arrays, mesh, backend)


def cut(graph: GraphLike, count: int, owners: np.ndarray | None = None, **options: Any) -> Layout:
    """Prepares a graph in host memory and lays it out in `count` parts, without placing them."""
    if isinstance(graph, Partitioned):
        graph = graph.on_host()
    with in_host_memory():
        # Naming a back end keeps `prepare` from timing them all on the whole graph.
        options = options if isinstance(graph, Graph) else {**options, "backend": "segment"}
        whole = jax.device_get(prepare(graph, **options))
    layout = Layout(whole, count, None if owners is None else _checked(owners, whole, count))
    halo = max(map(len, layout.halos)) / layout.rows
    if owners is None and not cutting.has_metis() and whole.num_nodes > _LARGE_GRAPH and halo > 0.5:
        warnings.warn(
            f"Cut into ranges, a part reads {halo:.1f} times its own number of nodes from others. "
            'METIS would save memory and time: pip install "jax-filler[metis]".',
            stacklevel=3,
        )
    return layout


def dealt_as(graph: Partitioned, changed: Graph, kept: np.ndarray | None = None) -> Graph:
    """Partitions `changed` so that each node stays on the device that it has in `graph`.

    `changed` is `graph` with other edges or features, or with only the nodes of the mask `kept`.
    """
    layout = cut(changed, graph.mesh.size, graph.owners() if kept is None else graph.owners()[kept])
    return assemble(layout.description, layout.arrays, graph.mesh, graph.backend)


def with_features(graph: Graph, nodes: np.ndarray | scipy.sparse.sparray) -> Graph:
    """Returns the graph with its features replaced by `nodes`, a NumPy or a SciPy matrix."""
    if not isinstance(graph, Partitioned):
        if not isinstance(nodes, np.ndarray):
            nodes = SparseMatrix.from_dense(nodes, backend=graph.backend)
        return dataclasses.replace(graph, nodes=jax.device_put(nodes))
    if isinstance(nodes, np.ndarray):
        return graph.with_parts(dataclasses.replace(graph.parts, nodes=graph.distribute(nodes)))
    with in_host_memory():
        return dealt_as(graph, with_features(graph.on_host(), nodes))


def assemble(
    description: Description, arrays_of: Callable[[int], Arrays], mesh: Mesh, backend: str = "auto"
) -> Partitioned:
    """Builds a partitioned graph by putting `arrays_of(part)` on each part's device.

    It asks only for the parts of this host's devices, and for one at a time.
    """
    check_choice("back end", backend, BACKENDS)
    if backend == "auto":
        backend = backends.runnable_backend(backends.default_platform()).name
    _check_hosts_agree(description, mesh)
    own = {p: d for p, d in enumerate(mesh.devices) if d.process_index == jax.process_index()}
    placed = [jax.device_put(arrays_of(part), device) for part, device in own.items()]
    if backend == "bucketed":
        _add_buckets(placed, mesh)

    def joined(*parts: jax.Array) -> jax.Array:
        shape = mesh.size * len(parts[0]), *parts[0].shape[1:]
        sharding = NamedSharding(mesh, BY_PART)
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    mean = replicate_on(np.float32(description["mean_degree"]), mesh)
    arrays = jax.tree.map(joined, *placed) | {"mean_degree": mean}
    return from_arrays(description, arrays, mesh, backend)


def from_arrays(description: Description, arrays: Arrays, mesh: Mesh, backend: str) -> Partitioned:
    """Builds a partitioned graph from sharded arrays, each of which holds all parts end to end."""

    def local(name: str) -> SparseIndex:
        own = [arrays[f"{name}.{field}"] for field in ("indptr", "rows", "cols")]
        transposed = Transposed(*(arrays[f"{name}.transposed.{f}"] for f in Transposed._fields))
        rows, cols = (len(starts) // mesh.size - 1 for starts in (own[0], transposed.indptr))
        return SparseIndex(*own, (rows, cols), backend, transposed, arrays.get(f"{name}.buckets"))  # type: ignore[call-arg]

    route = tuple(arrays[name] for name in sorted(arrays) if name.startswith("route."))
    index = SplitIndex(local("index"), mesh, arrays.get("hubs"), route, description["hub_slots"])
    nodes: Any = arrays.get("nodes")
    if nodes is None:
        nodes = SparseMatrix(SplitIndex(local("nodes"), mesh), arrays["nodes.values"])  # type: ignore[arg-type]
    names = *NODE_ARRAYS, *SLOT_ARRAYS, "sender_ids", "slot_ids", "edge_ids", "places", "is_later"
    facts = "may_have_weights", "feature_type", "came_sparse", "is_directed"
    fields: Any = {name: arrays.get(name) for name in (*names, "mean_degree")}
    fields |= {name: value for name, value in description.items() if name in facts}
    whole_size = description["nodes"], description["slots"]
    return Partitioned(Parts(nodes=nodes, index=index, whole_size=whole_size, **fields))  # type: ignore[arg-type]


def in_host_memory() -> AbstractContextManager[object]:
    """Returns a context in which new JAX arrays are placed on the CPU."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def _checked(owners: ArrayLike, graph: Graph, count: int) -> np.ndarray:
    owners = np.asarray(owners)
    is_list = owners.shape == (graph.num_nodes,) and owners.dtype.kind in "iu"
    if not (is_list and owners.min() >= 0 and owners.max() < count):
        raise InputError(
            f"owners must hold a whole number from 0 to {count - 1} for each of the "
            f"{graph.num_nodes:,} nodes."
        )
    return owners


def _check_hosts_agree(description: Mapping[str, object], mesh: Mesh) -> None:
    checksum = np.uint32(zlib.crc32(json.dumps(description, sort_keys=True).encode()))
    if np.ptp(from_each_host(checksum, mesh)):
        raise InputError(
            "The hosts have different graphs, or cut them differently. Give all the same data and "
            "the same packages, METIS among them."
        )


def _add_buckets(parts: list[Arrays], mesh: Mesh) -> None:
    """Adds to each part the layouts of the TPU's `bucketed` back end, padded to the largest."""
    for name in (name for name in ("index", "nodes") if f"{name}.indptr" in parts[0]):
        sides = ("indptr", "cols"), tuple(f"transposed.{field}" for field in Transposed._fields)
        layouts = []
        for fields in sides:
            given = ([np.asarray(part[f"{name}.{field}"]) for field in fields] for part in parts)
            built = [Buckets.build(*arrays, by_shape=True) for arrays in given]
            sizes = np.max([(b.entries.shape[1], len(b.merges)) for b in built], 0).astype(np.int32)
            sizes = from_each_host(sizes, mesh).max(axis=0)
            layouts.append([buckets.padded(*np.maximum(sizes, 1)) for buckets in built])
        for part, *both in zip(parts, *layouts, strict=True):
            part[f"{name}.buckets"] = jax.device_put(tuple(both), part["links"].sharding)
