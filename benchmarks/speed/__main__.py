"""Checks and times this package beside PyG and DGL on the device at hand (benchmarks/README.md)."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from benchmarks.pages import DOCS
from benchmarks.speed import report
from benchmarks.speed.bench import PACKAGES, Bench, ContenderError
from benchmarks.speed.catalogue import CASES, QUICK
from benchmarks.speed.report import Outcome, Target
from jax_filler import InputError

_QUICK_MINUTES = 8
_NOISE = 1.1


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our runs fails or a check does. A missed target is only reported."""
    began = time.monotonic()
    parser = _parser()
    options = parser.parse_args(argv)
    names = options.only.split(",") if options.only else list(QUICK if options.quick else CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from {', '.join(CASES)}")
    if options.baseline and not (options.baseline / "jax_filler").is_dir():
        parser.error(f"{options.baseline} is no checkout of this package")
    peers = () if options.no_peers else ("PyG",) if options.quick else tuple(PACKAGES)
    minutes = options.minutes or (_QUICK_MINUTES if options.quick else None)
    jax.config.update("jax_platforms", "cpu")  # the accelerator is for the contenders' processes
    try:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), options.quick, options.all_settings, options.graph, peers)
            print(report.describe(bench.machine), flush=True)
            bench.deadline = minutes and began + 60 * minutes
            return int(not _run(bench, names, options))
    except (InputError, ContenderError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="the checks, then the headline rows beside PyG")
    add("--only", metavar="CASE,...", help=f"of {', '.join(CASES)}")
    add("--minutes", type=float, help=f"stop after so many; {_QUICK_MINUTES} with --quick")
    add("--resume", action="store_true", help="keep the cases that the results file already has")
    add("--baseline", type=Path, metavar="CHECKOUT", help="also time that version of the package")
    add("--no-peers", action="store_true")
    add("--all-settings", action="store_true", help="search each peer's settings, as on a GPU")
    add("--graph", metavar="NAME|PATH", help="run every case on this graph")
    add("--json", type=Path, default=Path("runs/speed.json"), metavar="FILE", help="%(default)s")
    add("--update-docs", action="store_true", help="replace the recorded rows of a CPU")
    return parser


def _run(bench: Bench, names: Sequence[str], options: argparse.Namespace) -> bool:
    file = options.json
    is_resumed = options.resume and file.exists()
    results = json.loads(file.read_text("utf-8"))["cases"] if is_resumed else {}
    waiting = [name for name in names if name not in _outcomes(results)]
    _write(bench, results, options)
    for position, name in enumerate(waiting):
        try:
            outcome = CASES[name](bench)
            if options.baseline:
                before = CASES[name](bench.of_checkout(options.baseline))
                _compare(outcome, before)
            results[name], lines = outcome.as_json(), list(outcome.lines())
        except ContenderError as error:
            results[name], lines = {"error": str(error)}, [str(error)]
        except subprocess.TimeoutExpired:
            print(f"\nTime is up. --resume goes on with {', '.join(waiting[position:])}.")
            break
        print(f"\n{name}:", "\n".join(lines), flush=True)
        _write(bench, results, options)
    for peer, reason in bench.skipped.items():
        print(f"\nSkipped {peer}: {reason}")
    print(f"\nThe results are in {file}, and as tables in {file.with_suffix('.md')}")
    outcomes = _outcomes(results).values()
    checks = [target for outcome in outcomes for target in outcome.targets if target.is_check]
    return len(outcomes) == len(results) and all(check.met for check in checks)


def _compare(outcome: Outcome, before: Outcome) -> None:
    for name, found in before.contenders.items():
        if name in outcome.contenders:
            share = outcome.contenders[name]["seconds"] / found["seconds"]
            what = "time" if name == "ours" else f"time of {name}"
            outcome.contenders[f"baseline, {name}"] = found
            outcome.targets.append(Target(f"{what} over the baseline's", share, "at most", _NOISE))


def _outcomes(results: dict[str, Any]) -> dict[str, Outcome]:
    return {name: Outcome.from_json(case) for name, case in results.items() if "error" not in case}


def _write(bench: Bench, results: dict[str, Any], options: argparse.Namespace) -> None:
    record = {"machine": bench.machine._asdict(), "versions": _versions(), "skipped": bench.skipped}
    options.json.write_text(json.dumps({**record, "cases": results}, indent=1), "utf-8")
    tables = report.tables(_outcomes(results).values(), bench.machine)
    options.json.with_suffix(".md").write_text(tables, "utf-8")
    if options.update_docs and bench.on_cpu:
        for page in (DOCS / "results.md", DOCS.parent / "benchmarks" / "README.md"):
            page.write_text(report.with_rows_of(tables, page.read_text("utf-8")), "utf-8")


def _versions() -> dict[str, str]:
    wanted = ("jax", "jaxlib", "torch", "torch-geometric", "dgl")
    return {name: found.version for name in wanted for found in metadata.distributions(name=name)}


if __name__ == "__main__":
    sys.exit(main())
