"""Streams: training data that comes as many graphs or padded batches, and is never held whole.

A fit that only adds up over the nodes, or takes a step for each batch, reads the `Stream` once in
each pass. One that needs its nodes together works on `Stream.sample`, whose size is bounded.
"""

import dataclasses
import functools
import heapq
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jraph
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.marks import LaterNodes
from jax_filler.graph.past import past_only
from jax_filler.graph.preparation import prepare
from jax_filler.graph.split import Split

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
BatchLike: TypeAlias = GraphLike | tuple[GraphLike, ArrayLike, Split]
StreamLike: TypeAlias = Iterable[BatchLike] | Callable[[], Iterable[BatchLike]]

# The bounds of a reservoir. It holds one batch even if that is larger.
MOST_NODES, MOST_BYTES = 100_000, 2**27


class Batch(NamedTuple):
    """One item of a stream: a prepared graph, with its labels and its split if it has any."""

    graph: Graph
    labels: np.ndarray | None = None
    split: Split | None = None


def is_stream(given: object) -> bool:
    """Returns whether an argument is meant as a stream, and not as a single graph."""
    is_graph = isinstance(given, Graph | jraph.GraphsTuple)
    return not is_graph and (isinstance(given, Iterable) or callable(given))


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """A user's batches, which are checked and prepared one at a time as they are read.

    Attributes:
        source: an iterable, or a function that returns a fresh one. Each item is a graph, or a
            tuple `(graph, labels, split)`.
        is_by_graph: whether labels and masks have a row for each graph, and not for each node.
    """

    source: StreamLike
    is_by_graph: bool = False

    def check_repeatable(self, reader: str) -> None:
        """Raises if the source is an iterator, which `reader` would use up in its first pass."""
        if isinstance(self.source, Iterator):
            raise InputError(
                f"{reader} reads its stream several times, but a {type(self.source).__name__} can "
                "be read only once. Pass a list, or a function that returns a fresh iterator."
            )

    def __iter__(self) -> Iterator[Batch]:
        items, width = self.source if isinstance(self.source, Iterable) else self.source(), None
        for position, item in enumerate(items):
            batch = self._checked(item, position)
            if width not in (None, batch.graph.num_features):
                raise InputError(
                    f"Batch {position} of the stream has {batch.graph.num_features} features, but "
                    f"those before it have {width}."
                )
            width = batch.graph.num_features
            yield batch
        if width is None:
            raise InputError("The stream has no batches. Was its iterator used up before?")

    def sample(self) -> Batch:
        """Reads the stream once, and returns a random choice of its batches joined into one.

        A stream that is small enough comes back whole and in order, without padding. Batches with
        validation rows have a reservoir of their own, since they may be few. The choice depends on
        nothing but the stream.
        """
        rng, reservoirs, seen = np.random.default_rng(0), (_Reservoir(), _Reservoir()), 0
        for position, batch in enumerate(self):
            validates = batch.split is not None and bool(np.any(batch.split.validation))
            reservoir, priority = reservoirs[validates], rng.random()
            if priority > reservoir.least_priority:
                reservoir.add(priority, position, _Piece.of(batch, seen, self.is_by_graph))
            seen += int(np.count_nonzero(batch.graph.node_mask))
        kept = sorted(entry[1:] for reservoir in reservoirs for entry in reservoir.entries)
        return _joined([piece for _, piece in kept])

    def _checked(self, item: object, position: int) -> Batch:
        match item:
            case Graph() | jraph.GraphsTuple():
                return Batch(past_only(prepare(item))[0])
            case (Graph() | jraph.GraphsTuple() as given, labels, Split() as split):
                graph = prepare(given)
            case _:
                raise InputError(
                    "Expected a jraph.GraphsTuple or a prepared Graph, or a stream of graphs or of "
                    f"(graph, labels, Split), but got {type(self.source).__name__}, whose item "
                    f"{position} is {type(item).__name__}."
                )
        rows = len(graph.whole.n_node) if self.is_by_graph else graph.num_nodes
        labels, split = np.asarray(labels), Split(*map(np.asarray, split))
        if labels.shape[:1] != (rows,) or any(m.shape != (rows,) or m.dtype != bool for m in split):
            raise InputError(
                f"Batch {position} of the stream needs labels and boolean masks with a row for "
                f"each of its {rows} {'graphs' if self.is_by_graph else 'nodes'}, padding included."
            )
        return Batch(*past_only(graph, labels, split))


def samples_streams(fit: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a fit so that, given a stream as its `graph`, it gets `Stream.sample` instead.

    If the fit has the parameters `labels` and `split`, it gets the sample's.
    """
    signature = inspect.signature(fit)

    @functools.wraps(fit)
    def on_a_sample(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = signature.bind(*args, **kwargs)
        if is_stream(source := call.arguments["graph"]):
            check_no_labels(call.arguments.get("labels"), call.arguments.get("split"))
            sample = Stream(source).sample()._asdict()
            call.arguments.update({n: v for n, v in sample.items() if n in signature.parameters})
        return fit(*call.args, **call.kwargs)

    return on_a_sample


def check_no_labels(labels: object, split: object) -> None:
    """Raises if labels or a split were passed beside a stream."""
    if labels is not None or split is not None:
        raise InputError(
            "With labels and a split, pass one jraph.GraphsTuple or prepared Graph. A stream "
            "brings its own, as (graph, labels, split) for each batch."
        )


class _Piece(NamedTuple):
    """A batch on the host, without its padding, its hidden nodes and its dropped edges.

    Attributes:
        plain: its edges, edge features and globals. The nodes' features are in `features`.
        features: `[nodes, features]`, in NumPy or SciPy.
        arrays: whichever of `weights`, `numbers`, `is_item`, `labels` and `split` it has.
        facts: the static fields of its `Graph`.
    """

    plain: jraph.GraphsTuple
    features: np.ndarray | scipy.sparse.csr_array
    arrays: dict[str, np.ndarray]
    facts: dict[str, object]

    @classmethod
    def of(cls, batch: Batch, nodes_before: int, is_by_graph: bool) -> "_Piece":
        graph: Graph = jax.device_get(batch.graph.on_host())
        origin, kept, real = graph.whole, np.asarray(graph.node_mask), graph.graph_mask()
        senders, receivers = graph.index.cols[origin.slots], graph.index.rows[origin.slots]
        present, places = graph.given_edges() & kept[senders] & kept[receivers], kept.cumsum() - 1

        def recounted(counts: jax.Array, mask: np.ndarray) -> np.ndarray:
            owners = np.repeat(np.arange(len(counts)), counts)
            return np.bincount(owners[mask], minlength=len(counts))[real]

        own_globals = None if isinstance(origin.globals, LaterNodes) else origin.globals
        if any(np.shape(leaf)[:1] != real.shape for leaf in jax.tree.leaves(own_globals)):
            raise InputError("In a stream, each array in `globals` needs a row for each graph.")
        plain = jraph.GraphsTuple(
            nodes=None,
            edges=jax.tree.map(lambda values: values[present], origin.edges),
            senders=places[senders[present]],
            receivers=places[receivers[present]],
            globals=jax.tree.map(lambda values: values[real], own_globals),
            n_node=recounted(origin.n_node, kept),
            n_edge=recounted(origin.n_edge, present),
        )
        # Nodes without numbers of their own are counted through the whole stream.
        is_numbered = not np.array_equal(graph.numbers, np.arange(len(kept)))
        rows = real if is_by_graph else kept
        arrays = {
            "numbers": np.int32(graph.numbers if is_numbered else nodes_before + places)[kept],  # type: ignore[index]
            "is_item": None if graph.is_item is None else graph.is_item[kept],
            "weights": None if graph.weights is None else graph.weights[origin.slots[present]],
            "labels": None if batch.labels is None else batch.labels[rows],
            "split": None if batch.split is None else np.column_stack(batch.split)[rows],
        }
        names = "may_have_weights", "feature_type", "came_sparse", "schema"
        return cls(
            plain,
            graph.features_of(np.flatnonzero(kept)),
            {name: array for name, array in arrays.items() if array is not None},
            {name: getattr(graph, name) for name in names},
        )

    @property
    def share(self) -> float:
        """The share of a reservoir that the piece fills."""
        x = self.features
        stored = x if isinstance(x, np.ndarray) else (x.data, x.indices)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves((self.plain, stored, self.arrays)))
        return max(x.shape[0] / MOST_NODES, size / MOST_BYTES)


class _Reservoir:
    """Keeps the pieces with the highest random priorities, as many as its bounds allow.

    Attributes:
        entries: a heap of each kept piece's priority, its position in the stream, and itself.
        least_priority: that of the last piece to be evicted. No lower one may enter, or small
            batches would be kept more often than large ones.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[float, int, _Piece]] = []
        self.least_priority, self._filled = -1.0, 0.0

    def add(self, priority: float, position: int, piece: _Piece) -> None:
        heapq.heappush(self.entries, (priority, position, piece))
        self._filled += piece.share
        while self._filled > 1 and len(self.entries) > 1:
            self.least_priority, _, evicted = heapq.heappop(self.entries)
            self._filled -= evicted.share


def _joined(pieces: Sequence[_Piece]) -> Batch:
    """Returns one batch with all graphs of these pieces."""
    if len({jax.tree.structure((piece.plain, piece.arrays)) for piece in pieces}) > 1:
        raise InputError(
            "The stream's batches must all have labels, edge weights, edge features, globals and "
            "`is_item`, or all lack them."
        )
    tables = [piece.features for piece in pieces]
    if all(isinstance(table, np.ndarray) for table in tables):
        features = np.concatenate(tables)
    else:
        features = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, tables)), "csr")
    arrays = jax.tree.map(lambda *rows: np.concatenate(rows), *(piece.arrays for piece in pieces))
    plain = jraph.batch_np([piece.plain for piece in pieces])._replace(nodes=features)
    graph = prepare(plain, weights=arrays.get("weights", False), is_item=arrays.get("is_item"))
    numbers = jax.device_put(arrays["numbers"])
    graph = dataclasses.replace(graph, numbers=numbers, **pieces[0].facts)  # type: ignore[arg-type]
    split = Split(*arrays["split"].T) if "split" in arrays else None
    return Batch(graph, arrays.get("labels"), split)
