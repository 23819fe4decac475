"""Watching one call of a module: where its features, edges and output are, and its sites."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from jax_filler.errors import InputError
from jax_filler.pyg_modules import ends_of
from jax_filler.pytorch.data import PygGraph, edges_of
from jax_filler.pytorch.places import argument, find, leaves

Call = Callable[[nn.Module, Any], Any]


class TorchSite(NamedTuple):
    name: str
    places: dict[str, Any]  # of its input and its edges
    widths: tuple[int, int]
    reads_features: bool


class Survey(NamedTuple):
    """`layout` is as `install` takes it, and `notes` say which layers are no sites, and why."""

    layout: dict[str, Any]
    sites: list[TorchSite]
    notes: list[str]


def survey(module: nn.Module, source: PygGraph, data: Any, call: Call, why_no_sites: str) -> Survey:
    """`data` is the source's, or a batch of it."""
    calls: dict[str, list[Any]] = collections.defaultdict(list)
    x, outer = source.nodes(data).x, []

    def on_layer(name: str, layer: nn.Module, args: Any, kwargs: Any, z: Any) -> None:
        calls[name].append(_site(name, layer, args, kwargs, z, x, edges_of(data.edge_stores[0])))

    layers = {} if why_no_sites else _outermost_layers(module)
    hooks = {layer: functools.partial(on_layer, name) for name, layer in layers.items()}
    handles = [own.register_forward_hook(hook, with_kwargs=True) for own, hook in hooks.items()]
    handles.append(
        module.register_forward_hook(lambda _, *own: outer.append(own), with_kwargs=True)
    )
    try:
        result = call(module, data)
    finally:
        for handle in handles:
            handle.remove()
    if len(outer) != 1:
        raise InputError(f"`call` must call the module itself once, but did {len(outer)} times.")
    (args, kwargs, returned), notes = outer[0], [why_no_sites] * bool(why_no_sites)
    sites = []
    for name, (found, *others) in calls.items():
        if others or isinstance(found, str):
            reason = "it runs more than once" if others else found
            notes.append(f"FILLER leaves the layer {name!r} alone: {reason}.")
        else:
            sites.append(found)

    def place(what: str, tensor: Any) -> Any:
        if (found := find(module, args, kwargs, lambda leaf: leaf is tensor)) is None:
            raise InputError(
                f"The module must be given the data's {what} unchanged, since the repair reads "
                "that from its arguments. Transform the data beforehand."
            )
        return found

    layout = {
        "features": place("x", x),
        "edges": [place("edges", edges_of(data.edge_stores[k])) for k in source.incoming],
        "looped": source.looped,
        "output": _output_path(returned, result, source.node_type, len(x)),
        "sites": {site.name: site.places for site in sites},
    }
    return Survey(layout, sites, notes)


def _outermost_layers(module: nn.Module) -> dict[str, nn.Module]:
    layers = {name: own for name, own in module.named_modules() if isinstance(own, MessagePassing)}
    inner = {id(part) for own in layers.values() for part in own.modules() if part is not own}
    return {name: own for name, own in layers.items() if id(own) not in inner}


def _site(
    name: str, layer: nn.Module, args: Any, kwargs: Any, z: Any, x: Tensor, edges: Any
) -> TorchSite | str:
    """The site, or why the layer is none."""

    def is_states(value: Any) -> bool:
        is_table = isinstance(value, Tensor) and value.ndim == 2 and len(value) == len(x)
        return is_table and value.is_floating_point() and value.layout == torch.strided

    def is_edges(value: Any) -> bool:
        """Whatever loops the model has added, its links must be the graph's."""
        is_index = (
            isinstance(value, Tensor) and value.shape[:1] == (2,) and value.dtype == torch.long
        )
        is_sparse = type(value) is type(edges) and getattr(value, "is_sparse_csr", False)
        return value is edges or ((is_index or is_sparse) and _links(value).equal(_links(edges)))

    places = {
        "input": find(layer, args, kwargs, is_states),
        "edges": find(layer, args, kwargs, is_edges),
    }
    if places["input"] is None or not is_states(z):
        return "it does not take and give a dense row for each node"
    if places["edges"] is None:
        return "it is not given the graph's own edges"
    h = argument(places["input"], args, kwargs)
    is_x = h.shape == x.shape and h.dtype == x.dtype and x.layout == h.layout and h.equal(x)
    return TorchSite(name, places, (h.shape[1], z.shape[1]), is_x)


def _links(edges: Any) -> Tensor:
    senders, receivers, _ = ends_of(edges)
    return receivers[senders != receivers].bincount()


def _output_path(returned: Any, result: Any, node_type: str | None, count: int) -> list[Any]:
    if isinstance(result, dict) and node_type in result:
        result = result[node_type]
    if len(found := [own for _, own in leaves(result) if isinstance(own, Tensor)]) != 1:
        raise InputError(
            "The module returns several things. Say which holds its predictions, as in "
            "call=lambda module, data: module(data.x, data.edge_index)[0]."
        )
    if found[0].ndim not in (1, 2) or len(found[0]) != count:
        raise InputError(
            f"The module must give a row for each of the {count} nodes, not {list(found[0].shape)}."
        )
    for path, leaf in leaves(returned):
        if leaf is found[0]:
            return path
    raise InputError("`call` must return one of the module's outputs unchanged.")
