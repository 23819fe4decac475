"""`python -m benchmarks.pytorch`: PyG models on new nodes, and what hardening costs them."""

import argparse
import copy
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import torch_geometric.nn as gnn
from sklearn.metrics import accuracy_score, roc_auc_score
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data, HeteroData

import jax_filler as jf
from benchmarks.pages import update_docs
from benchmarks.pyg_zoo import TYPED_WIDTH, TYPED_ZOO, ZOO, optimise, train
from benchmarks.speed.timing import median_seconds
from jax_filler import pytorch
from jax_filler.cli.console import run_command
from jax_filler.support.pyg_modules import call_by_signature as call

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
        100 * (call(model, data).argmax(1) == whole.y)[new].float().mean().item()
        for data in (whole, cut)
        for model in (module, hardened)
    ]


def accuracy_table(seeds: int) -> Iterator[str]:
    cora = jf.datasets.largest_component(jf.datasets.load("cora"))
    yield "| Model | All edges | Hardened | No edges | Hardened |\n|---|---|---|---|---|"
    for name in MODELS:
        yield _row([name], [new_nodes(name, cora, seed) for seed in range(seeds)])


def _row(titles: list[str], by_seed: list[list[float]]) -> str:
    return f"| {' | '.join([*titles, *(f'{mean:.1f}' for mean in np.mean(by_seed, axis=0))])} |"


class WithEmbeddings(torch.nn.Module):
    """Learns a row for each node of the types that have no features."""

    def __init__(self, model: torch.nn.Module, data: HeteroData) -> None:
        super().__init__()
        counts = {name: nodes.num_nodes for name, nodes in data.node_items() if "x" not in nodes}
        rows = {name: 0.1 * torch.randn(count, TYPED_WIDTH) for name, count in counts.items()}
        self.model, self.rows = model, torch.nn.ParameterDict(rows)

    def forward(self, x_dict: Any, edge_index_dict: Any) -> Any:
        return self.model({**x_dict, **self.rows}, edge_index_dict)


def read_typed(file: str) -> HeteroData:
    """From arrays named `TYPE.x`, `TYPE.num_nodes` and `SENDER.RELATION.RECEIVER`.

    HGB scrambles the labels of its test nodes, so none of its labels are read.
    """
    data = HeteroData()
    for key, values in np.load(Path(os.environ["JAX_FILLER_DATA"], file)).items():
        if len(parts := tuple(key.split("."))) == 3:
            data[parts].edge_index = torch.tensor(values).long()
        elif parts[1] == "num_nodes":
            data[parts[0]].num_nodes = int(values)
        elif parts[1] == "x":
            data[parts[0]].x = torch.tensor(values).float()
    return data


def commonest(data: HeteroData, kind: str, other: str, count: int) -> tuple[Tensor, Tensor]:
    """The nodes of the type `other` with most links, and whether each of `kind` has each."""
    edges = data[kind, other].edge_index
    top = edges[1].bincount().argsort(descending=True, stable=True)[:count]
    links = torch.zeros(data[kind].num_nodes, data[other].num_nodes, dtype=torch.bool)
    return top, links.index_put((edges[0], edges[1]), torch.tensor(True))[:, top].long()


def acm_subjects() -> HeteroData:
    """Which of five subjects a paper has. Its terms are its features, so need no nodes."""
    data = read_typed("hgb_acm.npz")
    _, flags = commonest(data, "paper", "subject", 5)
    data["paper"].y = flags.argmax(dim=1).where(flags.any(dim=1), -1)
    return data.node_type_subgraph(["paper", "author"])


def imdb_keywords() -> HeteroData:
    """Which of ten keywords a movie has. Their nodes go, and so do the features that name them."""
    data = read_typed("hgb_imdb.npz")
    movies, (top, flags) = data["movie"], commonest(data, "movie", "keyword", 10)
    correlations = torch.cat([flags, movies.x], dim=1).T.corrcoef()[:10, 10:].nan_to_num()
    movies.x = movies.x[:, correlations.amax(dim=0) < 0.5]
    # Among all movies, the number of keywords left would give away which had any of these.
    movies.y = flags.where(flags.any(dim=1, keepdim=True), -1)
    return data.subgraph({"keyword": ~torch.isin(torch.arange(data["keyword"].num_nodes), top)})


def typed_new_nodes(name: str, whole: HeteroData, seed: int) -> list[float]:
    """As `new_nodes`. Of the labelled nodes, 30% train, 20% validate and 20% are new."""
    torch.manual_seed(seed)
    ((kind, y),) = whole.y_dict.items()
    is_labelled = y.view(len(y), -1)[:, 0] >= 0
    place = torch.rand(len(y)).where(is_labelled, torch.nan)
    whole[kind].train_mask, whole[kind].val_mask = place < 0.3, (place >= 0.3) & (place < 0.5)
    new = place >= 0.8
    seen, cut = whole.subgraph({kind: ~new}), copy.copy(whole)
    for relation, edges in whole.edge_index_dict.items():
        touches = [new[edges[row]] for row in (0, 1) if relation[2 * row] == kind]
        cut[relation].edge_index = edges[:, ~torch.stack(touches).any(dim=0)]
    classes = y.shape[1] if y.ndim == 2 else int(y.max()) + 1
    module = WithEmbeddings(TYPED_ZOO[name](whole.metadata(), classes), whole)

    def loss() -> Tensor:
        logits, truth = (
            rows[seen[kind].train_mask] for rows in (call(module, seen)[kind], seen[kind].y)
        )
        if y.ndim == 1:
            return functional.cross_entropy(logits, truth)
        return functional.binary_cross_entropy_with_logits(logits, truth.float())

    def score(logits: Tensor) -> float:
        return (
            accuracy_score(y[new], logits.argmax(1))
            if y.ndim == 1
            else roc_auc_score(y[new], logits)
        )

    hardened, _ = pytorch.harden(
        optimise(module, loss, 50), seen, metric=None if y.ndim == 1 else "roc-auc"
    )
    jax.clear_caches()
    with torch.no_grad():
        return [
            100 * score(call(m, d)[kind][new]) for d in (whole, cut) for m in (module, hardened)
        ]


def types_table(seeds: int) -> Iterator[str]:
    yield "| Graph | Model | All edges | Hardened | No edges | Hardened |"
    yield "|---|---|--:|--:|--:|--:|"
    for title, whole in (("ACM, accuracy", acm_subjects()), ("IMDB, ROC-AUC", imdb_keywords())):
        for name in ("to_hetero SAGE", "HGT"):
            yield _row([title, name], [typed_new_nodes(name, whole, seed) for seed in range(seeds)])


def speed_table() -> Iterator[str]:
    """With the blend that `harden` adds by default."""
    yield "| Graph | Model | Original, ms | Hardened, ms | Ratio |\n|---|---|--:|--:|--:|"
    for name, width, layers in (("cora", 64, 2), ("arxiv", 256, 3)):
        dataset = jf.datasets.load(name)
        data = as_data(dataset, dataset.split)
        some = data.subgraph(torch.arange(min(data.num_nodes, 5000)))  # any fit costs the same
        for kind in (gnn.GCN, gnn.GraphSAGE):
            module = kind(data.num_features, width, layers, dataset.num_classes).eval()
            full, report = pytorch.harden(module, some, expect="removal", max_loss_points=100)
            assert "backfill" in report.chosen
            with torch.no_grad():
                runs = (partial(call, model, data) for model in (module, full))
                plain, repaired = median_seconds(*runs, budget=3 if name == "cora" else 15)
            cells = f"{1e3 * plain:.1f} | {1e3 * repaired:.1f} | {repaired / plain:.2f}"
            yield f"| {name} | {kind.__name__}, {layers} x {width} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("what", choices=("accuracy", "types", "speed"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--update-docs", action="store_true", help="also write the table to docs/")
    arguments, rows = parser.parse_args(), []
    table = {"accuracy": accuracy_table, "types": types_table}.get(arguments.what)
    for row in table(arguments.seeds) if table else speed_table():
        print(row, flush=True)
        rows.append(row)
    if arguments.update_docs:
        update_docs({f"pytorch-{arguments.what}": "\n".join(rows)})


if __name__ == "__main__":
    sys.exit(run_command(main))
