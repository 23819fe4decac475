"""`python -m benchmarks.screen accuracy` or `speed`: what the screen gives and costs.

`accuracy` runs on the datasets that are present, and goes on where it stopped.
"""

import argparse
import fnmatch
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.pages import update_docs
from benchmarks.screen import speed
from benchmarks.screen.accuracy import RIVAL_LEVELS, Record, measure, set_up, trained
from jax_filler.cli.console import run_command
from jax_filler.evaluation.scenarios import LEVELS, WRONG_EDGES

ROWS = ("base", "screen", "auto")
RIVALS = ("base", "similarity", "similarity and backfill", "screen", "auto")
# The source of each, and its settings.
DATASETS: dict[str, tuple[str, dict[str, Any]]] = {
    "cora": ("cora", {}),
    "citeseer": ("citeseer", {}),
    "pubmed": ("pubmed_assembled.npz", {"preset": "pubmed"}),
    "photo": ("photo", {}),
    "arxiv-titles": ("arxiv_titles.npz", {}),
    "cs": ("cs", {}),
    "actor": ("actor", {}),
    "chameleon": ("chameleon", {}),
    "squirrel": ("squirrel", {}),
    "tolokers": ("tolokers.npz", {"metric": "roc-auc"}),
    "humloc": ("humloc.npz", {}),
    "counties": ("./counties", {"features": "standardise"}),
    "cora-links": ("cora", {"task": "link"}),
}
WITH_NEW_NODES = ("cora", "pubmed", "photo", "arxiv-titles")
WITH_RIVALS = ("cora", "citeseer", "pubmed", "photo", "arxiv-titles")
ONE_SEED = ("arxiv-titles-noise", "cs-noise", "tolokers-noise")
SCORED = {"new-nodes": "new nodes", "noise": "test nodes"}
Results = Mapping[tuple[str, str], Sequence[Record]]


def run(dataset: str, scenario: str, data_dir: Path, folder: Path) -> None:
    source, flags = DATASETS[dataset]
    if "." in source and not (data_dir / source).exists():
        print(f"Not run, for want of {data_dir / source}.", file=sys.stderr)
        return
    seeds = [
        seed
        for seed in range(1 if folder.name in ONE_SEED else 3)
        if not (folder / f"{seed}.json").exists()
    ]
    if not seeds:
        return
    folder.mkdir(parents=True, exist_ok=True)
    setup = set_up(source, data_dir, scenario, **flags)
    for seed in seeds:
        trial = setup.trial(seed)
        base = trained(setup, trial, folder / f"{seed}.safetensors")
        record = measure(setup, trial, base, scenario == "noise" and dataset in WITH_RIVALS)
        (folder / f"{seed}.json").write_text(json.dumps(record))
    jax.clear_caches()


def tables(results: Results) -> dict[str, str]:
    """By their names in the manual. One without results is left out."""
    found = {"scores": _scores(results), "shares": _shares(results), "rivals": _rivals(results)}
    lines = {name: list(table) for name, table in found.items()}
    return {f"screen-{name}": "\n".join(table) for name, table in lines.items() if table[2:]}


def _values(seeds: Sequence[Record], kind: str, name: str, levels: Sequence[float]) -> np.ndarray:
    return np.array([[seed[kind][str(level)][name] for level in levels] for seed in seeds])


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _joined(values: np.ndarray) -> str:
    return " / ".join(f"{value:.1f}" for value in values)


def _scores(results: Results) -> Iterator[str]:
    yield _line("", "Scored", "Separation", *(f"`{row}`" for row in ROWS), "`auto` screens")
    yield "|---" * 7 + "|"
    for (dataset, scenario), seeds in results.items():
        scores = (_joined(_values(seeds, "random", row, LEVELS["noise"]).mean(0)) for row in ROWS)
        separation = np.mean([seed["separation"] for seed in seeds])
        chosen = f"{sum('screen' in seed['chosen'] for seed in seeds)} of {len(seeds)}"
        yield _line(dataset, SCORED[scenario], f"{separation:.2f}", *scores, chosen)


def _shares(results: Results) -> Iterator[str]:
    levels = np.array(LEVELS["noise"])
    truth = 100 * levels / (1 + levels)
    yield _line("", "Scored", f"Estimate of {_joined(truth)}", "Worst error", "Dropped when intact")
    yield "|---|---|---|--:|--:|"
    for (dataset, scenario), seeds in results.items():
        if dataset in WITH_NEW_NODES:
            shares = _values(seeds, "random", "share", LEVELS["noise"])
            error, dropped = abs(shares - truth).max(), _values(seeds, "random", "dropped", [0.0])
            cells = _joined(shares.mean(0)), f"{error:.1f}", f"{dropped.mean():.2f}%"
            yield _line(dataset, SCORED[scenario], *cells)


def _rivals(results: Results) -> Iterator[str]:
    yield _line("Wrong edges", "", *(f"`{n}`" if n in ROWS else n.capitalize() for n in RIVALS))
    yield "|---" * 7 + "|"
    compared = {name: seeds for (name, _), seeds in results.items() if "hubs" in seeds[0]}
    for kind in WRONG_EDGES if compared else ():
        means = {
            name: np.array([_values(seeds, kind, row, RIVAL_LEVELS).mean(0) for row in RIVALS])
            for name, seeds in compared.items()
        }
        for name, rows in (means | {"**mean**": np.mean(list(means.values()), axis=0)}).items():
            yield _line(kind, name, *map(_joined, rows))


def accuracy(arguments: argparse.Namespace) -> dict[str, str]:
    cases = [(name, "new-nodes") for name in WITH_NEW_NODES] + [(n, "noise") for n in DATASETS]
    results = {}
    for dataset, scenario in cases:
        folder = arguments.out / f"{dataset}-{scenario}"
        if fnmatch.fnmatch(folder.name, arguments.only):
            run(dataset, scenario, arguments.data_dir, folder)
        if seeds := [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]:
            results[dataset, scenario] = seeds
    return tables(results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.screen", description=__doc__)
    add = parser.add_argument
    add("what", choices=("accuracy", "speed"))
    add("--data-dir", type=Path, required=True, metavar="DIR")
    add("--out", type=Path, default=Path("runs/screen"), metavar="DIR")
    add("--only", default="*", metavar="PATTERN", help="such as 'cora-noise'; '' runs nothing")
    add("--seconds", type=float, default=20, help="for which `speed` times")
    add("--update-docs", action="store_true", help="also write the tables into docs/")
    arguments = parser.parse_args()
    if arguments.what == "speed":
        found = {"screen-speed": speed.table(arguments.data_dir, arguments.seconds)}
    else:
        found = accuracy(arguments)
    print(*found.values(), sep="\n\n")
    if arguments.update_docs:
        update_docs(found)


if __name__ == "__main__":
    sys.exit(run_command(main))
