"""`Parts`, a partitioned graph as compiled code sees it: padded arrays, sharded over devices.

`assemble` puts it on the devices. Users hold a `Partitioned`, which wraps it and presents
the nodes in their original order.
"""

import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jax_filler.errors import InputError, check_choice
from jax_filler.graph.features import Features
from jax_filler.graph.graph import Graph, Origin, RowMap
from jax_filler.graph.partitioning.index import SplitIndex, spmm_of_mapped
from jax_filler.graph.partitioning.layout import NODE_ARRAYS, SLOT_ARRAYS, Description
from jax_filler.graph.sharding import from_each_host, replicate_on
from jax_filler.ops import BACKENDS, SparseIndex, SparseMatrix, backends, describe_backend
from jax_filler.ops.buckets import Buckets
from jax_filler.ops.pattern import Transposed
from jax_filler.ops.rows import BY_PART, map_rows

Value = TypeVar("Value")
Arrays = dict[str, Any]

BUILT_IN_ONLY = (
    "The edges of a partitioned graph lie on several devices, and compiled code cannot read them "
    "as one list. Use a built-in model, or the graph from before `partition`."
)


def _static(default: Value) -> Value:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts(Graph):
    """A graph whose arrays hold each part's nodes or slots in turn, padded to one size.

    Each part lies on its own device. The `index` is a `SplitIndex`, which fetches rows from other
    devices as needed, so layers and fits run on it as on any graph with padding. Below, `nodes` and
    `slots` include that padding.

    Attributes:
        sender_ids: `[nodes]`, each node's id in the whole graph, and -1 for padding.
        slot_ids: `[slots]`, each slot's position in the whole graph's index, and -1 for padding.
        edge_ids: `[slots]`, each slot's position among the caller's edges, and -1 for padding and
            for the self loop that each node gets.
        places: `[nodes]`, the inverse of `sender_ids`: entry `i` is the row of the node with id
            `i`.
        is_later: `[nodes]`, true for the nodes of the test period, if the graph is split by time.
        whole_size: the whole graph's numbers of nodes and of slots, without padding.
        is_directed: the value of `LaterNodes.directed`, if the graph is split by time.
    """

    sender_ids: Any = None
    slot_ids: Any = None
    edge_ids: Any = None
    places: Any = None
    is_later: jax.Array | None = None
    whole_size: tuple[int, int] = _static((0, 0))
    is_directed: bool = _static(False)

    @property
    def mesh(self) -> Mesh:
        return self.index.mesh  # type: ignore[attr-defined]

    @property
    def whole(self) -> Origin:
        raise InputError(BUILT_IN_ONLY)

    @property
    def is_divided(self) -> bool:
        return True

    def describe_backend(self) -> str:
        return describe_backend(self.index.local)  # type: ignore[attr-defined]

    def spaced_rows(self, most: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """Picks the same nodes as the whole graph would, with each device picking its own."""

        def listed(mask: jax.Array) -> jax.Array:
            return jnp.flatnonzero(mask, size=min(len(mask), most), fill_value=-1)

        stride = -(-self.whole_size[0] // most)
        places = map_rows(listed, self.node_mask & (self.sender_ids % stride == 0))
        return places >= 0, lambda rows: map_rows(lambda own, picked: own[picked], rows, places)

    def after_reading(self, values: jax.Array, samples: Sequence[jax.Array]) -> jax.Array:
        """Makes `values` depend on the `samples`, so that a NaN among those makes all of it NaN.

        On a CPU, XLA would otherwise take the samples last, and until then hold every array that
        they are taken from.
        """
        has_nan = jnp.array([jnp.isnan(rows).any() for rows in samples]).any()
        return jnp.where(has_nan, jnp.nan, values)

    def given_loops(self) -> jax.Array:
        is_given = jnp.equal(*self.ends()) & ~self.loops & ~self.links & (self.slot_ids >= 0)
        return jnp.where(is_given, 1.0 if self.weights is None else self.weights, 0.0)

    def propagate_mapped(
        self, weights: jax.Array, values: jax.Array, h: Features, mapping: RowMap, kernel: jax.Array
    ) -> jax.Array:
        """Sends the rows of a dense `h` between devices, if they are narrower than `values`."""
        if isinstance(h, SparseMatrix) or h.size >= values.size:
            return self.propagate(weights, values)
        return spmm_of_mapped(self.index, weights, h, mapping, kernel)  # type: ignore[arg-type]

    def _mean_of(self, degree: jax.Array) -> jax.Array:
        counted = self.node_mask if self.is_later is None else self.node_mask & ~self.is_later
        return (degree * counted).sum() / jnp.maximum(counted.sum(dtype=jnp.float32), 1)


def assemble(
    description: Description, arrays_of: Callable[[int], Arrays], mesh: Mesh, backend: str = "auto"
) -> Parts:
    """Builds the parts by putting `arrays_of(part)` on each part's device.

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
    return _from_arrays(description, arrays, mesh, backend)


def _from_arrays(description: Description, arrays: Arrays, mesh: Mesh, backend: str) -> Parts:
    """Builds the parts from sharded arrays, each of which holds all parts end to end."""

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
    return Parts(nodes=nodes, index=index, whole_size=whole_size, **fields)  # type: ignore[arg-type]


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
