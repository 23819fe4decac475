"""Puts repairs into a whole model, takes them out again, and restores them from a state dict.

A model is *plain* if it has no repairs. `module.py` repairs one submodule at a time, and the
functions here do so for every submodule that the `RepairPlan` names.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.repaired.module import Repaired, repaired, unrepaired
from jax_filler.pytorch.repaired.record import (
    BUFFER,
    FINGERPRINT,
    PROFILES,
    RepairPlan,
    as_bytes,
    as_text,
    check_weights,
    from_json,
    from_state_dict,
    state_key,
    to_json,
)
from jax_filler.support.pyg_modules import private_copy


class Repairs(NamedTuple):
    """All that hardening adds to a model.

    Attributes:
        plan: which submodules and methods are repaired, and with which buffers.
        buffers: the fitted arrays, by `(submodule's name, buffer's name)`. Any that the plan does
            not list are ignored.
        profiles: the statistics of the training graph that `harden` recorded to detect drift, as
            JSON, or an empty string.
    """

    plan: RepairPlan
    buffers: Mapping[tuple[str, str], Tensor]
    profiles: str = ""


def restore(module: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Rebuilds a hardened module from its `state_dict()`. It needs neither data nor JAX.

    Args:
        module: a module of the original architecture, with any weights. It is not changed.
        state_dict: the state dict of the hardened module.

    Raises:
        InputError: if the state dict is of another architecture, or its base weights were
            exchanged.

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
    plan, weights = from_state_dict(state_dict, plain), dict(state_dict)
    del weights[BUFFER]
    profiles = as_text(weights.pop(PROFILES, as_bytes("")))
    fingerprint = weights.pop(FINGERPRINT, None)
    try:
        buffers = {key: weights.pop(state_key(*key)) for key in plan.buffers()}
        plain.load_state_dict(weights)
        if buffers and fingerprint is not None:
            check_weights(dict(plain.named_parameters()), fingerprint)
        return with_repairs(plain, Repairs(plan, buffers, profiles))
    except KeyError as error:
        raise InputError(f"The state dict lacks the repair's buffer {error}.") from error
    except (AttributeError, RuntimeError) as error:
        raise InputError(f"The state dict is of another architecture: {error}") from error


def with_repairs(plain: nn.Module, repairs: Repairs) -> nn.Module:
    """Returns a copy of the unrepaired model `plain` that has these repairs."""
    module, plan, text = private_copy(plain), repairs.plan, to_json(repairs.plan)
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))
    dtype = torch.promote_types(like.dtype, torch.float32)
    buffers: dict[str, dict[str, Tensor]] = {name: {} for name in plan.changed_modules()}
    buffers[""][BUFFER] = as_bytes(text).to(like.device)
    for owner, name in plan.buffers():
        buffers[owner][name] = repairs.buffers[owner, name].to(like.device, dtype, copy=True)
    # The empty name is that of the model itself, which alone holds the profiles.
    for name in buffers:
        repaired(
            module.get_submodule(name), text, name, buffers[name], "" if name else repairs.profiles
        )
    return module


def corrections_around(module: object) -> dict[str, set[str]]:
    """Returns the arrays' names for each kind of correction other than FILLER that a model has.

    Those kinds act around the whole network, on its edges or on its outputs.
    """
    module = getattr(module, "_orig_mod", module)
    found: dict[str, set[str]] = collections.defaultdict(set)
    if isinstance(module, Repaired):
        for output in from_json(module._plan_json).outputs:
            for kind, buffers in output.buffers.items():
                found[kind] |= set(buffers)
    return dict(found)


def taken_apart(module: nn.Module) -> tuple[nn.Module, Repairs]:
    """Returns a private copy of the model without repairs, and the repairs that it had."""
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, but got {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("Pass the module as it was before TorchScript, and script the result.")
    module = private_copy(getattr(module, "_orig_mod", module))  # `torch.compile` wraps it.
    if not isinstance(module, Repaired) or module._name_in_model:
        if any(isinstance(part, Repaired) for part in module.modules()):
            raise InputError("A part of this module is hardened. Pass that part, or its original.")
        return module, Repairs(RepairPlan({}, ()), {})
    plan = from_json(module._plan_json)
    buffers = {(o, name): getattr(module.get_submodule(o), name) for o, name in plan.buffers()}
    plain = {id(part): unrepaired(part) for part in module.modules()}
    for part in plain.values():
        part._modules.update({key: plain.get(id(child)) for key, child in part._modules.items()})
    return plain[id(module)], Repairs(plan, buffers, module._profiles_json)
