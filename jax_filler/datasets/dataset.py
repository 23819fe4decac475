"""A graph with its labels and splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import jraph
import numpy as np

from jax_filler.graph.split import Split

UNLABELLED = -1


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A node-classification task. Every array is NumPy's.

    Attributes:
        name: The benchmark's name, or that of the user's file or folder.
        graph: Dense float32 `nodes`, and int32 edges in both directions, without repeats or self
            loops, sorted by receiver and then by sender.
        labels: `[nodes]` int32, with -1 for an unlabelled node.
        split: The first of `own_splits`, or else a stratified 10/10/80% split with seed 0.
        num_classes: Every label is below this.
        own_splits: The splits that were published or given by the user, if any.
        node_ids: A name for each node, where the files have them.
        class_names: A name for each class, where the files have them.
        feature_names: A name for each column of `graph.nodes`, where the files have them.
        stand_in: Whether a `STAND_IN.txt` lies beside the files, which marks them as synthetic:
            accuracy on them is not the benchmark's.
        notes: What loading changed or ignored, a sentence each.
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

    def __repr__(self) -> str:
        features, senders, _ = graph_arrays(self.graph)
        return (
            f"Dataset({self.name!r}: {features.shape[0]:,} nodes, {len(senders):,} directed edges, "
            f"{features.shape[1]:,} features, {self.num_classes:,} classes)"
        )


def single_graph(
    features: np.ndarray, senders: np.ndarray, receivers: np.ndarray
) -> jraph.GraphsTuple:
    """One unpadded graph without edge features."""
    return jraph.GraphsTuple(
        nodes=features,
        edges=None,
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=np.array([len(features)], np.int32),
        n_edge=np.array([len(senders)], np.int32),
    )


def graph_arrays(graph: jraph.GraphsTuple) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, senders and receivers."""
    return np.asarray(graph.nodes), np.asarray(graph.senders), np.asarray(graph.receivers)
