"""Taking edges out of a module's input, and putting some in. It needs torch alone."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jax_filler.errors import InputError
from jax_filler.pytorch import terms
from jax_filler.pytorch.argument_paths import argument, with_argument
from jax_filler.pytorch.layout import Entry
from jax_filler.support.pyg_modules import ends_of


def names_by_edge(store: Any, count: int) -> list[str]:
    """In a PyG storage of `count` edges: they themselves, and all that has a row for each."""

    def has_rows(name: str) -> bool:
        fits = isinstance(store[name], Tensor) and store[name].shape[:1] == (count,)
        return fits and "edge_label" not in name and ("edge" in name or store.is_edge_attr(name))

    return [name for name in store if name in ("edge_index", "adj_t") or has_rows(name)]


def subset(name: str, values: Any, kept: Tensor, weights: Tensor | None = None) -> Any:
    """One of `names_by_edge` for the `kept` edges, whose new `weights` it may be given."""
    if name == "edge_index":
        return values[:, kept].contiguous()  # as pyg-lib's samplers need it
    if name != "adj_t":
        return values[kept] if weights is None else weights
    senders, receivers, given = (None if v is None else v[kept] for v in ends_of(values))
    return _adjacency_like(values, senders, receivers, given if weights is None else weights)


def append(store: Any, count: int, added: Tensor) -> None:
    """Gives the storage `added [2, more]` edges, with the mean weight and zeros for all else."""
    order: Any = slice(None)

    def extended(values: Tensor) -> Tensor:
        is_weight = values.ndim == 1 and values.is_floating_point()
        fill = values.mean().item() if is_weight else 0
        return torch.cat([values, values.new_full((added.shape[1], *values.shape[1:]), fill)])[
            order
        ]

    names = names_by_edge(store, count)
    if "adj_t" in names:
        *ends, weights = ends_of(store.adj_t)
        pairs = torch.cat([torch.stack(ends), added.to(ends[0])], 1)
        order = (pairs[1].long() << 32 | pairs[0]).argsort(stable=True)
        weights = None if weights is None else extended(weights)
        store.adj_t = _adjacency_like(store.adj_t, pairs[0][order], pairs[1][order], weights)
    for name in set(names) - {"adj_t"}:
        old = store[name]
        store[name] = (
            torch.cat([old, added.to(old)], 1)[:, order] if name == "edge_index" else extended(old)
        )


def _adjacency_like(like: Any, senders: Any, receivers: Any, weights: Tensor | None) -> Any:
    """For a CSR tensor, the edges must be sorted by receiver."""
    if hasattr(like, "coo"):  # of torch_sparse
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
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The call's `args` and `kwargs` without the edges that the screen drops."""
    (relation,) = entry.edges
    if (edges := argument(relation.place, args, kwargs)) is None:
        return args, kwargs
    is_list = isinstance(edges, Tensor) and edges.layout == torch.strided
    ends = edges if is_list else torch.stack(ends_of(edges)[:2])
    kept = terms.kept_edges(arrays, x, ends, len(relation.receivers))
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
