"""Putting repairs into a module, and taking them out again. Nothing here needs JAX or PyG."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.fingerprint import check_weights
from jax_filler.pytorch.layout import (
    BUFFER,
    FINGERPRINT,
    PROFILES,
    Layout,
    as_bytes,
    as_text,
    from_json,
    from_state_dict,
    to_json,
)
from jax_filler.pytorch.repaired import Repaired, repaired, unrepaired
from jax_filler.support.pyg_modules import private_copy


class Repairs(NamedTuple):
    """All that hardening adds to a module.

    Attributes:
        buffers: at least those of the layout, by their submodule and name.
        profiles: what `harden` recorded of the training graph, as JSON, or else nothing.
    """

    layout: Layout
    buffers: Mapping[tuple[str, str], Tensor]
    profiles: str = ""


def restore(module: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """The hardened module whose `state_dict()` this is. It needs neither data nor JAX.

    Args:
        module: one of the original's architecture, with any weights. It is left as it is.
        state_dict: of the hardened module.

    Raises:
        InputError: if it is of another architecture, or its base weights have been exchanged.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GCN
        >>> from jax_filler import pytorch
        >>> cycle = Data(torch.randn(50, 4), torch.arange(50).unfold(0, 2, 1).T)
        >>> hardened, _ = pytorch.fit_filler(GCN(4, 8, 2, 3), cycle)
        >>> again = pytorch.restore(GCN(4, 8, 2, 3), hardened.state_dict())
        >>> again(cycle.x, cycle.edge_index).equal(hardened(cycle.x, cycle.edge_index))
        True
    """
    plain, _ = taken_apart(module)
    layout, weights = from_state_dict(state_dict, plain), dict(state_dict)
    del weights[BUFFER]
    profiles = as_text(weights.pop(PROFILES, as_bytes("")))
    fingerprint = weights.pop(FINGERPRINT, None)
    try:
        buffers = {key: weights.pop(".".join(key).lstrip(".")) for key in layout.buffers()}
        plain.load_state_dict(weights)
        if buffers and fingerprint is not None:
            check_weights(dict(plain.named_parameters()), fingerprint)
        return with_repairs(plain, Repairs(layout, buffers, profiles))
    except KeyError as error:
        raise InputError(f"The state dict lacks the repair's buffer {error}.") from error
    except (AttributeError, RuntimeError) as error:
        raise InputError(f"The state dict is of another architecture: {error}") from error


def with_repairs(plain: nn.Module, repairs: Repairs) -> nn.Module:
    """A copy of a module that has none."""
    module, layout, text = private_copy(plain), repairs.layout, to_json(repairs.layout)
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))
    dtype = torch.promote_types(like.dtype, torch.float32)
    buffers: dict[str, dict[str, Tensor]] = {name: {} for name in layout.changed_modules()}
    buffers[""][BUFFER] = as_bytes(text).to(like.device)
    for owner, name in layout.buffers():
        buffers[owner][name] = repairs.buffers[owner, name].to(like.device, dtype, copy=True)
    for name in buffers:
        repaired(
            module.get_submodule(name), text, name, buffers[name], "" if name else repairs.profiles
        )
    return module


def taken_apart(module: nn.Module) -> tuple[nn.Module, Repairs]:
    """A private copy without repairs, and those that it had."""
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, but got {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("Pass the module as it was before TorchScript, and script the result.")
    module = private_copy(getattr(module, "_orig_mod", module))  # as `torch.compile` names it
    if not isinstance(module, Repaired) or module._name_in_model:
        if any(isinstance(part, Repaired) for part in module.modules()):
            raise InputError("A part of this module is hardened. Pass that part, or its original.")
        return module, Repairs(Layout({}, ()), {})
    layout = from_json(module._layout_json)
    buffers = {(o, name): getattr(module.get_submodule(o), name) for o, name in layout.buffers()}
    plain = {id(part): unrepaired(part) for part in module.modules()}
    for part in plain.values():
        part._modules.update({key: plain.get(id(child)) for key, child in part._modules.items()})
    return plain[id(module)], Repairs(layout, buffers, module._profiles_json)
