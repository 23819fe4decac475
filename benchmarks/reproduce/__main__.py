"""`python -m benchmarks.reproduce`: reruns the tables on the datasets that are present.

It downloads nothing. Each finished seed is kept, so the same command goes on where it stopped.
Further flags, such as `--max-epochs 5`, go to every experiment. Such a trial is kept apart from the
papers' results, and never reaches the manual.
"""

import argparse
import contextlib
import fnmatch
import re
import sys
from pathlib import Path

import jax

from benchmarks.pages import DOCS, tables_in_docs, update_docs
from benchmarks.reproduce.plan import Experiment, add_source_flags, experiments, source_flags
from benchmarks.reproduce.report import collect, for_the_manual, tables, variant_tables
from jax_filler import InputError
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.command import run_experiment
from jax_filler.cli.experiment.flags import build_parser


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reproduce", description=__doc__, allow_abbrev=False
    )
    add_source_flags(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/reproduction"), metavar="DIR")
    add("--only", default="*", metavar="PATTERN", help="such as 'cora-filler-*-removal'")
    add("--seeds", type=int, metavar="N", help="fewer than the papers'; the tables show the count")
    add("--report", action="store_true", help="run nothing, and report what is finished")
    add("--update-docs", action="store_true", help="put the results into the tables in docs/")
    arguments, arguments.trial = parser.parse_known_args()
    if arguments.trial:
        if arguments.update_docs:
            raise InputError(f"--update-docs does not go with {' '.join(arguments.trial)}.")
        arguments.out /= "trial"
    return arguments


def run(experiment: Experiment, source: list[str], arguments: argparse.Namespace) -> None:
    papers = "buffer" if experiment.protocol == "buffer" else "filler,filler-local"
    name, flags = experiment.name, [*source, "--methods", papers, *experiment.flags]
    flags += arguments.trial
    for setting in ("protocol", "model", "scenario"):
        flags += [f"--{setting}", getattr(experiment, setting)]
    if arguments.seeds is not None:
        name, flags = f"{name}-{arguments.seeds}", [*flags, "--seeds", str(arguments.seeds)]
    print(f"\n== {name}", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr):
        run_experiment(build_parser().parse_args([*flags, "--out", str(arguments.out / name)]))
    jax.clear_caches()  # or a hundred experiments' programs would pile up


def has_rows(table: str) -> bool:
    return bool(re.search(r"\d", table.partition("\n")[2]))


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
    print("\n\n".join(f"## {name}\n\n{table}" for name, table in made.items() if has_rows(table)))
    if arguments.update_docs:
        update_docs(for_the_manual(made, tables_in_docs(DOCS)), DOCS)


if __name__ == "__main__":
    sys.exit(run_command(main))
