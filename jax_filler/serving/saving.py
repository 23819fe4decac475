"""Writes and reads a predictor's file, which is a saved model with a graph beside it.

The format is described in docs/reference/file-formats.md.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jax_filler.errors import InputError
from jax_filler.serving.ids import Naming
from jax_filler.serving.live import Rules, Snapshot
from jax_filler.serving.store import Contents, EdgeColumns, NodeColumns
from jax_filler.storage import Saved, container, trees
from jax_filler.storage.saved import can_be_saved, packed, unpacked
from jax_filler.support.files import reading

_GRAPH = "graph"
_SPARSE_PARTS = ("data", "indices", "indptr")


def write(path: Path, saved: Saved, snapshot: Snapshot) -> None:
    """Writes the model and the graph atomically. Of a user's own model, only params are stored."""
    features, nodes, edges, globals_ = snapshot.contents
    is_sparse = scipy.sparse.issparse(features)
    tree = {
        "ids": np.frombuffer(json.dumps(snapshot.ids.tolist()).encode(), np.uint8),
        "features": {p: getattr(features, p) for p in _SPARSE_PARTS} if is_sparse else features,
        "numbers": nodes.numbers,
        "is_item": nodes.is_item,
        "unfit": nodes.unfit,
        "senders": edges.senders,
        "receivers": edges.receivers,
        "weights": edges.weights,
        "edge_data": edges.data,
        "globals": globals_,
    }
    stored, graph_arrays = trees.flatten(tree, _GRAPH)
    if stored.structure is None:
        raise InputError("To be saved, a graph's edges and globals need dicts, lists or tuples.")
    model = saved.model if can_be_saved(saved.model) else None
    contents, arrays = packed(dataclasses.replace(saved, model=model))
    contents[_GRAPH] = {
        "tree": stored._asdict(),
        "width": features.shape[1],
        "naming": snapshot.naming._asdict(),
        "rules": snapshot.rules._asdict(),
    }
    container.write(path, contents, arrays | graph_arrays)


def read(path: Path, like: object) -> tuple[Saved, Snapshot]:
    """Reads what `write` wrote. `like` is a template for the params, as in `storage.load`."""
    contents, arrays = container.read(path)
    if _GRAPH not in contents:
        raise InputError(f"{path} holds a model, but no graph. Use `Predictor.from_saved`.")
    saved = unpacked(path, contents, arrays, like=like)
    with reading(path):
        described = contents[_GRAPH]
        stored = trees.StoredTree(**described["tree"])
        tree: Any = jax.device_get(trees.unflatten(stored, arrays, _GRAPH, path))
        ids, features = np.array(json.loads(tree["ids"].tobytes()), object), tree["features"]
        if isinstance(features, dict):
            parts = tuple(features[part] for part in _SPARSE_PARTS)
            features = scipy.sparse.csr_array(parts, (len(ids), described["width"]))
        nodes = NodeColumns(tree["numbers"], tree["is_item"], tree.get("unfit"))
        edges = EdgeColumns(tree["senders"], tree["receivers"], tree["weights"], tree["edge_data"])
        graph = Contents(features, nodes, edges, tree["globals"])
        return saved, Snapshot(
            graph, ids, Naming(**described["naming"]), Rules(**described["rules"])
        )
