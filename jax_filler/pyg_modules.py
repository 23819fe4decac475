"""Calling a PyG module as its author would. Nothing here imports torch."""

import copy
import inspect
from typing import Any

from jax_filler.errors import InputError

_EDGE_DATA = ("edge_weight", "edge_attr", "edge_type")


def private_copy(module: Any) -> Any:
    """In eval mode, and without the adjacency that `cached=True` would put in a graph's place."""
    # A cache can hold tensors that cannot be copied, so each becomes None on the way.
    caches = {
        id(value): None
        for layer in module.modules()
        for name, value in vars(layer).items()
        if name.startswith("_cached_") and value is not None
    }
    module = copy.deepcopy(module, caches)
    for layer in module.modules():
        if getattr(layer, "cached", None) is True:
            layer.cached = False
    return module.eval()


def parameters_of(module: Any) -> list[inspect.Parameter]:
    found = inspect.signature(module.forward).parameters.values()
    return [own for own in found if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]


def call_by_signature(module: Any, data: Any) -> Any:
    """`module(data)`, or `module(x, edges, ...)` with those edge attributes that it names."""
    parameters = parameters_of(module)
    required = [own.name for own in parameters if own.default is own.empty]
    if len(required) == 1 and required[0] != "x":
        return module(data)

    def field(name: str) -> Any:
        if hasattr(data, "node_types"):
            return data.collect(name.removesuffix("_dict"), allow_empty=True) or None
        return getattr(data, name, None)

    edges = field("edge_index")
    named = {
        own.name: field(own.name)
        for own in parameters[2:]
        if own.name in required or own.name.startswith(_EDGE_DATA)
    }
    if lacking := [name for name in required[2:] if named[name] is None]:
        raise InputError(
            f"The module's forward takes {lacking[0]!r}, which the data lacks. Say how to call it: "
            "call=lambda module, data: module(data.x, data.edge_index, ...)."
        )
    given = {name: value for name, value in named.items() if value is not None}
    return module(field("x"), field("adj_t") if edges is None else edges, **given)


def ends_of(edges: Any) -> tuple[Any, Any, Any]:
    """Senders, receivers and values, of an `edge_index` or of a transposed sparse adjacency."""
    if hasattr(edges, "coo"):  # of torch_sparse
        receivers, senders, values = edges.coo()
    elif hasattr(edges, "is_sparse") and (edges.is_sparse or edges.is_sparse_csr):
        entries = edges.to_sparse_coo()  # not coalesced, so that a repeated edge counts each time
        (receivers, senders), values = entries._indices(), entries._values()
    else:
        senders, receivers, values = edges[0], edges[1], None
    return senders, receivers, values
