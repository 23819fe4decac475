"""Peak memory of one process with a large graph, and of two on loopback with a part each."""

import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax
import jraph
import numpy as np

import jax_filler as jf
from benchmarks.scale import Meter

MOST_MEMORY = 0.65
DEGREE, FEATURES, WIDTH, CLASSES = 50, 64, 128, 8
COMMUNITY = 5000


def generate(edges: int, outside: float) -> jraph.GraphsTuple:
    """Undirected, in communities whose nodes have scattered numbers. Some edges lead `outside`."""
    rng, nodes = np.random.default_rng(0), max(edges // DEGREE // COMMUNITY, 1) * COMMUNITY
    first, second = rng.integers(nodes, size=(2, edges // 2), dtype=np.int32)
    inside = first - first % COMMUNITY + second % COMMUNITY
    second = np.where(rng.random(len(first), np.float32) < outside, second, inside)
    first, second = rng.permutation(nodes).astype(np.int32)[np.stack([first, second])]
    ends = {"senders": np.r_[first, second], "receivers": np.r_[second, first]}
    counts = {"n_node": np.array([nodes]), "n_edge": np.array([2 * len(first)])}
    features = rng.standard_normal((nodes, FEATURES), np.float32)
    return jraph.GraphsTuple(nodes=features, edges=None, globals=None, **ends, **counts)


def work(meter: Meter, graph: jf.Graph) -> tuple[dict[str, int], float]:
    """The peak of each stage, and the last loss. Labels are random: this measures no accuracy."""
    model, key = jf.models.GCN((WIDTH, WIDTH), CLASSES), jax.random.key(0)
    labels = np.random.default_rng(1).integers(CLASSES, size=graph.num_nodes)
    split = jf.Split(*(np.arange(graph.num_nodes) % 3 == part for part in range(3)))
    with meter.stage("Two epochs"):
        params, history = jf.train(model, graph, labels, split, key=key, max_epochs=2)
    with meter.stage("FILLER fit, one iteration"):
        params, _ = jf.fit_filler(model, params, graph, iterations=1, measure=False)
    with meter.stage("Dropping half the edges, and predicting"):
        np.asarray(model.apply(params, jf.drop_edges(graph, 0.5, key=key)))
    return {name: cost.peak_bytes for name, cost in meter.costs.items()}, history["loss"][-1]


def alone(edges: int, outside: float) -> Any:
    meter = Meter()
    with meter.stage("Getting the graph"):
        graph = jax.block_until_ready(jf.prepare(generate(edges, outside)))
    return work(meter, graph)


def one_of_two(folder: str, port: int, process: int) -> Any:
    jax.config.update("jax_enable_compilation_cache", False)
    jf.join_hosts(f"127.0.0.1:{port}", 2, process)
    meter = Meter()
    with meter.stage("Getting the graph"):
        graph = jax.block_until_ready(jf.load_parts(folder, jax.devices()))
    found = work(meter, graph)
    jax.distributed.shutdown()
    return found


def cut_once(folder: str, edges: int, outside: float) -> int:
    meter = Meter()
    with meter.stage("Cutting"):
        jf.save_parts(folder, generate(edges, outside), 2)
    return meter.costs["Cutting"].peak_bytes


def peaks(edges: int, outside: float) -> list[list[str]]:
    def in_fresh_processes(function: Any, *calls: tuple[Any, ...]) -> list[Any]:
        with ProcessPoolExecutor(len(calls), get_context("spawn")) as pool:
            return [future.result() for future in [pool.submit(function, *call) for call in calls]]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        (cutting,) = in_fresh_processes(cut_once, (folder, edges, outside))
        halves = in_fresh_processes(one_of_two, (folder, port, 0), (folder, port, 1))
    ((whole, loss),) = in_fresh_processes(alone, (edges, outside))
    np.testing.assert_allclose([found for _, found in halves], loss, rtol=1e-4)
    half = {name: max(found[name] for found, _ in halves) for name in whole}
    whole["All"], half["All"] = max(whole.values()), max(half.values())
    rows = [["Stage", "One process: GB", "The larger of two: GB", f"Ratio (target {MOST_MEMORY})"]]
    for name, size in whole.items():
        rows.append(
            [name, f"{size / 1e9:.2f}", f"{half[name] / 1e9:.2f}", f"{half[name] / size:.2f}"]
        )
    return [*rows, ["`save_parts`, once before", f"{cutting / 1e9:.2f}", "", ""]]
