"""`python -m benchmarks.attacked`: a GCN that was trained on the clean Cora, under Nettack.

The attacked graphs are Pro-GNN's (Jin et al., 2020). `harden` sees only the clean one.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

import jax_filler as jf
from benchmarks.pages import update_docs
from jax_filler.cli.console import run_command
from jax_filler.core import predict
from jax_filler.datasets.dataset import single_graph

SEEDS = range(5)
# Each column's edges, and the mask of the nodes that it scores.
COLUMNS = {
    "Clean": ("edge_index", "test_mask"),
    "Metattack, 25%": ("meta_25", "test_mask"),
    "Nettack's targets: 0 changes": ("edge_index", "nettack_mask"),
    "2": ("nettack_2", "nettack_mask"),
    "5": ("nettack_5", "nettack_mask"),
}


def scores(path: Path) -> dict[str, np.ndarray]:
    """For the base and the hardened model, `[seeds, columns]` in percent."""
    data, arrays = jf.datasets.load(path), np.load(path)
    graphs = []
    for edges, _ in COLUMNS.values():
        ends = np.unique(np.c_[arrays[edges], arrays[edges][::-1]], axis=1)
        graphs.append(jf.prepare(single_graph(data.graph.nodes, *ends)))
    model = jf.models.GCN(hidden=(64,), num_classes=data.num_classes)
    found: dict[str, list[list[float]]] = {"Base": [], '`harden(expect="noise")`': []}
    for key in map(jax.random.key, SEEDS):
        problem = graphs[0], data.labels, data.split
        base, _ = jf.train(model, *problem, key=key, max_epochs=200)
        hardened, _ = jf.harden(model, base, *problem, expect="noise", key=key)
        for rows, params in zip(found.values(), (base, hardened), strict=True):
            right = (np.argmax(predict(model, params, graph), 1) == data.labels for graph in graphs)
            masks = (arrays[mask] for _, mask in COLUMNS.values())
            rows.append([100 * hits[mask].mean() for hits, mask in zip(right, masks, strict=True)])
    return {name: np.array(rows) for name, rows in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attacked", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--update-docs", action="store_true", help="also write the table")
    arguments = parser.parse_args()
    lines = [f"| | {' | '.join(COLUMNS)} |", "|---" + "|--:" * len(COLUMNS) + "|"]
    for name, rows in scores(arguments.data_dir / "attacked" / "cora.npz").items():
        lines.append(f"| {name} | {' | '.join(f'{score:.1f}' for score in rows.mean(axis=0))} |")
    print(table := "\n".join(lines))
    if arguments.update_docs:
        update_docs({"attacked": table})


if __name__ == "__main__":
    sys.exit(run_command(main))
