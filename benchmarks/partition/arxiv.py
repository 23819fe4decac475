"""The measurements on arxiv's edges, with three layers of width 256."""

import functools
import statistics
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

import jax_filler as jf
from benchmarks.accelerators.targets import TARGETS, kernels_unchecked
from benchmarks.partition.programs import Program, all_gathers, axes, bytes_on_a_device, caught
from jax_filler.graph.partitioning import cut, cutting

Rows = list[list[str]]
MOST_MEMORY, MOST_TIME = 0.35, 1.5
_TIMED_EPOCHS, _REPEATS = 3, 3

load = functools.cache(lambda: jf.datasets.load("arxiv"))


def calls(graph: jf.Graph) -> dict[str, Callable[[], object]]:
    data, key = load(), jax.random.key(0)
    gcn, gat = (kind((256, 256), data.num_classes) for kind in (jf.models.GCN, jf.models.GAT))
    params, problem = gcn.init(key, graph), (graph, data.labels, data.split)
    return {
        "GCN epoch": lambda: jf.train(gcn, *problem, key=key),
        "FILLER fit, GCN": lambda: jf.fit_filler(gcn, params, graph),
        "GAT epoch": lambda: jf.train(gat, *problem, key=key),
        "Buffer epoch, GCN": lambda: jf.fit_buffer(gcn, params, *problem, key=key),
    }


def halos() -> Rows:
    """In a part's even share of the nodes or slots."""
    rows = [["Parts", "Cut by", "Rows", "Slots", "Mean halo", "Largest", "Padded", "Sent in all"]]
    graph = jf.prepare(load().graph)
    for count, name in ((2, "METIS"), (8, "METIS"), (64, "METIS"), (8, "ranges")):
        with mock.patch.object(cutting, "has_metis", return_value=name == "METIS"):
            layout = cut(graph, count)
        sizes, route = list(map(len, layout.halos)), layout.route
        sent = sum(table[0].size for table in route.hops) + 2 * len(layout.hubs)
        shares = layout.rows, layout.slots * graph.num_nodes / graph.index.nnz
        shares += np.mean(sizes), max(sizes), route.halo_rows, sent
        rows.append([str(count), name, *(f"{x * count / graph.num_nodes:.2f}" for x in shares)])
    return rows


def memory() -> Rows:
    rows = [["Program", "One device: GB", "Each of 8: GB", f"Ratio (target {MOST_MEMORY})"]]
    graphs = jf.prepare(load().graph), jf.partition(load().graph, jax.devices()[:8])
    one, eight = map(calls, graphs)
    for name in one:
        whole, part = (bytes_on_a_device(caught(c[name]).lower().compile()) for c in (one, eight))
        rows.append([name, f"{whole / 1e9:.2f}", f"{part / 1e9:.2f}", f"{part / whole:.2f}"])
    return rows


def compiled() -> Rows:
    """Nothing is run. The H100's columns need the extra `compilers`."""
    rows = [["Program", "8 H100s: GB each", "Kernel calls", "All-gathers", "Whole arrays"]]
    rows[0] += ["Lowered for a TPU: exchanges"]
    cards, devices = TARGETS["h100"].devices(8), jax.devices()[:8]
    for_gpu = jf.partition(load().graph, devices, backend="cuda")
    for_tpu = jf.partition(load().graph, devices, backend="bucketed", owners=for_gpu.owners())
    parts = for_gpu.parts
    whole = {parts.num_nodes, parts.index.nnz, *parts.whole_size}

    def on_cards(program: Program) -> list[str]:
        with kernels_unchecked():
            ready = program.on(cards).lower("cuda").compile()
        text = ready.as_text()
        counts = text.count("__gpu$xla.gpu.ptx"), all_gathers(text), len(axes(text) & whole)
        return [f"{bytes_on_a_device(ready) / 1e9:.2f}", *map(str, counts)]

    for (name, gpu), tpu in zip(calls(for_gpu).items(), calls(for_tpu).values(), strict=True):
        lowered = caught(tpu).lower("tpu").as_text()
        exchanges = str(lowered.count("stablehlo.all_to_all"))
        rows.append([name, *(on_cards(caught(gpu)) if cards else ["-"] * 4), exchanges])
    return rows


def epoch_time() -> Rows:
    """Each call of the loop also repeats what it hoists, which counts here."""
    graphs = jf.prepare(load().graph), jf.partition(load().graph, jax.devices()[:2])
    seconds: list[list[float]] = [[], []]
    programs = [caught(calls(graph)["GCN epoch"]) for graph in graphs]
    for repeat in range(1 + _REPEATS):
        for found, (jitted, given, named) in zip(seconds, programs, strict=True):
            began = time.perf_counter()
            # The first turn of the loop is epoch 0.
            jax.block_until_ready(jitted(*given[:-1], repeat and _TIMED_EPOCHS - 1, **named))
            found.append((time.perf_counter() - began) / _TIMED_EPOCHS)
    one, two = (statistics.median(found[1:]) for found in seconds)
    header = ["Program", "One device: s", "Two: s", f"Ratio (target {MOST_TIME})"]
    return [header, ["GCN epoch", f"{one:.2f}", f"{two:.2f}", f"{two / one:.2f}"]]
