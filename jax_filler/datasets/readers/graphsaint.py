"""Flickr: GraphSAINT's four files."""

import json
from pathlib import Path

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.readers.arrays import mask_of, open_archive, sparse_matrix
from jax_filler.files import reading
from jax_filler.graph.split import Split


def read(adjacency: Path, feats: Path, class_map: Path, role: Path) -> RawGraph:
    with reading(feats):
        features = np.load(feats, allow_pickle=False)
    with open_archive(adjacency) as archive:
        sources, targets = sparse_matrix(archive, "").tocoo().coords
    with reading(class_map):
        classes = json.loads(class_map.read_bytes())
        labels = np.array([classes[str(node)] for node in range(len(classes))], np.int64)
    with reading(role):
        parts = json.loads(role.read_bytes())
        split = Split(*(mask_of(parts[part], len(labels)) for part in ("tr", "va", "te")))
    return RawGraph(features, sources, targets, labels, [split])
