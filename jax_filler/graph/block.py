"""A bipartite part of a graph, on which a layer computes some receivers from their senders."""

import dataclasses
from typing import Any

import jax

from jax_filler.graph.graph import Graph

OWN_FIELDS = frozenset({"targets", "link_scale", "sender_ids", "slot_ids"})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block(Graph):
    """It carries the whole graph's degrees, but neither features nor the caller's edge order.

    Attributes:
        targets: `[receivers]`, their positions among the senders, unless they come first there.
        link_scale: `[receivers]`, how many links each sampled link stands for.
        sender_ids: `[senders]`, their numbers in the whole graph, where those differ.
        slot_ids: `[slots]`, likewise. Dropout goes by these, so a block drops what the whole does.
    """

    targets: Any = None
    link_scale: Any = None
    sender_ids: Any = None
    slot_ids: Any = None

    @classmethod
    def of(cls, **fields: Any) -> "Block":
        return cls(nodes=None, **fields)  # type: ignore[arg-type]

    def own(self, values: jax.Array) -> jax.Array:
        return values[: self.num_nodes] if self.targets is None else values[self.targets]

    def given_loops(self) -> jax.Array:
        """They are never sampled."""
        return super().given_loops() * (self.link_scale is None)

    def _link_values(self, weighted: bool) -> Any:
        values = super()._link_values(weighted)
        return values if self.link_scale is None else values * self.link_scale[self.index.rows]
