"""`python -m jax_filler.extend`: outputs for the nodes that another system's table lacks."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_filler.adapters.outputs import from_outputs
from jax_filler.cli.graph_flags import add_graph_flags, check_out, names, read_graph
from jax_filler.core import Params
from jax_filler.datasets import Dataset
from jax_filler.datasets.matrices import Matrix, as_matrix
from jax_filler.datasets.tables.ids import UNKNOWN
from jax_filler.datasets.tables.opening import PARQUET
from jax_filler.datasets.tables.outputs import OutputTable, nodes_of_kind
from jax_filler.datasets.transform import KINDS
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import FitError, InputError
from jax_filler.graph import Graph, prepare
from jax_filler.heads import HEADS
from jax_filler.methods.harden import harden
from jax_filler.methods.harden.reference import FEWEST_ROWS
from jax_filler.models.stored import StoredOutputs
from jax_filler.support.files import writing
from jax_filler.support.progress import Line, working

_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET)


class _Files(NamedTuple):
    """Those of one `kind` of node, or of all."""

    kind: str | None
    stored: Path
    out: Path


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    files = _checked_files(options)
    data = read_graph(
        options,
        finds_kinds=options.task == "link",
        categories=options.category_columns,
        text=options.text_columns,
        directed=options.directed,
    )
    _say(*data.notes)
    if files[0].kind and data.is_item is None:
        raise InputError("The graph has one kind of node. Give --outputs and --out.")
    notes: list[str] = []
    tables = [OutputTable(f.stored, data, f.kind, options.output_columns, notes) for f in files]
    _say(*notes, *(table.description for table in tables))
    outputs = _by_node(tables, len(data.labels))
    if (is_new := np.isnan(outputs[:, 0])).any():
        model, params = _as_model(outputs, options)
        graph = prepare(data.graph._replace(nodes=_features_of_new_nodes(data, is_new)))
        # The fit needs the memory of all that `params` and `graph` have copied.
        data = replace(data, graph=data.graph._replace(nodes=None, senders=None, receivers=None))
        del outputs
        outputs = _extended(model, params, graph, is_new)

    # No file takes its place until all are written.
    written = []
    with contextlib.ExitStack() as stack:
        for (kind, _, out), table in zip(files, tables, strict=True):
            nodes = np.intersect1d(nodes_of_kind(data, kind), np.flatnonzero(is_new))
            table.write(
                stack.enter_context(writing(out)), out.suffix.lower(), nodes, outputs[nodes]
            )
            count = counted(len(nodes), f"new {kind or 'node'}")
            written.append(f"Wrote outputs for {count} to {out}.")
    _say(*written)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_filler.extend",
        description="Writes an output for each node that a table of stored predictions or "
        "embeddings lacks, from its features and its neighbours' outputs, and prints how well that "
        "did in a rehearsal. It needs neither the model nor labels.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--task", required=True, choices=HEADS, help="what the outputs are for; embeddings: link")
    for prefix, whose in (("", "nodes"), *((f"{kind}-", f"{kind}s alone") for kind in KINDS)):
        add(f"--{prefix}outputs", type=Path, metavar="FILE", help=f"stored outputs of the {whose}")
        add(f"--{prefix}out", type=Path, metavar="FILE", help="CSV or Parquet, for the new ones")
    lists: dict = {"metavar": "NAME,...", "type": names}
    add("--output-columns", **lists, default=(), help="the outputs, where a table has more")
    add(
        "--probabilities",
        action=argparse.BooleanOptionalAction,
        help="whether the outputs are those, and not logits; by default as they look",
    )
    add = add_graph_flags(parser).add_argument
    add("--category-columns", **lists, default=(), help="categories, even if they hold numbers")
    add("--text-columns", **lists, help="words, in place of the columns that look like prose")
    add("--directed", action="store_true", help="a node's neighbours are the sources of its edges")
    return parser


def _checked_files(options: argparse.Namespace) -> list[_Files]:
    prefixes = {None: "", "user": "user_", "item": "item_"}
    given = {
        kind: [getattr(options, prefix + name) for name in ("outputs", "out")]
        for kind, prefix in prefixes.items()
    }
    given = {kind: paths for kind, paths in given.items() if any(paths)}
    if tuple(given) not in ((None,), KINDS) or not all(map(all, given.values())):
        raise InputError(
            "Give either --outputs and --out, or all of --user-outputs, --user-out, "
            "--item-outputs and --item-out."
        )
    if options.task != "link" and (options.users or options.items or options.two_kinds):
        raise InputError("The outputs of users and items are embeddings. Pass --task link.")
    files = [_Files(kind, *(path.expanduser() for path in given[kind])) for kind in given]
    for kind, _, out in files:
        flag = f"--{kind}-out" if kind else "--out"
        check_out(flag, out, options, [file.stored for file in files])
        if out.suffix and out.suffix.lower() not in _SUFFIXES:
            raise InputError(f"{flag} must end in one of {', '.join(_SUFFIXES)}, but is {out}.")
    if len({file.out.resolve() for file in files}) < len(files):
        raise InputError("--user-out and --item-out must be different files.")
    return files


def _by_node(tables: Sequence[OutputTable], num_nodes: int) -> np.ndarray:
    """`[nodes, width]`, with NaN for the new ones. The tables give up their values."""
    widths = [table.values.shape[1] for table in tables]
    if len(set(widths)) > 1:
        raise InputError(
            f"A user has {counted(widths[0], 'output')} and an item {widths[1]}. A link's score is "
            "the dot product of the two, so they need as many."
        )
    tables[-1].align_with(tables[0])
    outputs = np.full((num_nodes + 1, widths[0]), np.nan, np.float32)
    for table in tables:
        outputs[np.where(table.nodes == UNKNOWN, num_nodes, table.nodes)] = table.values
        del table.values
    return outputs[:-1]


def _as_model(stored: np.ndarray, options: argparse.Namespace) -> tuple[StoredOutputs, Params]:
    try:
        model, params = from_outputs(stored, task=options.task, probabilities=options.probabilities)
    except InputError as error:
        raise InputError(str(error).replace("probabilities=False", "--no-probabilities")) from None
    if options.task not in ("link", "regression"):
        _say(f"Took them for {'probabilities' if model.has_probabilities else 'logits'}.")
    return model, params


def _extended(model: StoredOutputs, params: Params, graph: Graph, is_new: np.ndarray) -> np.ndarray:
    if (linked := np.count_nonzero(np.asarray(graph.degree)[~is_new])) < FEWEST_ROWS:
        raise InputError(
            f"The rehearsal needs {FEWEST_ROWS} nodes with both stored outputs and edges, but "
            f"there are {linked}. List the edges among the stored nodes too."
        )
    with working(line=Line(logs=True)):
        params, report = harden(model, params, graph)
    print(report)
    outputs = np.asarray(model.apply(params, graph))
    if not np.isfinite(outputs[is_new]).all():
        raise FitError("Some new outputs are not finite. Check the sizes of outputs and features.")
    return outputs


def _features_of_new_nodes(data: Dataset, is_new: np.ndarray) -> Matrix:
    """Without the columns that no new node has, such as a label. They would flatter the report."""
    features = as_matrix(data.graph.nodes)
    if data.columns is None:
        return features
    columns, filled = data.columns.columns, np.asarray((features[is_new] != 0).sum(axis=0))
    new = {kind: is_new[nodes_of_kind(data, kind)].sum() for kind in {c.table for c in columns}}
    ends = np.cumsum([column.width for column in columns])
    is_lacking = [
        new[column.table] > 0
        and (
            filled[end - 1] == new[column.table]
            if column.flags_gaps
            else column.kind == "text" and not filled[end - column.width : end].any()
        )
        for column, end in zip(columns, ends, strict=True)
    ]
    if not any(is_lacking):
        return features
    lacking = listed(c.name for c, lacks in zip(columns, is_lacking, strict=True) if lacks)
    _say(f"Left out the columns that are empty for every new node: {lacking}.")
    if all(is_lacking):
        return np.ones((len(is_new), 1), np.float32)
    return features[:, ~data.columns.for_features(is_lacking)]


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
