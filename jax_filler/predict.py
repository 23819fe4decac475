"""`python -m jax_filler.predict`: what a saved model says of the nodes of a graph."""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jax_filler import core, datasets, storage
from jax_filler.console import run_command
from jax_filler.core.paths import named_leaves
from jax_filler.datasets.loading import TABLE_NAMES
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Graph, prepare
from jax_filler.heads import HEADS, head_of_model
from jax_filler.models import GNN
from jax_filler.predictions import FORMS, Predicted

_NOT_CALIBRATED = (
    "This model was saved without a calibration, so its probabilities only rank its answers. "
    "`harden` with labels adds one, and the model that a run names to deploy has it."
)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    out = options.out.expanduser()
    _check_out(out, options)
    saved = storage.load(options.model)
    if saved.model is None:
        raise InputError(
            f"{options.model} has weights but no architecture. Save a built-in model with "
            "`jax_filler.save(path, params, model=model)`."
        )
    if not (task := options.task or saved.task):
        raise InputError(f"{options.model} does not say what it predicts. Pass --task.")
    head = head_of_model(saved.params, saved.model.num_classes, task)
    if (form := options.write or head.forms[0]) not in head.forms:
        raise InputError(
            f"A model for the task {head.name!r} gives {' or '.join(head.forms)}, not {form}."
        )
    check_positive("--top-k", options.top_k)
    data = _load_as_in_training(options, saved)
    features = datasets.match_features(data, saved.feature_names)
    for note in (*data.notes, *_feature_notes(data, saved.feature_names)):
        print(note, file=sys.stderr)
    if saved.preprocessing is not None:
        features = saved.preprocessing(features)
    is_weighted = data.graph.edges is not None and saved.model.uses_weights
    graph = prepare(data.graph._replace(nodes=features), weights=is_weighted)
    _check_weights(options.model, saved.model, saved.params, graph)

    ids = data.node_ids or range(graph.num_nodes)
    rows = np.arange(len(ids)) if options.ids is None else _rows_of(options.ids, ids)
    logits = np.asarray(core.predict(saved.model, saved.params, graph))
    if not (finite := np.isfinite(logits).all(axis=1)).all():
        raise InputError(
            f"The logits of node {ids[int(finite.argmin())]!r} are not finite. Check the size of "
            "its and its neighbours' features, and the model's weights."
        )
    is_calibrated = bool(core.corrections_of(saved.params, "calibration"))
    outputs, names = logits.astype(float), saved.class_names
    found = Predicted(head, outputs, graph, ids, names, options.top_k, rows, is_calibrated)
    datasets.write_text_csv(out, FORMS[form](found))
    if form in ("labels", "probabilities") and not is_calibrated:
        print(_NOT_CALIBRATED, file=sys.stderr)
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
    add("--dataset", metavar="NAME|PATH", help="a folder of tables, an .npz file or a benchmark")
    add("--nodes", metavar="FILE", help="a CSV, TSV, Parquet or .xlsx table of the nodes")
    add("--edges", metavar="FILE", help="such a table of the edges")
    for role in ("id", "source", "target"):
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name has changed")
    for name in ("--label-column", "--ignore-columns"):
        add(name, metavar="NAME,...", type=_names, default=(), help="columns that are no features")
    add("--drop-unknown-edges", action="store_true", help="drop edges to ids that no node has")
    add("--unscaled", action="store_true", help="for a model saved without columns: scale none")
    add("--task", choices=HEADS, help="what the model predicts, if its file does not say")
    add("--out", default="predictions.csv", type=Path, metavar="FILE", help="default: %(default)s")
    add("--ids", nargs="+", metavar="ID", help="write only these nodes, in this order")
    add("--write", choices=FORMS, help="by default labels, values or links, as the task has it")
    add("--top-k", type=int, default=10, metavar="K", help="links for each node (default: 10)")
    add("--weight-column", metavar="NAME", help="the weights' column, if its name has changed")
    add("--data-dir", metavar="DIR", help="a folder to search for a benchmark before downloading")
    return parser


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _rows_of(wanted: Sequence[str], ids: Sequence[object]) -> np.ndarray:
    """`a,b` stands for two ids, unless it is one."""
    rows = {str(name): row for row, name in enumerate(ids)}
    names = [part for arg in wanted for part in ([arg] if arg in rows else arg.split(",")) if part]
    if unknown := [name for name in names if name not in rows]:
        raise InputError(f"--ids has nodes that the graph lacks: {listed(unknown)}.")
    return np.array([rows[name] for name in names], int)


def _load_as_in_training(options: argparse.Namespace, saved: storage.Saved) -> datasets.Dataset:
    if options.weight_column and not saved.weight_column:
        raise InputError(f"{options.model} was trained without weights. Leave out --weight-column.")
    if bool(options.dataset) == bool(options.nodes or options.edges):
        raise InputError("Give the graph to predict on: either --dataset, or --nodes and --edges.")
    if options.dataset:
        read = functools.partial(datasets.load, options.dataset, data_dir=options.data_dir)
    else:
        read = functools.partial(datasets.from_tables, options.nodes, options.edges)
    data = read(
        task="link",  # which reads no labels
        require_labels=False,
        columns=saved.columns,
        scale=not options.unscaled,
        weight_column=options.weight_column or saved.weight_column,
        directed=saved.directed,
        id=options.id_column,
        source=options.source_column,
        target=options.target_column,
        label=options.label_column,
        ignore=options.ignore_columns,
        drop_unknown_edges=options.drop_unknown_edges,
    )
    if saved.columns is None and data.columns is not None and not data.columns.is_plain:
        raise InputError(
            f"{data.name} has gaps, categories, dates or columns to scale, but {options.model} "
            "does not say how to read them. Save it with `columns=dataset.columns`, or pass "
            "--unscaled if it was trained on these numbers as they are."
        )
    return data


def _check_out(out: Path, options: argparse.Namespace) -> None:
    if out.is_dir():
        raise InputError(f"--out must name a file, but {out} is a folder.")
    given = (options.model, options.dataset, options.nodes, options.edges)
    inputs = [Path(name).expanduser() for name in given if name]
    if options.dataset:
        folder = inputs[1] if inputs[1].is_dir() else inputs[1].parent
        inputs += [path for path in folder.glob("*") if path.name.lower() in TABLE_NAMES]
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out would overwrite {out}, which is an input. Choose another name.")


def _feature_notes(data: datasets.Dataset, names: Sequence[str] | None) -> list[str]:
    if unused := datasets.unused_features(data, names):
        return [f"Ignored the columns that the model was not trained on: {listed(unused)}."]
    if (data.feature_names is None) != (names is None):
        nameless = "graph" if data.feature_names is None else "model"
        return [f"The {nameless} has no feature names, so columns are matched by position."]
    return []


def _check_weights(path: Path, model: GNN, params: core.Params, graph: Graph) -> None:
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
