"""Applying corrections inside a torch module. Nothing here calls JAX.

The arrays are buffers: `filler_*` on each corrected layer, and `backfill_*` on the module.
"""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.heads.head import BEND
from jax_filler.methods.backfill.student import BLOCK_ROWS, FARTHEST
from jax_filler.pyg_modules import ends_of, private_copy
from jax_filler.pytorch.places import argument, fetch, replaced

LAYOUT = "hardening_layout"  # JSON as bytes, so that a state dict holds nothing but tensors
LAYOUT_VERSION = 1
Layout = Mapping[str, Any]


def install(module: nn.Module, layout: Layout, buffers: Mapping[str, Tensor]) -> nn.Module:
    """Changes `module`. `buffers` are named as in its state dict."""
    like = next((own for own in module.parameters() if own.is_floating_point()), torch.zeros(()))
    dtype = torch.promote_types(like.dtype, torch.float32)
    for name, values in buffers.items():
        owner, _, own = name.rpartition(".")
        module.get_submodule(owner).register_buffer(own, values.to(like.device, dtype, copy=True))
    text = list(json.dumps({**layout, "version": LAYOUT_VERSION}).encode())
    module.register_buffer(LAYOUT, torch.tensor(text, dtype=torch.uint8, device=like.device))
    for name, places in layout["sites"].items():
        if hasattr(layer := module.get_submodule(name), "filler_kernel"):
            _wrap(layer, _with_filler, places)
    if hasattr(module, "backfill_kernel"):
        _wrap(module, _with_backfill, dict(layout))
    return module


def restore(module: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """The hardened module whose `state_dict()` this is. It needs no data and fits nothing.

    Args:
        module: one of the original's architecture, with any weights. It is left as it is.
        state_dict: of the hardened module.
    """
    if LAYOUT not in state_dict:
        raise InputError("This is not the state dict of a hardened module.")
    layout, plain = json.loads(bytes(state_dict[LAYOUT].tolist())), plain_copy(module)
    if layout["version"] > LAYOUT_VERSION:
        raise InputError("A newer jax_filler hardened this module. Upgrade to restore it.")
    added = {name: own for name, own in state_dict.items() if _is_ours(name) and name != LAYOUT}
    try:
        install(plain, layout, added).load_state_dict(state_dict)
    except (AttributeError, RuntimeError) as error:
        raise InputError(f"The state dict is of another architecture: {error}") from error
    return plain


def plain_copy(module: nn.Module) -> nn.Module:
    """A private copy, without the corrections that `install` may have given it."""
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, but got {type(module).__name__}.")
    module = private_copy(getattr(module, "_orig_mod", module))  # as `torch.compile` names it
    for layer in module.modules() if hasattr(module, LAYOUT) else ():
        while getattr(layer.forward, "func", None) in (_with_filler, _with_backfill):
            layer.forward = layer.forward.args[1]
        for name in [name for name, _ in layer.named_buffers(recurse=False) if _is_ours(name)]:
            delattr(layer, name)
    return module


def _is_ours(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("filler_", "backfill_", LAYOUT))


def _wrap(module: nn.Module, wrapper: Callable[..., Any], places: Any) -> None:
    """In place of `forward` and not as a hook, which a direct call of that would skip."""
    forward: Any = functools.partial(wrapper, module, module.forward, places)
    forward.__signature__ = inspect.signature(module.forward)
    module.forward = forward


def _degree(all_edges: list[Any], count: int, like: Tensor, looped: list[bool]) -> Tensor:
    """`[count, 1]`. Between two types of nodes, equal ids are no loop."""
    degree = like.new_zeros(count, dtype=torch.float32)
    for edges, can_loop in zip(all_edges, looped, strict=True):
        senders, receivers, _ = ends_of(edges)
        counted = senders != receivers if can_loop else torch.ones_like(senders)
        degree = degree.scatter_add(0, receivers.long(), counted.float())
    return degree[:, None]


def _with_filler(layer: Any, forward: Any, places: Layout, /, *args: Any, **kwargs: Any) -> Tensor:
    z, kernel = forward(*args, **kwargs), layer.filler_kernel
    h, edges = argument(places["input"], args, kwargs), argument(places["edges"], args, kwargs)
    degree = _degree([edges], z.shape[0], z, [True])
    load = layer.filler_mean_degree if hasattr(layer, "filler_mean_degree") else degree.mean()
    if hasattr(layer, "filler_degree_weight"):
        load = layer.filler_degree_weight * load * degree
    term = (h.to(kernel.dtype) @ kernel)[: z.shape[0]]
    return torch.addcmul(z, term, (1 + load) ** -layer.filler_exponent).to(z.dtype)


def _with_backfill(module: Any, forward: Any, layout: Layout, /, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    given, x = fetch(result, layout["output"]), argument(layout["features"], args, kwargs)
    outputs = as_outputs(given.to(module.backfill_kernel.dtype), layout["squash"])
    edges = [argument(place, args, kwargs) for place in layout["edges"]]
    degree = _degree(edges, x.shape[0], outputs, layout["looped"])[: outputs.shape[0]]
    share = module.backfill_strength / (module.backfill_strength + degree).clamp(min=1e-30)
    student = _student(module, x.to_dense()[: outputs.shape[0]].to(outputs.dtype), layout)
    blended = _blend(layout["task"], outputs, student, share)
    if layout["squash"]:
        blended = blended.exp() if layout["squash"] == "softmax" else blended.sigmoid()
    return replaced(result, layout["output"], blended.reshape(given.shape).to(given.dtype))


def as_outputs(given: Tensor, squash: str | None) -> Tensor:
    """`[nodes, width]`, and logits where the module ends in a softmax or a sigmoid."""
    outputs = given.reshape(given.shape[0], -1)
    if squash == "softmax":
        return outputs.clamp(min=1e-30).log()
    return outputs.logit(1e-7) if squash else outputs


def _student(module: Any, x: Tensor, layout: Layout) -> Tensor:
    kernel, scales = module.backfill_kernel, module.backfill_scales
    if not hasattr(module, "backfill_mean"):
        x = x * scales if layout["rescales"] else x
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return x @ kernel / lengths.clamp(min=1e-30) + module.backfill_bias

    def of_rows(rows: Tensor) -> Tensor:
        z, width = ((rows - module.backfill_mean) * scales).clamp(-FARTHEST, FARTHEST), x.shape[1]
        linear = torch.addmm(module.backfill_bias, z, kernel[:width])
        if not hasattr(module, "backfill_mixing"):
            return linear
        random = torch.addmm(module.backfill_shift, z, module.backfill_mixing).relu_()
        return torch.addmm(linear, random, kernel[width:])

    if torch.compiler.is_compiling():  # a loop would tie the program to one number of nodes
        return of_rows(x)
    return torch.cat([of_rows(rows) for rows in x.split(BLOCK_ROWS)])


def _blend(task: str, outputs: Tensor, student: Tensor, share: Tensor) -> Tensor:
    """As `Head.blend`."""
    if task in ("regression", "link"):
        return (1 - share) * outputs + share * student
    if task != "multilabel" and outputs.shape[1] > 1:
        return _blend_logits(outputs, student, share)
    shares = torch.stack([1 - student, student], 2) if task == "multilabel" else student[:, None]
    coins = torch.stack([torch.zeros_like(outputs), outputs], 2)
    return _blend_logits(coins, shares, share[..., None]).diff()[..., 0]


def _blend_logits(logits: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
    bend = BEND / shares.shape[-1]
    larger = (shares.abs() + (shares**2 + 4 * bend**2).sqrt()) / 2
    positive = torch.where(shares > 0, larger, bend**2 / larger)
    level = logits.logsumexp(-1, keepdim=True) - positive.sum(-1, keepdim=True).log()
    return torch.logaddexp(logits + torch.log1p(-weight), positive.log() + level + weight.log())
