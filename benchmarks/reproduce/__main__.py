"""`python -m benchmarks.reproduce`: reruns the tables on the datasets that are present.

It downloads nothing. Each finished seed is kept, so the same command goes on where it stopped.
"""

import argparse
import contextlib
import fnmatch
import os
import sys
from pathlib import Path

import jax

from benchmarks.pages import DOCS, tables_in_docs, update_docs
from benchmarks.reproduce.plan import Experiment, experiments
from benchmarks.reproduce.report import collect, complete, tables, variant_tables
from jax_filler import InputError
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.command import run_experiment
from jax_filler.cli.experiment.flags import build_parser
from jax_filler.datasets.catalogue import SOURCES
from jax_filler.datasets.search import find_files


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, default=os.environ.get("JAX_FILLER_DATA"), metavar="DIR")
    add("--file", action="append", default=[], metavar="NAME=PATH", help="a dataset as one .npz")
    add("--out", type=Path, default=Path("runs/reproduction"), metavar="DIR")
    add("--only", default="*", metavar="PATTERN", help="such as 'cora-filler-*-removal'")
    add("--seeds", type=int, metavar="N", help="fewer than the papers'; the tables show the count")
    add("--report", action="store_true", help="run nothing, and report what is finished")
    add("--update-docs", action="store_true", help="write the tables that are complete into docs/")
    return parser.parse_args()


def source_flags(dataset: str, arguments: argparse.Namespace) -> list[str] | None:
    """How to load the dataset, or None if its real files are not there."""
    for given in arguments.file:
        name, _, path = given.partition("=")
        if name == dataset:
            return ["--dataset", path, "--preset", dataset]
    found = arguments.data_dir and find_files(arguments.data_dir, dataset, SOURCES[dataset])
    if not found or (found[0] / "STAND_IN.txt").exists():
        return None
    return ["--dataset", dataset, "--data-dir", str(arguments.data_dir)]


def run(experiment: Experiment, source: list[str], arguments: argparse.Namespace) -> None:
    papers = "buffer" if experiment.protocol == "buffer" else "filler,filler-local"
    name, flags = experiment.name, [*source, "--methods", papers, *experiment.flags]
    for setting in ("protocol", "model", "scenario"):
        flags += [f"--{setting}", getattr(experiment, setting)]
    if arguments.seeds is not None:
        name, flags = f"{name}-{arguments.seeds}", [*flags, "--seeds", str(arguments.seeds)]
    print(f"\n== {name}", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr):
        run_experiment(build_parser().parse_args([*flags, "--out", str(arguments.out / name)]))
    jax.clear_caches()  # or a hundred experiments' programs would pile up


def main() -> None:
    arguments, absent = parse(), set()
    chosen = [each for each in experiments() if fnmatch.fnmatch(each.name, arguments.only)]
    if not chosen:
        raise InputError(f"No experiment is named like {arguments.only!r}.")
    for experiment in [] if arguments.report else chosen:
        if (source := source_flags(experiment.dataset, arguments)) is None:
            absent.add(experiment.dataset)
        else:
            run(experiment, source, arguments)
    if absent:
        print(
            f"Not run, for want of their real files: {', '.join(sorted(absent))}.", file=sys.stderr
        )
    results, settled, authors = (
        collect(arguments.out, name) for name in (None, "decay", "authors")
    )
    if not (results or settled or authors):
        raise InputError(f"{arguments.out} has no results. Name the datasets' folder: --data-dir.")
    made = tables(results) | variant_tables(results, settled, authors)
    print("\n\n".join(f"## {name}\n\n{table}" for name, table in made.items()))
    if arguments.update_docs:
        ready = complete(made, tables_in_docs(DOCS))
        update_docs(ready, DOCS)
        if kept := sorted(made.keys() - ready.keys()):
            print(f"Left as they were, for want of results: {', '.join(kept)}.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(run_command(main))
