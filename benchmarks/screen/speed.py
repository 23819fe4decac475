"""What the screen adds to inference on the arxiv graph, in time and in memory."""

import time
from pathlib import Path

import jax
import numpy as np

import jax_filler as jf
from benchmarks.speed.timing import median_seconds
from jax_filler.core import as_arrays


def table(data_dir: Path, budget: float) -> str:
    data = jf.datasets.load("arxiv", data_dir=data_dir)
    graph, model = jf.prepare(data.graph), jf.models.SAGE((256, 256), data.num_classes)
    base, began = model.init(jax.random.key(0), graph), time.perf_counter()
    alone, _ = jf.fit_screen(model, base, graph, backfill=0)
    fit_seconds = time.perf_counter() - began
    both, _ = jf.fit_backfill(model, alone, graph, strength=1, task="multiclass")
    rows = {"The model": base, "With the screen": alone, "With the screen and `backfill`": both}
    given = [as_arrays(params) for params in rows.values()]
    programs = [jax.jit(model.apply).lower(params, graph).compile() for params in given]
    calls = (
        lambda program=program, params=params: program(params, graph).block_until_ready()
        for program, params in zip(programs, given, strict=True)
    )
    seconds = median_seconds(*calls, budget=budget)
    lines = ["| | Seconds | Over the model | Scratch in MB |", "|---|--:|--:|--:|"]
    for name, program, taken in zip(rows, programs, seconds, strict=True):
        scratch = program.memory_analysis().temp_size_in_bytes / 1e6
        lines.append(f"| {name} | {taken:.2f} | {taken / seconds[0]:.2f} | {scratch:,.0f} |")
    by_edge = 4 * np.count_nonzero(graph.links) * graph.nodes.shape[1] / 1e6
    return "\n".join(lines) + (
        f"\n\nAn array of edges by features would take {by_edge:,.0f} MB. Fitting the screen takes "
        f"{fit_seconds:.1f} s.{' The features are stand-ins.' * data.stand_in}"
    )
