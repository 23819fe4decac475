"""The least time that a case can take, from its arithmetic and its memory traffic.

Only matrix products count, each in its cheaper order, and each input is read once. Elementwise
work and cache misses are free, so no program reaches a floor.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.speed.inputs import Size


class Machine(NamedTuple):
    device: str
    platform: str
    sparse_product: str
    flops_per_second: float
    bytes_per_second: float


class Work(NamedTuple):
    flops: float
    bytes: float

    def seconds(self, machine: Machine) -> float:
        return max(self.flops / machine.flops_per_second, self.bytes / machine.bytes_per_second)


def product(size: Size, width: int) -> Work:
    return Work(2 * size.edges * width, 8 * size.edges + 8 * size.nodes * width)


def inference(size: Size, architecture: str, hidden: Sequence[int]) -> Work:
    layers = _layers(size, architecture, hidden)
    return Work(sum(dense + sparse for dense, sparse in layers), _input_bytes(size))


def epoch(size: Size, architecture: str, hidden: Sequence[int]) -> Work:
    """The step and the evaluation share the first layer, whose input needs no gradient."""
    (dense, sparse), *later = _layers(size, architecture, hidden)
    flops = 2 * dense + (2 * sparse if size.density < 1 else 0)
    return Work(flops + sum(4 * dense + 3 * sparse for dense, sparse in later), _input_bytes(size))


def buffer_epoch(size: Size, width: int) -> Work:
    """Three passes forward and two back, of which the frozen first product is no part."""
    features = 2 * 2 * _nonzeros(size) * (width + size.classes)
    hidden = 11 * 2 * size.nodes * width * size.classes
    sparse = 2 * (size.edges + size.nodes) * (width + 5 * size.classes)
    return Work(features + hidden + sparse, _input_bytes(size))


def filler_fit(size: Size, architecture: str, hidden: Sequence[int], iterations: int) -> Work:
    """A QR factorisation of the features, and a pass for each iteration."""
    short, long = sorted((size.nodes, size.features))
    passes = iterations * inference(size, architecture, hidden).flops
    return Work(2 * short**2 * (long - short / 3) + passes, _input_bytes(size))


def _layers(size: Size, architecture: str, hidden: Sequence[int]) -> list[tuple[float, float]]:
    """The dense and the sparse operations of each layer's forward pass."""
    if architecture == "sgc":
        hidden = [size.classes] * len(hidden)
    layers = []
    for position, (inputs, outputs) in enumerate(
        itertools.pairwise((size.features, *hidden, size.classes))
    ):
        entries = size.nodes * inputs if position else _nonzeros(size)
        dense = {
            "sage": 2 * entries * outputs,
            "gin": 2 * outputs * (entries + size.nodes * outputs),
            "sgc": 0 if position else entries * outputs,
        }.get(architecture, entries * outputs)
        layers.append((2 * dense, 2 * (size.edges + size.nodes) * min(inputs, outputs)))
    return layers


def _nonzeros(size: Size) -> float:
    return size.nodes * size.features * size.density


def _input_bytes(size: Size) -> float:
    return 4 * (_nonzeros(size) + size.edges)
