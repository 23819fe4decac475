"""CPU time and peak memory of `from_tables`, beside pandas reading and factorising the same files.

    python -m benchmarks.load_tables [--format csv] [NODES ...]

A graph has ten random edges per node, text ids in random order, and 50 mixed columns. From Parquet,
loading should take at most 3 times pandas' time and 3 times the result's memory.
"""

import argparse
import importlib
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

EDGES_PER_NODE = 10


def write_graph(nodes: Path, edges: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    ids = "n" + pd.Series(rng.permutation(count)).astype("string[pyarrow]")

    def words(kinds: int) -> pd.Series:
        names = pd.Series([f"kind {kind}" for kind in range(kinds)], dtype="string[pyarrow]")
        return names.take(rng.integers(kinds, size=count)).reset_index(drop=True)

    makers = {
        "amount": (25, lambda: rng.lognormal(5, 2, count)),
        "gappy": (5, lambda: np.where(rng.random(count) < 0.1, np.nan, rng.normal(size=count))),
        "count": (5, lambda: rng.poisson(20, count)),
        "flag": (5, lambda: rng.random(count) < 0.3),
        "date": (3, lambda: pd.to_datetime(rng.integers(15_000, 20_000, count), unit="D")),
        "category": (6, lambda: words(6)),
        "note": (1, lambda: "about " + ids),
    }
    columns = {f"{name}{k}": make() for name, (many, make) in makers.items() for k in range(many)}
    ends = {
        end: ids.array.take(rng.integers(count, size=EDGES_PER_NODE * count))
        for end in ("source", "target")
    }
    for path, table in ((nodes, {"id": ids, "label": words(10), **columns}), (edges, ends)):
        getattr(pd.DataFrame(table), f"to_{path.suffix[1:]}")(path, index=False)


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def warm_up() -> None:
    """Imports cost the same at any size, so neither side pays for them."""
    importlib.import_module("jax_filler.datasets.tables.graph")


def ours(nodes: Path, edges: Path) -> tuple[float, float, float]:
    """CPU seconds, the megabytes that loading adds at its peak, and those of its result."""
    from jax_filler.datasets import from_tables

    warm_up()
    before, start = peak_megabytes(), time.process_time()
    data = from_tables(nodes, edges)
    seconds, peak = time.process_time() - start, peak_megabytes() - before
    arrays = data.graph.nodes, data.graph.senders, data.graph.receivers, data.labels, *data.split
    size = sum(array.nbytes for array in arrays) + sum(map(sys.getsizeof, data.node_ids))
    return seconds, peak, size / 1e6


def pandas_alone(nodes: Path, edges: Path) -> float:
    """CPU seconds to read both files and to number the texts of each column."""
    warm_up()
    start = time.process_time()
    for path in (nodes, edges):
        for _, cells in getattr(pd, f"read_{path.suffix[1:]}")(path).items():
            if pd.api.types.is_string_dtype(cells):
                pd.factorize(cells)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=("parquet", "csv"), default="parquet")
    options = parser.parse_args()
    print("| Nodes | Edges | Seconds | pandas alone | Peak memory, MB | Result, MB |")
    print("|--:|--:|--:|--:|--:|--:|")
    for count in options.nodes:
        # A fresh process for each step, so that one's peak does not hide the next one's.
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            paths = [Path(folder, f"{name}.{options.format}") for name in ("nodes", "edges")]
            pool.submit(write_graph, *paths, count).result()
            seconds, peak, size = pool.submit(ours, *paths).result()
            floor = pool.submit(pandas_alone, *paths).result()
        print(
            f"| {count:,} | {EDGES_PER_NODE * count:,} | {seconds:.1f} | {floor:.1f} "
            f"| {peak:,.0f} | {size:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
