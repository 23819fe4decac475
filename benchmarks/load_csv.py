"""Time and peak memory of loading a graph from nodes.csv and edges.csv, at two sizes.

    python benchmarks/load_csv.py [NODES ...]

Each graph has ten random edges per node, string ids in random order, and 16 features.
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

EDGES_PER_NODE = 10
FEATURES = 16


def digits(numbers: np.ndarray, width: int) -> np.ndarray:
    """Zero-padded ASCII, one row per number. Formatting in Python would outlast the benchmark."""
    return (numbers[:, None] // 10 ** np.arange(width)[::-1] % 10 + ord("0")).astype(np.uint8)


def lines(*pieces: np.ndarray | bytes) -> bytes:
    rows = next(len(piece) for piece in pieces if isinstance(piece, np.ndarray))
    columns = [
        np.tile(np.frombuffer(piece, np.uint8), (rows, 1)) if isinstance(piece, bytes) else piece
        for piece in (*pieces, b"\n")
    ]
    return np.hstack(columns).tobytes()


def write_graph(folder: Path, num_nodes: int) -> None:
    rng = np.random.default_rng(0)
    ids = digits(rng.permutation(num_nodes), 8)
    pieces = [b"n", ids, b",class", digits(rng.integers(10, size=num_nodes), 1)]
    for _ in range(FEATURES):
        pieces += [b",0.", digits(rng.integers(10**4, size=num_nodes), 4)]
    header = ",".join(["id", "label", *(f"f{column}" for column in range(FEATURES))])
    (folder / "nodes.csv").write_bytes(f"{header}\n".encode() + lines(*pieces))
    sources, targets = ids[rng.integers(num_nodes, size=(2, EDGES_PER_NODE * num_nodes))]
    (folder / "edges.csv").write_bytes(b"source,target\n" + lines(b"n", sources, b",n", targets))


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(folder: Path) -> tuple[float, float, float]:
    """Seconds, and peak megabytes before and after loading."""
    from jax_filler.datasets import load

    before, start = peak_megabytes(), time.perf_counter()
    load(folder)
    return time.perf_counter() - start, before, peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[100_000, 1_000_000])
    print("| Nodes | Edges | Files, MB | Seconds | Peak memory, MB | Of which loading, MB |")
    print("|---|---|---|---|---|---|")
    for num_nodes in parser.parse_args().nodes:
        # A fresh process for each step, so that one's peak does not hide the next one's.
        with (
            tempfile.TemporaryDirectory() as name,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            folder = Path(name)
            pool.submit(write_graph, folder, num_nodes).result()
            size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
            seconds, before, after = pool.submit(measure, folder).result()
        print(
            f"| {num_nodes:,} | {EDGES_PER_NODE * num_nodes:,} | {size:.0f} | {seconds:.1f} "
            f"| {after:.0f} | {after - before:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
