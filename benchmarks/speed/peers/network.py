"""A stack of a peer's layers, and its epoch."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.peers import settings
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import DEVICE, Arrays, Data, Product, difference, linear, timed

ATTENTION_DROPOUT = 0.3


class Network(nn.Module):
    """`convolve(layer, h)` calls one of the `layers` on the graph."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        convolve: Callable[[nn.Module, Tensor], Tensor],
        setting: Setting,
    ) -> None:
        super().__init__()
        self.layers, self.convolve = nn.ModuleList(layers).to(DEVICE), convolve
        self.between: Any = _between_layers
        if settings.COMPILED_MODEL in setting:
            self.compile(dynamic=False)
        elif settings.COMPILED_ACTIVATIONS in setting:
            self.between = torch.compile(_between_layers, dynamic=False)

    def forward(self, h: Tensor) -> Tensor:
        for position, layer in enumerate(self.layers):
            h = self.convolve(layer, self.between(h, self.training) if position else h)
        return h


def _between_layers(z: Tensor, training: bool) -> Tensor:
    return functional.dropout(z.relu(), 0.5, training)


def models_of(library: str) -> Any:
    """The module with the library's `options`, `build` and `on_graph`."""
    return importlib.import_module(f"benchmarks.speed.peers.{library.lower()}_models")


def by_layer(arrays: Arrays, root: str = "params") -> list[dict[str, np.ndarray]]:
    """Our weights, from their saved names."""
    prefixes = (f"{root}/layer_{position}/" for position in itertools.count())
    layers = (
        {name.rpartition("/")[2]: arrays[name] for name in arrays if name.startswith(prefix)}
        for prefix in prefixes
    )
    return list(itertools.takewhile(bool, layers))


def feature_readers(data: Data, setting: Setting, layers: int) -> list[Product | None]:
    """For each layer the sparse features, if it reads them."""
    first = Product.of_dense(data.x, setting) if settings.SPARSE_FEATURES in setting else None
    return [first, *[None] * (layers - 1)]


def gin_mlp(weights: Arrays) -> nn.Module:
    first, second = (linear(weights[f"kernel_{i}"], weights[f"bias_{i}"]) for i in range(2))
    return nn.Sequential(first, nn.ReLU(), second)


def epochs_of(network: nn.Module, data: Data) -> Callable[[], float]:
    """A function that takes a step, and returns the validation accuracy."""
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=1e-3, fused=True)
    train_labels, validation_labels = data.labels[data.train], data.labels[data.validation]

    def run_epoch() -> float:
        network.train()
        optimizer.zero_grad()
        functional.cross_entropy(network(data.x)[data.train], train_labels).backward()
        optimizer.step()
        network.eval()
        with torch.no_grad():
            predicted = network(data.x)[data.validation].argmax(dim=1)
            return (predicted == validation_labels).float().mean().item()

    return run_epoch


def epoch(
    library: str,
    graph: str,
    architecture: str,
    reference: str,
    budget: float,
    setting: Setting | None,
) -> dict[str, Any]:
    """Without a `setting`, finds the fastest."""
    peer = models_of(library)
    data, arrays = Data.read(graph), dict(np.load(reference))

    def measure(setting: Setting) -> dict[str, Any]:
        network = peer.build(architecture, data, by_layer(arrays), setting).eval()
        with torch.no_grad():
            error = difference(network(data.x), arrays["output"])
        return {"difference": error, "seconds": timed(epochs_of(network, data), budget)}

    if setting is not None:
        return measure(setting)
    options = peer.options(architecture, is_sparse=bool((data.x == 0).float().mean() > 0.5))
    return settings.search(options, measure)
