"""The cases that run once: whole commands, and the large least-squares problems."""

import csv
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.bench import Bench
from benchmarks.speed.cases import LIBRARIES
from benchmarks.speed.fastest import FASTEST_ON_CPU
from benchmarks.speed.report import Outcome, Target

_SEEDS = 10


def experiment(bench: Bench) -> Outcome:
    graph, cache = bench.graph("cora"), tempfile.mkdtemp(dir=bench.folder)
    flags = *graph.flags, "--model", "sage", "--methods", "filler", "--seeds", str(_SEEDS)
    found = {f"ours, {state} cache": _command(bench, cache, *flags) for state in ("cold", "warm")}
    outcome = Outcome(f"{_SEEDS} seeds of SAGE with FILLER, whole process", graph.label, found)
    ours = found["ours, warm cache"]
    with Path(ours["folder"], "results.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["group"] == "all"]
    ours["accuracy"] = [
        statistics.mean(float(row["accuracy"]) for row in rows if row["method"] == method)
        for method in ("base", "filler")
    ]
    for library in LIBRARIES:
        setting = FASTEST_ON_CPU["cora-sage", library]
        work = {"graph": graph.path, "seeds": _SEEDS, "width": 64, "setting": setting}
        if not (peer := bench.run_peer(library, "filler:experiment", library=library, **work)):
            continue
        found[library] = {**peer, "seconds": peer["wall_seconds"], "setting": setting}
        ratio = peer["wall_seconds"] / ours["seconds"]
        gap = max(abs(a - b) for a, b in zip(ours["accuracy"], peer["accuracy"], strict=True))
        outcome.targets += [
            Target(f"times faster than {library}, warm", ratio, "at least", 8),
            # The two draw their own splits, weights and edges.
            Target(f"points from {library}'s mean accuracy", 100 * gap, "at most", 3),
        ]
    for run in found.values():
        run.pop("folder", None)
    return outcome


def demo(bench: Bench) -> Outcome:
    ours = _command(bench, tempfile.mkdtemp(dir=bench.folder))
    del ours["folder"]
    target = Target("seconds", ours["seconds"], "at most", 30)
    return Outcome("The command without flags, cold cache", "demo", {"ours": ours}, [target])


def memory(bench: Bench, protocol: str, gigabytes: float) -> Outcome:
    graph = bench.graph("arxiv")
    flags = "--protocol", protocol, "--seeds", "1", "--max-epochs", "3"
    ours = _command(bench, tempfile.mkdtemp(dir=bench.folder), *graph.flags, *flags)
    del ours["folder"]
    target = Target("peak GB", ours["peak_bytes"] / 1e9, "at most", gigabytes)
    return Outcome(f"The command with {' '.join(flags)}", graph.label, {"ours": ours}, [target])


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


def _command(bench: Bench, cache: str, *flags: str) -> dict[str, Any]:
    """`python -m jax_filler.run` with this compilation cache."""
    folder = tempfile.mkdtemp(dir=bench.folder)
    found = bench.run(
        "worker:command", {"JAX_COMPILATION_CACHE_DIR": cache}, arguments=[*flags, "--out", folder]
    )
    return {"seconds": found["wall_seconds"], "peak_bytes": found["peak_bytes"], "folder": folder}
