"""The Aggregation Buffer on a frozen two-layer GCN from PyG's layers, in two versions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.peers import settings
from benchmarks.speed.peers.network import by_layer
from benchmarks.speed.peers.pyg_models import call_with, make_layer
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import (
    DEVICE,
    Arrays,
    Data,
    Product,
    csr,
    difference,
    linear,
    parameter,
    timed,
)

_EDGE_RATE, _BALANCE = 0.5, 0.5

# The normalised adjacency, and the buffer's scale `[nodes, 1]`.
View = tuple[Product, Tensor]


class Plain(nn.Module):
    """As the method is written: dense features, and each buffer a linear map of joined inputs."""

    def __init__(self, data: Data, arrays: Arrays, dropout: float, setting: Setting) -> None:
        super().__init__()
        self.x, self.dropout = data.x, dropout
        self.frozen = nn.ModuleList(make_layer("gcn", weights) for weights in by_layer(arrays))
        self.frozen.requires_grad_(False)
        self.hidden = _hidden
        if settings.COMPILED_ACTIVATIONS in setting:
            self.hidden = torch.compile(_hidden, dynamic=False)
        self.make_buffers(*by_layer(arrays, "corrections"), setting)

    def make_buffers(self, first: Arrays, second: Arrays, setting: Setting) -> None:
        self.first = linear(first["kernel_0"], first["bias"])
        self.second = linear(np.vstack([second["kernel_0"], second["kernel_1"]]), second["bias"])

    def forward(self, *views: View) -> list[Tensor]:
        logits = []
        for adjacency, scale in views:
            z = call_with(self.frozen[0], self.x, adjacency)
            h, dropped = self.hidden(z, scale, self.first(self.x), self.dropout, self.training)
            term = self.second(torch.cat([self.x, h], dim=1))
            logits.append(call_with(self.frozen[1], dropped, adjacency) + scale * term)
        return logits


class Cached(Plain):
    """Sparse features, whose products the passes share, and the frozen products computed once."""

    def make_buffers(self, first: Arrays, second: Arrays, setting: Setting) -> None:
        features = Product.of_dense(self.x, setting)
        self.first, self.second = (
            linear(layer["kernel_0"], layer["bias"], features) for layer in (first, second)
        )
        self.second_kernel = parameter(second["kernel_1"])
        self.mapped = self.frozen[0].lin(self.x)
        self.intact: tuple[Product, Tensor] | None = None

    def forward(self, *views: View) -> list[Tensor]:
        """The first view is always the intact graph."""
        first, second, logits = self.first(self.x), self.second(self.x), []
        self.intact = self.intact or (views[0][0], self._aggregate(views[0][0]))
        for adjacency, scale in views:
            z = self.intact[1] if adjacency is self.intact[0] else self._aggregate(adjacency)
            h, dropped = self.hidden(z, scale, first, self.dropout, self.training)
            term = second + h @ self.second_kernel
            logits.append(call_with(self.frozen[1], dropped, adjacency) + scale * term)
        return logits

    def _aggregate(self, adjacency: Product) -> Tensor:
        return adjacency(self.mapped).add_(self.frozen[0].bias)


def _hidden(
    z: Tensor, scale: Tensor, term: Tensor, dropout: float, training: bool
) -> tuple[Tensor, Tensor]:
    h = torch.addcmul(z, scale, term).relu()
    return h, functional.dropout(h, dropout, training)


def _views_of(data: Data, setting: Setting) -> Callable[[float], View]:
    """A function that drops undirected edges at a rate."""
    edges, nodes = data.looped(), len(data.x)
    pairs, pair_of = (edges.min(0).values * nodes + edges.max(0).values).unique(return_inverse=True)
    is_loop = edges[0] == edges[1]

    def view(rate: float) -> View:
        senders, receivers = edges[
            :, (torch.rand(len(pairs), device=DEVICE) >= rate)[pair_of] | is_loop
        ]
        count = torch.bincount(receivers, minlength=nodes).float()
        values = (count[senders] * count[receivers]).rsqrt()
        matrix = csr(receivers, senders, values, (nodes, nodes))
        return Product(matrix, matrix, setting), 1 / count[:, None]

    return view


def _divergence(target: Tensor, logits: Tensor) -> Tensor:
    target, logits = target.log_softmax(dim=1), logits.log_softmax(dim=1)
    return functional.kl_div(logits, target, reduction="batchmean", log_target=True)


def epoch(
    cached: bool, graph: str, dropout: float, reference: str, budget: float, setting: Setting | None
) -> dict[str, Any]:
    """Without a `setting`, finds the fastest."""
    data, arrays = Data.read(graph), dict(np.load(reference))

    def measure(setting: Setting) -> dict[str, Any]:
        model = (Cached if cached else Plain)(data, arrays, dropout, setting).eval()
        view = _views_of(data, setting)
        intact = view(0.0)
        with torch.no_grad():
            error = difference(model(intact)[0], arrays["output"])
            h = call_with(model.frozen[0], data.x, intact[0]).relu()
            target = call_with(model.frozen[1], h, intact[0])[data.train]
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(trained, lr=0.01, fused=True)

        def run_epoch() -> float:
            model.train()
            optimizer.zero_grad()
            logits, thinned = model(intact, view(_EDGE_RATE))
            bias, robustness = _divergence(target, logits[data.train]), _divergence(logits, thinned)
            (bias + _BALANCE * robustness).backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                logits = model(intact)[0][data.validation]
                return functional.cross_entropy(logits, data.labels[data.validation]).item()

        return {"difference": error, "seconds": timed(run_epoch, budget)}

    if setting is not None:
        return measure(setting)
    options = settings.REDUCING_KERNEL, settings.COMPILED_ACTIVATIONS
    return settings.search(options, measure)
