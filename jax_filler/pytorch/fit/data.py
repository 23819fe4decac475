"""Makes copies of the caller's `Data` or `HeteroData` with other edges, for the module to run on.

A fit asks what the module predicts when edges are removed or added. All that belongs to an edge
must follow it, and weights that were normalised beforehand must be normalised anew.

A *relation* is one type of edges, `(senders' type, name, receivers' type)`, so `relation[::2]` is
the pair of node types that it joins. A *store* is PyG's container of one type's tensors.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import EdgeStorage, NodeStorage

from jax_filler.errors import InputError
from jax_filler.pytorch.repaired.edges import adjacency_like, edge_list, names_by_edge, subset
from jax_filler.support.pyg_modules import EdgeInput, ends_of

PygData: TypeAlias = Data | HeteroData
Loader = Callable[[PygData], Iterable[PygData]]
Transform = Callable[[PygData], PygData]
# A `Data` has one type of nodes, None, and one relation between them.
NodeType = str | None
Relation = tuple[NodeType, str, NodeType]
_ONLY_RELATION: Relation = (None, "", None)
# The attributes that PyG's loaders add to a batch.
_OF_A_BATCH = ("n_id", "e_id", "input_id", "batch_size", "num_sampled_nodes", "num_sampled_edges")
# A normalisation multiplies an edge's weight by powers of three sums of weights: those into its
# receiver, those into its sender, and those out of its sender. These are the exponents.
_GCN, _SYMMETRIC, _MEAN, _WALK = (-0.5, -0.5, 0), (-0.5, 0, -0.5), (-1, 0, 0), (0, 0, -1)


def node_stores(data: PygData) -> dict[NodeType, NodeStorage]:
    """Returns the storage of each type of nodes."""
    return dict(zip(getattr(data, "node_types", [None]), data.node_stores, strict=True))


def edge_stores(data: PygData) -> dict[Relation, EdgeStorage]:
    """Returns the storage of each relation."""
    return dict(zip(getattr(data, "edge_types", [_ONLY_RELATION]), data.edge_stores, strict=True))


def edges_by_relation(data: PygData) -> dict[Relation, EdgeInput]:
    """Returns the `edge_index` or `adj_t` of each relation that has one."""
    found = {key: s.get("edge_index", s.get("adj_t")) for key, s in edge_stores(data).items()}
    return {relation: edges for relation, edges in found.items() if edges is not None}


def count_links(edges: EdgeInput, rows: Iterable[int]) -> Tensor:
    """Counts how often each node is in these `rows` of the `edge_index`, without self loops."""
    ends = edge_list(edges)
    return ends[list(rows)][:, ends[0] != ends[1]].flatten().bincount()


def with_pairs(data: PygData, relation: Relation, pairs: Tensor) -> PygData:
    """Returns a shallow copy of the data in which a link model is to score `pairs [2, count]`."""
    store = edge_stores(data := copy.copy(data))[relation]
    store.edge_label_index = pairs
    if "edge_label" in store:
        store.edge_label = store.edge_label[:1].expand(pairs.shape[1], *store.edge_label.shape[1:])
    return data


def as_whole_graph(batch: PygData) -> PygData:
    """Returns a copy of a loader's batch without the attributes that mark it as a batch."""
    data = batch.clone()
    for store in data.stores:
        for name in _OF_A_BATCH:
            store.pop(name, None)
    return data


class GivenData:
    """The caller's data, with the `transform` and the `loader` through which the module gets it.

    The module only ever runs on copies, since its `forward` may write to its arguments.

    Attributes:
        data: the caller's data, which nothing changes.
        edges: its `edge_index` or `adj_t`, by relation.
        loader: the caller's function from data to batches, if the graph is too large for one pass.
        is_link: whether the caller named the task `"link"`.
        paired: the relation whose pairs a link model scores, if there is one.
        unexplained_weights: the names of the edge weights that match no known normalisation, and so
            cannot be recomputed when edges go.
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
        if transform is None:
            for relation in self.edges:
                self._recognise_weights(relation)

    def shifted(self, kept: Mapping[Relation, Tensor], added: Tensor | None = None) -> PygData:
        """Returns a shallow copy of the data with other edges, after the caller's `transform`.

        Args:
            kept: a mask of the edges that stay, for each relation that changes.
            added: `[2, count]`, new edges for a `Data`.
        """
        data = copy.copy(self.data)
        for relation, mask in kept.items():
            store = edge_stores(data)[relation]
            if not mask.all():
                for name in names_by_edge(store, len(mask)):
                    weigh = self._renormalisers.get((relation, name))
                    store[name] = subset(name, store[name], mask, weigh(mask) if weigh else None)
            if added is not None and added.numel():
                _append_edges(store, int(mask.sum()), added)
        return data if self._transform is None else self._transform(data.clone())

    def parts(self, data: PygData, device: torch.device) -> Iterator[PygData]:
        """Yields the pieces of `data` that the module runs on.

        Without a loader that is one deep copy. With one, they are its batches, on `device` and with
        each node's id in the whole graph in `n_id`.
        """
        if self.loader is None:
            yield data.clone()
            return
        stores = node_stores(data := copy.copy(data))
        for store in stores.values():
            store.n_id = torch.arange(store.num_nodes)
        if self.paired is not None:  # A loader of links must have each node among its seeds.
            sizes = [stores[node_type].num_nodes for node_type in self.paired[::2]]
            ids = torch.arange(max(sizes))
            data = with_pairs(data, self.paired, torch.stack([ids % size for size in sizes]))
        yield from (batch.to(device) for batch in self.loader(data))

    def seeds(self, part: PygData, node_type: NodeType) -> Tensor:
        """Returns the rows of a batch's *seed nodes*, whose outputs the batch is there to compute.

        The other nodes only supply messages. Without a loader, every node is a seed.
        """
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
        """Raises unless a repaired module could drop edges from such data when it is called."""
        if isinstance(self.data, HeteroData):
            raise InputError("The screen, and expect='noise', need a Data with one type of nodes.")
        if self._transform is not None or self._renormalisers:
            raise InputError(
                "The edge weights were normalised beforehand, and would be wrong once the screen "
                "has dropped edges. Let the module normalise them, and pass the raw data."
            )

    def check_transform(self) -> None:
        """Raises if the `transform` changes any node's number of neighbours."""
        after = edges_by_relation(self.shifted({})) if self._transform else {}
        for relation, edges in after.items():
            before = self.edges.get(relation)
            if before is None or not count_links(edges, [1]).equal(count_links(before, [1])):
                raise InputError(
                    "`transform` may weigh the edges and add self loops, but this one changes "
                    "which nodes are linked. Apply that part of it to the data beforehand."
                )

    def _recognise_weights(self, relation: Relation) -> None:
        """Finds out, for each set of weights on the relation, how it was normalised."""
        store = edge_stores(self.data)[relation]
        senders, receivers, values = ends_of(self.edges[relation])
        found = {"adj_t": values} | {name: store.get(name) for name in ("edge_weight", "edge_attr")}
        for name, weights in found.items():
            if weights is None or weights.shape != senders.shape or (weights == 1).all():
                continue
            looped = relation[0] == relation[2]
            if weights.is_floating_point() and (
                weigh := _renormaliser(senders, receivers, weights, looped)
            ):
                self._renormalisers[relation, name] = weigh
            else:
                self.unexplained_weights.add(name)


def _paired_relation(data: PygData, is_link: bool) -> Relation | None:
    """Returns the relation whose pairs a link model scores, or None if there is none."""
    stores = edge_stores(data).items()
    found = [key for key, s in stores if "edge_label_index" in s or "pos_edge_label_index" in s]
    if len(found) > 1:
        raise InputError(
            f"The relations {found[0]} and {found[1]} both have an `edge_label_index`. Keep the "
            "one that the module scores."
        )
    return found[0] if found else _ONLY_RELATION if is_link and isinstance(data, Data) else None


def _renormaliser(
    senders: Tensor, receivers: Tensor, weights: Tensor, looped: bool
) -> Callable[[Tensor], Tensor] | None:
    """Recognises weights that a known normalisation has made, by applying each one to compare.

    The result is a function from a mask of the edges that stay to their new weights, or None if no
    normalisation gives these `weights`. `looped` says that both ends are of one node type.
    """
    given, ones = weights.double(), torch.ones_like(weights, dtype=torch.float64)
    size = int(torch.cat([senders, receivers]).max()) + 1

    def normalised(raw: Tensor, exponents: tuple[float, ...], kept: Tensor) -> Tensor:
        raw, sources, targets = raw[kept], senders[kept], receivers[kept]
        into, out_of = (raw.new_zeros(size).index_add(0, ends, raw) for ends in (targets, sources))
        sums = into[targets], into[sources], out_of[sources]
        for total, exponent in zip(sums, exponents, strict=True):
            raw = raw * (total**exponent).nan_to_num(posinf=0)
        return raw.to(weights.dtype)

    rules: list[tuple[Tensor, tuple[float, ...]]]
    rules = [(ones, _SYMMETRIC), (given, _MEAN), (given, _WALK)]
    if looped and (is_loop := senders == receivers).any():
        # `GCNNorm` adds loops of weight 1. After normalising, a loop's weight is 1 / its node's sum
        # of weights, from which the raw weights can be recovered.
        loops = ones.new_ones(size).index_put((senders[is_loop],), given[is_loop])
        rules = [(given / (loops[senders] * loops[receivers]).sqrt(), _GCN), *rules]
    rules = [(ones, _GCN), *rules] if looped else rules
    tolerance = max(1e-4, 4 * torch.finfo(weights.dtype).eps)
    for rule in rules:
        if normalised(*rule, ones.bool()).allclose(weights, rtol=tolerance):
            return functools.partial(normalised, *rule)
    return None


def _append_edges(store: EdgeStorage, count: int, added: Tensor) -> None:
    """Appends the edges `added [2, more]` to a storage that has `count` edges, in place.

    They get the mean weight, and zeros for every other attribute.
    """
    order: slice | Tensor = slice(None)

    def extended(values: Tensor) -> Tensor:
        is_weight = values.ndim == 1 and values.is_floating_point()
        fill = values.mean().item() if is_weight else 0
        more = values.new_full((added.shape[1], *values.shape[1:]), fill)
        return torch.cat([values, more])[order]

    names = names_by_edge(store, count)
    if "adj_t" in names:
        ends, weights = edge_list(store.adj_t), ends_of(store.adj_t)[2]
        pairs = torch.cat([ends, added.to(ends)], 1)
        order = (pairs[1].long() << 32 | pairs[0]).argsort(stable=True)
        weights = None if weights is None else extended(weights)
        store.adj_t = adjacency_like(store.adj_t, pairs[0][order], pairs[1][order], weights)
    for name in set(names) - {"adj_t"}:
        old = store[name]
        store[name] = (
            torch.cat([old, added.to(old)], 1)[:, order] if name == "edge_index" else extended(old)
        )
