"""`Dataset`, which is what loading returns: a graph with its labels, its splits and its names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jraph
import numpy as np

from jax_filler.datasets.matrices import Matrix, as_matrix
from jax_filler.datasets.schema import KINDS, Schema
from jax_filler.datasets.wording import counted
from jax_filler.graph.marks import NodeMarks
from jax_filler.graph.split import Split

UNLABELLED = -1


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A graph and what is to be predicted on it. Its arrays are on the host.

    Attributes:
        name: The benchmark's name, or that of the user's file or folder.
        graph: Dense float32 `nodes`, and int32 edges in both directions, without repeats or self
            loops, sorted by receiver and then by sender. If weights were asked for they are its
            `edges`, and if directions were, no reverse is added. In a split by time, no edge leads
            from the test period back in time, and `globals` has that period and the times; with
            two kinds of node, it marks the items; and it has the schema. The `nodes` are a SciPy
            `csr_array` only if they have a table's words or tags, over 2^24 values, and under a
            fifth of those non-zero.
        labels: `[nodes]` int32, with -1 for an unlabelled node. For a multilabel task or a
            regression, `[nodes, columns]` float32 with NaN for gaps.
        split: The first of `own_splits`, or else a stratified 10/10/80% split with seed 0.
        num_classes: The outputs that a model needs: one for each class, or for each column of
            `labels`. A class that only a test period has is not counted, and has a higher number.
        own_splits: The splits that were published or given by the user, if any.
        node_ids: A name for each node, where the files have them. A user and an item from two
            tables may have the same.
        class_names: A name for each class or column of `labels`, where the files have them.
        feature_names: A name for each column of `graph.nodes`, where the files have them.
        stand_in: Whether the files are not the benchmark's, by their size or by a `STAND_IN.txt`
            beside them. Accuracy on them is then not the benchmark's either.
        notes: What loading changed or ignored, a sentence each.
        task: What is to be predicted: the task that was asked for, or that the labels show.
        columns: The `Schema` by which the data was read, which `graph` carries too. A benchmark or
            an `.npz` file has one only if its edges are directed or weighted.
        arrival: For a split by time, `[nodes]` int32: 0 for a node from before the test period,
            and from 1 up for the later ones, in the order of their times.
        unfit: For each column with cells that have no feature of their own, such as a category
            that training never met, the mask of those nodes.
        has_own_scales: Whether the features' scales were inferred from these very tables.
    """

    name: str
    graph: jraph.GraphsTuple
    labels: np.ndarray
    split: Split
    num_classes: int
    own_splits: tuple[Split, ...] = ()
    node_ids: Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None
    stand_in: bool = False
    notes: tuple[str, ...] = ()
    task: str | None = None
    columns: Schema | None = None
    arrival: np.ndarray | None = None
    unfit: Mapping[str, np.ndarray] = field(default_factory=dict)
    has_own_scales: bool = False

    @property
    def is_item(self) -> np.ndarray | None:
        """The mask `[nodes]` of the items, or None unless the graph is one of users and items.

        If they came in two tables, all users are numbered before the items.
        """
        marks = self.graph.globals
        return marks.arrays().get("is_item") if isinstance(marks, NodeMarks) else None

    @property
    def node_kinds(self) -> list[str] | None:
        """`"user"` or `"item"` for each node, if they came in two tables, whose ids may clash."""
        if self.is_item is None or not (self.columns and self.columns.has_two_tables):
            return None
        return [KINDS[is_item] for is_item in self.is_item.tolist()]

    def nodes_of_kind(self, kind: str | None) -> np.ndarray:
        """Returns the numbers of the nodes of the kind `"user"` or `"item"`, or for None of all."""
        every = np.arange(len(self.labels))
        return every if kind is None else every[self.is_item == (kind == "item")]

    @property
    def outputs_phrase(self) -> str:
        """The end of a description of the dataset, such as `, 7 classes`."""
        what = {"multilabel": "label", "regression": "target"}.get(str(self.task), "class")
        return "" if self.task == "link" else f", {counted(self.num_classes, what)}"

    def __repr__(self) -> str:
        features, senders, _ = graph_arrays(self.graph)
        return (
            f"Dataset({self.name!r}: {features.shape[0]:,} nodes, {len(senders):,} directed edges, "
            f"{features.shape[1]:,} features{self.outputs_phrase})"
        )


def single_graph(
    features: Matrix,
    senders: np.ndarray,
    receivers: np.ndarray,
    weights: np.ndarray | None = None,
    marks: NodeMarks | None = None,
) -> jraph.GraphsTuple:
    """Returns one unpadded graph, with no other edge features than `weights`."""
    return jraph.GraphsTuple(
        nodes=features,
        edges=weights,
        senders=senders,
        receivers=receivers,
        globals=marks,
        n_node=np.array([features.shape[0]], np.int32),
        n_edge=np.array([len(senders)], np.int32),
    )


def graph_arrays(graph: jraph.GraphsTuple) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """Returns a graph's features, senders and receivers as host arrays."""
    return as_matrix(graph.nodes), np.asarray(graph.senders), np.asarray(graph.receivers)
