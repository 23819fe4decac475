"""Helpers to copy a PyG module, and to call it in the way that its signature asks for.

Both the import into JAX (`adapters.from_pyg`) and the repair in PyTorch (`jax_filler.pytorch`) use
them, so this file imports neither torch nor JAX when it runs.
"""

import copy
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from jax_filler.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data, HeteroData

Result = TypeVar("Result")

EDGE_DATA = ("edge_weight", "edge_attr", "edge_type")


class SparseAdjacency(Protocol):
    """The part of torch_sparse's `SparseTensor` that is read here. That library is optional."""

    def coo(self) -> "tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]": ...

    def sparse_sizes(self) -> tuple[int, int]: ...


# An `edge_index [2, edges]`, or a sparse transposed adjacency, which PyG calls `adj_t`.
EdgeInput: TypeAlias = "torch.Tensor | SparseAdjacency"


def is_from_torch(value: object) -> bool:
    """Whether the value is a torch module or a state dict.

    If torch has not been imported, the value can be neither, so the check never imports it.
    """
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(value, Mapping):
        return any(isinstance(item, torch.Tensor) for item in value.values())
    return isinstance(value, torch.nn.Module)


def private_copy(module: "torch.nn.Module") -> "torch.nn.Module":
    """Returns a deep copy of the module in eval mode, with its layers' caches turned off.

    A layer with `cached=True` would otherwise go on using the adjacency that it first saw, whatever
    graph it is given.
    """
    # Caches and what training left behind cannot always be copied, so they become None on the way.
    leftovers = {
        id(value): None
        for layer in module.modules()
        for name, value in vars(layer).items()
        if name.startswith("_cached_") or getattr(value, "grad_fn", None) is not None
        if not isinstance(value, int | float | str)  # Python shares these with other attributes.
    }
    module = copy.deepcopy(module, leftovers)
    for layer in module.modules():
        if getattr(layer, "cached", None) is True:
            vars(layer)["cached"] = False
    return module.eval()


def shallow_copy(
    module: "torch.nn.Module", cls: type, attributes: Mapping[str, object]
) -> "torch.nn.Module":
    """Returns an instance of `cls` that shares the module's weights and submodules.

    It also gets the given `attributes`. Methods among those, and methods that were bound to the
    module, are bound to the copy. The copy has its own dicts of submodules and of buffers, so
    entries can be added or removed without changing the module.
    """
    clone: torch.nn.Module = object.__new__(cls)
    for name, value in {**vars(module), **attributes}.items():
        if name in ("_modules", "_buffers"):
            value = copy.copy(value)
        elif isinstance(value, types.MethodType) and (
            value.__self__ is module or name in attributes
        ):
            value = types.MethodType(value.__func__, clone)
        vars(clone)[name] = value
    return clone


def graph_layers(module: "torch.nn.Module") -> "dict[str, torch.nn.Module]":
    """Returns the module's outermost `MessagePassing` layers, by name."""
    layers = {name: part for name, part in module.named_modules() if hasattr(part, "propagate")}
    inner = {id(part) for layer in layers.values() for part in list(layer.modules())[1:]}
    return {name: layer for name, layer in layers.items() if id(layer) not in inner}


def parameters_of(method: Callable[..., object]) -> list[inspect.Parameter]:
    """Returns the parameters of the method's signature, without `*args` and `**kwargs`."""
    found = inspect.signature(method).parameters.values()
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def call_by_signature(module: Any, data: "Data | HeteroData") -> object:
    """Calls a PyG module on `data`, with the arguments that the signature of its `forward` names.

    The call is `module(data)`, or `module(x, edges, ...)` with the edge attributes that `forward`
    names. If the data has an `edge_label_index`, that goes to `forward` if it asks for one.
    Otherwise it goes to the module's `decode`, together with the result of its `encode`.
    """
    pairs = next((s.edge_label_index for s in data.edge_stores if "edge_label_index" in s), None)
    takes_pairs = "edge_label_index" in inspect.signature(module.forward).parameters
    if hasattr(module, "encode") and not takes_pairs:
        if pairs is not None and hasattr(module, "decode"):
            return module.decode(_call(module.encode, module.encode, data, None), pairs)
        if module.forward.__name__ == "_forward_unimplemented":
            return _call(module.encode, module.encode, data, None)
    return _call(module, module.forward, data, pairs)


def _call(
    function: Callable[..., Result],
    method: Callable[..., object],
    data: "Data | HeteroData",
    pairs: "torch.Tensor | None",
) -> Result:
    """Calls `function` with the fields of `data` that the signature of `method` asks for.

    The two differ for a module, which is called itself but has its signature on `forward`. `pairs`
    is the value for `edge_label_index`.
    """
    parameters = parameters_of(method)
    required = [p.name for p in parameters if p.default is p.empty]
    if len(required) == 1 and required[0] != "x":
        return function(data)

    def field(name: str) -> object:
        if name == "edge_label_index":
            return pairs
        if hasattr(data, "node_types"):
            return data.collect(name.removesuffix("_dict"), allow_empty=True) or None
        return getattr(data, name, None)

    edges = field("edge_index")
    named = {
        p.name: field(p.name)
        for p in parameters[2:]
        if p.name in required or p.name.startswith((*EDGE_DATA, "edge_label_index"))
    }
    if lacking := [name for name in required[2:] if named[name] is None]:
        raise InputError(
            f"The module's forward takes {lacking[0]!r}, which the data lacks. Say how to call it: "
            "call=lambda module, data: module(data.x, data.edge_index, ...)."
        )
    given = {name: value for name, value in named.items() if value is not None}
    return function(field("x"), field("adj_t") if edges is None else edges, **given)


def ends_of(edges: Any) -> "tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]":
    """Returns the senders, receivers and values of an `edge_index` or of a sparse `adj_t`.

    `adj_t` is the transposed adjacency, so its rows are the receivers. The values are None if the
    edges carry none, as for an `edge_index`.
    """
    if hasattr(edges, "coo"):  # a `SparseTensor` of torch_sparse
        receivers, senders, values = edges.coo()
    elif hasattr(edges, "is_sparse") and (edges.is_sparse or edges.is_sparse_csr):
        entries = edges.to_sparse_coo()  # not coalesced, so that a repeated edge counts each time
        (receivers, senders), values = entries._indices(), entries._values()
    else:
        senders, receivers, values = edges[0], edges[1], None
    return senders, receivers, values
