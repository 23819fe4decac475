"""Reddit: DGL's two archives."""

from pathlib import Path

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.readers.arrays import Archive, open_archive
from jax_filler.graph.split import Split


def read(nodes: Path, graph: Path) -> RawGraph:
    with open_archive(nodes) as archive:
        features = archive["feature"].astype(np.float32, copy=False)
        labels, part = archive.integers("label"), archive["node_types"]
    with open_archive(graph) as archive:
        sources, targets = _ends(archive, "row"), _ends(archive, "col")
    return RawGraph(features, sources, targets, labels, [Split(part == 1, part == 2, part == 3)])


def _ends(archive: Archive, key: str) -> np.ndarray:
    """As int32, which saves 0.9 GB if the file has int64. Bad ids stay, to be reported."""
    ends = archive.integers(key)
    fits = ends.min(initial=0) >= 0 and ends.max(initial=0) < 2**31
    return ends.astype(np.int32, copy=False) if fits else ends
