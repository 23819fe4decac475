"""`python -m benchmarks.filler_studies` repeats the FILLER paper's studies.

The tables are for each of the paper's datasets that is present, and the figures for Cora. It
downloads nothing, and the same command goes on where it stopped.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.filler_studies import draw
from benchmarks.filler_studies.measure import STUDIES
from benchmarks.lab import Lab
from benchmarks.pages import DOCS, merged, tables_in_docs, update_docs
from benchmarks.reproduce.plan import add_source_flags, source_flags
from jax_filler import InputError
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.plots import save_figure
from jax_filler.support.files import replacing

FIGURES = {"iterations": draw.iteration_figures, "architectures": draw.architecture_figures}
TABLES = {
    "versions": draw.version_tables,
    "ablations": draw.ablation_tables,
    "timings": draw.timing_tables,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.filler_studies", description=__doc__
    )
    add_source_flags(parser)
    add = parser.add_argument
    add("--dataset", nargs="+", choices=draw.DATASETS, help="these, with the figures for each")
    add("--out", type=Path, default=Path("runs/filler-studies"), metavar="DIR")
    add("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    add("--seeds", type=int, metavar="N", help="by default 10; 5 for Figure 5 and 3 for Table 6")
    add("--update-docs", action="store_true", help="also write the figures and tables into docs/")
    return parser.parse_args()


def run_study(lab: Lab, name: str, seeds: int, out: Path) -> draw.Runs:
    """Measures the seeds that `out` lacks, and returns each curve as `[seeds, points]`."""
    measured = []
    for seed in range(seeds):
        if not (path := out / f"{name}-seed-{seed}.json").exists():
            print(f"{out.name}, {name}, seed {seed}", file=sys.stderr)
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(STUDIES[name].measure(lab, seed)))
        measured.append(json.loads(path.read_text()))
    return {curve: np.array([seed[curve] for seed in measured]) for curve in measured[0]}


def main() -> None:
    arguments = parse()
    sources = {name: source_flags(name, arguments) for name in arguments.dataset or draw.DATASETS}
    if absent := ", ".join(name for name, source in sources.items() if source is None):
        if not any(sources.values()):
            raise InputError(f"The files of {absent} are missing. Name their folder: --data-dir.")
        print(f"Not run, for want of their real files: {absent}.", file=sys.stderr)
    tables: dict[str, str] = {}
    for dataset, source in sources.items():
        has_figures = dataset in (arguments.dataset or ["cora"])
        names = [name for name in arguments.only if name in TABLES or has_figures]
        if source is None or not names:
            continue
        lab, out = Lab([*source, "--model", "sage"], arguments.data_dir), arguments.out / dataset
        for name in names:
            runs = run_study(lab, name, arguments.seeds or STUDIES[name].seeds, out)
            for title, table in (TABLES[name](dataset, runs) if name in TABLES else {}).items():
                tables[title] = merged(tables.get(title, ""), table)
            # The manual says that its figures are Cora's, and over how many seeds.
            is_for_docs = arguments.update_docs and dataset == "cora" and not arguments.seeds
            for title, figure in (FIGURES[name](runs) if name in FIGURES else {}).items():
                for folder in [out, DOCS / "figures"] if is_for_docs else [out]:
                    save_figure(figure, folder / f"{title}.png")
                    print(f"Wrote {folder / title}.png")
        lab.forget()
    for title, table in tables.items():
        print(f"\n## {title}\n\n{table}")
    if arguments.update_docs:
        shown = tables_in_docs()
        update_docs({title: merged(shown[title], table) for title, table in tables.items()})


if __name__ == "__main__":
    sys.exit(run_command(main))
