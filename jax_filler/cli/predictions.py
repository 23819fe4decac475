"""Turns a model's outputs into the columns of the table that the `predict` command writes.

`FORMS` maps the name of each form of output, such as labels or links, to the function that makes
its columns.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_filler.graph import Graph
from jax_filler.heads import Head, Multiclass
from jax_filler.heads.multilabel import sigmoid
from jax_filler.heads.ranking import best_links
from jax_filler.methods.screen import SuspectEdges

Columns = dict[str, Sequence[object]]


class Predicted(NamedTuple):
    """A model's outputs on a graph, with all that is needed to write them as a table.

    Attributes:
        head: the task's head, which turns outputs into probabilities and decisions.
        outputs: `[nodes, width]`, the model's outputs for all nodes.
        graph: the graph that the model ran on.
        ids: each node's id.
        names: the names of the classes, labels or targets, if they have any.
        top_k: how many links to propose for each node.
        rows: the indices of the nodes to write.
        is_calibrated: whether the probabilities are calibrated, which names the confidence column.
        kinds: each node's kind, in a graph where a user and an item may have the same id.
    """

    head: Head
    outputs: np.ndarray
    graph: Graph
    ids: Sequence[str | int]
    names: Sequence[str] | None
    top_k: int
    rows: np.ndarray
    is_calibrated: bool
    kinds: Sequence[str] | None = None

    def named(self, nodes: np.ndarray) -> Columns:
        """Returns the columns that identify these nodes: `id`, and `kind` if there are kinds."""
        names = {"id": self.ids} | ({"kind": self.kinds} if self.kinds else {})
        return {key: [values[node] for node in nodes.tolist()] for key, values in names.items()}

    def by_column(self, table: np.ndarray, prefix: str) -> Columns:
        """Returns the chosen nodes' ids, and a column for each of `table [nodes, width]`.

        A column is called `prefix_name`, or just `prefix` if it is the only one and has no name.
        """
        # The prefix keeps a class that is called `id` from replacing the column of ids.
        names, table = self.names or range(table.shape[1]), table[self.rows]
        if self.names is None and len(names) == 1:
            return self.named(self.rows) | {prefix: table[:, 0].tolist()}
        columns = zip(names, table.T.tolist(), strict=True)
        return self.named(self.rows) | {f"{prefix}_{name}": values for name, values in columns}


def _labels(found: Predicted) -> Columns:
    """Returns the predicted labels, each with its confidence.

    The confidence is the probability of the predicted answer. For a label that is predicted to be
    0, it is therefore the probability of 0.
    """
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
    """Rounds to the shortest decimals that identify each float32, so no spurious digits print."""
    return values.astype(np.float32).astype(str).astype(np.float64)


def _links(found: Predicted) -> Columns:
    """Returns each chosen node's likeliest links to nodes that it has no edge with.

    Every chosen node is scored against every node, so for all nodes the time is quadratic.
    """
    best = best_links(found.outputs, found.graph, found.rows, min(found.top_k, len(found.outputs)))
    rows, ranks = np.nonzero(best.targets >= 0)
    return found.named(found.rows[rows]) | {
        "rank": (ranks + 1).tolist(),
        "target": [found.ids[node] for node in best.targets[rows, ranks].tolist()],
        "probability": sigmoid(best.scores[rows, ranks].astype(float)).round(6).tolist(),
    }


def edge_columns(
    suspects: SuspectEdges, ids: Sequence[str | int], nodes: np.ndarray, is_directed: bool
) -> Columns:
    """Returns the table of the suspect edges that have an end among `nodes`.

    An undirected edge is listed once, with its lower node index first, which puts a user before an
    item.
    """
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
