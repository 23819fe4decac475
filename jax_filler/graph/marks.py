"""What a plain tuple knows of its nodes beside their features, in its `globals`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_filler.graph.pairs import least_by_pair

# In `Graph.link_times`: the edge came with the later of its two nodes.
ON_ARRIVAL = -1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LaterNodes:
    """The mark by which a graph that is split by time carries its test period to every fit.

    It is a prepared graph's `globals`. It has no leaves, so a model that reads globals finds none.

    Attributes:
        bits: a bit for each node, which is set for those of the test period.
        directed: whether the edges have directions other than that of time.
    """

    bits: bytes = dataclasses.field(repr=False)
    directed: bool

    @classmethod
    def of(cls, is_later: np.ndarray, directed: bool) -> "LaterNodes":
        return cls(np.packbits(is_later).tobytes(), directed)

    def mask(self, num_nodes: int) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=num_nodes).astype(bool)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NodeMarks:
    """The bytes of those arrays of a `Graph` for which a tuple has no field.

    A model that reads globals finds none.

    Attributes:
        numbers: as in `Graph`.
        is_item: as in `Graph`.
        times: as in `Graph`.
        late_edges: a sender, a receiver and a time for each edge that came after both its nodes.
            They go by their ends, so they stay true if the tuple's edges are changed.
        later: the test period.
    """

    numbers: bytes | None = dataclasses.field(default=None, repr=False)
    is_item: bytes | None = dataclasses.field(default=None, repr=False)
    times: bytes | None = dataclasses.field(default=None, repr=False)
    late_edges: bytes | None = dataclasses.field(default=None, repr=False)
    later: LaterNodes | None = None

    @classmethod
    def of(
        cls,
        numbers: Any = None,
        is_item: Any = None,
        times: Any = None,
        late_edges: np.ndarray | None = None,
        later: LaterNodes | None = None,
    ) -> "NodeMarks | None":
        """None if there is nothing to tell."""
        if numbers is not None and np.array_equal(numbers, np.arange(len(numbers))):
            numbers = None
        marks = cls(
            _as_bytes(numbers, np.int32),
            _as_bytes(is_item, np.bool_),
            _as_bytes(times, np.int32),
            _as_bytes(late_edges, np.int32) or None,
            later,
        )
        return None if marks == cls() else marks

    @classmethod
    def among(cls, globals_: object) -> "NodeMarks":
        """The marks in a graph's `globals`, which are empty if those are the caller's own."""
        if isinstance(globals_, NodeMarks):
            return globals_
        return cls(later=globals_ if isinstance(globals_, LaterNodes) else None)

    def arrays(self) -> dict[str, np.ndarray]:
        """Those over the nodes that it has, by their names in a `Graph`."""
        types = {"numbers": np.int32, "is_item": np.bool_, "times": np.int32}
        held = {name: getattr(self, name) for name in types}
        return {k: np.frombuffer(v, types[k]) for k, v in held.items() if v is not None}

    def link_times(self, senders: Any, receivers: Any) -> np.ndarray | None:
        """For these edges, what `Graph.link_times` holds."""
        if self.late_edges is None:
            return None
        *ends, times = self._late_rows().T
        return least_by_pair(ends, times, (np.asarray(senders), np.asarray(receivers)), ON_ARRIVAL)

    def of_subgraph(self, kept: np.ndarray) -> "NodeMarks | None":
        """The marks of the nodes in the mask `kept`, without a test period."""
        arrays = {"numbers": np.arange(len(kept))} | self.arrays()
        late = self._late_rows()
        late = late[kept[late[:, :2]].all(axis=1)]
        late[:, :2] = (np.cumsum(kept) - 1)[late[:, :2]]
        return self.of(**{name: values[kept] for name, values in arrays.items()}, late_edges=late)

    def _late_rows(self) -> np.ndarray:
        return np.frombuffer(self.late_edges or b"", np.int32).reshape(-1, 3)


def late_rows(senders: Any, receivers: Any, link_times: Any) -> np.ndarray | None:
    """The `late_edges` of `NodeMarks`, from three arrays over the same edges."""
    if link_times is None:
        return None
    is_late = np.asarray(link_times) != ON_ARRIVAL
    return np.column_stack([np.asarray(each)[is_late] for each in (senders, receivers, link_times)])


def _as_bytes(values: Any, dtype: type) -> bytes | None:
    return None if values is None else np.asarray(values, dtype).tobytes()
