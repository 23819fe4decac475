"""`python -m jax_filler.predict`: what a saved model says of the nodes of a graph."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_filler import core, datasets, storage
from jax_filler.console import run_command
from jax_filler.core.paths import named_leaves
from jax_filler.datasets.readers.csv_folder import FILE_NAMES
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Graph, prepare
from jax_filler.heads import head_named, recorded_task
from jax_filler.models import GNN
from jax_filler.predictions import FORMS, Predicted


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    out = options.out.expanduser()
    _check_out(out, options.model.expanduser(), Path(options.dataset).expanduser())
    saved = storage.load(options.model)
    if saved.model is None:
        raise InputError(
            f"{options.model} has weights but no architecture. Save a built-in model with "
            "`jax_filler.save(path, params, model=model)`."
        )
    head = head_named(saved.task or recorded_task(saved.params) or "multiclass")
    if (form := options.write or head.forms[0]) not in head.forms:
        raise InputError(
            f"A model for the task {head.name!r} gives {' or '.join(head.forms)}, not {form}."
        )
    check_positive("--top-k", options.top_k)
    data = _load_as_in_training(options, saved)
    features = datasets.match_features(data, saved.feature_names)
    for note in (*data.notes, *_feature_notes(data, saved)):
        print(note, file=sys.stderr)
    if saved.preprocessing is not None:
        features = saved.preprocessing(features)
    graph = prepare(data.graph._replace(nodes=features), weights=data.graph.edges is not None)
    _check_weights(options.model, saved.model, saved.params, graph)

    ids = data.node_ids or range(graph.num_nodes)
    rows = np.arange(len(ids)) if options.ids is None else _rows_of(options.ids, ids)
    logits = np.asarray(core.predict(saved.model, saved.params, graph))
    if not (finite := np.isfinite(logits).all(axis=1)).all():
        raise InputError(
            f"The logits of node {ids[int(finite.argmin())]!r} are not finite. Check the size of "
            "its and its neighbours' features, and the model's weights."
        )
    found = Predicted(
        head, logits.astype(float), graph, ids, saved.class_names, options.top_k, rows
    )
    datasets.write_text_csv(out, FORMS[form](found))
    print(f"Wrote predictions for {counted(len(rows), 'node')} to {out}.", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_filler.predict",
        description="Writes a model's predictions for each node. The graph's nodes and edges may "
        "have changed since training. Feature columns are matched by name, and the edges' weights "
        "and directions are treated as they were in training.",
    )
    add = parser.add_argument
    add("--model", required=True, type=Path, metavar="FILE", help="a saved model (.safetensors)")
    add(
        "--dataset",
        required=True,
        metavar="NAME|PATH",
        help="a folder with nodes.csv and edges.csv, an .npz file or a benchmark's name",
    )
    add("--out", default="predictions.csv", type=Path, metavar="FILE", help="default: %(default)s")
    add("--ids", nargs="+", metavar="ID", help="write only these nodes, in this order")
    add("--write", choices=FORMS, help="by default labels, values or links, as the task has it")
    add("--top-k", type=int, default=10, metavar="K", help="links for each node (default: 10)")
    add("--weight-column", metavar="NAME", help="of the edges' weights, if its name has changed")
    add("--data-dir", metavar="DIR", help="searched for a benchmark's files before a download")
    return parser


def _rows_of(wanted: Sequence[str], ids: Sequence[Any]) -> np.ndarray:
    """`a,b` stands for two ids, unless it is one."""
    rows = {str(name): row for row, name in enumerate(ids)}
    names = [part for own in wanted for part in ([own] if own in rows else own.split(",")) if part]
    if unknown := [name for name in names if name not in rows]:
        raise InputError(f"--ids has nodes that the graph lacks: {listed(unknown)}.")
    return np.array([rows[name] for name in names], int)


def _load_as_in_training(options: argparse.Namespace, saved: storage.Saved) -> datasets.Dataset:
    if options.weight_column and not saved.weight_column:
        raise InputError(f"{options.model} was trained without weights. Leave out --weight-column.")
    # Read as for links, which need no labels, unless columns named like labels are features.
    has_such = any(name.lower().startswith("label_") for name in saved.feature_names or ())
    return datasets.load(
        options.dataset,
        data_dir=options.data_dir,
        require_labels=False,
        task=None if has_such else "link",
        weight_column=options.weight_column or saved.weight_column,
        directed=saved.directed,
    )


def _check_out(out: Path, model: Path, dataset: Path) -> None:
    if out.is_dir():
        raise InputError(f"--out must name a file, but {out} is a folder.")
    folder = dataset if dataset.is_dir() else dataset.parent
    inputs = [model, dataset, *(p for p in folder.glob("*") if p.name.lower() in FILE_NAMES)]
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out would overwrite {out}, which is an input. Choose another name.")


def _feature_notes(data: datasets.Dataset, saved: storage.Saved) -> list[str]:
    if unused := datasets.unused_features(data, saved.feature_names):
        return [f"Ignored the columns that the model was not trained on: {listed(unused)}."]
    if (data.feature_names is None) != (saved.feature_names is None):
        nameless = "graph" if data.feature_names is None else "model"
        return [f"The {nameless} has no feature names, so columns are matched by position."]
    return []


def _check_weights(path: Path, model: GNN, params: Any, graph: Graph) -> None:
    """`save` takes any params with any model, for example those of several seeds."""
    expected = named_leaves(jax.eval_shape(lambda g: model.init(jax.random.key(0), g), graph))
    found = named_leaves(params)
    for name, wanted in expected.items():
        shape = np.shape(found[name]) if name in found else None
        if shape == wanted.shape:
            continue
        if shape and shape[1:] == wanted.shape:
            cause = f"holds the weights of {counted(shape[0], 'seed')}. Save those of one"
        elif shape and name.startswith("params/layer_0/") and shape[1:] == wanted.shape[1:] != ():
            cause = f"was trained on {counted(shape[0], 'feature')}, not {wanted.shape[0]:,}"
        else:
            cause = f"has weights that do not fit its architecture, at {name}"
        raise InputError(f"{path} {cause}.")


if __name__ == "__main__":
    sys.exit(run_command(main))
