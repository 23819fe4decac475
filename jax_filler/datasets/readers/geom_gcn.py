"""Actor as PyG and DGL keep it: Geom-GCN's two text files and ten splits."""

from pathlib import Path

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.readers.arrays import open_archive
from jax_filler.files import reading
from jax_filler.graph.split import Split


def read(nodes: Path, edges: Path, *splits: Path) -> RawGraph:
    with reading(nodes):
        rows = [line.split("\t") for line in nodes.read_text().splitlines()[1:] if line]
        rows.sort(key=lambda row: int(row[0]))
        if [int(row[0]) for row in rows] != list(range(len(rows))):
            raise ValueError("node ids are repeated or missing")
        words = [np.array(row[1].split(","), np.uint32) for row in rows]
        # The header's feature count is one too low.
        shape = len(rows), int(max(indices.max() for indices in words)) + 1
        limits.check_feature_shape(nodes, *shape)
        features = np.zeros(shape, np.float32)
        for node, indices in enumerate(words):
            features[node, indices] = 1
        labels = np.array([row[2] for row in rows], np.int64)
    with reading(edges):
        sources, targets = np.loadtxt(edges, np.int64, skiprows=1, ndmin=2).T
    return RawGraph(features, sources, targets, labels, [_split(path) for path in splits])


def _split(path: Path) -> Split:
    with open_archive(path) as archive:
        return Split(*(archive[f"{part}_mask"].astype(bool) for part in ("train", "val", "test")))
