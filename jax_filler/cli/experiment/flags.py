"""Builds the argument parser of `python -m jax_filler.run`.

Each field of `Settings` becomes a flag, with the field's type and help text. The flags for files
are declared here, and those for devices in `machine`.
"""

import argparse
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.settings import FILE_FIELDS, Settings, flag
from jax_filler.cli.graph_flags import parsing_of
from jax_filler.datasets import NAMES
from jax_filler.errors import InputError
from jax_filler.version import __version__

_DESCRIPTION = f"""Trains a graph neural network, repairs it, prints its score before and after as
the graph's edges change, and names the model to deploy. Every setting comes from the protocol's
preset for the dataset, unless a flag gives it. Lists are separated by commas.
Datasets: {", ".join(NAMES)}."""


class _Parser(argparse.ArgumentParser):
    """A parser that raises `InputError` instead of exiting, so that all bad input reads alike."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser. It omits the settings that are not given, so the preset can fill them."""
    parser = _Parser(
        prog="python -m jax_filler.run",
        usage="%(prog)s [options]",
        description=_DESCRIPTION,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"jax_filler {__version__}")
    sections: dict[str, Any] = {}
    own = Settings.__annotations__  # These come before the inherited flags for reading tables.
    for field in sorted(dataclasses.fields(Settings), key=lambda field: field.name not in own):
        section, text, check = (field.metadata[key] for key in ("section", "help", "check"))
        if section not in sections:
            sections[section] = parser.add_argument_group(section)
        if isinstance(check, Collection):
            text += f": {', '.join(check)}"
        sections[section].add_argument(
            flag(field.name),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **parsing_of(field.type) | ({"metavar": "FILE"} if field.name in FILE_FIELDS else {}),
        )

    add = parser.add_argument_group("files").add_argument
    add(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="a folder to search for a dataset before downloading",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for the results; the same command resumes there, and other --methods "
        "are added to those that it has",
    )
    add(
        "--rerun",
        **parsing_of(tuple[str, ...]),
        default=(),
        help="rows of the folder to run again; base stands for all of them",
    )
    add(
        "--compare",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="run nothing, and print one table of the results in these folders",
    )
    add("--quiet", action="store_true", help="show no progress")
    Machine.add_flags(parser)
    return parser


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `Settings` that the command line gave, by name."""
    names = {field.name for field in dataclasses.fields(Settings)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    if "methods" in given:  # The base model always runs, so it is not listed.
        given["methods"] = tuple(
            method for method in dict.fromkeys(given["methods"]) if method != "base"
        )
    return given
