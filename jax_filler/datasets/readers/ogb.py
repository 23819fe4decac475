"""ogbn-arxiv: gzipped CSV files without headers."""

from pathlib import Path

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.readers.arrays import mask_of
from jax_filler.files import reading
from jax_filler.graph.split import Split

FILES = (
    "raw/node-feat.csv.gz",
    "raw/edge.csv.gz",
    "raw/node-label.csv.gz",
    "split/time/train.csv.gz",
    "split/time/valid.csv.gz",
    "split/time/test.csv.gz",
)


def read(node_features: Path, edges: Path, node_labels: Path, *parts: Path) -> RawGraph:
    labels = _table(node_labels, np.int64).ravel()
    with reading(edges):
        sources, targets = _table(edges, np.int64).T
    masks = []
    for part in parts:
        with reading(part):
            masks.append(mask_of(_table(part, np.int64), len(labels)))
    return RawGraph(_table(node_features, np.float32), sources, targets, labels, [Split(*masks)])


def _table(path: Path, dtype: type) -> np.ndarray:
    import pandas as pd

    with reading(path):
        return pd.read_csv(path, header=None, dtype=dtype).to_numpy()
