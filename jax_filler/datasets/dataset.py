"""A graph with its labels and splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import jraph
import numpy as np

from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import counted
from jax_filler.graph.periods import LaterNodes
from jax_filler.graph.split import Split

UNLABELLED = -1


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A graph and what is to be predicted on it. Every array is NumPy's.

    Attributes:
        name: The benchmark's name, or that of the user's file or folder.
        graph: Dense float32 `nodes`, and int32 edges in both directions, without repeats or self
            loops, sorted by receiver and then by sender. If weights were asked for they are its
            `edges`, and if directions were, no reverse is added. In a split by time, no edge leads
            from the test period back in time, and `globals` marks that period's nodes.
        labels: `[nodes]` int32, with -1 for an unlabelled node. For a multilabel task or a
            regression, `[nodes, columns]` float32 with NaN for gaps.
        split: The first of `own_splits`, or else a stratified 10/10/80% split with seed 0.
        num_classes: The outputs that a model needs: one for each class, or for each column of
            `labels`. A class that only a test period has is not counted, and has a higher number.
        own_splits: The splits that were published or given by the user, if any.
        node_ids: A name for each node, where the files have them.
        class_names: A name for each class or column of `labels`, where the files have them.
        feature_names: A name for each column of `graph.nodes`, where the files have them.
        stand_in: Whether the files are not the benchmark's, by their size or by a `STAND_IN.txt`
            beside them. Accuracy on them is then not the benchmark's either.
        notes: What loading changed or ignored, a sentence each.
        task: What is to be predicted: the task that was asked for, or that the labels show.
        columns: For a graph from tables, the transform that made `graph.nodes` of their columns.
        arrival: For a split by time, `[nodes]` int32: 0 for a node from before the test period,
            and from 1 up for the later ones, in the order of their times.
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
    columns: FeatureTransform | None = None
    arrival: np.ndarray | None = None

    @property
    def outputs_phrase(self) -> str:
        what = {"multilabel": "label", "regression": "target"}.get(str(self.task), "class")
        return "" if self.task == "link" else f", {counted(self.num_classes, what)}"

    def __repr__(self) -> str:
        features, senders, _ = graph_arrays(self.graph)
        return (
            f"Dataset({self.name!r}: {features.shape[0]:,} nodes, {len(senders):,} directed edges, "
            f"{features.shape[1]:,} features{self.outputs_phrase})"
        )


def single_graph(
    features: np.ndarray,
    senders: np.ndarray,
    receivers: np.ndarray,
    weights: np.ndarray | None = None,
    later: LaterNodes | None = None,
) -> jraph.GraphsTuple:
    """One unpadded graph with no other edge features than `weights`."""
    return jraph.GraphsTuple(
        nodes=features,
        edges=weights,
        senders=senders,
        receivers=receivers,
        globals=later,
        n_node=np.array([len(features)], np.int32),
        n_edge=np.array([len(senders)], np.int32),
    )


def graph_arrays(graph: jraph.GraphsTuple) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, senders and receivers."""
    return np.asarray(graph.nodes), np.asarray(graph.senders), np.asarray(graph.receivers)
