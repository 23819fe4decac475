"""A partitioned graph as compiled code sees it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jax_filler.errors import InputError
from jax_filler.graph.features import Features
from jax_filler.graph.graph import Graph, Origin
from jax_filler.ops import SparseMatrix
from jax_filler.ops.product import spmm_of_mapped

BUILT_IN_ONLY = (
    "The edges of a partitioned graph lie on several devices, and compiled code cannot read them "
    "as one list. Use a built-in model, or the graph from before `partition`."
)


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts(Graph):
    """The nodes and slots of each part in turn, padded to one size. Each part lies on its device.

    Its `index` is a `SplitIndex`, so layers and fits run on it as on any graph with padding.

    Attributes:
        sender_ids: `[nodes]`, their numbers in the whole graph, and -1 for padding.
        slot_ids: `[slots]`, likewise.
        edge_ids: `[slots]`, their places among the caller's edges, and -1 for a node's loop.
        places: `[nodes]`, in the whole graph's order: the row that each node has here.
        is_later: `[nodes]`, those of the test period, if the graph is split by time.
        whole_size: the whole graph's numbers of nodes and of slots.
        is_directed: as `LaterNodes` has it.
    """

    sender_ids: Any = None
    slot_ids: Any = None
    edge_ids: Any = None
    places: Any = None
    is_later: Any = None
    whole_size: tuple[int, int] = _static((0, 0))
    is_directed: bool = _static(False)

    @property
    def mesh(self) -> Mesh:
        return self.index.mesh  # type: ignore[attr-defined]

    @property
    def whole(self) -> Origin:
        raise InputError(BUILT_IN_ONLY)

    def given_loops(self) -> jax.Array:
        is_given = jnp.equal(*self.ends()) & ~self.loops & ~self.links & (self.slot_ids >= 0)
        return jnp.where(is_given, 1.0 if self.weights is None else self.weights, 0.0)

    def propagate_mapped(
        self, weights: jax.Array, values: jax.Array, h: Features, mapping: Any, kernel: jax.Array
    ) -> jax.Array:
        if isinstance(h, SparseMatrix) or h.size >= values.size:
            return self.propagate(weights, values)
        return spmm_of_mapped(self.index, weights, h, mapping, kernel)  # type: ignore[arg-type]

    def _mean_of(self, degree: jax.Array) -> jax.Array:
        counted = self.node_mask if self.is_later is None else self.node_mask & ~self.is_later
        return (degree * counted).sum() / jnp.maximum(counted.sum(dtype=jnp.float32), 1)
