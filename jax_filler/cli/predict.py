"""`python -m jax_filler.predict`: what a saved model says of the nodes of a graph."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from jax_filler import core, datasets, storage
from jax_filler.cli.graph_flags import add_graph_flags, check_out, given_options
from jax_filler.cli.predictions import FORMS, Predicted, edge_columns
from jax_filler.core.kinds.blend import has_calibration
from jax_filler.datasets.schema import KINDS
from jax_filler.datasets.tables.opening import PARQUET
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Graph
from jax_filler.heads import HEADS, head_of_model
from jax_filler.methods.screen import suspect_edges
from jax_filler.models import GNN
from jax_filler.params import profile_of
from jax_filler.params.paths import named_leaves
from jax_filler.params.staleness import check_not_stale
from jax_filler.serving import drift
from jax_filler.serving.reading import graph_for, read_dataset
from jax_filler.support.files import writing

_SETTLED_IN_TRAINING = (
    *("directed", "categories", "tags", "text", "unlabelled"),
    *("time", "time_cuts", "edge_time"),
)
_SUFFIXES = (".csv", ".txt", *PARQUET)
_NOT_CALIBRATED = (
    "This model was saved without a calibration, so its probabilities only rank its answers. "
    "`harden` with labels adds one, and the model that a run names to deploy has it."
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command with these arguments, or with those of the process."""
    options = _parser().parse_args(arguments)
    out = options.out.expanduser()
    check_out("--out", out, options, [options.model])
    if out.suffix and out.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out must end in one of {', '.join(_SUFFIXES)}, but is {out}.")
    saved = storage.load(options.model)
    if saved.model is None:
        raise InputError(
            f"{options.model} has weights but no architecture. Save a built-in model with "
            "`jax_filler.save(path, params, model=model)`."
        )
    if not isinstance(saved.model, GNN):
        raise InputError(
            f"{options.model} holds stored outputs by row, and no ids by which to find them in a "
            "graph. Give their table to `python -m jax_filler.extend`."
        )
    if not (task := options.task or saved.task):
        raise InputError(f"{options.model} does not say what it predicts. Pass --task.")
    head = head_of_model(saved.params, saved.model.num_classes, task)
    if (form := options.write or head.forms[0]) not in (*head.forms, "edges"):
        raise InputError(
            f"A model for the task {head.name!r} gives {' or '.join(head.forms)}, not {form}."
        )
    if form == "edges" and not core.corrections_of(saved.params, "screen"):
        raise InputError(
            f"{options.model} has no screen, so it cannot tell wrong edges. Train it with "
            "--scenario noise, or add one by `fit_screen`."
        )
    check_positive("--top-k", options.top_k)
    check_not_stale(saved.params)
    data = _load_as_in_training(options, saved)
    graph = graph_for(saved, data)
    for note in (*data.notes, *_feature_notes(data, saved.feature_names)):
        print(note, file=sys.stderr)
    _check_weights(options.model, saved.model, saved.params, graph)

    ids = data.node_ids or range(graph.num_nodes)
    kinds = data.node_kinds
    rows = np.arange(len(ids)) if options.ids is None else _rows_of(options.ids, ids, kinds)
    if form == "edges":
        suspects = suspect_edges(saved.params, graph)
        columns = edge_columns(suspects, ids, rows, saved.directed)
        _write(out, columns)
        written = counted(len(columns["source"]), "suspect edge")
        print(f"Wrote {written} to {out}.", file=sys.stderr)
        return
    logits = np.asarray(core.predict(saved.model, saved.params, graph))
    if not (finite := np.isfinite(logits).all(axis=1)).all():
        raise InputError(
            f"The logits of node {ids[int(finite.argmin())]!r} are not finite. Check the size of "
            "its and its neighbours' features, and the model's weights."
        )
    is_calibrated = has_calibration(saved.params)
    outputs, names = logits.astype(float), saved.class_names
    found = Predicted(head, outputs, graph, ids, names, options.top_k, rows, is_calibrated, kinds)
    _write(out, FORMS[form](found))
    if form in ("labels", "probabilities") and not is_calibrated:
        print(_NOT_CALIBRATED, file=sys.stderr)
    if profile_of(saved.params) and (drifted := drift(saved.params, graph, saved.feature_names)):
        print(drifted, file=sys.stderr)
    print(f"Wrote predictions for {counted(len(rows), 'node')} to {out}.", file=sys.stderr)


def _write(out: Path, columns: Mapping[str, Sequence[object] | np.ndarray]) -> None:
    if out.suffix.lower() in PARQUET:
        with writing(out) as scratch:
            pd.DataFrame(columns).to_parquet(scratch, index=False)
    else:
        datasets.write_text_csv(out, columns)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_filler.predict",
        description="Writes a model's predictions for each node. The graph's nodes and edges may "
        "have changed since training. Feature columns are matched by name, and the edges' weights "
        "and directions are treated as they were in training.",
    )
    add = parser.add_argument
    add("--model", required=True, type=Path, metavar="FILE", help="a saved model (.safetensors)")
    add("--task", choices=HEADS, help="what the model predicts, if its file does not say")
    add(
        "--out",
        default="predictions.csv",
        type=Path,
        metavar="FILE",
        help="a CSV or Parquet file; default: %(default)s",
    )
    add("--ids", nargs="+", metavar="ID", help="write only these, such as 5 or item:5")
    add(
        "--write",
        choices=(*FORMS, "edges"),
        help="by default labels, values or links, as the task has it. edges are the suspect ones",
    )
    add("--top-k", type=int, default=10, metavar="K", help="links for each node (default: 10)")
    add_graph_flags(parser, without=_SETTLED_IN_TRAINING)
    return parser


def _rows_of(
    wanted: Sequence[str], ids: Sequence[object], kinds: Sequence[str] | None
) -> np.ndarray:
    """Returns the nodes that `--ids` names.

    An argument `a,b` stands for two ids, unless it is an id itself. Where a user and an item have
    the same id, `user:5` and `item:5` tell them apart.
    """
    rows = {str(name): row for row, name in enumerate(ids)}
    if kinds is not None:
        shared = {str(name) for row, name in enumerate(ids) if rows[str(name)] != row}
        rows |= dict.fromkeys(shared, -1)
        rows |= {f"{kind}:{ids[row]}": row for row, kind in enumerate(kinds)}
    names = [part for arg in wanted for part in ([arg] if arg in rows else arg.split(",")) if part]
    if unknown := [name for name in names if name not in rows]:
        raise InputError(f"--ids has nodes that the graph lacks: {listed(unknown)}.")
    if both := [name for name in names if rows[name] < 0]:
        raise InputError(
            f"--ids has {listed(both)}, which both a user and an item have. Say which, as in "
            f"{' or '.join(f'{kind}:{both[0]}' for kind in KINDS)}."
        )
    return np.array([rows[name] for name in names], int)


def _load_as_in_training(options: argparse.Namespace, saved: storage.Saved) -> datasets.Dataset:
    if options.weight_column and not saved.weight_column:
        raise InputError(f"{options.model} was trained without weights. Leave out --weight-column.")
    return read_dataset(saved, options.dataset, given_options(options))


def _feature_notes(data: datasets.Dataset, names: Sequence[str] | None) -> list[str]:
    """Returns notes on the features that the model leaves out, or matches by position."""
    if unused := datasets.unused_features(data, names):
        return [f"Ignored the columns that the model was not trained on: {listed(unused)}."]
    if (data.feature_names is None) != (names is None):
        nameless = "graph" if data.feature_names is None else "model"
        return [f"The {nameless} has no feature names, so columns are matched by position."]
    return []


def _check_weights(path: Path, model: GNN, params: core.Params, graph: Graph) -> None:
    """Raises if the params do not fit the model. `save` takes any, even several seeds'."""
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
