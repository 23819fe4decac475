"""Removes edges from a module's input, together with every tensor that has a row for each edge.

The screen, the correction that drops edges which look wrong, does so on every call of a repaired
module. A fit does so to see how the model behaves when edges are missing. Edges come as an
`edge_index [2, edges]`, or as `adj_t`, PyG's sparse adjacency with a row for each receiver.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from jax_filler.errors import InputError
from jax_filler.pytorch.repaired import equations
from jax_filler.pytorch.repaired.arguments import Arguments, argument, with_argument
from jax_filler.pytorch.repaired.record import Entry
from jax_filler.support.pyg_modules import EdgeInput, ends_of

if TYPE_CHECKING:
    from torch_geometric.data.storage import EdgeStorage


def edge_list(edges: EdgeInput) -> Tensor:
    """Returns the edges as `[2, edges]`, with the senders in the first row."""
    return torch.stack(ends_of(edges)[:2])


def names_by_edge(store: "EdgeStorage", count: int) -> list[str]:
    """Returns the names in a PyG storage of the edges, and of each tensor with a row per edge.

    `count` is the number of edges. A link model's `edge_label` tensors are not among them.
    """

    def has_rows(name: str) -> bool:
        fits = isinstance(store[name], Tensor) and store[name].shape[:1] == (count,)
        return fits and "edge_label" not in name and ("edge" in name or store.is_edge_attr(name))

    return [name for name in store if name in ("edge_index", "adj_t") or has_rows(name)]


def subset(name: str, values: Tensor, kept: Tensor, weights: Tensor | None = None) -> EdgeInput:
    """Returns the part of the tensor `values` that belongs to the `kept` edges.

    `name` is the tensor's name, one of `names_by_edge`. `kept` is a mask or a list of positions. If
    `weights [kept]` is given, it replaces the values of any tensor other than an `edge_index`.
    """
    if name == "edge_index":
        return values[:, kept].contiguous()  # pyg-lib's samplers need contiguous memory.
    if name != "adj_t":
        return values[kept] if weights is None else weights
    senders, receivers, given = ends_of(values)
    if weights is None and given is not None:
        weights = given[kept]
    return adjacency_like(values, senders[kept], receivers[kept], weights)


def adjacency_like(
    like: Any, senders: Tensor, receivers: Tensor, weights: Tensor | None
) -> EdgeInput:
    """Returns these edges as a sparse transposed adjacency in the format and the size of `like`.

    For a CSR tensor, the edges must be sorted by receiver.
    """
    if hasattr(like, "coo"):  # a `SparseTensor` of torch_sparse
        sizes = like.sparse_sizes()
        return type(like)(row=receivers, col=senders, value=weights, sparse_sizes=sizes)
    assert weights is not None
    if like.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(torch.stack([receivers, senders]), weights, like.shape)
    starts = torch.searchsorted(receivers, torch.arange(len(like) + 1, device=receivers.device))
    return torch.sparse_csr_tensor(starts, senders, weights, like.shape)


def screened(
    arrays: dict[str, Tensor],
    x: Tensor,
    entry: Entry,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Arguments:
    """Returns the call's `args` and `kwargs` without the edges that the screen drops.

    `arrays` are the screen's, and `x [nodes, features]` are the features from which it grades each
    edge. The caller's own arguments are not changed.
    """
    (relation,) = entry.edges
    if (edges := argument(relation.place, args, kwargs)) is None:
        return args, kwargs
    is_list = isinstance(edges, Tensor) and edges.layout == torch.strided
    ends = edges if is_list else edge_list(edges)
    kept = equations.kept_edges(arrays, x, ends, len(relation.receivers))
    for place in entry.by_edge:
        if (values := argument(place, args, kwargs)) is not None:
            args, kwargs = with_argument(place, args, kwargs, values[kept])
    around = relation.place._replace(path=relation.place.path[:-1])
    holder = argument(around, args, kwargs)
    if isinstance(holder, torch.utils.data.DataLoader):
        raise InputError(f"The screen cannot change the edges in the loader of `{entry.method}`.")
    if not hasattr(holder, "edge_stores"):
        fewer = subset("edge_index" if is_list else "adj_t", edges, kept)
        return with_argument(relation.place, args, kwargs, fewer)
    (store,) = (data := copy.copy(holder)).edge_stores
    for name in names_by_edge(store, ends.size(1)):
        store[name] = subset(name, store[name], kept)
    return with_argument(around, args, kwargs, data)
