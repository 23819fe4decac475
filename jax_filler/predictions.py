"""From a model's outputs to the columns that the `predict` command writes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_filler.graph import Graph
from jax_filler.heads import Head, Multiclass
from jax_filler.heads.multilabel import sigmoid
from jax_filler.heads.ranking import best_links
from jax_filler.methods.screen import SuspectEdges

Columns = dict[str, Sequence[Any]]


class Predicted(NamedTuple):
    """`names` are those of the classes, labels or targets. Only the nodes `rows` are written.

    `kinds` has each node's, where a user and an item may have the same id.
    """

    head: Head
    outputs: np.ndarray
    graph: Graph
    ids: Sequence[Any]
    names: Sequence[str] | None
    top_k: int
    rows: np.ndarray
    is_calibrated: bool
    kinds: Sequence[str] | None = None

    def named(self, nodes: np.ndarray) -> Columns:
        """The first columns of a table with a row for each of these."""
        names = {"id": self.ids} | ({"kind": self.kinds} if self.kinds else {})
        return {key: [values[node] for node in nodes.tolist()] for key, values in names.items()}

    def by_column(self, table: np.ndarray, prefix: str) -> Columns:
        # With a prefix, so that no name can be taken for `id`.
        names, table = self.names or range(table.shape[1]), table[self.rows]
        if self.names is None and len(names) == 1:
            return self.named(self.rows) | {prefix: table[:, 0].tolist()}
        columns = zip(names, table.T.tolist(), strict=True)
        return self.named(self.rows) | {f"{prefix}_{name}": values for name, values in columns}


def _labels(found: Predicted) -> Columns:
    """A confidence is the probability of the answer beside it, also where that is 0."""
    head, outputs = found.head, found.outputs
    confidence = "confidence" if found.is_calibrated else "uncalibrated_confidence"
    if not isinstance(head, Multiclass):
        flags = found.by_column((outputs > 0).astype(int), "label")
        return flags | found.by_column(head.link(abs(outputs)).round(6), confidence)
    outputs = outputs[found.rows]
    shares = head.link(outputs)
    names = found.names or range(shares.shape[1])
    labels = [names[label] for label in head.decide(outputs).tolist()]
    return {
        **found.named(found.rows),
        "label": labels,
        confidence: shares.max(axis=1).round(6).tolist(),
    }


def _as_float32(values: np.ndarray) -> np.ndarray:
    """With the digits that the model computed, and no more."""
    return values.astype(np.float32).astype(str).astype(np.float64)


def _links(found: Predicted) -> Columns:
    """For each node, the likeliest of those that it has no edge with. It takes nodes² time."""
    best = best_links(found.outputs, found.graph, found.rows, min(found.top_k, len(found.outputs)))
    rows, ranks = np.nonzero(best.targets >= 0)
    return found.named(found.rows[rows]) | {
        "rank": (ranks + 1).tolist(),
        "target": [found.ids[node] for node in best.targets[rows, ranks].tolist()],
        "probability": sigmoid(best.scores[rows, ranks].astype(float)).round(6).tolist(),
    }


def edge_columns(
    suspects: SuspectEdges, ids: Sequence[Any], nodes: np.ndarray, is_directed: bool
) -> Columns:
    """Of those with an end among the `nodes`. An undirected edge comes once, a user first."""
    senders, receivers = suspects.senders, suspects.receivers
    shown = np.isin(senders, nodes) | np.isin(receivers, nodes)
    shown &= is_directed | (senders < receivers)
    return {
        "source": [ids[node] for node in senders[shown].tolist()],
        "target": [ids[node] for node in receivers[shown].tolist()],
        "probability": suspects.probabilities[shown].astype(float).round(6).tolist(),
        "dropped": suspects.is_dropped[shown].astype(int).tolist(),
    }


FORMS: dict[str, Callable[[Predicted], Columns]] = {
    "labels": _labels,
    "probabilities": lambda p: p.by_column(p.head.link(p.outputs).round(6), "probability"),
    "values": lambda p: p.by_column(_as_float32(p.outputs), "value"),
    "embeddings": lambda p: p.by_column(_as_float32(p.outputs), "embedding"),
    "links": _links,
}
