"""The cases that time one piece of work again and again, and their targets."""

import re
from typing import Any

import numpy as np

from benchmarks.speed import floors
from benchmarks.speed.bench import Bench
from benchmarks.speed.fastest import FASTEST_ON_CPU
from benchmarks.speed.peers.settings import COMPILED_ACTIVATIONS
from benchmarks.speed.report import Outcome, Target

ARCHITECTURES = ("gcn", "sage", "sgc", "gin", "gat")
LIBRARIES = ("PyG", "DGL")
_BUFFER_WIDTH, _BUFFER_DROPOUT = 512, 0.7


def product(bench: Bench, width: int) -> Outcome:
    graph = bench.graph("arxiv")
    common = _common(bench, graph.path)
    found = {"ours": bench.run("ours:product", width=width, **common)}
    for library in LIBRARIES:
        case = f"product-{width}"
        found |= _at_fastest(bench, case, library, "product:product", library=library, **common)
    floor = floors.product(graph.size, width).seconds(bench.machine)
    targets = [*_speedup(found, LIBRARIES, 1), *agreement(found)]
    return Outcome(f"Sparse product of width {width}", graph.label, found, targets, floor)


def epoch(
    bench: Bench,
    name: str,
    architecture: str,
    hidden: list[int],
    times: float,
    memory: bool = False,
) -> Outcome:
    graph, case = bench.graph(name), f"{name}-{architecture}"
    common = {"architecture": architecture, **_common(bench, graph.path)}
    found = {"ours": bench.run("ours:epoch", hidden=hidden, **common)}
    for library in LIBRARIES:
        found |= _at_fastest(bench, case, library, "network:epoch", library=library, **common)
    targets = _speedup(found, LIBRARIES, times)
    if memory and (peers := [found[peer]["peak_bytes"] for peer in LIBRARIES if peer in found]):
        share = found["ours"]["peak_bytes"] / min(peers)
        targets.append(Target("memory over the leanest peer's", share, "at most", 1))
    floor = floors.epoch(graph.size, architecture, hidden).seconds(bench.machine)
    title = f"{architecture.upper()} epoch, hidden widths {hidden}"
    return Outcome(title, graph.label, found, targets + agreement(found), floor)


def buffer_epoch(bench: Bench) -> Outcome:
    graph = bench.graph("cora")
    common = {"dropout": _BUFFER_DROPOUT, **_common(bench, graph.path)}
    found = {"ours": bench.run("ours:buffer_epoch", width=_BUFFER_WIDTH, **common)}
    targets = []
    for name, cached, times in (("PyG plain", False, 15), ("PyG cached", True, 4)):
        found |= _at_fastest(bench, "buffer", name, "buffer:epoch", cached=cached, **common)
        targets += _speedup(found, (name,), times)
    floor = floors.buffer_epoch(graph.size, _BUFFER_WIDTH).seconds(bench.machine)
    title = f"Buffer epoch, GCN of width {_BUFFER_WIDTH}"
    return Outcome(title, graph.label, found, targets + agreement(found), floor)


def filler_fit(bench: Bench, name: str, hidden: list[int], times: float) -> Outcome:
    graph = bench.graph(name)
    common = _common(bench, graph.path)
    found = {"ours": bench.run("ours:filler_fit", hidden=hidden, **common)}
    for library in LIBRARIES:
        # The fit has no activations to compile.
        setting = [
            own for own in FASTEST_ON_CPU[f"{name}-sage", library] if own != COMPILED_ACTIVATIONS
        ]
        if peer := bench.run_peer(
            library, "filler:fit", library=library, setting=setting, **common
        ):
            found[library] = {**peer, "setting": setting}
    floor = floors.filler_fit(graph.size, "sage", hidden, 5).seconds(bench.machine)
    # Two solvers in float32 differ by more than two products do.
    targets = [*_speedup(found, LIBRARIES, times), *agreement(found, 1e-2)]
    return Outcome(f"FILLER fit, SAGE, hidden widths {hidden}", graph.label, found, targets, floor)


def fit_in_passes(bench: Bench) -> Outcome:
    graph = bench.graph("arxiv")
    found = bench.run(
        "solvers:in_forward_passes", graph=graph.path, hidden=[256, 256], budget=bench.budget
    )
    targets = [
        Target("the fit in forward passes", found["fit"] / found["forward"], "at most", 25),
        Target("nodes that agree with a float64 fit", found["agreement"], "at least", 0.995, True),
    ]
    times = {name: {"seconds": found[name]} for name in ("forward", "fit")}
    return Outcome("FILLER fit, GCN, hidden widths [256, 256]", graph.label, times, targets)


def hardening(bench: Bench) -> Outcome:
    graph = bench.graph("arxiv")
    work = {"graph": graph.path, "hidden": [256, 256], "requests": 10_000, "budget": bench.budget}
    found = bench.run("hardening:fits_and_requests", **work)
    passes = {name: found[name] / found["forward"] for name in ("backfill", "harden", "request")}
    targets = [
        Target("fit_backfill in forward passes", passes["backfill"], "at most", 20),
        Target("harden in forward passes", passes["harden"], "at most", 120),
        Target("gigabytes, with training", found["fit_bytes"] / 1e9, "at most", 4),
        Target("a new node, times quicker than a pass", 1 / passes["request"], "at least", 30),
        Target("compilations for 10,000 requests", found["compilations"], "at most", 12),
    ]
    times = {name: {"seconds": found[name]} for name in ("forward", *passes)}
    times["harden"] |= {"chosen": found["chosen"], "peak_bytes": found["fit_bytes"]}
    times["request"] |= {"peak_bytes": found["peak_bytes"]}
    return Outcome("Hardening and serving, GCN of widths [256, 256]", graph.label, times, targets)


def cpu_tricks(
    bench: Bench, name: str, hidden: list[int], meant: str, buffer: bool = False
) -> Outcome:
    """A trick must earn 5% where it is `meant` to, which is a pattern of their names."""
    graph = bench.graph(name)
    found = bench.run(
        "tricks:each_switched_off",
        graph=graph.path,
        buffer=buffer,
        hidden=hidden,
        budget=bench.budget,
    )
    (_, (seconds, size)), *others = found["variants"].items()
    outcome = Outcome(
        f"A {'buffer' if buffer else 'GCN'} epoch with one CPU trick switched off", graph.label, {}
    )
    for variant, (own_seconds, own_size) in found["variants"].items():
        outcome.contenders[variant] = {"seconds": own_seconds, "peak_bytes": own_size}
    for variant, (own_seconds, own_size) in (
        other for other in others if re.search(meant, other[0])
    ):
        cost = max(own_seconds / seconds, own_size / size)
        outcome.targets.append(Target(f"{variant}, time or scratch", cost, "at least", 1.05))
    return outcome


def heads(bench: Bench, name: str, hidden: list[int]) -> Outcome:
    graph = bench.graph(name)
    found = bench.run("heads:epochs", graph=graph.path, hidden=hidden, budget=bench.budget)
    outcome = Outcome(f"A GCN epoch of each task, hidden widths {hidden}", graph.label, {})
    for task, (plain, own) in found["tasks"].items():
        outcome.contenders[task] = {"seconds": own, "multiclass_seconds": plain}
        limit = 2 if task == "link" else 1.3
        outcome.targets.append(Target(f"{task} over multiclass", own / plain, "at most", limit))
    return outcome


def inference(bench: Bench) -> Outcome:
    graph = bench.graph("cora")
    times = bench.run(
        "ours:inference",
        graph=graph.path,
        architectures=ARCHITECTURES,
        hidden=[64],
        budget=bench.budget,
    )
    floor = floors.inference(graph.size, "gcn", [64]).seconds(bench.machine)
    outcome = Outcome("Inference (the floor is GCN's)", graph.label, {}, [], floor)
    for architecture in ARCHITECTURES:
        name, (plain, hardened) = architecture.upper(), times[architecture]
        outcome.contenders[name] = {"seconds": plain}
        outcome.contenders[f"{name} with FILLER"] = {"seconds": hardened}
        limit = 1.1 if architecture == "sage" else 1.5
        outcome.targets.append(
            Target(f"{name}, with over without", hardened / plain, "at most", limit)
        )
    return outcome


def _common(bench: Bench, graph: str) -> dict[str, Any]:
    return {"graph": graph, "reference": bench.file("reference.npz"), "budget": bench.budget}


def _at_fastest(
    bench: Bench, case: str, name: str, target: str, **arguments: Any
) -> dict[str, dict[str, Any]]:
    """The peer's result by its name, or nothing. The search has a process of its own."""
    peer, choice = name.split()[0], {"setting": FASTEST_ON_CPU[case, name]}
    if bench.search or bench.machine.platform != "cpu":
        brief = {**arguments, "budget": bench.budget / 4}
        if not (search := bench.run_peer(peer, target, setting=None, **brief)):
            return {}
        choice = {"setting": search["setting"], "tried": search["tried"]}
    found = bench.run_peer(peer, target, setting=choice["setting"], **arguments)
    return {name: found | choice} if found else {}


def _speedup(found: dict[str, Any], peers: tuple[str, ...], times: float) -> list[Target]:
    seconds = {peer: found[peer]["seconds"] for peer in peers if peer in found}
    if not seconds:
        return []
    best = min(seconds, key=seconds.__getitem__)
    ratio = seconds[best] / found["ours"]["seconds"]
    return [Target(f"times faster than {best}", ratio, "at least", times)]


def agreement(found: dict[str, Any], limit: float = 1e-4) -> list[Target]:
    differences = [result["difference"] for result in found.values() if "difference" in result]
    if not differences:
        return []
    largest = float(np.max(differences))  # unlike `max`, it keeps a NaN
    return [Target("relative difference of outputs", largest, "at most", limit, is_check=True)]
