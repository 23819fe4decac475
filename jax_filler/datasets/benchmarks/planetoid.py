"""Reads Cora, Citeseer and Pubmed from their Python 2 pickles, without running code in them."""

import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.archives import mask_of
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split
from jax_filler.support.files import reading

PARTS = ("allx", "ally", "tx", "ty", "y", "graph", "test.index")
_VALIDATION_NODES = 500


class _SavedMatrix:
    """Receives the fields of a pickled SciPy CSR matrix."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    _shape: tuple[int, int]


_rebuild_array = np.empty(0).__reduce__()[0]
_ALLOWED = {
    ("numpy.core.multiarray", "_reconstruct"): _rebuild_array,
    ("numpy._core.multiarray", "_reconstruct"): _rebuild_array,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("scipy.sparse.csr", "csr_matrix"): _SavedMatrix,
    ("scipy.sparse._csr", "csr_matrix"): _SavedMatrix,
    ("collections", "defaultdict"): defaultdict,
    ("__builtin__", "list"): list,
    ("builtins", "list"): list,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return _ALLOWED[module, name]


def read(
    allx: Path, ally: Path, tx: Path, ty: Path, y: Path, graph: Path, test_index: Path
) -> RawGraph:
    """Reads the seven files of `PARTS`, which have the training and the test nodes apart."""
    with reading(test_index):
        test_nodes = np.array(test_index.read_text().split(), np.int64)
        num_nodes = int(test_nodes.max()) + 1
        limits.check_limit(test_index, "nodes", num_nodes, limits.MAX_NODES)
        test = mask_of(test_nodes, num_nodes)
    first_features, test_features = _matrix(allx), _matrix(tx)
    first_labels, test_labels = _classes(ally), _classes(ty)
    if len(first_features) != len(first_labels) or not (
        len(test_features) == len(test_labels) == len(test_nodes)
    ):
        names = ", ".join(path.name for path in (allx, ally, tx, ty, test_index))
        raise InputError(
            f"In {allx.parent}, {names} disagree on the number of nodes. Fetch them again."
        )

    nodes = np.concatenate([np.arange(len(first_features)), test_nodes])
    limits.check_feature_shape(test_index, num_nodes, first_features.shape[1])
    features = np.zeros((num_nodes, first_features.shape[1]), np.float32)
    features[nodes] = np.concatenate([first_features, test_features])
    labels = np.zeros(num_nodes, np.int64)
    labels[nodes] = np.concatenate([first_labels, test_labels])
    notes = []
    if unlisted := num_nodes - len(nodes):
        notes.append(
            f"Gave zero features and class 0 to {counted(unlisted, 'node')} that the files do not "
            "describe, as PyG and DGL do."
        )

    with reading(graph):
        pairs = [(node, other) for node, others in _unpickle(graph).items() for other in others]
        sources, targets = np.array(pairs, np.int64).reshape(-1, 2).T
    row, num_train = np.arange(num_nodes), len(_classes(y))
    validation = (row >= num_train) & (row < num_train + _VALIDATION_NODES) & ~test
    split = Split(row < num_train, validation, test)
    return RawGraph(features, sources, targets, labels, [split], notes=notes)


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _RestrictedUnpickler(file, encoding="latin1").load()


def _matrix(path: Path) -> np.ndarray:
    with reading(path):
        saved: _SavedMatrix = _unpickle(path)
        limits.check_feature_shape(path, *saved._shape)
        rows = np.repeat(np.arange(saved._shape[0]), np.diff(saved.indptr))
        matrix = np.zeros(saved._shape, np.float32)
        np.add.at(matrix, (rows, saved.indices), saved.data)
        return matrix


def _classes(path: Path) -> np.ndarray:
    with reading(path):
        return _unpickle(path).argmax(axis=1)
