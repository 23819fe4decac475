"""`python -m benchmarks.stored_outputs`: new nodes from SAGE's stored outputs, without the model.

The base models are those of `benchmarks.repairs`, which it runs first where they are missing.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

import jax_filler as jf
from benchmarks import repairs
from benchmarks.pages import update_docs
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.settings import load_dataset
from jax_filler.cli.experiment.setup import Setup
from jax_filler.core import Params, predict

DATASETS = ("cora", "citeseer", "pubmed", "photo", "arxiv-titles", "squirrel")
COLUMNS = ("SAGE itself", "Its outputs, no labels", "With validation labels")


def scores(setup: Setup, seed: int, params: Params) -> np.ndarray:
    """`[columns, levels]`, in percent."""
    trial = setup.trial(seed)
    stored = np.array(predict(setup.model, params, trial.seen.graph))
    stored[trial.stage.scored] = np.nan
    table, rows = jf.adapters.from_outputs(stored, task=setup.head.name)
    models = [(setup.model, params)]
    for given in (trial.seen[:1], trial.seen):
        models.append((table, jf.harden(table, rows, *given, key=jax.random.key(seed))[0]))
    graphs = [trial.stage.graph_at(level) for level in (0, 0.5, 1)]
    classes = np.array([[predict(*model, graph).argmax(1) for graph in graphs] for model in models])
    return 100 * (classes == setup.labels)[..., trial.stage.scored].mean(axis=2)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.stored_outputs", description=__doc__
    )
    add = parser.add_argument
    add("--data-dir", type=Path, required=True, metavar="DIR")
    add("--out", type=Path, default=Path("runs/repairs"), metavar="DIR")
    add("--update-docs", action="store_true", help="also write the table into docs/")
    arguments = parser.parse_args()
    lines = [f"| | Seeds | {' | '.join(COLUMNS)} |", "|---" * 5 + "|"]
    for dataset in DATASETS:
        folder = ResultFolder(out := arguments.out / f"{dataset}-sage")
        if not (kept := out / "stored-outputs.npy").exists():
            if not (settings := repairs.run(dataset, "sage", arguments.data_dir, out, False)):
                continue
            setup = Setup(settings, load_dataset(settings, arguments.data_dir))
            bases = [folder.model_path(seed, "base") for seed in range(settings.seeds)]
            np.save(kept, [scores(setup, i, jf.load(path).params) for i, path in enumerate(bases)])
        found = np.load(kept)
        cells = (" / ".join(f"{value:.1f}" for value in row) for row in found.mean(axis=0))
        lines.append(f"| {dataset} | {len(found)} | {' | '.join(cells)} |")
    print(table := "\n".join(lines))
    if arguments.update_docs:
        update_docs({"stored-outputs": table})


if __name__ == "__main__":
    sys.exit(run_command(main))
