"""The sweep: every feature through every interface, at its first call and at later ones."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.speed.bench import Bench
from benchmarks.speed.report import Outcome, Target
from benchmarks.speed.whole_runs import empty_caches

# Small and large, each with sparse and with dense features.
GRAPHS = ("citeseer", "tolokers", "cs", "arxiv_titles")


def in_python(bench: Bench, name: str) -> Outcome:
    graph = bench.graph(name)
    found = _timed(bench, "features:in_python", graph.path)
    seconds = {feature: times["seconds"] for feature, times in found.items()}
    slowdown = seconds["apply, hardened"] / seconds["apply"]
    targets = [
        Target("`harden` over 200 epochs", seconds["harden"] / seconds["train"], "at most", 0.4),
        Target("hardened inference over the model's", slowdown, "at most", 3),
    ]
    return Outcome("SAGE, 2 x 64, in Python", graph.label, found, targets)


def in_pytorch(bench: Bench, name: str) -> Outcome:
    graph = bench.graph(name)
    found = _timed(bench, "features:in_pytorch", graph.path) if bench.has("PyG") else {}
    return Outcome("SAGE, 2 x 64, in PyTorch", graph.label, found)


def commands(bench: Bench, name: str) -> Outcome:
    """Each runs twice as a whole process, and finds its programs compiled the second time."""
    graph, caches, found = bench.graph(name), empty_caches(bench), {}

    def run(command: str, *flags: object) -> None:
        ran = bench.run(":command", caches, name=command, arguments=list(map(str, flags)))
        found.setdefault(command, {"first": ran["wall_seconds"]})["seconds"] = ran["wall_seconds"]

    for _ in range(2):
        folder, data = Path(tempfile.mkdtemp(dir=bench.folder)), ("--dataset", graph.path)
        run("run", *data, "--protocol", "deploy", "--seeds", 1, "--out", folder)
        model, outputs = folder / "models" / "deploy.safetensors", folder / "outputs.parquet"
        run("predict", *data, "--model", model, "--write", "probabilities", "--out", outputs)
        tables = _tables_for_extend(graph.path, outputs)
        run("extend", *tables, "--task", "multiclass", "--out", folder / "new.parquet")
    return Outcome("The commands", graph.label, found)


def _tables_for_extend(graph: str, outputs: Path) -> list[object]:
    """Writes the graph as tables, and keeps the outputs of nine nodes in ten."""
    nodes, edges = outputs.with_name("nodes.parquet"), outputs.with_name("edges.parquet")
    with np.load(graph) as arrays:
        features, (senders, receivers) = arrays["x"], arrays["edge_index"]
    pd.DataFrame({"id": range(len(features)), "x": list(features)}).to_parquet(nodes)
    pd.DataFrame({"source": senders, "target": receivers}).to_parquet(edges)
    pd.read_parquet(outputs)[: len(features) * 9 // 10].to_parquet(outputs)
    return ["--nodes", nodes, "--edges", edges, "--outputs", outputs]


def on_a_tuple(bench: Bench) -> Outcome:
    graph = bench.graph("cora")
    found = bench.run("features:on_a_tuple", graph=graph.path, budget=bench.budget)
    targets = [
        Target("time over jraph by hand", found["ours"] / found["by hand"], "at most", 1),
        Target("relative difference of outputs", found["difference"], "at most", 1e-2, True),
    ]
    times = {name: {"seconds": found[name]} for name in ("ours", "by hand")}
    return Outcome("`jit(model.apply)` on a `GraphsTuple`", graph.label, times, targets)


def for_one_user(bench: Bench) -> Outcome:
    size = {"users": 50_000, "items": 20_000, "edges": 500_000, "width": 64}
    found = bench.run("features:for_one_user", budget=bench.budget, **size)
    share = found["recommend"] / found["product"]
    times = {name: {"seconds": found[name]} for name in ("recommend", "product")}
    target = Target("time over one product with all items", share, "at most", 5)
    return Outcome("`recommend` for one user", "20,000 items and a million edges", times, [target])


def _timed(bench: Bench, target: str, graph: str) -> dict[str, dict[str, Any]]:
    times = bench.run(target, empty_caches(bench), graph=graph, budget=bench.budget)["times"]
    return {name: {"first": first, "seconds": later} for name, (first, later) in times.items()}
