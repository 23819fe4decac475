"""From a model's outputs to the columns that the `predict` command writes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jax_filler.graph import Graph
from jax_filler.heads import Head, Multiclass
from jax_filler.heads.multilabel import sigmoid

Columns = dict[str, Sequence[Any]]
_CELLS_AT_ONCE = 1 << 24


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
    embeddings, count = found.outputs.astype(np.float32), len(found.outputs)
    index, links = found.graph.index, np.asarray(found.graph.links)
    ends = np.asarray(index.rows)[links], np.asarray(index.cols)[links]
    linked = scipy.sparse.csr_array((np.ones(links.sum(), bool), ends), shape=(count, count))
    linked = (linked + linked.T + scipy.sparse.eye_array(count, dtype=bool)).tocsr()
    columns: dict[str, list[Any]] = {"node": [], "rank": [], "target": [], "probability": []}
    step, most = max(_CELLS_AT_ONCE // count, 1), min(found.top_k, count)
    for start in range(0, len(found.rows), step):
        nodes = found.rows[start : start + step]
        logits = embeddings[nodes] @ embeddings.T
        logits[linked[nodes].nonzero()] = -np.inf
        best = np.argpartition(-logits, most - 1, axis=1)[:, :most]
        best = np.take_along_axis(best, np.lexsort((best, -np.take_along_axis(logits, best, 1))), 1)
        rows, ranks = np.nonzero(np.take_along_axis(logits, best, 1) > -np.inf)
        targets = best[rows, ranks]
        columns["node"] += nodes[rows].tolist()
        columns["rank"] += (ranks + 1).tolist()
        columns["target"] += [found.ids[node] for node in targets.tolist()]
        columns["probability"] += sigmoid(logits[rows, targets].astype(float)).round(6).tolist()
    return found.named(np.array(columns.pop("node"), int)) | columns


FORMS: dict[str, Callable[[Predicted], Columns]] = {
    "labels": _labels,
    "probabilities": lambda p: p.by_column(p.head.link(p.outputs).round(6), "probability"),
    "values": lambda p: p.by_column(_as_float32(p.outputs), "value"),
    "embeddings": lambda p: p.by_column(_as_float32(p.outputs), "embedding"),
    "links": _links,
}
