"""Models as PyG's users write them. Each takes the numbers of features and of classes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 16


class Plain(nn.Module):
    def __init__(self, conv: Callable[..., nn.Module], features: int, classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv(features, WIDTH), conv(WIDTH, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Any:
        x = functional.dropout(self.conv1(x, edge_index).relu_(), 0.5, self.training)
        return self.conv2(x, edge_index)


class OnData(Plain):
    def forward(self, data: Any) -> Tensor:  # type: ignore[override]
        return super().forward(data.x, data.edge_index).log_softmax(dim=1)


class Probabilities(Plain):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return super().forward(x, edge_index).softmax(dim=1)


class WithEdgeData(Plain):
    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:  # type: ignore[override]
        return self.conv2(self.conv1(x, edge_index, edge_attr).relu(), edge_index, edge_attr)


class Ogb(nn.Module):
    """Of the kind that OGB's leaderboards start from: BatchNorm, `adj_t` and a log-softmax."""

    def __init__(self, conv: Callable[..., nn.Module], features: int, classes: int) -> None:
        super().__init__()
        widths = [(features, WIDTH), (WIDTH, WIDTH), (WIDTH, classes)]
        self.convs = nn.ModuleList(conv(*pair) for pair in widths)
        self.bns = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(2))

    def forward(self, x: Tensor, adj_t: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.bns, strict=False):
            x = functional.dropout(norm(conv(x, adj_t)).relu(), 0.5, self.training)
        return self.convs[-1](x, adj_t).log_softmax(dim=-1)


class Headed(nn.Module):
    """An encoder, one layer that runs `repeats` times with a residual, and a linear head."""

    def __init__(
        self, conv: Callable[[], nn.Module], repeats: int, features: int, classes: int
    ) -> None:
        super().__init__()
        self.encoder, self.head = nn.Linear(features, WIDTH), nn.Linear(WIDTH, classes)
        self.conv, self.repeats = conv(), repeats

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = functional.dropout(self.encoder(x).relu(), 0.5, self.training)
        for _ in range(self.repeats):
            x = 0.1 * x + self.conv(x=x, edge_index=edge_index)
        return self.head(x)


def _sequential(features: int, classes: int) -> nn.Module:
    first, second = gnn.GCNConv(features, WIDTH), gnn.SAGEConv(WIDTH, classes)
    steps = [(first, "x, edge_index -> x"), nn.ReLU(inplace=True), (second, "x, edge_index -> x")]
    return gnn.Sequential("x, edge_index", steps)


def _own(kind: Any, **options: Any) -> Callable[[int, int], nn.Module]:
    return lambda features, classes: kind(features, WIDTH, 2, classes, dropout=0.5, **options)


def _gin(features: int, classes: int) -> nn.Module:
    return gnn.GINConv(
        nn.Sequential(nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, classes))
    )


ZOO: dict[str, Callable[[int, int], nn.Module]] = {
    "GCNConv": partial(Plain, gnn.GCNConv),
    "SAGEConv": partial(Plain, gnn.SAGEConv),
    "GINConv": partial(Plain, _gin),
    "GATv2Conv": partial(Plain, gnn.GATv2Conv),
    "TransformerConv": partial(Plain, gnn.TransformerConv),
    "max aggregation": partial(Plain, partial(gnn.SAGEConv, aggr="max")),
    "ChebConv": partial(Plain, partial(gnn.ChebConv, K=2)),
    "cached SGConv": partial(gnn.SGConv, K=2, cached=True),
    "forward(data)": partial(OnData, gnn.GCNConv),
    "softmax output": partial(Probabilities, gnn.GraphConv),
    "edge attributes": partial(WithEdgeData, partial(gnn.GATConv, edge_dim=2)),
    "OGB's GCN": partial(Ogb, partial(gnn.GCNConv, cached=True)),
    "OGB's SAGE": partial(Ogb, gnn.SAGEConv),
    "linear head": partial(Headed, partial(gnn.GCNConv, WIDTH, WIDTH), 1),
    "shared layer": partial(Headed, partial(gnn.SAGEConv, WIDTH, WIDTH), 2),
    "APPNP": partial(Headed, partial(gnn.APPNP, K=5, alpha=0.1), 1),
    "Sequential": _sequential,
    "models.GCN with BatchNorm": _own(gnn.GCN, norm="batch_norm"),
    "models.GAT with ELU": _own(gnn.GAT, heads=2, act="elu"),
    "jumping knowledge": _own(gnn.GraphSAGE, jk="cat"),
    "models.EdgeCNN": _own(gnn.EdgeCNN),
}


def train(module: nn.Module, data: Any, call: Callable[..., Tensor], epochs: int) -> nn.Module:
    optimiser = torch.optim.Adam(module.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimiser.zero_grad()
        outputs = call(module.train(), data)
        logits = outputs.log() if isinstance(module, Probabilities) else outputs
        functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
        optimiser.step()
    return module.eval()
