"""The user's `Data` or `HeteroData`, as the module is given it under a shift."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from jax_filler.errors import InputError
from jax_filler.pytorch.edge_changes import append, names_by_edge, subset
from jax_filler.pytorch.edge_weights import renormaliser
from jax_filler.support.pyg_modules import ends_of

PygData: TypeAlias = Data | HeteroData
Loader = Callable[[PygData], Iterable[PygData]]
Transform = Callable[[PygData], PygData]
# A `Data` has one type of nodes, None, and one relation between them.
NodeType = str | None
Relation = tuple[NodeType, str, NodeType]
_ONLY_RELATION: Relation = (None, "", None)
# What a loader adds to a batch.
_OF_A_BATCH = ("n_id", "e_id", "input_id", "batch_size", "num_sampled_nodes", "num_sampled_edges")


def node_stores(data: PygData) -> dict[NodeType, Any]:
    return dict(zip(getattr(data, "node_types", [None]), data.node_stores, strict=True))


def edge_stores(data: PygData) -> dict[Relation, Any]:
    return dict(zip(getattr(data, "edge_types", [_ONLY_RELATION]), data.edge_stores, strict=True))


def edges_by_relation(data: PygData) -> dict[Relation, Any]:
    found = {key: s.get("edge_index", s.get("adj_t")) for key, s in edge_stores(data).items()}
    return {relation: edges for relation, edges in found.items() if edges is not None}


def count_links(edges: Any, rows: Iterable[int]) -> Tensor:
    """How many links arrive at each node, at these rows of the `edge_index`."""
    ends = torch.stack(ends_of(edges)[:2])
    return ends[list(rows)][:, ends[0] != ends[1]].flatten().bincount()


def with_pairs(data: PygData, relation: Relation, pairs: Tensor) -> PygData:
    """A shallow copy in which these are the pairs to score."""
    store = edge_stores(data := copy.copy(data))[relation]
    store.edge_label_index = pairs
    if "edge_label" in store:
        store.edge_label = store.edge_label[:1].expand(pairs.shape[1], *store.edge_label.shape[1:])
    return data


def as_whole_graph(batch: PygData) -> PygData:
    data = batch.clone()
    for store in data.stores:
        for name in _OF_A_BATCH:
            store.pop(name, None)
    return data


class Source:
    """Makes copies for the module to run on, since its `forward` may write to its arguments.

    Attributes:
        data: the user's, which nothing changes.
        edges: its `edge_index` or `adj_t`, by relation.
        is_link: whether the caller named the task "link".
        paired: the relation whose pairs a link model scores, if there is one.
        unexplained_weights: the names of edge weights that no known normalisation made.
    """

    def __init__(
        self, data: PygData, transform: Transform | None, loader: Loader | None, is_link: bool
    ) -> None:
        if not isinstance(data, Data | HeteroData):
            raise InputError(f"Expected a PyG Data or HeteroData, but got {type(data).__name__}.")
        self.data, self.edges = data, edges_by_relation(data)
        if not self.edges:
            raise InputError("The data needs its edges in `edge_index` or `adj_t`.")
        self.loader, self._transform = loader, transform
        self.is_link, self.paired = is_link, _paired_relation(data, is_link)
        self.unexplained_weights: set[str] = set()
        self._renormalisers: dict[tuple[Relation, str], Callable[[Tensor], Tensor]] = {}
        for relation in self.edges if transform is None else ():
            self._recognise_weights(relation)

    def shifted(self, kept: Mapping[Relation, Tensor], added: Tensor | None = None) -> PygData:
        """With only these edges of each relation that is named, and a `Data` with `added` ones."""
        data = copy.copy(self.data)
        for relation, mask in kept.items():
            store = edge_stores(data)[relation]
            for name in () if mask.all() else names_by_edge(store, len(mask)):
                weigh = self._renormalisers.get((relation, name))
                store[name] = subset(name, store[name], mask, weigh(mask) if weigh else None)
            if added is not None and added.numel():
                append(store, int(mask.sum()), added)
        return data if self._transform is None else self._transform(data.clone())

    def parts(self, data: PygData, device: torch.device) -> Iterator[PygData]:
        """The whole as a private copy, or else the loader's batches, which number their nodes."""
        if self.loader is None:
            yield data.clone()
            return
        stores = node_stores(data := copy.copy(data))
        for store in stores.values():
            store.n_id = torch.arange(store.num_nodes)
        if self.paired is not None:  # so that a loader of links has each node among its seeds
            sizes = [stores[node_type].num_nodes for node_type in self.paired[::2]]
            ids = torch.arange(max(sizes))
            data = with_pairs(data, self.paired, torch.stack([ids % size for size in sizes]))
        yield from (batch.to(device) for batch in self.loader(data))

    def seeds(self, part: PygData, node_type: NodeType) -> Tensor:
        """The rows of a batch that have their whole neighbourhood in it."""
        stores = node_stores(part)
        if self.loader is None:
            return torch.arange(stores[node_type].num_nodes)
        if any("batch_size" in store for store in stores.values()):
            return torch.arange(stores[node_type].get("batch_size", 0))
        for relation, store in edge_stores(part).items():
            if "edge_label_index" in store:
                rows = [row for row in (0, 1) if relation[::2][row] == node_type]
                return store.edge_label_index[rows].unique().cpu()
        return torch.arange(stores[node_type].num_nodes)

    def check_screenable(self) -> None:
        if isinstance(self.data, HeteroData):
            raise InputError("The screen, and expect='noise', need a Data with one type of nodes.")
        if self._transform is not None or self._renormalisers:
            raise InputError(
                "The edge weights were normalised beforehand, and would be wrong once the screen "
                "has dropped edges. Let the module normalise them, and pass the raw data."
            )

    def check_transform(self) -> None:
        after = edges_by_relation(self.shifted({})) if self._transform else {}
        for relation, edges in after.items():
            before = self.edges.get(relation)
            if before is None or not count_links(edges, [1]).equal(count_links(before, [1])):
                raise InputError(
                    "`transform` may weigh the edges and add self loops, but this one changes "
                    "which nodes are linked. Apply that part of it to the data beforehand."
                )

    def _recognise_weights(self, relation: Relation) -> None:
        store = edge_stores(self.data)[relation]
        senders, receivers, values = ends_of(self.edges[relation])
        found = {"adj_t": values} | {name: store.get(name) for name in ("edge_weight", "edge_attr")}
        for name, weights in found.items():
            if weights is None or weights.shape != senders.shape or (weights == 1).all():
                continue
            looped = relation[0] == relation[2]
            if weights.is_floating_point() and (
                weigh := renormaliser(senders, receivers, weights, looped)
            ):
                self._renormalisers[relation, name] = weigh
            else:
                self.unexplained_weights.add(name)


def _paired_relation(data: PygData, is_link: bool) -> Relation | None:
    stores = edge_stores(data).items()
    found = [key for key, s in stores if "edge_label_index" in s or "pos_edge_label_index" in s]
    if len(found) > 1:
        raise InputError(
            f"The relations {found[0]} and {found[1]} both have an `edge_label_index`. Keep the "
            "one that the module scores."
        )
    return found[0] if found else _ONLY_RELATION if is_link and isinstance(data, Data) else None
