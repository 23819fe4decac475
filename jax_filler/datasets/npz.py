"""Reads a graph from one `.npz` file, whose arrays have the names of PyG, gnn-benchmark or Yandex.

Beside features, edges and labels, the file may hold names, splits, and the times at which the nodes
and edges came.
"""

from collections import Counter
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.archives import Archive, open_archive, sparse_matrix
from jax_filler.datasets.assembly import RawGraph, has_classes, task_for
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.periods import (
    EDGE_TIME,
    NODE_TIME,
    Periods,
    Times,
    cut_periods,
    periods_of_masks,
)
from jax_filler.datasets.schema import Schema
from jax_filler.datasets.splits import PARTS, part_named, split_of, strata
from jax_filler.datasets.wording import counted, listed, quoted, taken_as_unlabelled, unused_weights
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_BENCHMARK = Schema(task="multiclass")


def read(path: Path, schema: Schema = _BENCHMARK, require_labels: bool = True) -> RawGraph:
    """Reads the file. `schema` has the caller's options, and by default those of a benchmark."""
    notes: list[str] = []
    with open_archive(path) as archive:
        features = _features(archive)
        num_nodes, num_features = features.shape
        sources, targets, present = _edges(archive, num_nodes, notes, schema.weight_column)
        weights = _weights(archive, schema.weight_column, len(sources), notes)
        task, labels, class_names = _labels(archive, notes, schema, require_labels)
        raw = RawGraph(
            features,
            sources,
            targets,
            labels,
            _splits(archive, num_nodes, require_labels),
            node_ids=_names(archive, ("node_ids", "node_names"), num_nodes),
            class_names=class_names,
            feature_names=_names(archive, ("feature_names", "attr_names"), num_features),
            notes=notes,
            weights=weights,
            task=task,
        )
        raw = _with_periods(archive, raw, schema, require_labels).with_edges(present)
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
    """Returns the sources, the targets, and which of those pairs are edges."""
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
    """Returns the weights in the array `key`. Without a key, it notes arrays that may hold some."""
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
    archive: Archive, notes: list[str], schema: Schema, require_labels: bool
) -> tuple[str | None, np.ndarray | None, tuple[str, ...] | None]:
    """Returns the task, the labels, and the names of their classes or columns."""
    key = archive.first_of("y", "labels", "node_labels")
    if key is None or schema.task == "link":
        archive.mark_read(key, "class_names")
        return schema.task, None, None
    values, where = archive[key], archive.where(key)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    are_numbers = values.dtype.kind in "biuf"
    if schema.unlabelled is not None or not are_numbers:
        texts = np.strings.mod("%.15g", values) if are_numbers else _text(values)
        if (gaps := np.isin(np.strings.lower(texts), schema.unlabelled_words)).any():
            notes.append(taken_as_unlabelled(np.unique(texts[gaps]).tolist(), key))
            values = np.where(gaps, np.nan, values) if are_numbers else np.where(gaps, "", texts)
    if has_classes(schema.task) and are_numbers and _is_one_hot(values):
        values = np.where(values.any(axis=1), values.argmax(axis=1), UNLABELLED)
    task = schema.task or (task_for(values, where, require_labels) if are_numbers else None)
    if not has_classes(task):
        return task, values, _names(archive, ("class_names",), prod(values.shape[1:]))
    if values.ndim != 1:
        raise InputError(
            f"{where} has shape {values.shape} and is not one-hot. See --task multilabel."
        )
    return schema.task, *_classes(archive, key, values, notes)


def _classes(
    archive: Archive, key: str, values: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Returns each node's class, and the classes' names if they have any."""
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
    """Returns whether each row has a single 1, or only zeros, which mean no label."""
    return rows.ndim == 2 and bool(np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) <= 1).all())


def _numbered(values: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Numbers the distinct `known` values from 0, and returns them as the classes' names."""
    labels = np.full(values.shape, UNLABELLED, np.int64)
    names, labels[known] = np.unique(values[known], return_inverse=True)
    return labels, tuple(_text(names).tolist())


def _names(
    archive: Archive, keys: tuple[str, ...], count: int | None = None
) -> tuple[str, ...] | None:
    """Returns the distinct names in the first of these arrays that the file has, or None."""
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


def _splits(archive: Archive, num_nodes: int, is_needed: bool) -> list[Split]:
    """Reads the splits, which are masks, lists of nodes, or a word for each node.

    If a split `is_needed`, an unread array that seems to hold a missing part is an error.
    """
    keys = [_key_of(archive, part, is_needed) for part in range(3)]
    if not any(keys) and (split := _from_words(archive, num_nodes)):
        return [split]
    signs = {word for word, part in PARTS.items() if keys[part] is None}
    signs |= set() if any(keys) else {"split", "splits", "fold", "folds", "mask", "masks"}
    if is_needed and (doubtful := [key for key in archive.unread if signs & set(words_of(key))]):
        raise InputError(
            f"{archive.path} seems to have a split in {listed(doubtful)}, which cannot be read. "
            "Save it as 'train_mask', 'val_mask' and 'test_mask', or give it another name."
        )
    masks = [_masks(archive, key, num_nodes) for key in keys]
    counts = [len(mask) for mask in masks]
    if len(set(counts) - {1}) > 1:
        raise InputError(
            f"{archive.path} has {counts[0]} train, {counts[1]} validation and {counts[2]} test "
            "masks. Give as many of each, or a single one that all splits share."
        )
    return [Split(*parts) for parts in np.stack(np.broadcast_arrays(*masks), axis=1)]


def _key_of(archive: Archive, part: int, is_needed: bool) -> str | None:
    """Returns the name of the array for one part of the split: 0 train, 1 validation or 2 test.

    A mask is preferred. An array under another name, such as a list of nodes, counts only if a
    split `is_needed`.
    """
    keys = sorted(key for key in archive if part_named(key) == part)
    return next(iter([key for key in keys if "mask" in key.lower()] or keys * is_needed), None)


def _from_words(archive: Archive, num_nodes: int) -> Split | None:
    """Reads an array `split` of words such as `train`, if there is one."""
    if "split" not in archive or (cells := archive.unless_pickled("split")) is None:
        return None
    words, codes = np.unique(cells.astype(str), return_inverse=True)
    if codes.shape != (num_nodes,) or not {loose(word) for word in words} <= {"", *PARTS}:
        archive.unread.append("split")
        return None
    return split_of(np.array([PARTS.get(loose(word), -1) for word in words])[codes])


def _masks(archive: Archive, key: str | None, num_nodes: int) -> np.ndarray:
    """Returns `[splits, nodes]`. PyG saves several splits as columns, and Yandex as rows."""
    if key is None:
        return np.zeros((1, num_nodes), bool)
    masks = np.atleast_2d(archive[key])
    if "mask" not in key.lower() and masks.dtype.kind in "iu" and num_nodes not in masks.shape:
        if masks.size and not 0 <= masks.min() <= masks.max() < num_nodes:
            raise InputError(f"{archive.where(key)} must list nodes from 0 to {num_nodes - 1}.")
        lists = masks.T if masks.shape[1] == 1 else masks
        return np.array([np.isin(np.arange(num_nodes), nodes) for nodes in lists])
    if masks.shape[0] == num_nodes and (masks.shape[1] != num_nodes or key.endswith("_mask")):
        masks = masks.T
    if masks.shape[1:] != (num_nodes,) or not np.isin(masks, (0, 1)).all():
        raise InputError(
            f"{archive.where(key)} must be true or false for each of the {num_nodes:,} nodes, "
            f"but is {masks.dtype} of shape {archive[key].shape}."
        )
    return masks.astype(bool)


def _with_periods(
    archive: Archive, raw: RawGraph, schema: Schema, require_labels: bool
) -> RawGraph:
    """Returns `raw` with its periods, if the file has times. Its edges are in the file's order."""
    ignored = schema.ignore
    if unknown := [name for name in ignored if name not in (*archive, NODE_TIME, EDGE_TIME)]:
        raise InputError(f"{archive.path} has no array {listed(unknown)} to ignore.")
    usual = {name for name in (NODE_TIME, EDGE_TIME) if name in archive and name not in ignored}
    if (periods := _periods(archive, raw, schema, NODE_TIME in usual, require_labels)) is None:
        return raw
    raw = replace(raw, periods=periods, splits=[periods.split])
    if (key := schema.edge_time or (EDGE_TIME if EDGE_TIME in usual else None)) is None:
        return raw
    return replace(raw, edge_times=_read_times(archive, key, len(raw.sources), "edge"))


def _periods(
    archive: Archive, raw: RawGraph, schema: Schema, has_usual: bool, require_labels: bool
) -> Periods | None:
    """Returns the split by time, or None if the graph is not to be split so.

    The file's own masks are kept if their test nodes are the latest. `has_usual` says that the file
    has an array `node_time` that is not ignored.
    """
    is_asked = bool(schema.time or len(schema.time_cuts) or schema.edge_time)
    if is_asked and not (schema.time or has_usual):
        raise InputError("--time-cuts and --edge-time-column need --time-column.")
    if has_usual and schema.time not in (None, NODE_TIME):
        raise InputError(
            f"{archive.path} has {NODE_TIME!r} too. To split by {schema.time!r} in its place, add "
            f"--ignore-columns {NODE_TIME}."
        )
    if is_asked and raw.labels is None:
        raise InputError("--time-column splits labelled nodes, so it needs a task with labels.")
    masks = [split for split in raw.splits if np.any(split)]
    is_for_training = require_labels or bool(masks)
    if raw.labels is None or not (is_asked or (has_usual and is_for_training)):
        return None

    times = _read_times(archive, schema.time or NODE_TIME, raw.features.shape[0], "node")
    if len(raw.labels) != len(times.values):
        return None  # `assemble` says what is wrong with the labels
    may_follow = len(masks) == 1 and not len(schema.time_cuts)
    if may_follow and (periods := periods_of_masks(times, masks[0], raw.notes)):
        return periods
    if masks and not is_asked:
        raw.notes.append(
            f"The masks decide the split, and they do not follow {times.name}, so training sees "
            "nodes and edges of all times. To split by time in their place: "
            f"--time-column {NODE_TIME}."
        )
        return None
    if masks:
        raw.notes.append("Ignored the file's masks: the time decides.")
    return cut_periods(times, schema.time_cuts, strata(raw.labels) >= 0, raw.notes)


def _read_times(archive: Archive, key: str, count: int, owner: str) -> Times:
    values, where = archive[key], archive.where(key)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "iufM":
        raise InputError(
            f"{where} must hold a number or a datetime64 for each of {counted(count, owner)}, but "
            f"is {values.dtype} of shape {values.shape}. Or leave it out: --ignore-columns {key}."
        )
    if are_dates := values.dtype.kind == "M":
        values = (values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    values = values.ravel().astype(np.float64)
    if not (is_known := np.isfinite(values)).all():
        raise InputError(
            f"{where} has no time for {owner} {is_known.argmin()}. Fill it in, or leave the array "
            f"out: --ignore-columns {key}."
        )
    return Times(values, are_dates, str(archive.path), quoted(key))
