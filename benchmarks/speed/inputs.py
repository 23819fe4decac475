"""The graphs of the cases, as files that each contender can read without the others' libraries."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jax_filler as jf
from jax_filler.datasets import Dataset
from jax_filler.datasets.assembly import RawGraph, assemble
from jax_filler.datasets.benchmarks.catalogue import SOURCES
from jax_filler.datasets.benchmarks.search import find_files


class Size(NamedTuple):
    nodes: int
    edges: int  # directed
    features: int
    classes: int
    density: float  # of the features


SIZES = {
    "cora": Size(2_708, 10_556, 1_433, 7, 0.0127),
    "citeseer": Size(3_327, 9_104, 3_703, 6, 0.0085),
    "tolokers": Size(11_758, 1_038_000, 10, 2, 1.0),
    "photo": Size(7_650, 238_162, 745, 8, 0.347),
    "arxiv_titles": Size(33_868, 611_344, 128, 39, 1.0),
    "cs": Size(18_333, 163_788, 6_805, 15, 0.0088),
    "arxiv": Size(169_343, 2_315_598, 128, 40, 1.0),
}


class GraphFile(NamedTuple):
    """`label` says what the graph is; `flags` name it to `python -m jax_filler.run`."""

    path: str
    label: str
    flags: tuple[str, ...]
    size: Size


def write_graph(name: str, folder: Path, *, download: bool = True) -> GraphFile:
    """The dataset, or where it cannot be had a generated graph of its size."""
    path = folder / f"{Path(name).name}.npz"
    try:
        if name in SIZES and not download and not _is_in_data_folder(name):
            raise jf.InputError("It is not in $JAX_FILLER_DATA, and --quick downloads nothing.")
        source = name if name in SOURCES or name not in SIZES else str(_own_file(name))
        dataset, flags = jf.datasets.load(source), ("--dataset", source)
        label = f"{dataset.name} (stand-in features)" if dataset.stand_in else dataset.name
    except jf.InputError as error:
        if name not in SIZES:
            raise
        print(f"Generating a graph of {name}'s size. {error}", file=sys.stderr)
        dataset, flags = generate(SIZES[name]), ("--dataset", str(path), "--preset", name)
        label = f"a generated graph of {name}'s size"
    features = np.asarray(dataset.graph.nodes)
    if name == "cs":
        features = (features > 0).astype(np.float32)  # as in the FILLER paper
    save(path, dataset, features)
    density = np.count_nonzero(features) / features.size
    size = Size(
        len(features), len(dataset.graph.senders), features.shape[1], dataset.num_classes, density
    )
    return GraphFile(str(path), label, flags, size)


def _own_file(name: str) -> Path:
    """Where a graph that has no public source lies, if it is at hand."""
    return Path(os.environ.get("JAX_FILLER_DATA", ""), f"{name}.npz").expanduser()


def _is_in_data_folder(name: str) -> bool:
    if name not in SOURCES:
        return _own_file(name).exists()
    folder = os.environ.get("JAX_FILLER_DATA")
    return bool(folder and find_files(Path(folder).expanduser(), name, SOURCES[name]))


def save(path: Path, dataset: Dataset, features: np.ndarray) -> None:
    np.savez(
        path,
        x=features,
        edge_index=np.stack([dataset.graph.senders, dataset.graph.receivers]),
        y=dataset.labels,
        train_mask=dataset.split.train,
        val_mask=dataset.split.validation,
        test_mask=dataset.split.test,
    )


def generate(size: Size) -> Dataset:
    """Uneven degrees, and edges and features that follow the classes, so that training learns."""
    rng = np.random.default_rng(0)
    labels = np.arange(size.nodes) % size.classes
    sources = np.arange(size.edges // 2) % size.nodes
    targets = (size.nodes * rng.random(len(sources)) ** 2).astype(np.int64)
    alike = targets - targets % size.classes + labels[sources]
    targets = np.where((rng.random(len(sources)) < 0.7) & (alike < size.nodes), alike, targets)
    favoured = labels[:, None] == np.arange(size.features) % size.classes
    if size.density == 1:
        features = rng.standard_normal(favoured.shape, np.float32) + favoured
    else:
        chance = np.float32(size.density / (1 + 1 / size.classes))
        features = rng.random(favoured.shape, np.float32) < np.where(favoured, 2 * chance, chance)
    raw = RawGraph(features.astype(np.float32), sources, targets, labels, [])
    return assemble("generated", raw, "generated")
