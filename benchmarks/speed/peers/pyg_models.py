"""The architectures from PyG's layers, with our weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as geometric

from benchmarks.speed.peers import settings
from benchmarks.speed.peers.network import ATTENTION_DROPOUT, Network, feature_readers, gin_mlp
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import Arrays, Data, Product, linear, parameter


def options(architecture: str, is_sparse: bool) -> list[str]:
    if architecture == "sgc":
        return []  # its cached hops leave one linear map
    # `GINConv` sums the features before any linear map.
    sparse = [settings.SPARSE_FEATURES] if is_sparse and architecture != "gin" else []
    compiled = settings.COMPILED_ACTIVATIONS, settings.COMPILED_MODEL
    return [*sparse, settings.REDUCING_KERNEL, *compiled]


def build(architecture: str, data: Data, weights: Sequence[Arrays], setting: Setting) -> Network:
    if architecture == "sgc":
        # The bias comes after the hops here and between them in ours. It starts at zero in both.
        layer = geometric.SGConv(1, 1, K=2, cached=True)
        layer.lin = linear(weights[0]["kernel"], weights[0]["bias"])
        return Network([layer], lambda layer, h: layer(h, data.edges), setting)
    readers = feature_readers(data, setting, len(weights))
    layers = [make_layer(architecture, *pair) for pair in zip(weights, readers, strict=True)]
    return on_graph(architecture, layers, data, setting)


def on_graph(architecture: str, layers: Sequence[Any], data: Data, setting: Setting) -> Network:
    edges = data.looped() if architecture in ("gcn", "gat") else data.edges
    values = _edge_values(architecture, edges, data.degree)
    # `GATConv` gathers and scatters whatever it is given.
    if architecture == "gat" or settings.COMPILED_MODEL in setting:
        extra = (values,) if architecture == "gcn" else ()
        return Network(layers, lambda layer, h: layer(h, edges, *extra), setting)
    adjacency = Product.of(edges[1], edges[0], values, (len(data.x),) * 2, setting)
    return Network(layers, lambda layer, h: call_with(layer, h, adjacency), setting)


def call_with(layer: Any, h: Tensor, adjacency: Product) -> Tensor:
    """The layer on a CSR adjacency. Its own product would transpose that in each backward pass."""
    layer.message_and_aggregate = lambda _, x: adjacency(x[0] if isinstance(x, tuple) else x)
    return layer(h, adjacency.matrix)


def make_layer(architecture: str, weights: Arrays, features: Product | None = None) -> Any:
    if architecture == "gin":
        mlp = gin_mlp(weights)
        layer = geometric.GINConv(torch.nn.Identity(), train_eps=True)
        layer.nn = mlp  # the constructor would draw its weights anew
        return layer
    if architecture == "sage":
        layer = geometric.SAGEConv(1, 1)
        layer.lin_l = linear(weights["kernel"], weights["bias"])
        layer.lin_r = linear(weights["self_kernel"], features=features)
        return layer
    if architecture == "gat":
        heads, width = weights["sender_attention"].shape
        layer = geometric.GATConv(1, width, heads, dropout=ATTENTION_DROPOUT, add_self_loops=False)
        layer.att_src = parameter(weights["sender_attention"][None])
        layer.att_dst = parameter(weights["receiver_attention"][None])
    else:
        layer = geometric.GCNConv(1, 1, normalize=False)
    layer.lin, layer.bias = linear(weights["kernel"], features=features), parameter(weights["bias"])
    return layer


def _edge_values(architecture: str, edges: Tensor, degree: Tensor) -> Tensor:
    if architecture == "gcn":
        return (degree + 1).rsqrt()[edges].prod(dim=0)
    return 1 / degree[edges[1]] if architecture == "sage" else torch.ones_like(degree)[edges[1]]
