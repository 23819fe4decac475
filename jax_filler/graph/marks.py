"""Facts about nodes for which a `GraphsTuple` has no field, and which it carries in `globals`.

These *marks* are the nodes' times, which nodes are items, their rows in a table of stored outputs,
and the test period. `prepare` moves all but the test period into fields of the `Graph`.

They cannot be leaves of the pytree. jraph takes every leaf of `globals` to have a row for each
graph: `pad_with_graphs` would append rows to it, and a `GraphNetwork` would feed it to the model.
So the arrays are held in static nodes, as bytes because those can be hashed. No other file sees
the bytes.
"""

import dataclasses

import jax
import jraph
import numpy as np
from jax.typing import ArrayLike

from jax_filler.graph.pairs import least_by_pair

# In `Graph.link_times`: the edge came with the later of its two nodes.
ON_ARRIVAL = -1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LaterNodes:
    """Marks the nodes of the test period in a graph that is split by time, so fits can omit them.

    A prepared graph has it as its `globals`. It has no leaves, so a model that reads globals finds
    none.

    Attributes:
        directed: whether the edges have directions of their own, apart from that of time.
    """

    _bits: bytes = dataclasses.field(repr=False)
    directed: bool

    @classmethod
    def of(cls, is_later: np.ndarray, directed: bool) -> "LaterNodes":
        return cls(np.packbits(is_later).tobytes(), directed)

    def mask(self, num_nodes: int) -> np.ndarray:
        """Returns the `[num_nodes]` mask of the test period."""
        return np.unpackbits(np.frombuffer(self._bits, np.uint8), count=num_nodes).astype(bool)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NodeMarks:
    """Those facts of a `Graph` for which a `GraphsTuple` has no field.

    Make it with `of`, and read it with `arrays` and `link_times`.

    Attributes:
        later: the test period.
        schema: as in `Graph`.
    """

    _numbers: bytes | None = dataclasses.field(default=None, repr=False)
    _is_item: bytes | None = dataclasses.field(default=None, repr=False)
    _times: bytes | None = dataclasses.field(default=None, repr=False)
    # A sender, a receiver and a time for each edge that came later than both its nodes. Edges are
    # named by their ends, so the list stays true if the tuple's edges are changed.
    _late_edges: bytes | None = dataclasses.field(default=None, repr=False)
    later: LaterNodes | None = None
    schema: str | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        numbers: jax.Array | np.ndarray | None = None,
        is_item: ArrayLike | None = None,
        times: ArrayLike | None = None,
        late_edges: np.ndarray | None = None,
        later: LaterNodes | None = None,
        schema: str | None = None,
    ) -> "NodeMarks | None":
        """Packs these arrays, or returns None if they say nothing beyond the defaults."""
        if numbers is not None and np.array_equal(numbers, np.arange(len(numbers))):
            numbers = None
        marks = cls(
            _as_bytes(numbers, np.int32),
            _as_bytes(is_item, np.bool_),
            _as_bytes(times, np.int32),
            _as_bytes(late_edges, np.int32) or None,
            later,
            schema,
        )
        return None if marks == cls() else marks

    @classmethod
    def among(cls, globals_: object) -> "NodeMarks":
        """Returns the marks in a graph's `globals`, or empty marks if it holds anything else."""
        if isinstance(globals_, NodeMarks):
            return globals_
        return cls(later=globals_ if isinstance(globals_, LaterNodes) else None)

    def with_times(self, times: ArrayLike, late_edges: np.ndarray | None) -> "NodeMarks":
        """Returns the marks with these nodes' times, and these late edges from `late_rows`."""
        late = _as_bytes(late_edges, np.int32) or None
        return dataclasses.replace(self, _times=_as_bytes(times, np.int32), _late_edges=late)

    @property
    def has_late_edges(self) -> bool:
        """Whether any edge came later than both its nodes."""
        return self._late_edges is not None

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the per-node arrays that are present, by their names in a `Graph`."""
        types = {"numbers": np.int32, "is_item": np.bool_, "times": np.int32}
        held = {name: getattr(self, f"_{name}") for name in types}
        return {k: np.frombuffer(v, types[k]) for k, v in held.items() if v is not None}

    def link_times(self, senders: ArrayLike, receivers: ArrayLike) -> np.ndarray | None:
        """Returns the values of `Graph.link_times` for these edges, or None if no edge is late."""
        if not self.has_late_edges:
            return None
        *ends, times = self._late_rows().T
        return least_by_pair(ends, times, (np.asarray(senders), np.asarray(receivers)), ON_ARRIVAL)

    def of_subgraph(self, kept: np.ndarray) -> "NodeMarks | None":
        """Returns the marks of the subgraph of the `kept` nodes, without a test period."""
        arrays = {"numbers": np.arange(len(kept))} | self.arrays()
        late = self._late_rows()
        late = late[kept[late[:, :2]].all(axis=1)]
        late[:, :2] = (np.cumsum(kept) - 1)[late[:, :2]]
        arrays = {name: values[kept] for name, values in arrays.items()}
        return self.of(**arrays, late_edges=late, later=None, schema=self.schema)

    def _late_rows(self) -> np.ndarray:
        return np.frombuffer(self._late_edges or b"", np.int32).reshape(-1, 3)


def with_schema(graph: jraph.GraphsTuple, schema: str | None) -> jraph.GraphsTuple:
    """Returns a tuple with this `schema` beside its other marks. It has no `globals` of its own."""
    marks = dataclasses.replace(NodeMarks.among(graph.globals), schema=schema)
    return graph._replace(globals=None if marks == NodeMarks() else marks)


def late_rows(
    senders: ArrayLike, receivers: ArrayLike, link_times: ArrayLike | None
) -> np.ndarray | None:
    """Lists the late edges as `[late, 3]` rows of sender, receiver and time, for `NodeMarks`.

    The three arguments are arrays over the same edges.
    """
    if link_times is None:
        return None
    is_late = np.asarray(link_times) != ON_ARRIVAL
    return np.column_stack([np.asarray(each)[is_late] for each in (senders, receivers, link_times)])


def _as_bytes(values: ArrayLike | None, dtype: type) -> bytes | None:
    return None if values is None else np.asarray(values, dtype).tobytes()
