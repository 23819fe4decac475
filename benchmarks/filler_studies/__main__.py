"""`python -m benchmarks.filler_studies`: redraws the FILLER paper's studies. It resumes."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import jax_filler as jf
from benchmarks.filler_studies import draw
from benchmarks.filler_studies.measure import STUDIES, Lab
from benchmarks.pages import DOCS, update_docs
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.plots import save_figure
from jax_filler.support.files import replacing

FIGURES = {"iterations": draw.iteration_figures, "architectures": draw.architecture_figures}
TABLES = {"ablations": draw.ablation_tables, "timings": draw.timing_tables}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.filler_studies", description=__doc__
    )
    add = parser.add_argument
    add("--dataset", default="cora")
    add("--data-dir", type=Path, metavar="DIR")
    add("--out", type=Path, default=Path("runs/filler-studies"), metavar="DIR")
    add("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    add("--seeds", type=int, metavar="N", help="by default 10; 5 for Figure 5 and 3 for Table 6")
    add("--update-docs", action="store_true", help="also write the figures and tables into docs/")
    arguments = parser.parse_args()
    dataset = jf.datasets.load(arguments.dataset, data_dir=arguments.data_dir)
    lab, out = Lab(dataset, {"dataset": arguments.dataset}), arguments.out / dataset.name
    for name in arguments.only:
        (study, count), seeds = STUDIES[name], []
        for seed in range(arguments.seeds or count):
            if not (path := out / f"{name}-{seed}.json").exists():
                print(f"{name}, seed {seed}", file=sys.stderr)
                with replacing(path) as scratch:
                    scratch.write_text(json.dumps(study(lab, seed)))
            seeds.append(json.loads(path.read_text()))
        runs = {curve: np.array([seed[curve] for seed in seeds]) for curve in seeds[0]}
        for title, figure in (FIGURES[name](runs) if name in FIGURES else {}).items():
            for folder in [out, DOCS / "figures"] if arguments.update_docs else [out]:
                save_figure(figure, folder / f"{title}.png")
                print(f"Wrote {folder / title}.png")
        tables = TABLES[name](runs) if name in TABLES else {}
        for title, table in tables.items():
            print(f"\n## {title}\n\n{table}\n")
        if arguments.update_docs:
            update_docs(tables)


if __name__ == "__main__":
    sys.exit(run_command(main))
