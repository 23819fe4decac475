"""`Parts`, a partitioned graph as compiled code sees it: padded arrays, sharded over devices.

Users hold a `Partitioned`, which wraps it and presents the nodes in their original order.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jax_filler.errors import InputError
from jax_filler.graph.features import Features
from jax_filler.graph.graph import Graph, Origin, RowMap
from jax_filler.ops import SparseMatrix
from jax_filler.ops.product import spmm_of_mapped

Value = TypeVar("Value")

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
