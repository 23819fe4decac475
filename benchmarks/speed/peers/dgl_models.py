"""The architectures from DGL's layers, with our weights."""

from collections.abc import Sequence
from typing import Any

import dgl
from dgl import nn as layers
from torch import Tensor, nn

from benchmarks.speed.peers import settings
from benchmarks.speed.peers.network import ATTENTION_DROPOUT, Network, feature_readers, gin_mlp
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import Arrays, Data, Product, linear, parameter


class _MappedFirst(nn.Module):
    """`GraphConv` after a linear map. With a weight of its own, it scales the features first."""

    def __init__(self, weights: Arrays, features: Product | None) -> None:
        super().__init__()
        self.linear = linear(weights["kernel"], features=features)
        self.convolution = layers.GraphConv(1, 1, weight=False, allow_zero_in_degree=True)
        self.convolution.bias = parameter(weights["bias"])

    def forward(self, graph: Any, h: Tensor) -> Tensor:
        return self.convolution(graph, self.linear(h))


def options(architecture: str, is_sparse: bool) -> list[str]:
    if architecture == "sgc":
        return []  # its cached hops leave one linear map
    # `GINConv` sums the features before any linear map.
    if architecture == "gin" or not is_sparse:
        return [settings.COMPILED_ACTIVATIONS]
    return [settings.SPARSE_FEATURES, settings.REDUCING_KERNEL, settings.COMPILED_ACTIVATIONS]


def graph_of(edges: Tensor, nodes: int) -> Any:
    graph = dgl.graph((edges[0], edges[1]), num_nodes=nodes).int()
    graph.create_formats_()
    return graph


def build(architecture: str, data: Data, weights: Sequence[Arrays], setting: Setting) -> Network:
    readers = feature_readers(data, setting, len(weights))
    stack = [_layer(architecture, *pair) for pair in zip(weights, readers, strict=True)]
    return on_graph(architecture, stack, data, setting)


def on_graph(architecture: str, stack: Sequence[Any], data: Data, setting: Setting) -> Network:
    graph = graph_of(data.edges if architecture in ("sage", "gin") else data.looped(), len(data.x))
    return Network(stack, lambda layer, h: layer(graph, h).flatten(1), setting)


def _layer(architecture: str, weights: Arrays, features: Product | None) -> nn.Module:
    if architecture == "gin":
        return layers.GINConv(gin_mlp(weights), "sum", learn_eps=True)
    kernel, bias = weights["kernel"], weights["bias"]
    if architecture == "sgc":
        layer = layers.SGConv(*kernel.shape, k=2, cached=True, allow_zero_in_degree=True)
        layer.fc = linear(kernel, bias)
    elif architecture == "sage":
        layer = layers.SAGEConv(*kernel.shape, "mean")
        # A widening layer aggregates first, and its map then reads no features.
        layer.fc_neigh = linear(kernel, features=features if len(kernel) > len(bias) else None)
        layer.fc_self = linear(weights["self_kernel"], bias, features)
    elif architecture == "gat":
        heads, width = weights["sender_attention"].shape
        layer = layers.GATConv(
            1, width, heads, attn_drop=ATTENTION_DROPOUT, allow_zero_in_degree=True
        )
        layer.fc, layer.bias = linear(kernel, features=features), parameter(bias)
        layer.attn_l = parameter(weights["sender_attention"][None])
        layer.attn_r = parameter(weights["receiver_attention"][None])
    elif features is not None or len(kernel) > len(bias):
        return _MappedFirst(weights, features)
    else:
        layer = layers.GraphConv(*kernel.shape, allow_zero_in_degree=True)
        layer.weight, layer.bias = parameter(kernel), parameter(bias)
    return layer
