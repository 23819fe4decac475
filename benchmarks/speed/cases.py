"""The cases that time one piece of work again and again, and their targets."""

import re
from typing import Any, NamedTuple

import numpy as np

from benchmarks.speed import floors
from benchmarks.speed.bench import Bench
from benchmarks.speed.fastest import FASTEST_ON_CPU
from benchmarks.speed.peers.settings import COMPILED_ACTIVATIONS, REDUCING_KERNEL
from benchmarks.speed.report import LIBRARIES, Outcome, Target

ARCHITECTURES = ("gcn", "sage", "sgc", "gin", "gat")
_BUFFER_WIDTH, _BUFFER_DROPOUT = 512, 0.7


class Goal(NamedTuple):
    """How many times faster than the peer, on two CPU cores and on a GPU."""

    cpu: float
    gpu: float = 1

    def on(self, bench: Bench) -> float:
        return self.cpu if bench.on_cpu else self.gpu


def check_backends(bench: Bench) -> Outcome:
    return _checks("Back ends against float64", bench.run("checks:backends"))


def check_methods(bench: Bench) -> Outcome:
    return _checks("Methods against float64", bench.run("checks:methods"))


def _checks(title: str, found: dict[str, Any]) -> Outcome:
    targets = [
        Target(what, error, "at most", limit, is_check=True)
        for what, (error, limit) in found["errors"].items()
    ]
    return Outcome(title, "a generated graph", {}, targets)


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


def epoch(bench: Bench, name: str, architecture: str, hidden: list[int], goal: Goal) -> Outcome:
    graph, case = bench.graph(name), f"{name}-{architecture}"
    common = {"architecture": architecture, **_common(bench, graph.path)}
    found = {"ours": bench.run("ours:epoch", hidden=hidden, **common)}
    for library in LIBRARIES:
        found |= _at_fastest(bench, case, library, "network:epoch", library=library, **common)
    targets = _speedup(found, LIBRARIES, goal.on(bench)) + _memory(found, name)
    floor = floors.epoch(graph.size, architecture, hidden).seconds(bench.machine)
    title = f"{architecture.upper()} epoch, {_shape(hidden)}"
    return Outcome(title, graph.label, found, targets + agreement(found), floor)


def epoch_by_hand(bench: Bench, name: str) -> Outcome:
    graph, case = bench.graph(name), f"{name}-sage"
    common = {"architecture": "sage", **_common(bench, graph.path)}
    found = {"ours": bench.run("ours:epoch", hidden=[64], **common)}
    found |= _at_fastest(bench, case, "PyTorch", "network:epoch", library="PyTorch", **common)
    floor = floors.epoch(graph.size, "sage", [64]).seconds(bench.machine)
    targets = _speedup(found, ("PyTorch",), Goal(6).on(bench)) + agreement(found)
    return Outcome("SAGE epoch, 2 x 64", graph.label, found, targets, floor)


def buffer_epoch(bench: Bench) -> Outcome:
    graph = bench.graph("cora")
    common = {"dropout": _BUFFER_DROPOUT, **_common(bench, graph.path)}
    found = {"ours": bench.run("ours:buffer_epoch", width=_BUFFER_WIDTH, **common)}
    targets = []
    for name, cached, goal in (("PyG plain", False, Goal(15)), ("PyG cached", True, Goal(4))):
        found |= _at_fastest(bench, "buffer", name, "buffer:epoch", cached=cached, **common)
        targets += _speedup(found, (name,), goal.on(bench))
    floor = floors.buffer_epoch(graph.size, _BUFFER_WIDTH).seconds(bench.machine)
    title = f"Buffer epoch, GCN, {_shape([_BUFFER_WIDTH])}"
    return Outcome(title, graph.label, found, targets + agreement(found), floor)


def filler_fit(bench: Bench, name: str, hidden: list[int], goal: Goal) -> Outcome:
    graph = bench.graph(name)
    common = _common(bench, graph.path)
    found = {"ours": bench.run("ours:filler_fit", hidden=hidden, **common)}
    for library in LIBRARIES:
        # The fit has no activations to compile.
        fastest = peer_setting(bench, f"{name}-sage", library)
        setting = [option for option in fastest if option != COMPILED_ACTIVATIONS]
        if peer := bench.run_peer(
            library, "filler:fit", library=library, setting=setting, **common
        ):
            found[library] = {**peer, "setting": setting}
    floor = floors.filler_fit(graph.size, "sage", hidden, 5).seconds(bench.machine)
    targets = _speedup(found, LIBRARIES, goal.on(bench)) + _memory(found, name)
    # Two solvers in float32 differ by more than two products do, and more yet where both round.
    targets += agreement(found, 1e-2 if bench.on_cpu else 5e-2)
    return Outcome(f"FILLER fit, SAGE, {_shape(hidden)}", graph.label, found, targets, floor)


def fit_in_passes(bench: Bench) -> Outcome:
    graph = bench.graph("arxiv")
    found = bench.run(
        "solvers:in_forward_passes", graph=graph.path, hidden=[256, 256], budget=bench.budget
    )
    targets = [
        Target("forward passes", found["fit"] / found["forward"], "at most", 10),
        Target("nodes that agree with a float64 fit", found["agreement"], "at least", 0.995, True),
    ]
    times = {name: {"seconds": found[name]} for name in ("forward", "fit")}
    return Outcome("FILLER fit, GCN, 3 x 256", graph.label, times, targets)


def hardening(bench: Bench) -> Outcome:
    graph = bench.graph("arxiv")
    found = bench.run("hardening:fits", graph=graph.path, hidden=[256, 256], budget=bench.budget)
    passes = {name: found[name] / found["forward"] for name in ("backfill", "harden")}
    targets = [
        Target("`fit_backfill` in forward passes", passes["backfill"], "at most", 20),
        Target("`harden` in forward passes", passes["harden"], "at most", 25),
        Target("GB, with training", found["peak_bytes"] / 1e9, "at most", 4),
    ]
    times = {name: {"seconds": found[name]} for name in ("forward", *passes)}
    times["harden"] |= {"chosen": found["chosen"], "peak_bytes": found["peak_bytes"]}
    return Outcome("Hardening, GCN, 3 x 256", graph.label, times, targets)


def hardening_on_a_device(bench: Bench) -> Outcome:
    graph = bench.graph("arxiv")
    found = bench.run("hardening:off_the_device", graph=graph.path, hidden=[256, 256])
    targets = [
        Target("MB over the bus", found["bytes"] / 1e6, "at most", 10),
        Target("seconds of the host's work", found["seconds"], "at most", 0.3),
    ]
    return Outcome("`harden` by an accelerator's path, GCN, 3 x 256", graph.label, {}, targets)


def serving(bench: Bench) -> Outcome:
    graph = bench.graph("arxiv")
    work = {"graph": graph.path, "hidden": [256, 256], "count": 10_000, "budget": bench.budget}
    found = bench.run("hardening:requests", **work)
    share = found["forward"] / found["request"]
    targets = [
        Target("a new node of degree 5, times quicker than a pass", share, "at least", 30),
        Target("compilations for 10,000 requests", found["compilations"], "at most", 12),
    ]
    times = {name: {"seconds": found[name]} for name in ("forward", "request")}
    return Outcome("Serving, GCN, 3 x 256", graph.label, times, targets)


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
    title = f"A {'buffer' if buffer else 'GCN'} epoch with one CPU trick switched off"
    outcome = Outcome(title, graph.label, {})
    tuned_seconds, tuned_size = found["variants"]["all tricks"]
    for variant, (seconds, size) in found["variants"].items():
        outcome.contenders[variant] = {"seconds": seconds, "peak_bytes": size}
        if re.search(meant, variant):
            cost = max(seconds / tuned_seconds, size / tuned_size)
            outcome.targets.append(Target(f"{variant}, time or scratch", cost, "at least", 1.05))
    return outcome


def heads(bench: Bench, name: str, hidden: list[int]) -> Outcome:
    graph = bench.graph(name)
    found = bench.run("heads:epochs", graph=graph.path, hidden=hidden, budget=bench.budget)
    outcome = Outcome(f"A GCN epoch of each task, {_shape(hidden)}", graph.label, {})
    for task, (plain, seconds) in found["tasks"].items():
        outcome.contenders[task] = {"seconds": seconds, "multiclass_seconds": plain}
        limit = 2 if task == "link" else 1.3
        outcome.targets.append(Target(f"{task} over multiclass", seconds / plain, "at most", limit))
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


def peer_setting(bench: Bench, case: str, name: str) -> list[str]:
    """The fastest on a CPU, less what only a CPU has."""
    return [each for each in FASTEST_ON_CPU[case, name] if bench.on_cpu or each != REDUCING_KERNEL]


def _shape(hidden: list[int]) -> str:
    return f"{len(hidden) + 1} x {hidden[0]}"


def _memory(found: dict[str, Any], graph: str) -> list[Target]:
    """On a small graph, a process's memory is mostly its libraries'."""
    peers = [found[peer]["peak_bytes"] for peer in LIBRARIES if "peak_bytes" in found.get(peer, ())]
    if graph != "arxiv" or not peers:
        return []
    share = found["ours"]["peak_bytes"] / min(peers)
    return [Target("memory over the leaner peer's", share, "at most", 1)]


def _common(bench: Bench, graph: str) -> dict[str, Any]:
    return {"graph": graph, "reference": bench.file("reference.npz"), "budget": bench.budget}


def _at_fastest(
    bench: Bench, case: str, name: str, target: str, **arguments: Any
) -> dict[str, dict[str, Any]]:
    """The peer's result by its name, or nothing."""
    peer, choice = name.split()[0], {"setting": FASTEST_ON_CPU[case, name]}
    if bench.search or not bench.on_cpu:
        if not (
            choice := bench.run_peer(peer, target, setting=None, **arguments | {"budget": 0.5})
        ):
            return {}
        del choice["peak_bytes"]  # of all the settings, so the best gets a process of its own
        if bench.is_quick:
            return {name: choice}
    found = bench.run_peer(peer, target, setting=choice["setting"], **arguments)
    return {name: choice | found} if found else {}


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
