import os
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jax_filler.datasets.benchmarks import download
from jax_filler.datasets.benchmarks.catalogue import SOURCES

REAL_DATA = os.environ.get("JAX_FILLER_DATA")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, no data folder, and every URL pointing at a closed port of our own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAX_FILLER_CACHE", str(folder))
    monkeypatch.delenv("JAX_FILLER_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRIES", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        for name, source in SOURCES.items():
            monkeypatch.setitem(SOURCES, name, replace(source, base_url=url))
        yield folder


@pytest.fixture
def real_data():
    """Gives the folder of real files, or skips the test if it lacks `file`."""

    def folder_with(file):
        if not REAL_DATA or not (Path(REAL_DATA) / file).exists():
            pytest.skip(f"needs {file} in the folder that JAX_FILLER_DATA names")
        return Path(REAL_DATA)

    return folder_with


@pytest.fixture
def arrays():
    """A small graph under PyG's key names: a one-way ring of 12 nodes in 3 classes."""
    nodes = np.arange(12)
    return {
        "x": np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32),
        "edge_index": np.stack([nodes, (nodes + 1) % 12]),
        "y": nodes % 3,
    }


@pytest.fixture
def contents():
    """Turns a dataset into plain values that `==` can compare."""

    def of(dataset):
        graph = dataset.graph
        return {
            "features": graph.nodes.tolist(),
            "edges": (graph.senders.tolist(), graph.receivers.tolist()),
            "labels": (dataset.labels.tolist(), dataset.num_classes),
            "splits": np.array([dataset.split, *dataset.own_splits]).tolist(),
            "names": (dataset.node_ids, dataset.class_names, dataset.feature_names),
        }

    return of
