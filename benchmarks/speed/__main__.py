"""Times this package beside PyG and DGL on the device at hand. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.speed import cases, whole_runs
from benchmarks.speed.bench import Bench, ContenderError
from benchmarks.speed.report import Outcome, describe
from jax_filler import InputError

Case = Callable[[Bench], Outcome]


def _epoch(graph: str, architecture: str, hidden: list[int], times: float) -> Case:
    return lambda bench: cases.epoch(bench, graph, architecture, hidden, times, graph == "arxiv")


QUICK: dict[str, Case] = {
    **{f"product-{width}": partial(cases.product, width=width) for width in (40, 256)},
    **{f"cora-{name}": _epoch("cora", name, [64], 6) for name in ("gcn", "sage", "sgc", "gin")},
    **{f"{graph}-gat": _epoch(graph, "gat", [64], 3) for graph in ("cora", "photo")},
    "buffer": cases.buffer_epoch,
    "filler-fit": partial(cases.filler_fit, name="cora", hidden=[64], times=4),
    "inference": cases.inference,
}
CASES: dict[str, Case] = {
    **QUICK,
    **{f"arxiv-{name}": _epoch("arxiv", name, [256, 256], 3) for name in ("gcn", "sage")},
    "arxiv-fit": partial(cases.filler_fit, name="arxiv", hidden=[256, 256], times=3),
    "fit-in-passes": cases.fit_in_passes,
    "hardening": cases.hardening,
    "cora-tricks": partial(cases.cpu_tricks, name="cora", hidden=[64], meant="loss"),
    "arxiv-tricks": partial(
        cases.cpu_tricks, name="arxiv", hidden=[256, 256], meant="turn|ReLU|tall"
    ),
    "buffer-tricks": partial(
        cases.cpu_tricks, name="cora", hidden=[64], meant="hoist", buffer=True
    ),
    "cora-tasks": partial(cases.heads, name="cora", hidden=[64]),
    "arxiv-tasks": partial(cases.heads, name="arxiv", hidden=[256, 256]),
    "experiment": whole_runs.experiment,
    "demo": whole_runs.demo,
    "arxiv-memory": partial(whole_runs.memory, protocol="filler", gigabytes=6),
    "buffer-memory": partial(whole_runs.memory, protocol="buffer", gigabytes=10),
    "many-rows": whole_runs.many_rows,
    "wide-fit": whole_runs.wide_fit,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our runs fails or outputs differ. A missed target is only reported."""
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="CASE,...", help=f"of {', '.join(CASES)}")
    add("--quick", action="store_true", help="fewer repeats, and no case that takes minutes")
    add("--all-settings", action="store_true", help="search each peer's settings, as on a GPU")
    add("--graph", metavar="NAME|PATH", help="run every case on this graph")
    add("--json", type=Path, default=Path("runs/speed.json"), metavar="FILE", help="%(default)s")
    options = parser.parse_args(argv)
    names = options.only.split(",") if options.only else list(QUICK if options.quick else CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from {', '.join(CASES)}")
    try:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            budget = 0.5 if options.quick else 2.0
            bench = Bench(Path(folder), budget, options.all_settings, options.graph)
            return int(not _run(bench, names, options.json))
    except (InputError, ContenderError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


def _run(bench: Bench, names: Sequence[str], file: Path) -> bool:
    print(describe(bench.machine), "The targets are set for two CPU cores.", flush=True)
    results: dict[str, Any] = {}
    record = {"machine": bench.machine._asdict(), "versions": _versions(), "skipped": bench.skipped}
    is_sound = True
    for name in names:
        try:
            outcome = CASES[name](bench)
        except ContenderError as error:
            results[name], lines, is_sound = {"error": str(error)}, [str(error)], False
        else:
            results[name], lines = outcome.as_json(), list(outcome.lines())
            is_sound &= all(target.met for target in outcome.targets if target.is_check)
        print(f"\n{name}:", "\n".join(lines), flush=True)
        file.write_text(json.dumps({**record, "cases": results}, indent=1), encoding="utf-8")
    for peer, reason in bench.skipped.items():
        print(f"\nSkipped {peer}: {reason}")
    print(f"\nThe results are in {file}")
    return is_sound


def _versions() -> dict[str, str]:
    wanted = ("jax", "jaxlib", "torch", "torch-geometric", "dgl")
    return {name: found.version for name in wanted for found in metadata.distributions(name=name)}


if __name__ == "__main__":
    sys.exit(main())
