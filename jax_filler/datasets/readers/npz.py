"""A graph in one `.npz`, with the key names of PyG, gnn-benchmark or Yandex."""

from collections import Counter
from math import prod
from pathlib import Path

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph, has_classes
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.readers.arrays import Archive, open_archive, sparse_matrix
from jax_filler.datasets.readers.npz_splits import read_splits
from jax_filler.datasets.readers.npz_times import split_by_time
from jax_filler.datasets.request import Request
from jax_filler.datasets.wording import counted, listed, quoted, taken_as_unlabelled, unused_weights
from jax_filler.errors import InputError

_BENCHMARK = Request(task="multiclass")


def read(path: Path, request: Request = _BENCHMARK) -> RawGraph:
    notes: list[str] = []
    with open_archive(path) as archive:
        features = _features(archive)
        num_nodes, num_features = features.shape
        sources, targets, present = _edges(archive, num_nodes, notes, request.weight_column)
        weights = _weights(archive, request.weight_column, len(sources), notes)
        task, labels, class_names = _labels(archive, notes, request)
        raw = RawGraph(
            features,
            sources,
            targets,
            labels,
            read_splits(archive, num_nodes, request.require_labels),
            node_ids=_names(archive, ("node_ids", "node_names"), num_nodes),
            class_names=class_names,
            feature_names=_names(archive, ("feature_names", "attr_names"), num_features),
            notes=notes,
            weights=weights,
            task=task,
        )
        raw = split_by_time(archive, raw, request).with_edges(present)
        if unread := archive.unread:
            notes.append(f"Ignored {counted(len(unread), 'array')}: {listed(unread)}.")
    return raw


def _features(archive: Archive) -> np.ndarray:
    if key := archive.first_of("x", "node_features", "attr_matrix"):
        if (features := archive[key]).ndim != 2:
            raise InputError(
                f"{archive.where(key)} must be [nodes, features], but is {features.shape}."
            )
        return features
    if "attr_data" not in archive:
        raise _missing(archive, "features", "'x', 'node_features' or 'attr_data'")
    limits.check_feature_shape(archive.where("attr_shape"), *archive["attr_shape"].tolist())
    return sparse_matrix(archive, "attr_").toarray()


def _edges(
    archive: Archive, num_nodes: int, notes: list[str], weight_key: str | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | slice]:
    """Sources, targets, and which of them are edges."""
    if key := archive.first_of("edge_index", "edges"):
        ends = archive.integers(key)
        shape = ends.shape
        if prod(shape) and (len(shape) != 2 or 2 not in shape):
            raise InputError(f"{archive.where(key)} must be [2, edges] or [edges, 2], not {shape}.")
        is_pair_per_row = key == "edges" if shape == (2, 2) else shape[0] != 2
        sources, targets = ends.reshape(-1, 2).T if is_pair_per_row else ends
        return sources, targets, slice(None)
    if "adj_indices" not in archive:
        raise _missing(archive, "edges", "'edge_index', 'edges' or 'adj_indices'")
    adjacency = sparse_matrix(archive, "adj_").tocoo()
    if adjacency.shape != (num_nodes, num_nodes):
        raise InputError(
            f"{archive.where('adj_shape')} is {adjacency.shape}, "
            f"but there are features for {counted(num_nodes, 'node')}."
        )
    (sources, targets), weights = adjacency.coords, adjacency.data
    present = weights != 0
    if zeros := np.sum(~present):
        notes.append(f"Dropped {counted(zeros, 'edge')} of weight 0 in 'adj_data'.")
    if weight_key is None and np.any(weights[present] != 1):
        notes.append(unused_weights("adj_data"))
    return sources, targets, present


def _weights(archive: Archive, key: str | None, count: int, notes: list[str]) -> np.ndarray | None:
    if key is None:
        names = [name for name in archive.unread if "weight" in name.lower()]
        notes += map(unused_weights, names)
        archive.mark_read(*names)
        return None
    weights = archive[key]
    if weights.shape not in ((count,), (count, 1)) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"{archive.where(key)} must hold a weight for each of {counted(count, 'edge')}, but is "
            f"{weights.dtype} of shape {weights.shape}."
        )
    return weights.ravel()


def _labels(
    archive: Archive, notes: list[str], request: Request
) -> tuple[str | None, np.ndarray | None, tuple[str, ...] | None]:
    """The task, the labels, and the names of their classes or columns."""
    key = archive.first_of("y", "labels", "node_labels")
    if key is None or request.task == "link":
        archive.mark_read(key, "class_names")
        return request.task, None, None
    values, where = archive[key], archive.where(key)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    are_numbers = values.dtype.kind in "biuf"
    if request.unlabelled is not None or not are_numbers:
        texts = np.strings.mod("%.15g", values) if are_numbers else _text(values)
        if (gaps := np.isin(np.strings.lower(texts), request.gap_words)).any():
            notes.append(taken_as_unlabelled(np.unique(texts[gaps]).tolist(), key))
            values = np.where(gaps, np.nan, values) if are_numbers else np.where(gaps, "", texts)
    if has_classes(request.task) and are_numbers and _is_one_hot(values):
        values = np.where(values.any(axis=1), values.argmax(axis=1), UNLABELLED)
    task = request.task_for(values, where) if are_numbers else request.task
    if not has_classes(task):
        return task, values, _names(archive, ("class_names",), prod(values.shape[1:]))
    if values.ndim != 1:
        raise InputError(
            f"{where} has shape {values.shape} and is not one-hot. See --task multilabel."
        )
    return request.task, *_classes(archive, key, values, notes)


def _classes(
    archive: Archive, key: str, values: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    if values.dtype.kind in "US":
        values = _text(values)
        return _numbered(values, values != "")

    known = values >= 0
    if np.any((values[known] != np.rint(values[known])) | (values[known] >= 2.0**63)):
        raise InputError(f"{archive.where(key)} must hold classes: whole numbers or strings.")
    labels = np.full(values.shape, UNLABELLED, np.int64)
    labels[known] = values[known]
    needed, used = int(labels.max(initial=UNLABELLED)) + 1, len(np.unique(labels[known]))
    if names := _names(archive, ("class_names",)):
        if len(names) < needed:
            raise InputError(
                f"{archive.where(key)} has label {needed - 1}, "
                f"but 'class_names' has only {counted(len(names), 'name')}."
            )
        return labels, names
    if needed > 2 * used:
        notes.append(f"Numbered the {used:,} distinct labels from 0; the class names keep them.")
        return _numbered(labels, known)
    return labels, None


def _is_one_hot(rows: np.ndarray) -> bool:
    """A row of zeros is an unlabelled node."""
    return rows.ndim == 2 and bool(np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) <= 1).all())


def _numbered(values: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    labels = np.full(values.shape, UNLABELLED, np.int64)
    names, labels[known] = np.unique(values[known], return_inverse=True)
    return labels, tuple(_text(names).tolist())


def _names(
    archive: Archive, keys: tuple[str, ...], count: int | None = None
) -> tuple[str, ...] | None:
    key = archive.first_of(*keys)
    if key is None or (values := archive.unless_pickled(key)) is None:
        return None
    shape = values.shape
    if len(shape) != 1 or count not in (None, shape[0]):
        expected = "a list of names" if count is None else counted(count, "name")
        raise InputError(f"{archive.where(key)} must hold {expected}, but has shape {shape}.")
    names = tuple(_text(values).tolist())
    if len(set(names)) < len(names):
        name, times = Counter(names).most_common(1)[0]
        raise InputError(f"{archive.where(key)} has {quoted(name)} {times} times. Rename them.")
    return names


def _text(values: np.ndarray) -> np.ndarray:
    return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _missing(archive: Archive, what: str, keys: str) -> InputError:
    return InputError(
        f"{archive.path} has no {what}: save them as {keys}. It has {listed(archive) or 'nothing'}."
    )
