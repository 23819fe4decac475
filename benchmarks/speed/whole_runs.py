"""The cases that run once: whole commands, and the large least-squares problems."""

import csv
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.bench import Bench
from benchmarks.speed.cases import Goal, peer_setting
from benchmarks.speed.report import Outcome, Target
from jax_filler.support.files import cache_folder

MOST_COMPILATIONS = 20
_GOALS = {"PyG": Goal(10, gpu=10), "DGL": Goal(4)}
_SEEDS = 10


def experiment(bench: Bench) -> Outcome:
    """Ours is a second run, which finds its programs compiled."""
    graph, caches = bench.graph("cora"), empty_caches(bench)
    flags = (
        *graph.flags,
        *f"--protocol filler --model sage --methods filler --seeds {_SEEDS}".split(),
    )
    found = {name: _command(bench, caches, *flags) for name in ("ours, first run", "ours")}
    outcome = Outcome(f"{_SEEDS} seeds of SAGE with FILLER, whole process", graph.label, found)
    ours = found["ours"]
    with Path(ours["folder"], "results.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["group"] == "all"]
    ours["accuracy"] = [
        statistics.mean(float(row["accuracy"]) for row in rows if row["method"] == method)
        for method in ("base", "filler")
    ]
    for library, goal in _GOALS.items():
        setting = peer_setting(bench, "cora-sage", library)
        work = {"graph": graph.path, "seeds": _SEEDS, "width": 64, "setting": setting}
        if not (peer := bench.run_peer(library, "filler:experiment", library=library, **work)):
            continue
        found[library] = {**peer, "seconds": peer["wall_seconds"], "setting": setting}
        ratio = peer["wall_seconds"] / ours["seconds"]
        cold = peer["wall_seconds"] / found["ours, first run"]["seconds"]
        gap = max(abs(a - b) for a, b in zip(ours["accuracy"], peer["accuracy"], strict=True))
        outcome.targets += [
            Target(f"times faster than {library}", ratio, "at least", goal.on(bench)),
            Target(
                f"times faster than {library}, nothing cached", cold, "at least", goal.on(bench)
            ),
            # The two draw their own splits, weights and edges.
            Target(f"points from {library}'s mean accuracy", 100 * gap, "at most", 3),
        ]
    for run in found.values():
        run.pop("folder", None)
    return outcome


def example(bench: Bench) -> Outcome:
    graph, readme = bench.graph("cora"), (bench.root / "README.md").read_text("utf-8")
    text = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)[0]
    before, after = text.split('"demo"')
    ours = _first_run(bench, ":script", text=f"{before}{graph.flags[1]!r}{after}")
    return Outcome("The README's example", graph.label, {"ours": ours}, [_compilations(ours)])


def demo(bench: Bench) -> Outcome:
    ours = _first_run(bench, ":command", arguments=["--out", tempfile.mkdtemp(dir=bench.folder)])
    targets = [_compilations(ours), Target("seconds", ours["seconds"], "at most", 30)]
    return Outcome("The command without flags", "demo", {"ours": ours}, targets)


def one_seed(bench: Bench, protocol: str, gigabytes: float) -> Outcome:
    graph, folder = bench.graph("arxiv"), tempfile.mkdtemp(dir=bench.folder)
    flags = "--protocol", protocol, "--seeds", "1", "--max-epochs", "3", "--out", folder
    ours = _first_run(bench, ":command", arguments=[*graph.flags, *flags])
    targets = [_compilations(ours), Target("GB", ours["peak_bytes"] / 1e9, "at most", gigabytes)]
    return Outcome(
        f"One seed, 3 epochs, protocol `{protocol}`", graph.label, {"ours": ours}, targets
    )


def wide_fit(bench: Bench) -> Outcome:
    graph, inverse = bench.graph("cs"), bench.file("inverse.npy")
    peer = bench.run_peer("PyTorch", "filler:pseudoinverse", graph=graph.path, inverse=inverse)
    ours = bench.run(
        "solvers:wide_fit", graph=graph.path, hidden=[64], inverse=inverse if peer else None
    )
    del ours["peak_bytes"]  # it includes the peer's pseudoinverse
    outcome = Outcome("FILLER fit by the iterative solver, SAGE", graph.label, {"ours": ours})
    if peer:
        outcome.contenders["torch.linalg.pinv"] = peer
        outcome.targets += [
            Target("share of one pinv's time", ours["seconds"] / peer["seconds"], "at most", 0.1),
            Target("share of nodes predicted as with the SVD", ours["agreement"], "at least", 0.99),
        ]
    return outcome


def many_rows(bench: Bench) -> Outcome:
    few, many = bench.run("solvers:solution_errors", rows=[10**3, 10**6], width=128)["errors"]
    target = Target(f"error at 10^6 rows over that at 10^3 ({few:.2g})", many / few, "at most", 1)
    return Outcome("Least squares of width 128", "a generated matrix", {}, [target])


def empty_caches(bench: Bench) -> dict[str, str]:
    """Variables under which no program is compiled and no kernel checked yet. Datasets stay."""
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    for name in ("downloads", "parsed"):
        if (cache_folder() / name).exists():
            (folder / name).symlink_to(cache_folder().absolute() / name)
    return {"JAX_FILLER_CACHE": str(folder), "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}


def _first_run(bench: Bench, target: str, **arguments: Any) -> dict[str, Any]:
    found = bench.run(target, empty_caches(bench) | {"JAX_LOG_COMPILES": "1"}, **arguments)
    return {"seconds": found.pop("wall_seconds"), **found}


def _compilations(run: dict[str, Any]) -> Target:
    return Target("compilations", len(run["compiled"]), "at most", MOST_COMPILATIONS)


def _command(bench: Bench, caches: dict[str, str], *flags: str) -> dict[str, Any]:
    folder = tempfile.mkdtemp(dir=bench.folder)
    found = bench.run(":command", caches, arguments=[*flags, "--out", folder])
    return {"seconds": found["wall_seconds"], "peak_bytes": found["peak_bytes"], "folder": folder}
