"""Models as PyG's users write them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch.nn import functional

WIDTH, TYPED_WIDTH = 16, 32


class Plain(nn.Module):
    def __init__(self, conv: Callable[..., nn.Module], features: int, classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv(features, WIDTH), conv(WIDTH, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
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


def _built_in(kind: Any, **options: Any) -> Callable[[int, int], nn.Module]:
    return lambda features, classes: kind(features, WIDTH, 2, classes, dropout=0.5, **options)


def _gin(features: int, classes: int) -> nn.Module:
    return gnn.GINConv(
        nn.Sequential(nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, classes))
    )


# Each takes the numbers of features and of classes.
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
    "models.GCN with BatchNorm": _built_in(gnn.GCN, norm="batch_norm"),
    "models.GAT with ELU": _built_in(gnn.GAT, heads=2, act="elu"),
    "jumping knowledge": _built_in(gnn.GraphSAGE, jk="cat"),
    "models.EdgeCNN": _built_in(gnn.EdgeCNN),
}


class Relational(nn.Module):
    """Input projections, two layers over all types of nodes, and a linear head for each type."""

    def __init__(self, conv: Callable[[Any], nn.Module], metadata: Any, classes: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleDict({name: gnn.Linear(-1, TYPED_WIDTH) for name in metadata[0]})
        self.convs = nn.ModuleList(conv(metadata) for _ in range(2))
        self.head = nn.Linear(TYPED_WIDTH, classes)

    def forward(self, x_dict: Any, edge_index_dict: Any) -> dict[str, Tensor]:
        for name, x in x_dict.items():  # as PyG's HGT example does, into the caller's dict
            x_dict[name] = functional.dropout(self.inputs[name](x).relu_(), 0.5, self.training)
        for conv in self.convs:
            found = conv(x_dict, edge_index_dict)
            x_dict = {name: h.relu() for name, h in found.items() if h is not None}
        return {name: self.head(h) for name, h in x_dict.items()}


def _by_relation(metadata: Any) -> nn.Module:
    return gnn.HeteroConv({key: gnn.SAGEConv(TYPED_WIDTH, TYPED_WIDTH) for key in metadata[1]})


class ProjectedSage(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.inputs = gnn.Linear(-1, TYPED_WIDTH)
        self.conv1 = gnn.SAGEConv(TYPED_WIDTH, TYPED_WIDTH)
        self.conv2, self.dropout = gnn.SAGEConv(TYPED_WIDTH, classes), nn.Dropout(0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.conv1(self.dropout(self.inputs(x).relu()), edge_index).relu()
        return self.conv2(x, edge_index)


def _to_hetero(metadata: Any, classes: int) -> nn.Module:
    return gnn.to_hetero(ProjectedSage(classes), metadata)


# Each takes a HeteroData's metadata, and the number of classes.
TYPED_ZOO: dict[str, Callable[[Any, int], nn.Module]] = {
    "to_hetero SAGE": _to_hetero,
    "HeteroConv": partial(Relational, _by_relation),
    "HGT": partial(Relational, partial(gnn.HGTConv, TYPED_WIDTH, TYPED_WIDTH, heads=2)),
    "HAN": partial(Relational, partial(gnn.HANConv, TYPED_WIDTH, TYPED_WIDTH, heads=2)),
}


class EncodeDecode(nn.Module):
    """A link model with two methods, and no `forward`."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = gnn.GCNConv(features, WIDTH), gnn.GCNConv(WIDTH, WIDTH)
        self.scorer = nn.Linear(WIDTH, 1)

    def encode(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)

    def decode(self, z: Tensor, edge_label_index: Tensor) -> Tensor:
        return self.scorer((z[edge_label_index[0]] - z[edge_label_index[1]]).abs()).view(-1)


class PairScorer(EncodeDecode):
    def forward(self, x: Tensor, edge_index: Tensor, edge_label_index: Tensor) -> Tensor:
        return self.decode(self.encode(x, edge_index), edge_label_index)


class Variational(Plain):
    def __init__(self, features: int) -> None:
        super().__init__(gnn.GCNConv, features, WIDTH)
        self.spread = gnn.GCNConv(WIDTH, WIDTH)

    def forward(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        h = self.conv1(x, edge_index).relu()
        return self.conv2(h, edge_index), self.spread(h, edge_index)


# Each takes the number of features.
LINK_ZOO: dict[str, Callable[[int], nn.Module]] = {
    "encode and decode": EncodeDecode,
    "forward of pairs": PairScorer,
    "GAE": lambda features: gnn.GAE(Plain(gnn.GCNConv, features, WIDTH)),
    "VGAE": lambda features: gnn.VGAE(Variational(features)),
}


class Recommender(nn.Module):
    """An `encoder` over all types, and a network that rates a pair of the two `ends`."""

    def __init__(self, metadata: Any, ends: tuple[str, str]) -> None:
        super().__init__()
        self.encoder, self.ends = _to_hetero(metadata, WIDTH), ends
        self.decoder = gnn.MLP([2 * WIDTH, WIDTH, 1], norm=None)

    def forward(self, x_dict: Any, edge_index_dict: Any, edge_label_index: Tensor) -> Tensor:
        z = self.encoder(x_dict, edge_index_dict)
        both = [z[self.ends[0]][edge_label_index[0]], z[self.ends[1]][edge_label_index[1]]]
        return self.decoder(torch.cat(both, dim=1)).view(-1)


def optimise(module: nn.Module, loss: Callable[[], Tensor], epochs: int) -> nn.Module:
    loss()  # gives lazy layers their weights
    optimiser = torch.optim.Adam(module.train().parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    return module.eval()


def train(module: nn.Module, data: Any, call: Callable[..., Tensor], epochs: int) -> nn.Module:
    def loss() -> Tensor:
        outputs = call(module, data)
        logits = outputs.log() if isinstance(module, Probabilities) else outputs
        return functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask])

    return optimise(module, loss, epochs)
