"""The command-line flags that name a graph, which the `predict` and `extend` commands share.

This module declares the flags, reads the graph that they name, and keeps a command from overwriting
its own input files.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jax_filler import datasets
from jax_filler.datasets.loading import TABLE_NAMES, TABLES
from jax_filler.errors import InputError


def add_graph_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Adds the flags to `parser`, and returns their group so that a command can add its own."""
    group = parser.add_argument_group("the graph")
    add = group.add_argument
    add("--nodes", metavar="FILE", help="a CSV, TSV, Parquet or .xlsx table of the nodes")
    for kind in ("users", "items"):
        add(f"--{kind}", metavar="FILE", help=f"in place of --nodes: a table of the {kind}")
    add("--edges", metavar="FILE", help="such a table of the edges")
    add("--dataset", metavar="NAME|PATH", help="a folder of tables, an .npz file or a benchmark")
    add("--data-dir", metavar="DIR", help="a folder to search for a benchmark before downloading")
    for role in ("id", "user", "item", "source", "target"):
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is in doubt")
    for name in ("--label-column", "--ignore-columns"):
        add(name, metavar="NAME,...", type=names, default=(), help="columns that are no features")
    add("--two-kinds", action=argparse.BooleanOptionalAction, help="edges join users with items")
    add("--drop-unknown-edges", action="store_true", help="drop edges to ids that no node has")
    return group


def names(text: str) -> tuple[str, ...]:
    """Splits a flag's comma-separated value into names."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


def read_graph(options: argparse.Namespace, finds_kinds: bool, **more: Any) -> datasets.Dataset:
    """Reads the graph that the flags name, without its labels.

    Unless `finds_kinds` is true or `--two-kinds` is given, the nodes of a single table are all of
    one kind, even if the edges suggest users and items. `more` holds further options for
    `datasets.load` or `datasets.from_tables`.
    """
    tables = {name: getattr(options, name) for name in TABLES}
    if bool(options.dataset) == any(tables.values()):
        raise InputError("Give the graph: either --dataset, or --nodes and --edges.")
    more |= {
        "task": "link",  # This task reads no labels.
        "require_labels": False,
        "id": options.id_column,
        "user_column": options.user_column,
        "item_column": options.item_column,
        "source": options.source_column,
        "target": options.target_column,
        "label": options.label_column,
        "ignore": options.ignore_columns,
        "two_kinds": options.two_kinds if finds_kinds else bool(options.two_kinds),
        "drop_unknown_edges": options.drop_unknown_edges,
    }
    if options.dataset:
        return datasets.load(options.dataset, data_dir=options.data_dir, **more)
    return datasets.from_tables(**tables, **more)


def check_out(flag: str, out: Path, options: argparse.Namespace, others: Iterable[Path]) -> None:
    """Raises if the output path `out`, which `flag` gave, is a folder or an input of the command.

    The inputs are the graph's files and `others`.
    """
    if out.is_dir():
        raise InputError(f"{flag} must name a file, but {out} is a folder.")
    given = (options.dataset, *(getattr(options, name) for name in TABLES), *others)
    inputs = [Path(name).expanduser() for name in given if name]
    if options.dataset:
        folder = inputs[0] if inputs[0].is_dir() else inputs[0].parent
        inputs += [path for path in folder.glob("*") if path.name.lower() in TABLE_NAMES]
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"{flag} would overwrite {out}, which is an input. Choose another name.")
