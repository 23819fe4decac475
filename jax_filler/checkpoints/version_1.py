"""Reading format 1: `folder/checkpoint-N/`, with `run.json`, and Orbax's arrays in `state/`."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_filler.checkpoints.identity import OWN_OPTIMIZER, Run, digest, one_line


def folders(folder: Path) -> list[Path]:
    """From the oldest."""
    numbered = {path.name.removeprefix("checkpoint-"): path for path in folder.glob("checkpoint-*")}
    return [numbered[name] for name in sorted(filter(str.isdecimal, numbered), key=int)]


def description(checkpoint: Path, run: Run) -> dict[str, Any]:
    """As format 2 would have it."""
    saved = json.loads((checkpoint / "run.json").read_text(encoding="utf-8"))
    settings = saved["settings"]
    # The buffer stopped on its loss and all else on accuracy, and there were no class weights.
    rule = (
        "validation_loss" if settings["objective"].startswith("_Buffer(") else "validation_accuracy"
    )
    settings |= {"stopping rule": rule, "metric and class weights": one_line(("accuracy", None))}
    if settings["objective"] == run.settings["objective"].replace(" counts_loops = False", ""):
        settings["objective"] = run.settings["objective"]  # models had no such option
    if run.adam is None and settings["optimizer"] == _optimizer(run.schedule.optimizer):
        settings["optimizer"] = OWN_OPTIMIZER
    if settings["graph"] != run.settings["graph"] and settings["graph"] == _with_buckets(run):
        settings["graph"] = run.settings["graph"]
    return saved | {"code": {}}


def _optimizer(optimizer: Any) -> str:
    def first_update(weights: Any) -> Any:
        return optimizer.update(weights, optimizer.init(weights), weights)

    try:
        program = str(jax.make_jaxpr(first_update)({"kernel": np.zeros((2, 2), np.float32)}))
    except Exception:  # one that takes only the real weights, by their names
        return OWN_OPTIMIZER
    return f"{OWN_OPTIMIZER}, of checksum {zlib.crc32(one_line(program).encode()):08x}"


def _with_buckets(run: Run) -> str:
    """The graph's checksum as a TPU had it, with rows in buckets whose lengths double."""

    def buckets(indptr: Any, cols: Any, order: Any = None) -> Any:
        lengths = np.diff(indptr)
        sizes = np.ceil(np.log2(np.maximum(lengths, 1)))
        slots = np.full(len(lengths), np.count_nonzero(lengths), np.int32)
        entries: list[np.ndarray] = []
        sources = []
        for size in np.unique(sizes[lengths > 0]):
            rows = np.flatnonzero((sizes == size) & (lengths > 0))
            slots[rows] = sum(map(len, entries)) + np.arange(len(rows))
            real = np.arange(lengths[rows].max()) < lengths[rows, None]
            places = np.where(real, indptr[rows, None] + np.arange(real.shape[1]), 0)
            stored = places if order is None else order[places]
            entries.append(np.where(real, stored, len(cols)).astype(np.int32))
            sources.append(np.where(real, cols[places], 2**31 - 1).astype(np.int32))
        return entries, sources, slots

    def as_it_was(node: Any) -> Any:
        if not hasattr(node, "buckets"):
            return node
        by_row, by_column = jax.device_get(((node.indptr, node.cols), node.by_column()))
        return dataclasses.replace(node, buckets=(buckets(*by_row), buckets(*by_column)))

    return digest(
        jax.tree.map(as_it_was, run.task.graph, is_leaf=lambda node: hasattr(node, "buckets"))
    )
