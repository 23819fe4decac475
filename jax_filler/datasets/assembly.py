"""Turns what a reader found, a `RawGraph`, into a checked `Dataset`. All formats end here.

Assembling checks the arrays, removes self loops and repeated edges, adds reverse edges unless the
graph is directed, and completes the split. In a split by time it also removes the edges by which
the test period, which holds the latest nodes, would inform earlier ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

import jraph
import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.dataset import UNLABELLED, Dataset, single_graph
from jax_filler.datasets.edges import simplify
from jax_filler.datasets.matrices import Matrix, row_blocks
from jax_filler.datasets.periods import Periods, Times
from jax_filler.datasets.schema import Schema, as_token
from jax_filler.datasets.splits import usable_splits
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError
from jax_filler.graph import with_schema
from jax_filler.graph.marks import NodeMarks
from jax_filler.graph.pairs import least_by_pair
from jax_filler.graph.periods import with_test_period, with_times
from jax_filler.graph.split import Split
from jax_filler.heads import Multiclass, head_named, infer_task


def has_classes(task: str | None) -> bool:
    """Returns whether a task gives each node one class. An undecided task counts as such."""
    return task is None or isinstance(head_named(task), Multiclass)


def task_for(numbers: np.ndarray, where: object, is_required: bool) -> str:
    """Returns the task that labels imply, given as numbers with NaN for missing ones.

    If they leave doubt, that is an error which names `where`. Labels that are not `is_required` for
    training are taken for a regression's instead.
    """
    if numbers.ndim == 1:  # Whether a file has 3 or 3.0 tells nothing.
        numbers = numbers[numbers == numbers]
        if (numbers == np.rint(numbers)).all():
            numbers = np.clip(numbers.astype(float), -(2**62), 2**62).astype(np.int64)
    try:
        return infer_task(numbers)
    except InputError as error:
        if is_required:
            raise InputError(f"{where}: {error}") from None
        return "regression"


@dataclass
class RawGraph:
    """A graph as its files have it, before any check.

    Edge `e` leads from node `sources[e]` to node `targets[e]`, and has `weights[e]` and the time
    `edge_times.values[e]`. The edges are still as listed, with any repeats and self loops. Edges
    and classes may be integers of any width, and classes need no `task`, since their number decides
    it. `splits` has the splits that the files give, `periods` the nodes' times in a split by time,
    and `schema` says whether the edges are directed. The other fields go into the `Dataset`
    attributes of the same names, except `features`, which becomes `graph.nodes`.
    """

    features: Matrix
    sources: np.ndarray
    targets: np.ndarray
    labels: np.ndarray | None
    splits: Sequence[Split] = ()
    node_ids: Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None
    notes: list[str] = field(default_factory=list)
    weights: np.ndarray | None = None
    task: str | None = None
    schema: Schema = field(default_factory=Schema)
    periods: Periods | None = None
    edge_times: Times | None = None
    is_item: np.ndarray | None = None
    unfit: dict[str, np.ndarray] = field(default_factory=dict)
    has_own_scales: bool = False

    def with_edges(self, kept: np.ndarray | slice) -> "RawGraph":
        """Returns the graph with only the `kept` edges."""
        times = self.edge_times
        return replace(
            self,
            sources=self.sources[kept],
            targets=self.targets[kept],
            weights=None if self.weights is None else self.weights[kept],
            edge_times=times and times._replace(values=times.values[kept]),
        )


def assemble(name: str, raw: RawGraph, where: object, require_labels: bool = True) -> Dataset:
    """Checks `raw`, simplifies its edges and completes its split. Errors name `where`."""
    try:
        return _assemble(name, raw, require_labels)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _assemble(name: str, raw: RawGraph, require_labels: bool) -> Dataset:
    features, task = _checked_features(raw.features), raw.task
    num_nodes = features.shape[0]
    _check_edges(raw, num_nodes)
    if has_classes(task) or raw.labels is None:
        labels = _checked_classes(raw.labels, num_nodes)
        num_classes = len(raw.class_names) if raw.class_names else int(labels.max()) + 1
        if task is None and raw.labels is not None:
            task = infer_task(labels, max(num_classes, 2))
    else:
        labels = head_named(str(task)).checked(raw.labels, num_nodes).astype(np.float32)
        num_classes = labels.shape[1]
    for split in raw.splits:
        _check_split(split, num_nodes)

    if raw.periods and raw.edge_times:
        earliest = raw.periods.earliest(raw.sources, raw.targets)
        raw = raw.with_edges(~raw.periods.late_edges(raw.edge_times, earliest, raw.notes))
    senders, receivers, weights, edge_notes = simplify(
        raw.sources,
        raw.targets,
        _checked_weights(raw),
        raw.schema.directed,
        raw.is_item is not None,
    )
    graph = single_graph(features, senders, receivers, weights, NodeMarks.of(is_item=raw.is_item))
    if raw.periods is not None:
        graph = with_times(graph, raw.periods.times.values, _edge_times(graph, raw))
        # `arrival` is 0 for every node from before the test period.
        graph = with_test_period(graph, raw.periods.arrival > 0, raw.schema.directed)
    elif raw.edge_times is not None:
        graph = with_times(graph, None, _edge_times(graph, raw))
    if schema := None if raw.schema == Schema() else raw.schema:
        graph = with_schema(graph, as_token(schema))
    notes = [*raw.notes, *edge_notes]
    if not graph.n_edge[0]:
        notes.append("The graph has no edges.")

    needs_split = require_labels and task != "link"
    try:
        if labels.ndim == 1:
            _check_enough_classes(labels)
        split, own_splits, split_notes = usable_splits(raw.splits, labels)
        notes += split_notes if needs_split else []
    except InputError:
        if needs_split:
            raise
        split, own_splits = Split(*np.zeros((3, len(labels)), bool)), ()
    return Dataset(
        name=name,
        graph=graph,
        labels=labels,
        split=split,
        num_classes=num_classes,
        own_splits=own_splits,
        node_ids=raw.node_ids,
        class_names=raw.class_names or None,
        feature_names=raw.feature_names,
        notes=tuple(notes),
        task=task,
        columns=schema,
        arrival=raw.periods.arrival if raw.periods else None,
        unfit=raw.unfit,
        has_own_scales=raw.has_own_scales,
    )


def _edge_times(graph: jraph.GraphsTuple, raw: RawGraph) -> np.ndarray | None:
    """Returns the time of each edge of the simple graph, which is that of its earliest listing."""
    if raw.edge_times is None:
        return None
    ends, came = np.stack([raw.sources, raw.targets]).astype(np.int64), raw.edge_times.values
    if not raw.schema.directed:
        ends, came = np.c_[ends, ends[::-1]], np.r_[came, came]
    wanted = np.asarray(graph.senders), np.asarray(graph.receivers)
    return least_by_pair(tuple(ends), came, wanted, np.nan)


def mark_stand_in(dataset: Dataset, folder: Path) -> Dataset:
    """Marks the dataset as a stand-in if its folder has a file `STAND_IN.txt`.

    A stand-in has a benchmark's name and format but other data, so its scores are not the
    benchmark's.
    """
    marker = folder / "STAND_IN.txt"
    if not marker.is_file():
        return dataset
    note = f"{marker} marks these files as stand-ins: accuracy on them is not {dataset.name}'s."
    return replace(dataset, stand_in=True, notes=(note, *dataset.notes))


def _checked_features(features: Matrix) -> Matrix:
    if not isinstance(features, np.ndarray):  # Only tables give sparse ones, and check each cell.
        return features
    if features.ndim != 2 or features.dtype.kind not in "biuf" or features.size == 0:
        raise InputError(
            f"the features must be numbers of shape [nodes, features], at least 1 x 1, "
            f"but are {features.dtype} of shape {features.shape}."
        )
    limits.check_feature_shape("the graph", *features.shape)
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(features, np.float32)
    for block in row_blocks(single):
        if not np.isfinite(single[block]).all():
            row, column = np.argwhere(~np.isfinite(single[block]))[0]
            node = block.start + row
            raise InputError(
                f"feature {column} of node {node} is {features[node, column]}. "
                "Features must be finite as float32: fill it in, or remove the column."
            )
    return single


def _check_edges(raw: RawGraph, num_nodes: int) -> None:
    sources, targets = raw.sources, raw.targets
    limits.check_limit("the graph", "edges", len(sources), limits.MAX_EDGES)
    if sources.ndim != 1 or sources.shape != targets.shape:
        raise InputError("every edge needs one source and one target.")
    for ends in (sources, targets):
        if len(ends) and not 0 <= ends.min() <= ends.max() < num_nodes:
            edge = np.argmax((ends < 0) | (ends >= num_nodes))
            raise InputError(
                f"edge {edge} joins nodes {sources[edge]} and {targets[edge]}, but nodes "
                f"are numbered 0 to {num_nodes - 1}, by their row in the features."
            )


def _checked_classes(labels: np.ndarray | None, num_nodes: int) -> np.ndarray:
    if labels is None:
        return np.full(num_nodes, UNLABELLED, np.int32)
    if labels.shape != (num_nodes,):
        raise InputError(
            f"there are features for {counted(num_nodes, 'node')}, but the labels have "
            f"shape {labels.shape}. Give one label per node, -1 where it is unknown."
        )
    limits.check_limit("the graph", "classes", int(labels.max()) + 1, limits.MAX_CLASSES)
    return np.maximum(labels.astype(np.int64), UNLABELLED).astype(np.int32)


def _checked_weights(raw: RawGraph) -> np.ndarray | None:
    if raw.weights is None:
        return None
    with np.errstate(over="ignore"):
        weights = raw.weights.astype(np.float32)
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        edge, ids = int(wrong.argmax()), raw.node_ids or range(raw.features.shape[0])
        raise InputError(
            f"the edge from {ids[raw.sources[edge]]!r} to {ids[raw.targets[edge]]!r} has "
            f"the weight {raw.weights[edge]:g}. Weights must be finite, and 0 or more."
        )
    return weights


def _check_enough_classes(labels: np.ndarray) -> None:
    classes = np.count_nonzero(np.bincount(labels[labels != UNLABELLED]))
    if classes < 2:
        found = "all labelled nodes are of one class" if classes else "no node has a label"
        raise InputError(f"{found}. Training needs labelled nodes of at least two classes.")


def _check_split(split: Split, num_nodes: int) -> None:
    parts = split._asdict()
    for name, mask in parts.items():
        if mask.shape != (num_nodes,):
            nodes = counted(num_nodes, "node")
            raise InputError(f"the {name} mask has shape {mask.shape}, but there are {nodes}.")
    for first, second in combinations(parts, 2):
        if (both := parts[first] & parts[second]).any():
            raise InputError(
                f"node {np.argmax(both)} is in both the {first} and the {second} mask. "
                "Put each node in at most one."
            )
