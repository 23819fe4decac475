"""`python -m benchmarks.intact`: `harden` on the intact graph, under the buffer paper's protocol.

It trains nothing but the base model, and stands beside the trained buffer's published gain. It runs
on the datasets that are present, and goes on where it stopped.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks.pages import update_docs
from benchmarks.reproduce.published import Cell, read_published
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.command import run_experiment
from jax_filler.cli.experiment.flags import build_parser
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.results import accuracies

# The number of seeds for each.
DATASETS = {
    **dict.fromkeys(("cora", "citeseer", "actor", "chameleon", "squirrel"), 5),
    **dict.fromkeys(("pubmed", "photo", "cs"), 2),
}


def published_gain(dataset: str) -> float:
    """That of the trained buffer over its own GCN."""
    figures = read_published()
    base, buffer = (
        figures[Cell("buffer", "removal", "gcn", dataset, row, "all", 0.0)].mean
        for row in ("base", "buffer")
    )
    return buffer - base


def run(dataset: str, seeds: int, data_dir: Path, out: Path) -> None:
    source = str(data_dir / "pubmed_assembled.npz") if dataset == "pubmed" else dataset
    flags = ["--dataset", source, "--preset", dataset, "--data-dir", str(data_dir)]
    flags += ["--protocol", "buffer", "--methods", "auto", "--seeds", str(seeds), "--out", str(out)]
    with contextlib.redirect_stdout(sys.stderr):
        run_experiment(build_parser().parse_args(flags))
    jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.intact", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/intact"), metavar="DIR")
    parser.add_argument("--update-docs", action="store_true", help="also write the table")
    arguments, gains = parser.parse_args(), []
    lines = ["| | Seeds | GCN | `harden` | Gain | The buffer's published gain |"]
    lines.append("|---" + "|--:" * 5 + "|")
    for dataset, seeds in DATASETS.items():
        folder = ResultFolder(out := arguments.out / dataset)
        if len(folder.finished()) < seeds:
            run(dataset, seeds, arguments.data_dir, out)
        results = list(folder.finished().values())
        base, auto = (accuracies(results, row)[:, 0].mean() for row in ("base", "auto"))
        gains.append((auto - base, published_gain(dataset)))
        cells = f"{base:.1f} | {auto:.1f} | {gains[-1][0]:+z.1f} | {gains[-1][1]:+z.1f}"
        lines.append(f"| {dataset} | {len(results)} | {cells} |")
    lines.append("| **Mean** | | | | {:+.1f} | {:+.1f} |".format(*np.mean(gains, axis=0)))
    print(table := "\n".join(lines))
    if arguments.update_docs:
        update_docs({"intact": table})


if __name__ == "__main__":
    sys.exit(run_command(main))
