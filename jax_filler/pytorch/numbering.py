"""PyG data as one `Graph`, and that graph's shifts as masks over the data's edges."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from jax_filler.adapters.tensors import to_numpy
from jax_filler.datasets.dataset import single_graph
from jax_filler.graph import Graph, prepare
from jax_filler.pytorch.data import NodeType, Relation, Source, node_stores
from jax_filler.support.pyg_modules import ends_of


class Numbering:
    """The predicted nodes come first. Each edge points the way that messages go, or both ways.

    Attributes:
        rows: those of the graph's nodes that have each type.
        count: the number of predicted nodes.
    """

    def __init__(
        self,
        source: Source,
        node_type: NodeType,
        relations: Sequence[Relation],
        receivers: Sequence[int],
    ) -> None:
        stores, self._total = node_stores(source.data), 0
        self.rows: dict[NodeType, slice] = {}
        for name in dict.fromkeys([node_type, *stores]):
            self.rows[name] = slice(self._total, self._total + stores[name].num_nodes)
            self._total = self.rows[name].stop
        self.count = self.rows[node_type].stop
        ends = {key: self.ids(key, ends_of(source.edges[key])[:2]) for key in relations}
        self._sizes = {relation: pairs.shape[1] for relation, pairs in ends.items()}
        joined = np.concatenate(list(ends.values()), axis=1)
        self._copies = len(receivers)
        self._ends = np.concatenate([joined[[1 - row, row]] for row in receivers], axis=1)

    def ids(self, relation: Relation, pairs: Any) -> np.ndarray:
        """`[2, pairs]` in the graph's numbers."""
        starts = [self.rows[node_type].start for node_type in relation[::2]]
        return np.stack([to_numpy(end) + start for end, start in zip(pairs, starts, strict=True)])

    def graph(self, features: Tensor) -> Graph:
        graph = prepare(single_graph(self.padded(to_numpy(features)), *self._ends))
        mask = jax.device_put(np.arange(self._total) < self.count)
        return dataclasses.replace(graph, node_mask=mask)

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """With zeros for the other nodes."""
        return np.pad(rows, [(0, self._total - self.count)] + [(0, 0)] * (rows.ndim - 1))

    def kept(self, present: Tensor) -> dict[Relation, Tensor]:
        """From a mask over the graph's edges. A shift treats an edge's two directions alike."""
        sizes = list(self._sizes.values())
        return dict(zip(self._sizes, present[: sum(sizes)].split(sizes), strict=True))

    def added(self, present: Tensor, ends: Tensor) -> Tensor:
        """From a mask and the `ends [2, count]` of the edges that `add_edges` appended.

        Where messages go both ways, one edge of the data stands for both directions.
        """
        count = ends.shape[1] // self._copies
        return ends[:, :count][:, present[self._ends.shape[1] :][:count]]
