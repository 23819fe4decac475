"""A PyG `Data` or `HeteroData` as a `Graph`, and that graph's shifts as PyG data again."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from jax_filler.adapters.tensors import to_numpy
from jax_filler.datasets.dataset import single_graph
from jax_filler.errors import InputError
from jax_filler.graph import Graph, Split, prepare
from jax_filler.pyg_modules import ends_of


def edges_of(store: Any) -> Any:
    if (edges := store.get("edge_index", store.get("adj_t"))) is None:
        raise InputError("The data needs its edges in `edge_index` or `adj_t`.")
    return edges


class PygGraph:
    """The predicted nodes come first in `graph`. Those of other types only send and receive.

    Attributes:
        count: the number of predicted nodes.
        incoming: the positions in `data.edge_stores` of the edges into them.
        looped: for each of those, whether the senders are of that type too.
    """

    def __init__(self, data: Data | HeteroData, node_type: str | None) -> None:
        if not isinstance(data, Data | HeteroData):
            raise InputError(f"Expected a PyG Data or HeteroData, but got {type(data).__name__}.")
        self.data, self.node_type = data, _checked_type(data, node_type)
        if (x := self.nodes(data).get("x")) is None or x.ndim != 2:
            raise InputError("The predicted nodes need features, as `x` [nodes, features].")
        self.count, starts, total = len(x), {self.node_type: 0}, len(x)
        for name in getattr(data, "node_types", ()):
            if name != self.node_type:
                starts[name], total = total, total + data[name].num_nodes
        kinds = getattr(data, "edge_types", [(None, "", None)])
        self.incoming = [k for k, kind in enumerate(kinds) if kind[2] == self.node_type]
        self.looped = [kinds[k][0] == self.node_type for k in self.incoming]
        ends = [
            np.stack([to_numpy(own) for own in ends_of(edges_of(store))[:2]])
            + np.array([[starts[kind[0]]], [starts[kind[2]]]])
            for kind, store in zip(kinds, data.edge_stores, strict=True)
        ]
        self._sizes = [own.shape[1] for own in ends]
        senders, receivers = np.concatenate(ends, axis=1)
        features = np.pad(to_numpy(x).astype(np.float32), ((0, total - self.count), (0, 0)))
        plain = single_graph(features, senders, receivers)
        graph = prepare(plain._replace(senders=senders, receivers=receivers))
        mask: Any = np.arange(total) < self.count
        self.graph: Graph = dataclasses.replace(graph, node_mask=mask)

    def nodes(self, data: Any) -> Any:
        """The storage of the predicted nodes."""
        return data.node_stores[0] if self.node_type is None else data[self.node_type]

    def with_edges(self, present: Tensor) -> Any:
        """A shallow copy of the data with only these of `graph`'s edges."""
        data = copy.copy(self.data)
        for store, kept in zip(data.edge_stores, present.split(self._sizes), strict=True):
            if kept.all():
                continue
            for name in [name for name in store if _is_by_edge(store, name, len(kept))]:
                store[name] = _subset(name, store[name], kept)
        return data

    def supervision(self, labels: Any, split: Split | None) -> tuple[Any, Split | None]:
        """By default `y` on `val_mask`, if the data has both."""
        nodes = self.nodes(self.data)
        if split is None and "val_mask" in nodes:
            validation = self._mask(nodes, "val_mask")
            train = self._mask(nodes, "train_mask") if "train_mask" in nodes else ~validation
            split = Split(train, validation, np.zeros_like(train))
        if labels is None and split is not None:
            labels = nodes.get("y")
        labels = None if labels is None else to_numpy(labels)
        if not (others := self.graph.num_nodes - self.count) or split is None:
            return labels, split
        if labels is not None:  # no mask has the other nodes, so any label will do for them
            labels = np.concatenate([labels, labels[:1].repeat(others, axis=0)])
        return labels, Split(*(np.pad(mask, (0, others)) for mask in split))

    def _mask(self, nodes: Any, name: str) -> np.ndarray:
        mask = to_numpy(nodes[name])
        if mask.shape != (self.count,) or not np.isin(mask, (0, 1)).all():
            raise InputError(
                f"{name} must have one flag for each node, but has the shape {list(mask.shape)}. "
                "Of several splits, keep the column that the model was trained on."
            )
        return mask.astype(bool)


def _checked_type(data: Any, node_type: str | None) -> str | None:
    if not isinstance(data, HeteroData):
        if node_type is not None:
            raise InputError("node_type is for a HeteroData.")
        return None
    labelled = [name for name in data.node_types if "y" in data[name]]
    if node_type is None and len(labelled) == 1:
        return labelled[0]
    if node_type not in data.node_types:
        raise InputError(f"Pass the predicted node_type, one of {', '.join(data.node_types)}.")
    return node_type


def _is_by_edge(store: Any, name: str, count: int) -> bool:
    if name in ("edge_index", "adj_t"):
        return True
    fits = isinstance(store[name], Tensor) and store[name].shape[:1] == (count,)
    return (
        fits and not name.startswith("edge_label") and ("edge" in name or store.is_edge_attr(name))
    )


def _subset(name: str, values: Any, kept: Tensor) -> Any:
    if name != "adj_t":
        return values[:, kept] if name == "edge_index" else values[kept]
    if hasattr(values, "masked_select_nnz"):  # of torch_sparse
        return values.masked_select_nnz(kept.to(values.device()), layout="coo")
    senders, receivers, weights = (own[kept] for own in ends_of(values))
    if values.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(torch.stack([receivers, senders]), weights, values.shape)
    starts = torch.searchsorted(receivers, torch.arange(len(values) + 1, device=receivers.device))
    return torch.sparse_csr_tensor(starts, senders, weights, values.shape)
