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
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.command import run_experiment
from jax_filler.cli.experiment.flags import build_parser
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.results import SeedResult, accuracies
from jax_filler.cli.experiment.settings import Settings

ROWS = ("base", "filler-local", "backfill", "auto")
MAIN = ("cora", "citeseer", "pubmed", "photo", "cs")
# What follows `--dataset`. A name with a dot is a file or folder in the data folder.
DATASETS = {
    **{name: name for name in (*MAIN, "actor", "chameleon", "squirrel")},
    "cs": "cs --seeds 3",
    "pubmed": "pubmed_assembled.npz --preset pubmed",
    "tolokers": "tolokers.npz --metric roc-auc --seeds 3",
    "humloc": "humloc.npz",
    "counties": "./counties --features standardise",
    "cora-links": "cora --task link",
    "arxiv-titles": "arxiv_titles.npz --seeds 1",
}
Results = Mapping[tuple[str, str], Sequence[SeedResult]]


def run(dataset: str, model: str, data_dir: Path, out: Path, with_glnn: bool) -> Settings | None:
    source, *flags = DATASETS[dataset].split()
    if "." in source and not Path(source := str(data_dir / source)).exists():
        print(f"Not run, for want of {source}.", file=sys.stderr)
        return None
    rows = [*ROWS, *["glnn"] * (with_glnn and dataset in (*MAIN, "arxiv-titles"))]
    flags += ["--dataset", source, "--data-dir", str(data_dir), "--model", model]
    flags += ["--protocol", "filler", "--scenario", "new-nodes", "--methods", ",".join(rows)]
    flags += ["--out", str(out)]
    with contextlib.redirect_stdout(sys.stderr):
        settings, _ = run_experiment(build_parser().parse_args(flags))
    jax.clear_caches()
    return settings


def tables(results: Results) -> dict[str, str]:
    """By their names in the manual. One without results is left out."""
    header = f"| | Seeds | {' | '.join(f'`{row}`' for row in ROWS)} | Log loss | ECE |"
    repairs, glnn = [header, "|---" * 8 + "|"], ["| | `glnn` |", "|---|--:|"]
    for (dataset, model), seeds in results.items():
        name = f"{dataset} {model.upper()}"
        scores = [" / ".join(f"{x:.1f}" for x in accuracies(seeds, row).mean(0)) for row in ROWS]
        repairs.append(f"| {name} | {len(seeds)} | {' | '.join([*scores, *_reliability(seeds)])} |")
        if "glnn" in seeds[0].test:
            glnn.append(f"| {name} | {accuracies(seeds, 'glnn').mean():.1f} |")
    found = {"repairs": repairs, "glnn": glnn}
    return {name: "\n".join(lines) for name, lines in found.items() if lines[2:]}


def _reliability(seeds: Sequence[SeedResult]) -> tuple[str, str]:
    """`auto`'s change of the log loss with all edges, and the ECE without any, before and after."""
    if not seeds[0].reliability.get("auto"):
        return "", ""
    base, auto = (np.mean([s.reliability[row] for s in seeds], axis=0) for row in ("base", "auto"))
    errors = f"{100 * base[-1, 1]:.1f} → {100 * auto[-1, 1]:.1f}"
    return f"{auto[0, 0] / base[0, 0] - 1:+z.1%}", errors


def summary(results: Results) -> Iterator[str]:
    means = [{row: accuracies(s, row).mean(0) for row in ROWS} for s in results.values()]
    gains = [scores["auto"] - scores["base"] for scores in means]
    yield f"auto over the base: {np.mean(gains):+.2f} on average, {np.min(gains):+.2f} at worst"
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
    add("--glnn", action="store_true", help="also train GLNN's student, which takes longest")
    add("--update-docs", action="store_true", help="also write the table into docs/")
    arguments, results = parser.parse_args(), {}
    for dataset, model in ((name, model) for name in DATASETS for model in ("sage", "gcn")):
        out = arguments.out / f"{dataset}-{model}"
        if fnmatch.fnmatch(out.name, arguments.only):
            run(dataset, model, arguments.data_dir, out, arguments.glnn)
        if seeds := list(ResultFolder(out).finished().values()):
            results[dataset, model] = seeds
    if results:
        print(*tables(results).values(), "\n".join(summary(results)), sep="\n\n")
    if results and arguments.update_docs:
        update_docs(tables(results))


if __name__ == "__main__":
    sys.exit(run_command(main))
