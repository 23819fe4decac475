"""`python -m benchmarks.pytorch`: PyG models on Cora's new nodes, and what hardening costs them."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
import torch_geometric.nn as gnn
from torch_geometric.data import Data

import jax_filler as jf
from benchmarks.pages import update_docs
from benchmarks.pyg_zoo import ZOO, train
from benchmarks.speed.timing import median_seconds
from jax_filler import pytorch
from jax_filler.console import run_command
from jax_filler.pyg_modules import call_by_signature as call

MODELS = (
    *("GCNConv", "GATv2Conv", "TransformerConv", "max aggregation"),
    *("OGB's SAGE", "APPNP", "shared layer", "jumping knowledge"),
)


def as_data(dataset: jf.datasets.Dataset, split: jf.Split) -> Data:
    graph = dataset.graph
    return Data(
        x=torch.tensor(np.asarray(graph.nodes)),
        edge_index=torch.tensor(np.stack([graph.senders, graph.receivers])).long(),
        y=torch.tensor(dataset.labels).long(),
        train_mask=torch.tensor(split.train),
        val_mask=torch.tensor(split.validation),
    )


def new_nodes(name: str, cora: jf.datasets.Dataset, seed: int) -> list[float]:
    """Before and after, with all their edges and then with none."""
    split = jf.datasets.per_class_split(cora.labels, seed, validation=500, test=1000)
    new = torch.tensor(
        jf.stage("new-nodes", cora.graph, split.test, key=jax.random.key(seed)).scored
    )
    whole = as_data(cora, split)
    seen, cut = whole.subgraph(~new), whole.edge_subgraph(~new[whole.edge_index].any(dim=0))
    torch.manual_seed(seed)
    module = train(ZOO[name](whole.num_features, cora.num_classes), seen, call, 100)
    hardened, _ = pytorch.harden(module, seen)
    jax.clear_caches()
    return [
        100 * (call(own, data).argmax(1) == whole.y)[new].float().mean().item()
        for data in (whole, cut)
        for own in (module, hardened)
    ]


def accuracy_table(seeds: int) -> Iterator[str]:
    cora = jf.datasets.largest_component(jf.datasets.load("cora"))
    yield "| Model | All edges | Hardened | No edges | Hardened |\n|---|---|---|---|---|"
    for name in MODELS:
        means = np.mean([new_nodes(name, cora, seed) for seed in range(seeds)], axis=0)
        yield f"| {name} | {' | '.join(f'{own:.1f}' for own in means)} |"


def timings(name: str, width: int, layers: int, limit: float) -> Iterator[str]:
    """With both corrections, which is the most that `harden` adds."""
    dataset = jf.datasets.load(name)
    data = as_data(dataset, dataset.split)
    some = data.subgraph(torch.arange(min(data.num_nodes, 5000)))  # any fit costs the same to apply
    for kind in (gnn.GCN, gnn.GraphSAGE):
        module = kind(data.num_features, width, layers, dataset.num_classes).eval()
        filled, _ = pytorch.fit_filler(module, some, local=True)
        state: Any = pytorch.fit_backfill(module, some)[0].state_dict()
        both = pytorch.restore(module, filled.state_dict() | state)
        with torch.no_grad():
            plain, own = median_seconds(*(partial(call, m, data) for m in (module, both)), budget=3)
        verdict = "met" if own <= limit * plain else "MISSED"
        yield (
            f"{name} {kind.__name__}: {1e3 * plain:.1f} ms, hardened {1e3 * own:.1f} ms, "
            f"{own / plain:.2f} times (at most {limit:g}: {verdict})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("what", choices=("accuracy", "speed"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--update-docs", action="store_true", help="also write the table into docs/"
    )
    arguments = parser.parse_args()
    if arguments.what == "speed":
        print(*timings("cora", 64, 2, 1.5), *timings("arxiv", 256, 3, 2), sep="\n")
        return
    print(table := "\n".join(accuracy_table(arguments.seeds)))
    if arguments.update_docs:
        update_docs({"pytorch": table})


if __name__ == "__main__":
    sys.exit(run_command(main))
