"""SAGE as a PyTorch user would write it for speed, without a library of graph layers."""

from collections.abc import Sequence

from torch import Tensor, nn

from benchmarks.speed.peers import settings
from benchmarks.speed.peers.network import Network, feature_readers
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import Arrays, Data, Product, linear


class _Sage(nn.Module):
    """Multiplies by the kernel before it takes the mean, which then has fewer columns."""

    def __init__(self, weights: Arrays, features: Product | None) -> None:
        super().__init__()
        self.neighbours = linear(weights["kernel"], features=features)
        self.own = linear(weights["self_kernel"], weights["bias"], features)

    def forward(self, mean: Product, h: Tensor) -> Tensor:
        return mean(self.neighbours(h)) + self.own(h)


def options(architecture: str, is_sparse: bool) -> list[str]:
    sparse = [settings.SPARSE_FEATURES] * is_sparse
    return [*sparse, settings.REDUCING_KERNEL, settings.COMPILED_ACTIVATIONS]


def build(architecture: str, data: Data, weights: Sequence[Arrays], setting: Setting) -> Network:
    senders, receivers = data.edges
    mean = Product.of(receivers, senders, 1 / data.degree[receivers], (len(data.x),) * 2, setting)
    layers = list(map(_Sage, weights, feature_readers(data, setting, len(weights))))
    return Network(layers, lambda layer, h: layer(mean, h), setting)
