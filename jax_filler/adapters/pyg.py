"""Imports a model that was trained in PyTorch Geometric as one of the built-in JAX models.

This file reads the weights, puts the layers in order and chooses the architecture. `pyg_layers.py`
converts each layer's weights, and `pyg_proof.py` checks the result against the original. To repair
a module and keep it in PyTorch, see `jax_filler.pytorch`.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import safetensors.numpy
from jax.typing import ArrayLike

from jax_filler import models
from jax_filler.adapters.pyg_layers import (
    CONVERTERS,
    Converted,
    Tensors,
    fold_batch_norms,
    with_todays_names,
)
from jax_filler.adapters.pyg_proof import ROUNDED, USE_HARDEN, agrees, proven
from jax_filler.adapters.tensors import to_numpy
from jax_filler.core import Params
from jax_filler.datasets.names import natural_order
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike
from jax_filler.models.base import ACTIVATIONS
from jax_filler.support.files import reading

if TYPE_CHECKING:
    import torch

# The class of a built-in model, and keyword arguments for it.
Architecture = tuple[type[models.GNN], dict[str, Any]]

# PyG's options that leave no trace in the weights, and the values that match the built-in layers.
_OPTIONS: dict[str, dict[str, tuple[str | bool, ...]]] = {
    "GCNConv": {"aggr": ("add", "sum"), "improved": (False,), "normalize": (True,)},
    "SAGEConv": {"aggr": ("mean",), "normalize": (False,)},
    "GATConv": {"aggr": ("add", "sum")},
    "GINConv": {"aggr": ("add", "sum")},
}
_COMMON_OPTIONS = {"flow": ("source_to_target",), "add_self_loops": (True,)}
_GIN_PARTS = {"Linear", "ReLU", "BatchNorm1d", "Dropout", "Identity", "ModuleList"}


def from_pyg(
    weights: "torch.nn.Module | Mapping[str, ArrayLike | torch.Tensor] | str | os.PathLike[str]",
    *,
    layers: Sequence[str] | None = None,
    activation: str | Callable[[jax.Array], jax.Array] | None = None,
    check: "tuple[GraphLike, ArrayLike | torch.Tensor] | None" = None,
    **settings: object,
) -> tuple[models.GNN, Params]:
    """Imports a stack of GCNConv, SAGEConv, GATConv or GINConv layers as a built-in model.

    The kind of layer, the widths and the number of heads are read from the weights. A BatchNorm
    after a layer is folded into that layer. Given a module, the function runs both it and the
    imported model on a small graph, where they must agree. Weights alone do not record a forward
    pass, so they need a `check` or the `activation`. It returns the model and its params.

    Args:
        weights: a torch module, its state dict, or the path of a safetensors file.
        layers: the layers' names in the order in which they run. They are needed only if neither
            the numbers in the names nor the widths tell the order.
        activation: the activation between the layers. By default it is the one that reproduces the
            module, or ReLU if there is only a `check`. By naming it for weights alone, you state
            that the model runs its layers in turn, with PyG's default options and nothing else.
        check: a graph and PyG's logits on it, which the imported model must reproduce. This catches
            differences that the weights do not record.
        **settings: further arguments for the built-in model, such as `dropout` or GAT's
            `negative_slope`.

    Raises:
        InputError: if the built-in model cannot equal the original, or fails the `check`.

    Example:
        >>> from torch_geometric.nn import GCN
        >>> imported, weights = jf.adapters.from_pyg(GCN(300, 16, 2, 6))
        >>> imported.apply(weights, graph).shape
        (2000, 6)
    """
    module = weights if hasattr(weights, "get_submodule") else None
    remaining = _read(weights) if module is not None else with_todays_names(_read(weights))
    stack = _in_order(_convert(remaining), layers)
    norms = fold_batch_norms(stack, remaining, module)
    _check_all_placed(remaining)
    if module is not None:
        settings = _module_settings(module, stack) | settings
    architecture, inferred = _ARCHITECTURES[stack[0].kind](stack)
    *hidden, classes = (layer.widths[1] for layer in stack)
    inferred |= {"hidden": tuple(hidden), "num_classes": classes, "layer_norm": False}
    if fixed := inferred.keys() & settings.keys():
        raise InputError(f"The weights decide {listed(sorted(fixed))}. Leave that out.")
    model = architecture(activation=activation or "relu", **{**inferred, **settings})
    arrays = {f"layer_{position}": layer.weights for position, layer in enumerate(stack)}
    params = jax.device_put({"params": arrays})
    if module is not None:
        candidates = list(ACTIVATIONS) if activation is None else [activation]
        model = proven(module, model, params, stack[0].widths[0], candidates, check is not None)
    elif check is None and activation is None:
        raise InputError(
            "Weights do not record a forward pass. Pass the module, or check=(graph, logits). Or "
            f"name the `activation`, if the model only runs the {stack[0].kind} layers "
            f"{listed(layer.name for layer in stack)} in turn, with PyG's default options"
            f"{' and each BatchNorm straight after its layer' * bool(norms)}."
        )
    if check is not None and not agrees(model, params, check[0], to_numpy(check[1]), ROUNDED):
        raise InputError(
            "The logits differ from PyG's. Check the activation, that the PyG model was in eval "
            f"mode, and that it has no skips or options that its weights do not show. {USE_HARDEN}"
        )
    return model, params


def _check_all_placed(remaining: Iterable[str]) -> None:
    """Raises if any key of the state dict is left over, since the model would differ without it."""
    if remaining := list(remaining):
        raise InputError(
            f"The built-in models have no place for {listed(remaining)}. They are plain stacks of "
            f"GCNConv, SAGEConv, GATConv or GINConv layers. {USE_HARDEN}"
        )


def _read(weights: object) -> dict[str, np.ndarray]:
    """Returns the state dict of a module, a mapping or a safetensors file, as float32 arrays."""
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser()
        if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin", ".pkl"):
            raise InputError(
                f"{path} is a pickle, which is not read here. Pass "
                "torch.load(path, weights_only=True), or save it as safetensors."
            )
        with reading(path):
            path.open("rb").close()  # Python's errors name the cause; those of safetensors do not.
            weights = safetensors.numpy.load_file(path)
    elif hasattr(weights, "state_dict"):
        weights = weights.state_dict()
    if not isinstance(weights, Mapping):
        raise InputError(
            f"Expected a module, a state dict or a path, not {type(weights).__name__}."
        )
    arrays = {}
    for name, values in weights.items():
        try:
            arrays[str(name)] = to_numpy(values).astype(np.float32)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"{name!r} is not a tensor with values. Of a checkpoint, pass only the state dict."
            ) from None
        if not np.isfinite(arrays[str(name)]).all():
            raise InputError(f"{name!r} is not finite.")
    return arrays


def _convert(remaining: dict[str, np.ndarray]) -> dict[str, Converted]:
    """Converts each layer of a known kind, by name, and removes its weights from `remaining`.

    The layers must all be of one kind, and only the weights of batch normalisations may remain.
    """
    found: dict[str, Converted] = {}
    for ending, convert in CONVERTERS.items():
        for key in [key for key in remaining if f".{key}".endswith(f".{ending}")]:
            name = key.removesuffix(ending).removesuffix(".")
            # `lin.weight` with `lin.bias` is a plain Linear. A layer that matches a second time has
            # an option that the built-in layers lack, so those weights stay and are refused.
            is_linear = ending == "lin.weight" and f"{key.removesuffix('weight')}bias" in remaining
            if name not in found and not is_linear and (name or not found):
                found[name] = convert(Tensors(name, remaining))
    if not found:
        raise InputError(
            f"The weights have no GCNConv, SAGEConv, GATConv or GINConv layer. {USE_HARDEN}"
        )
    norms = tuple(key.removesuffix("running_var") for key in remaining if "running_var" in key)
    _check_all_placed(key for key in remaining if not key.startswith(norms))
    if len({layer.kind for layer in found.values()}) > 1:
        kinds = ", ".join(f"{layer.name!r} is a {layer.kind}" for layer in found.values())
        raise InputError(f"A built-in model has layers of one kind, but {kinds}. {USE_HARDEN}")
    return found


def _in_order(found: dict[str, Converted], names: Sequence[str] | None) -> list[Converted]:
    """Returns the layers in the order in which they run, and checks that each feeds the next.

    The order is that of `names` if they are given. Otherwise it follows the numbers in the layers'
    names if these differ only in their numbers, and failing that the widths.
    """
    if names is not None and sorted(names) != sorted(found):
        raise InputError(f"`layers` must name each of {listed(found)} once.")
    if names is None and len({re.sub(r"\d+", "", name) for name in found}) == 1:
        names = sorted(found, key=natural_order)
    stack = _chain(list(found.values())) if names is None else [found[name] for name in names]
    for first, second in pairwise(stack):
        if first.widths[1] != second.widths[0]:
            raise InputError(
                f"{first.name!r} gives {first.widths[1]} features, but {second.name!r} takes "
                f"{second.widths[0]}. Each layer must feed the next; `layers` gives their order."
            )
    return stack


def _chain(rest: list[Converted]) -> list[Converted]:
    """Orders the layers by their widths, so that each one's output is the next one's input.

    The order of the state dict's keys is no guide, since a safetensors file sorts them.
    """
    stack, names = [], [layer.name for layer in rest]
    while rest:
        starts = [a for a in rest if all(a is b or a.widths[0] != b.widths[1] for b in rest)]
        if len(starts) != 1:
            raise InputError(f"In which order do {listed(names)} run? Pass it as `layers`.")
        stack += starts
        rest = [layer for layer in rest if layer is not starts[0]]
    return stack


def _module_settings(module: Any, stack: Sequence[Converted]) -> dict[str, object]:
    """Checks the options of the module's layers, and returns those that the built-in model takes.

    Options such as the kind of aggregation show on a module, but leave no trace in its state dict.
    """
    slopes = set()
    for layer in stack:
        conv = module.get_submodule(layer.name)
        if layer.kind not in (cls.__name__ for cls in type(conv).__mro__):
            raise InputError(f"{layer.name!r} is a {type(conv).__name__}, not a {layer.kind}.")
        for option, allowed in (_OPTIONS[layer.kind] | _COMMON_OPTIONS).items():
            if (value := getattr(conv, option, allowed[0])) not in allowed:
                raise InputError(
                    f"{layer.name!r} has {option}={value!r}, but the built-in layer has "
                    f"{allowed[0]!r}. {USE_HARDEN}"
                )
        if layer.kind == "GINConv":
            parts = {type(part).__name__ for part in conv.nn.modules() if not [*part.children()]}
            if others := sorted(parts - _GIN_PARTS):
                raise InputError(
                    f"The network in {layer.name!r} has a {others[0]}, but the built-in GIN's has "
                    "only linear maps and ReLU."
                )
        if layer.kind == "GATConv":
            slopes.add(conv.negative_slope)
    if len(slopes) > 1:
        raise InputError("The layers differ in negative_slope, but the built-in GAT has one.")
    return {"negative_slope": slopes.pop()} if slopes else {}


def _gat(stack: Sequence[Converted]) -> Architecture:
    """Returns the built-in GAT's class and the settings that these layers imply.

    If only some layers have a residual connection, the others get one of zeros, in place.
    """
    *hidden, last = (layer.weights["sender_attention"].shape for layer in stack)
    heads = hidden[0][0] if hidden else 1
    for layer, shape in zip(stack, hidden, strict=False):
        if shape != (heads, layer.widths[1] / heads):
            raise InputError(
                "The built-in GAT concatenates the same number of heads in each hidden layer, "
                f"but {layer.name!r} does not."
            )
    if last[1] != stack[-1].widths[1]:
        raise InputError(
            f"The built-in GAT averages the last heads, but {stack[-1].name!r} concatenates them."
        )
    skip = any("self_kernel" in layer.weights for layer in stack)
    for layer in stack if skip else ():
        layer.weights.setdefault("self_kernel", np.zeros(layer.widths, np.float32))
    return models.GAT, {"heads": heads, "output_heads": last[0], "skip": skip}


def _gin(stack: Sequence[Converted]) -> Architecture:
    """Returns the built-in GIN's class and the settings that these layers imply.

    Unless the MLPs' inner widths are all the same whole multiple of their output widths, their
    weights are padded with zeros, in place, to the widest.
    """
    depths = {sum(name.startswith("kernel") for name in layer.weights) for layer in stack}
    if len(depths) > 1:
        raise InputError("The layers' networks differ in depth, but the built-in GIN's do not.")
    depth = depths.pop()
    settings = {"mlp_depth": depth, "mlp_ratio": 1, "mlp_width": None}
    settings |= {"train_epsilon": True, "skip": False, "counts_loops": True}
    inner = [
        (layer, i, len(layer.weights[f"bias_{i}"])) for layer in stack for i in range(depth - 1)
    ]
    ratios = {width / layer.widths[1] for layer, _, width in inner}
    if len(ratios) == 1 and (ratio := ratios.pop()).is_integer():
        settings["mlp_ratio"] = int(ratio)
    elif inner:
        # Units with zero weights change nothing, so narrower networks fit in the widest.
        widest = settings["mlp_width"] = max(width for _, _, width in inner)
        for layer, i, width in inner:
            weights, more = layer.weights, (0, widest - width)
            weights[f"kernel_{i}"] = np.pad(weights[f"kernel_{i}"], ((0, 0), more))
            weights[f"bias_{i}"] = np.pad(weights[f"bias_{i}"], more)
            weights[f"kernel_{i + 1}"] = np.pad(weights[f"kernel_{i + 1}"], (more, (0, 0)))
    return models.GIN, settings


_ARCHITECTURES: dict[str, Callable[[Sequence[Converted]], Architecture]] = {
    "GCNConv": lambda stack: (
        models.GCN,
        {"skip": False, "normalisation": "symmetric", "counts_loops": True},
    ),
    "SAGEConv": lambda stack: (models.SAGE, {"include_self": False, "counts_loops": True}),
    "GATConv": _gat,
    "GINConv": _gin,
}
