"""Keeps parsed benchmarks for the next run. Any fault here only costs parsing them again."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from jax_filler.datasets.archives import open_archive
from jax_filler.datasets.dataset import Dataset, graph_arrays, single_graph
from jax_filler.errors import InputError
from jax_filler.graph.split import Split
from jax_filler.support.files import cache_folder, replacing
from jax_filler.version import __version__

FORMAT_VERSION = 2
_TEXT_FIELDS = ("node_ids", "class_names", "feature_names", "notes")
_SPARSE_BELOW = 0.1


class CacheEntry:
    """The cached form of one dataset, which is valid while its source files stay as they are."""

    def __init__(self, name: str, sources: Sequence[Path], directed: bool = False) -> None:
        self._name = name
        place = hashlib.sha256(bytes(sources[0].resolve())).hexdigest()[:16]
        self._path = cache_folder() / "parsed" / f"{name}-{place}{'-directed' * directed}.npz"
        # The change time also catches a copy that keeps the size and the modification time.
        states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, sources)]
        self._stamp = repr((FORMAT_VERSION, __version__, states))

    def read(self) -> Dataset | None:
        """Returns the dataset, or None if the entry is absent, stale, or fails the zip's CRCs."""
        with suppress(InputError), open_archive(self._path) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["stamp"] != self._stamp:
                return None
            if "positions" in archive:
                features = np.zeros(header["shape"], np.float32)
                features.reshape(-1)[archive["positions"]] = archive["features"]
            else:
                features = archive["features"]
            split, *own_splits = (Split(*masks) for masks in archive["splits"])
            node_ids, class_names, feature_names, notes = (
                header[field] and tuple(header[field]) for field in _TEXT_FIELDS
            )
            return Dataset(
                name=self._name,
                graph=single_graph(features, archive["senders"], archive["receivers"]),
                labels=archive["labels"],
                split=own_splits[0] if own_splits else split,
                num_classes=header["num_classes"],
                own_splits=tuple(own_splits),
                node_ids=node_ids,
                class_names=class_names,
                feature_names=feature_names,
                notes=tuple(notes),
                task=header["task"],
            )
        return None

    def write(self, dataset: Dataset) -> None:
        """Stores the dataset, unless the cache cannot be written."""
        features, senders, receivers = graph_arrays(dataset.graph)
        header = {
            field: getattr(dataset, field) for field in (*_TEXT_FIELDS, "num_classes", "task")
        }
        header |= {"stamp": self._stamp, "shape": features.shape}
        arrays = {
            "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
            "features": features,
            "senders": senders,
            "receivers": receivers,
            "labels": dataset.labels,
            "splits": np.array([dataset.split, *dataset.own_splits]),
        }
        is_set = features != 0
        if np.count_nonzero(is_set) < _SPARSE_BELOW * features.size:
            arrays["positions"] = np.flatnonzero(is_set)
            arrays["features"] = features.reshape(-1)[arrays["positions"]]
        with suppress(OSError), replacing(self._path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
