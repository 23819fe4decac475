"""Time and peak memory of `python -m jax_filler.extend`, from start to end, at two sizes.

    python -m benchmarks.extend [--nodes 1000000] [--task link]

Parquet files have 64 features, five edges for each node, and ten probabilities or 64 embeddings.
A million stored nodes should take under 4 GB, and at most 12 times the time of a tenth as many.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.special

FEATURES, CLASSES, EDGES_PER_NODE = 64, 10, 5
OUTPUTS = {"multiclass": "10 probabilities", "link": "64 embeddings"}
HEADER = "| Outputs | Stored nodes | New | Seconds | CPU seconds | Peak memory, GB |"


def write_tables(folder: Path, stored: int, task: str) -> None:
    """Features and neighbours both tell a node's class, so that the student is needed."""
    rng, count = np.random.default_rng(0), stored + stored // 10
    ids, classes = rng.permutation(count), np.arange(count) % CLASSES

    def near_class(width: int, spread: float) -> np.ndarray:
        centres = rng.standard_normal((CLASSES, width), np.float32)
        return centres[classes] + spread * rng.standard_normal((count, width), np.float32)

    outputs = near_class(FEATURES if task == "link" else CLASSES, 0.3)[:stored]
    outputs = outputs if task == "link" else scipy.special.softmax(3 * outputs, axis=1)
    for name, values in (("nodes", near_class(FEATURES, 3)), ("outputs", outputs)):
        table = pd.DataFrame(values).add_prefix(name[0]).assign(id=ids[: len(values)])
        table.to_parquet(folder / f"{name}.parquet")
    sources, targets = rng.integers(count, size=(2, EDGES_PER_NODE * count))
    alike = (targets - targets % CLASSES + classes[sources]) % count
    targets = np.where(rng.random(len(sources)) < 0.7, alike, targets)
    edges = pd.DataFrame({"source": ids[sources], "target": ids[targets]})
    edges.to_parquet(folder / "edges.parquet")


def measure(stored: int, task: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and gigabytes of a first run, which finds nothing compiled."""
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak starts at its parent's size, so this process must stay small.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(write_tables, Path(folder), stored, task).result()
        names = ("nodes", "edges", "outputs", "out")
        files = [f"--{name}={Path(folder, name)}.parquet" for name in names]
        command = [sys.executable, "-m", "jax_filler.extend", "--task", task, *files]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "compiled"))}
        start = time.perf_counter()
        child = subprocess.Popen(command, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, status
        if (
            status
            or len(pd.read_parquet(Path(folder, "out.parquet"), columns=["id"])) != stored // 10
        ):
            raise SystemExit("The command did not extend the table.")
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000_000, help="stored ones")
    parser.add_argument("--task", choices=OUTPUTS, nargs="+", default=list(OUTPUTS))
    options, lines = parser.parse_args(), [HEADER, "|---|--:|--:|--:|--:|--:|"]
    print(*lines, sep="\n")
    for task in options.task:
        for stored in (options.nodes // 10, options.nodes):
            seconds, cpu, peak = measure(stored, task)
            lines.append(
                f"| {OUTPUTS[task]} | {stored:,} | {stored // 10:,} | {seconds:.0f} | {cpu:.0f} "
                f"| {peak:.1f} |"
            )
            print(lines[-1], flush=True)


if __name__ == "__main__":
    main()
