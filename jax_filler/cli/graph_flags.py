"""The command-line flags that name a graph and say how to read it.

The flags for reading are the options of `Schema`, which all three commands take from there. This
module also keeps a command from overwriting its own input files.
"""

import argparse
import types
import typing
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from jax_filler import datasets
from jax_filler.datasets.loading import TABLE_NAMES, TABLES
from jax_filler.datasets.schema import OPTIONS
from jax_filler.errors import InputError


def add_graph_flags(parser: argparse.ArgumentParser, without: Collection[str]) -> None:
    """Adds the flags for the graph's files, and for the options of `Schema` except `without`."""
    add = parser.add_argument_group("the graph").add_argument
    add("--nodes", metavar="FILE", help="a CSV, TSV, Parquet or .xlsx table of the nodes")
    for kind in ("users", "items"):
        add(f"--{kind}", metavar="FILE", help=f"in place of --nodes: a table of the {kind}")
    add("--edges", metavar="FILE", help="such a table of the edges")
    add("--dataset", metavar="NAME|PATH", help="a folder of tables, an .npz file or a benchmark")
    add("--data-dir", metavar="DIR", help="a folder to search for a benchmark before downloading")
    for option in OPTIONS:
        if option.name not in without:
            flag, text = option.metadata["flag"], option.metadata["help"]
            add(flag, dest=option.name, help=text, **parsing_of(option.type))


def parsing_of(annotation: Any) -> dict[str, Any]:
    """Returns the options of `add_argument` that parse a field with this type annotation."""
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    shown = {int: "N", float: "X", str: "NAME"}
    if typing.get_origin(annotation) is tuple:
        element = typing.get_args(annotation)[0]
        return {"type": _list_of(element), "metavar": f"{shown[element]},..."}
    return {"type": annotation, "metavar": shown[annotation]}


def _list_of(element: type) -> Callable[[str], tuple[object, ...]]:
    """Returns a function that parses a comma-separated list into a tuple of this element type."""

    def read(text: str) -> tuple[object, ...]:
        return tuple(element(part.strip()) for part in text.split(",") if part.strip())

    read.__name__ = f"list of {element.__name__}"  # argparse names it in its message
    return read


def given_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns the options that the flags give, for `load` if there is a `--dataset`.

    Otherwise they are for `from_tables`, and include the tables.
    """
    if bool(flags.dataset) == any(getattr(flags, name) for name in TABLES):
        raise InputError("Give the graph: either --dataset, or --nodes and --edges.")
    names = [*(["data_dir"] if flags.dataset else TABLES), *(option.name for option in OPTIONS)]
    return {name: value for name in names if (value := getattr(flags, name, None)) is not None}


def read_graph(flags: argparse.Namespace, **defaults: object) -> datasets.Dataset:
    """Reads the graph that the flags name, without its labels. The flags override `defaults`."""
    unlabelled = {"task": "link", "require_labels": False}  # That task reads no labels.
    options: dict[str, Any] = unlabelled | defaults | given_options(flags)
    return (
        datasets.load(flags.dataset, **options)
        if flags.dataset
        else datasets.from_tables(**options)
    )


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
    parts = [path for path in inputs[bool(options.dataset) :] if path.is_dir()]
    if any(out.resolve().is_relative_to(folder.resolve()) for folder in parts):
        raise InputError(f"{flag} would add {out} to a folder that is an input. Put it elsewhere.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"{flag} would overwrite {out}, which is an input. Choose another name.")
