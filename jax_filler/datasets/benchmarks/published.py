"""Reads the file formats that only one benchmark has."""

import json
from itertools import chain
from pathlib import Path

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.archives import Archive, mask_of, open_archive, sparse_matrix
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.splits import split_of
from jax_filler.graph.split import Split
from jax_filler.support.files import reading

OGB_FILES = (
    "raw/node-feat.csv.gz",
    "raw/edge.csv.gz",
    "raw/node-label.csv.gz",
    "split/time/train.csv.gz",
    "split/time/valid.csv.gz",
    "split/time/test.csv.gz",
)


def read_actor(nodes: Path, edges: Path, *splits: Path) -> RawGraph:
    """Reads Actor as PyG and DGL keep it, in Geom-GCN's two text files and ten splits."""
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


def read_flickr(adjacency: Path, feats: Path, class_map: Path, role: Path) -> RawGraph:
    """Reads Flickr from GraphSAINT's four files."""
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


def read_arxiv(node_features: Path, edges: Path, node_labels: Path, *parts: Path) -> RawGraph:
    """Reads arxiv from OGB's gzipped CSV files, which have no headers."""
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


def read_reddit(nodes: Path, graph: Path) -> RawGraph:
    """Reads Reddit from DGL's two archives."""
    with open_archive(nodes) as archive:
        features = archive["feature"].astype(np.float32, copy=False)
        labels, part = archive.integers("label"), archive["node_types"]
    with open_archive(graph) as archive:
        sources, targets = _ends(archive, "row"), _ends(archive, "col")
    return RawGraph(features, sources, targets, labels, [split_of(part - 1)])


def _ends(archive: Archive, key: str) -> np.ndarray:
    """Reads one end of the edges as int32, which saves 0.9 GB. Bad ids stay, to be reported."""
    ends = archive.integers(key)
    fits = ends.min(initial=0) >= 0 and ends.max(initial=0) < 2**31
    return ends.astype(np.int32, copy=False) if fits else ends


def read_wikics(path: Path) -> RawGraph:
    """Reads Wiki-CS from its one JSON file, with its 20 splits."""
    content = json.loads(path.read_bytes())
    links, test = content["links"], content["test_mask"]
    masks = zip(content["train_masks"], content["val_masks"], strict=True)
    return RawGraph(
        features=np.array(content["features"], np.float32),
        sources=np.repeat(np.arange(len(links)), [len(targets) for targets in links]),
        targets=np.fromiter(chain.from_iterable(links), np.int64),
        labels=np.array(content["labels"], np.int64),
        splits=[Split(*np.array([train, validation, test], bool)) for train, validation in masks],
        notes=["Ignored 'stopping_masks': training stops on the validation nodes."],
    )
