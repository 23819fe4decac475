"""`python -m benchmarks.grid_search [FLAGS]` chooses settings by their validation score.

By default it is the Aggregation Buffer paper's search: first over the base model's settings, then,
with the best of them, over the buffer's. The grid has every value that the authors chose for some
dataset. Other flags are those of `python -m jax_filler.run`, and a setting that they give is not
searched. No test node is scored, and the same command goes on where it stopped.
"""

import argparse
import hashlib
import itertools
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.lab import Lab, settings_in
from benchmarks.pages import markdown
from jax_filler import InputError
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.flags import build_parser
from jax_filler.cli.experiment.settings import METHOD_FIELDS, flag
from jax_filler.support.files import replacing

Grid = Mapping[str, Sequence[str]]

PAPERS_GRID: Grid = {
    "hidden": ("64", "256", "512"),
    "learning_rate": ("0.01", "0.001"),
    "weight_decay": ("0.0005", "0.00005"),
    "dropout": ("0.2", "0.3", "0.5", "0.7"),
    "normalisation": ("symmetric", "mean"),
    "edge_rate": ("0.2", "0.5", "0.7"),
    "buffer_dropout": ("0", "0.2", "0.5", "0.7"),
    "balance": ("0.1", "0.5", "1"),
}


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.grid_search", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add(
        "--grid",
        nargs="+",
        metavar="NAME=X,...",
        help="another grid, such as weight-decay=0,0.01",
    )
    add("--on-seeds", type=int, nargs="+", default=range(5), metavar="I", help="by default 0 to 4")
    add("--out", type=Path, default=Path("runs/grid-search"), metavar="DIR")
    arguments, flags = parser.parse_known_args()
    return arguments, flags if "protocol" in settings_in(flags) else [*flags, "--protocol=buffer"]


def validation_score(lab: Lab, flags: Sequence[str], row: str, seed: int, out: Path) -> float:
    """Returns a row's score on one seed's validation nodes. It is stored for later runs."""
    given = settings_in(flags)
    name = hashlib.sha256(json.dumps([given, row, seed], sort_keys=True).encode()).hexdigest()
    if not (path := out / f"{name[:16]}.json").exists():
        base = lab.trained(seed, **given)
        fitted = base.params if row == "base" else base.with_method(row, **given)
        score = base.scores(fitted, "validation")[0]
        with replacing(path) as scratch:
            scratch.write_text(json.dumps({"flags": flags, "seed": seed, row: score}))
    return float(json.loads(path.read_text())[row])


def search(
    lab: Lab, flags: list[str], grid: Grid, row: str, arguments: argparse.Namespace
) -> list[str]:
    """Prints the row's mean score at each point of the grid, and returns the best point's flags."""
    sign, scores = lab.setup().head.metric.sign, {}

    def as_flags(point: Sequence[str]) -> list[str]:
        return [f"{flag(name)}={value}" for name, value in zip(grid, point, strict=True)]

    for point in itertools.product(*grid.values()):
        print(row, *as_flags(point), file=sys.stderr)
        tried = [*flags, *as_flags(point)]
        runs = [validation_score(lab, tried, row, s, arguments.out) for s in arguments.on_seeds]
        scores[point] = float(np.mean(runs))
        if row == "base":
            lab.forget()
    ranked = sorted(scores, key=lambda point: -sign * scores[point])
    header = [*map(flag, grid), f"Validation score of {row}"]
    print(markdown(header, ([*point, f"{scores[point]:.4g}"] for point in ranked)), end="\n\n")
    return as_flags(ranked[0])


def main() -> None:
    arguments, flags = parse()
    grid = dict(PAPERS_GRID)
    if arguments.grid:
        pairs = (text.partition("=") for text in arguments.grid)
        grid = {name.replace("-", "_"): values.split(",") for name, _, values in pairs}
    for name, values in grid.items():  # A bad name or value should not wait for its turn.
        for value in values:
            settings_in([f"{flag(name)}={value}"])
    grid = {name: values for name, values in grid.items() if name not in settings_in(flags)}
    if not grid:
        raise InputError("The flags give every setting of the grid, so there is nothing to search.")
    lab = Lab([*flags, "--levels=0"], build_parser().parse_args(flags).data_dir)
    of_method = {name: values for name, values in grid.items() if name in METHOD_FIELDS}
    of_base = {name: values for name, values in grid.items() if name not in METHOD_FIELDS}
    if of_base:
        flags += search(lab, flags, of_base, "base", arguments)
    for method in lab.setup().settings.methods[:1] if of_method else ():
        flags += search(lab, flags, of_method, method, arguments)
    print(f"To score the best on test nodes:\npython -m jax_filler.run {shlex.join(flags)}")


if __name__ == "__main__":
    sys.exit(run_command(main))
