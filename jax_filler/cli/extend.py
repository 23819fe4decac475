"""`python -m jax_filler.extend`: outputs for the nodes that another system's table lacks."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_filler.adapters.outputs import are_known, from_outputs
from jax_filler.cli.graph_flags import add_graph_flags, check_out, parsing_of, read_graph
from jax_filler.core import Params
from jax_filler.datasets import Dataset
from jax_filler.datasets.schema import KINDS
from jax_filler.datasets.tables.graph import read_pairs
from jax_filler.datasets.tables.ids import UNKNOWN
from jax_filler.datasets.tables.leaks import features_for_new_nodes
from jax_filler.datasets.tables.outputs import WRITTEN_SUFFIXES, OutputOptions, OutputTable
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import FitError, InputError
from jax_filler.graph import Graph, Split, prepare
from jax_filler.graph.pairs import codes
from jax_filler.heads import HEADS
from jax_filler.methods.harden import harden
from jax_filler.methods.harden.reference import FEWEST_ROWS
from jax_filler.models.stored import StoredOutputs
from jax_filler.support.files import writing
from jax_filler.support.progress import Line, working


class _Files(NamedTuple):
    """The files for one `kind` of node, or for all. `ids` names the rows of an `.npy` file."""

    kind: str | None
    stored: Path
    out: Path
    ids: Path | None


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    files = _checked_files(options)
    # For links within one table, the edges show whether they join users with items.
    two_kinds = None if options.task == "link" else False
    data = read_graph(options, two_kinds=True if files[0].kind and not options.nodes else two_kinds)
    _say(*data.notes)
    if files[0].kind and data.is_item is None:
        raise InputError("The graph has one kind of node. Give --outputs and --out.")
    notes: list[str] = []
    are_scores = options.task not in ("link", "regression")
    asked = OutputOptions(options.output_columns, options.output_id_column, are_scores=are_scores)
    tables = [OutputTable(f.stored, data, f.kind, asked._replace(ids=f.ids), notes) for f in files]
    _say(*notes, *(table.description for table in tables))
    outputs = _by_node(tables, len(data.labels))
    is_new = ~are_known(outputs, options.task)
    if zeros := np.count_nonzero(is_new & ~np.isnan(outputs[:, 0])):
        _say(f"Took {counted(zeros, 'node')} for new, since the stored embedding is all zeros.")
    pairs = _validation_pairs(options.validation_pairs, data)
    if is_new.any():
        model, params = _as_model(outputs, options)
        features, left_out = features_for_new_nodes(data, is_new)
        if left_out:
            _say(f"Left out what is empty or a placeholder for the new nodes: {listed(left_out)}.")
        graph = prepare(data.graph._replace(nodes=features), weights=data.graph.edges is not None)
        # The fit needs the memory of all that `params` and `graph` have copied.
        data = replace(data, graph=data.graph._replace(nodes=None, senders=None, receivers=None))
        del outputs, features
        outputs = _extended(model, params, graph, is_new, pairs)

    # No file takes its place until all are written.
    written = []
    with contextlib.ExitStack() as stack:
        for (kind, _, out, _), table in zip(files, tables, strict=True):
            nodes = np.intersect1d(data.nodes_of_kind(kind), np.flatnonzero(is_new))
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
        add(
            f"--{prefix}out",
            type=Path,
            metavar="FILE",
            help="CSV, Parquet or .emb, for the new ones",
        )
        add(
            f"--{prefix}output-ids",
            type=Path,
            metavar="FILE",
            help="the ids of an .npy file's rows",
        )
    add("--output-id-column", metavar="NAME", help="the outputs' ids, if their column is in doubt")
    lists = parsing_of(tuple[str, ...])
    add("--output-columns", **lists, default=(), help="the outputs, where a table has more")
    add(
        "--probabilities",
        action=argparse.BooleanOptionalAction,
        help="whether the outputs are those, and not logits; by default as they look",
    )
    add(
        "--validation-pairs",
        type=Path,
        metavar="FILE",
        help="for link: a table like the edges, of true links that the system was not trained on",
    )
    add_graph_flags(parser, without=("unlabelled", "time", "time_cuts"))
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
    if options.task != "link" and options.validation_pairs:
        raise InputError("--validation-pairs judge embeddings. Pass --task link.")
    files = [
        _Files(
            kind,
            stored.expanduser(),
            out.expanduser(),
            getattr(options, f"{prefixes[kind]}output_ids"),
        )
        for kind, (stored, out) in given.items()
    ]
    inputs = [options.validation_pairs, *(path for f in files for path in (f.stored, f.ids))]
    for kind, _, out, _ in files:
        flag = f"--{kind}-out" if kind else "--out"
        check_out(flag, out, options, [path for path in inputs if path])
        if out.suffix and out.suffix.lower() not in WRITTEN_SUFFIXES:
            raise InputError(
                f"{flag} must end in one of {', '.join(WRITTEN_SUFFIXES)}, but is {out}."
            )
    if len({file.out.resolve() for file in files}) < len(files):
        raise InputError("--user-out and --item-out must be different files.")
    return files


def _by_node(tables: Sequence[OutputTable], num_nodes: int) -> np.ndarray:
    """Moves the tables' values into one array `[nodes, width]`, with NaN for the new nodes."""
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


def _validation_pairs(path: Path | None, data: Dataset) -> np.ndarray | None:
    """Reads the pairs `[count, 2]` that judge the new embeddings, each once."""
    if path is None:
        return None
    notes: list[str] = []
    pairs = read_pairs(path.expanduser(), data, notes)
    pairs = pairs[np.unique(codes(*pairs.T), return_index=True)[1]]
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    _say(*notes, f"Read {counted(len(pairs), 'validation pair')} from {path.name}.")
    if len(pairs) < FEWEST_ROWS:
        raise InputError(f"--validation-pairs needs {FEWEST_ROWS} pairs of the graph's nodes.")
    return pairs


def _extended(
    model: StoredOutputs, params: Params, graph: Graph, is_new: np.ndarray, pairs: np.ndarray | None
) -> np.ndarray:
    """Hardens the table, prints the report, and returns the outputs of all nodes."""
    if (linked := np.count_nonzero(np.asarray(graph.degree)[~is_new])) < FEWEST_ROWS:
        raise InputError(
            f"The rehearsal needs {FEWEST_ROWS} nodes with both stored outputs and edges, but "
            f"there are {linked}. List the edges among the stored nodes too."
        )
    split = None
    if pairs is not None:
        every = np.ones(len(pairs), bool)
        split = Split(train=~every, validation=every, test=~every)
    with working(line=Line(logs=True)):
        params, report = harden(model, params, graph, pairs, split)
    print(report)
    outputs = np.asarray(model.apply(params, graph))
    if not np.isfinite(outputs[is_new]).all():
        raise FitError("Some new outputs are not finite. Check the sizes of outputs and features.")
    return outputs


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
