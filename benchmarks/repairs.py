"""`python -m benchmarks.repairs`: `backfill` and `auto` beside the other repairs, on new nodes.

It runs on the datasets that are present, and goes on where it stopped.
"""

import argparse
import contextlib
import fnmatch
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.pages import update_docs
from jax_filler.console import run_command
from jax_filler.experiment.command import run_experiment
from jax_filler.experiment.flags import build_parser
from jax_filler.experiment.folder import ResultFolder
from jax_filler.experiment.results import SeedResult, accuracies

ROWS = ("base", "filler-local", "glnn", "backfill", "auto")
MAIN = ("cora", "citeseer", "pubmed", "photo", "cs")
# What follows `--dataset`. A name with a dot is a file or folder in the data folder.
DATASETS = {
    **{name: name for name in (*MAIN, "actor", "chameleon", "squirrel")},
    "pubmed": "pubmed_assembled.npz --preset pubmed",
    "tolokers": "tolokers.npz --metric roc-auc",
    "humloc": "humloc.npz",
    "counties": "./counties --features standardise",
    "cora-links": "cora --task link",
    "arxiv-titles": "arxiv_titles.npz --seeds 2",
}
Results = Mapping[tuple[str, str], Sequence[SeedResult]]


def run(dataset: str, model: str, data_dir: Path, out: Path) -> None:
    source, *flags = DATASETS[dataset].split()
    if "." in source and not Path(source := str(data_dir / source)).exists():
        print(f"Not run, for want of {source}.", file=sys.stderr)
        return
    rows = [row for row in ROWS if row != "glnn" or dataset in (*MAIN, "arxiv-titles")]
    flags += ["--dataset", source, "--data-dir", str(data_dir), "--model", model]
    flags += [
        "--protocol",
        "filler",
        "--scenario",
        "new-nodes",
        "--methods",
        ",".join(rows),
        "--out",
        str(out),
    ]
    with contextlib.redirect_stdout(sys.stderr):
        run_experiment(build_parser().parse_args(flags))
    jax.clear_caches()


def table(results: Results) -> str:
    lines = [f"| | Seeds | {' | '.join(f'`{row}`' for row in ROWS)} |", "|---" * 7 + "|"]
    for (dataset, model), seeds in results.items():
        means = (accuracies(seeds, row).mean(0) if row in seeds[0].test else () for row in ROWS)
        cells = (" / ".join(f"{value:.1f}" for value in own) for own in means)
        lines.append(f"| {dataset} {model.upper()} | {len(seeds)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def summary(results: Results) -> Iterator[str]:
    means = {
        case: {row: accuracies(seeds, row).mean(0) for row in seeds[0].test}
        for case, seeds in results.items()
    }
    main = [own for (dataset, _), own in means.items() if dataset in MAIN]
    singles = ROWS[1:-1]
    gaps = {
        "backfill over glnn, no edges": [own["backfill"][2] - own["glnn"][2] for own in main],
        "backfill over glnn and filler-local, half the edges": [
            own["backfill"][1] - max(own["glnn"][1], own["filler-local"][1]) for own in main
        ],
        "auto over the best single method, no edges": [
            own["auto"][2] - max(own[row][2] for row in singles) for own in main
        ],
        "auto over the base, every level and dataset": [
            own["auto"] - own["base"] for own in means.values()
        ],
    }
    for name, values in gaps.items():
        if values:
            yield f"{name}: {np.mean(values):+.2f} on average, {np.min(values):+.2f} at worst"
    inside = []
    for seed in (seed for seeds in results.values() for seed in seeds):
        before, after = (np.array(seed.test[row]["all"]) for row in ("base", "auto"))
        _, was, now, margin, gain_margin = np.transpose(seed.estimates["auto"])
        misses = abs(after - now) - margin, abs(after - before - (now - was)) - gain_margin
        inside.append(np.array(misses) <= 1e-9)
    for name, shares in zip(("score", "gain"), np.mean(inside, axis=0), strict=True):
        by_level = " / ".join(f"{share:.0%}" for share in shares)
        yield f"test {name} within the report's range, in {len(inside)} runs: {by_level}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repairs", description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, required=True, metavar="DIR")
    add("--out", type=Path, default=Path("runs/repairs"), metavar="DIR")
    add("--only", default="*", metavar="PATTERN", help="such as 'cora-sage'; '' runs nothing")
    add("--update-docs", action="store_true", help="also write the table into docs/")
    arguments, results = parser.parse_args(), {}
    for dataset, model in ((name, model) for name in DATASETS for model in ("sage", "gcn")):
        out = arguments.out / f"{dataset}-{model}"
        if fnmatch.fnmatch(out.name, arguments.only):
            run(dataset, model, arguments.data_dir, out)
        if seeds := list(ResultFolder(out).finished().values()):
            results[dataset, model] = seeds
    if results:
        print(table(results), "", *summary(results), sep="\n")
    if results and arguments.update_docs:
        update_docs({"repairs": table(results)})


if __name__ == "__main__":
    sys.exit(run_command(main))
