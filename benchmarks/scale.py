"""Time and peak memory on a generated graph of Reddit's size, and on a share of it.

    python benchmarks/scale.py [SHARE ...]

A share scales nodes and edges alike, so the mean degree stays Reddit's. The model is the FILLER
paper's for large graphs: three layers of width 256. Labels are random: this measures no accuracy.
"""

import argparse
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import NamedTuple

import jax
import jraph
import numpy as np
import psutil

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.evaluation import evaluate

NODES, EDGES, FEATURES, CLASSES = 232_965, 114_615_892, 602, 41
MOST_BYTES, MOST_GROWTH = 16e9, 1.5


class Cost(NamedTuple):
    seconds: float  # without compiling
    compiling: float
    peak_bytes: int


class Meter:
    """The cost of each stage. A thread watches the process's resident memory."""

    def __init__(self) -> None:
        self.costs: dict[str, Cost] = {}
        self._process, self._peak, self._compiling = psutil.Process(), 0, 0.0
        jax.monitoring.register_event_duration_secs_listener(self._note)
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        time.sleep(1)  # XLA frees the last stage's scratch only after its result is ready
        self._peak, self._compiling, start = self._process.memory_info().rss, 0.0, time.monotonic()
        yield
        seconds = time.monotonic() - start - self._compiling
        self.costs[name] = cost = Cost(seconds, self._compiling, self._peak)
        print(f"  {name}: {seconds:.1f} s, {cost.peak_bytes / 1e9:.2f} GB", flush=True)

    def _note(self, event: str, seconds: float, **_: object) -> None:
        # Tracing is left in the stage's time: traces nest, so their durations do not add up.
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            self._compiling += seconds

    def _watch(self) -> None:
        while True:
            self._peak = max(self._peak, self._process.memory_info().rss)
            time.sleep(0.01)


def generate(num_nodes: int, num_edges: int) -> jraph.GraphsTuple:
    """Undirected, with log-normal degrees and no communities: the worst case for a cache."""
    rng = np.random.default_rng(0)
    weights = rng.lognormal(sigma=1.1, size=num_nodes).clip(max=80)
    counts = rng.multinomial(num_edges // 2, weights / weights.sum())
    first = np.repeat(np.arange(num_nodes, dtype=np.int32), counts)
    second = first[rng.integers(len(first), size=len(first), dtype=np.int32)]
    return jraph.GraphsTuple(
        nodes=rng.standard_normal((num_nodes, FEATURES), np.float32),
        edges=None,
        senders=np.concatenate([first, second]),
        receivers=np.concatenate([second, first]),
        globals=None,
        n_node=np.array([num_nodes]),
        n_edge=np.array([2 * len(first)]),
    )


def measure(share: float, options: argparse.Namespace) -> tuple[int, int, dict[str, Cost]]:
    """Nodes, edges, and the cost of each stage."""
    plain = generate(round(share * NODES), round(share * EDGES))
    nodes, edges = len(plain.nodes), len(plain.senders)
    print(f"{nodes:,} nodes, {edges:,} edges", flush=True)
    model = jf.models.ARCHITECTURES[options.model](hidden=(256, 256), num_classes=CLASSES)
    batching, key, meter = jf.NeighborSampling(), jax.random.key(0), Meter()
    labels = np.random.default_rng(1).integers(CLASSES, size=nodes)
    # An epoch is as many steps as the training nodes fill batches.
    train = np.arange(nodes) < min(round(share * options.steps) or 1, nodes // 2048) * 1024
    split = jf.Split(train, ~train, ~train)

    with meter.stage("Preparing the graph"):
        graph = jax.block_until_ready(jf.prepare(plain))
        blocked = jf.in_blocks(model, graph)
    with meter.stage("Sampled steps, then validation on all edges"):
        params, _ = jf.train(model, graph, labels, split, key=key, batching=batching, max_epochs=1)
    with meter.stage("FILLER fit"):
        fitted, _ = jf.fit_filler(blocked, params, graph, iterations=options.iterations)
        jax.block_until_ready(fitted)
    with meter.stage("Removal evaluation at five levels"):
        evaluate(
            lambda g: predict(blocked, fitted, g), graph, labels, split, key=key, prepared=True
        )
    return nodes, edges, meter.costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shares", nargs="*", type=float, default=[0.1, 1.0])
    parser.add_argument("--model", choices=["sage", "gcn", "sgc", "gat"], default="sage")
    parser.add_argument("--steps", type=int, default=20, help="sampled steps at the full size")
    parser.add_argument("--iterations", type=int, default=2, help="of the fit; the paper has 5")
    options = parser.parse_args()
    totals = []
    for share in options.shares:
        # A fresh process for each size, so that none inherits another's memory or compilations.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            nodes, edges, costs = pool.submit(measure, share, options).result()
        seconds, compiling, peaks = zip(*costs.values(), strict=True)
        costs["All"] = total = Cost(sum(seconds), sum(compiling), max(peaks))
        totals.append((edges, total))
        print(
            f"\n| {nodes:,} nodes | Seconds | ns per edge | Compiling, s | Peak, GB | B per edge |"
        )
        print("|---|---|---|---|---|---|")
        for name, cost in costs.items():
            print(
                f"| {name} | {cost.seconds:.1f} | {cost.seconds / edges * 1e9:.0f} "
                f"| {cost.compiling:.1f} | {cost.peak_bytes / 1e9:.2f} "
                f"| {cost.peak_bytes / edges:.0f} |"
            )
        print(flush=True)

    (few, small), (many, large) = min(totals), max(totals)
    for name, value, most in (
        ("Peak memory, GB", large.peak_bytes / 1e9, MOST_BYTES / 1e9),
        ("Growth of time per edge", large.seconds / small.seconds * few / many, MOST_GROWTH),
        (
            "Growth of memory per edge",
            large.peak_bytes / small.peak_bytes * few / many,
            MOST_GROWTH,
        ),
    ):
        print(f"{name}: {value:.2f} (target {most:g}: {'met' if value <= most else 'MISSED'})")


if __name__ == "__main__":
    main()
