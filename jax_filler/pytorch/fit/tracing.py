"""Watches one call of a module, and records which of its methods run and what each is given.

Tensors are recognised by their identity. That shows which argument holds the data's edges or
features, and which method's result is the model's output, whatever the signatures are.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TypeGuard, TypeVar

import torch
from torch import nn

from jax_filler.pytorch.fit.data import PygData, edges_by_relation
from jax_filler.pytorch.repaired.arguments import Place, arguments
from jax_filler.support.pyg_modules import graph_layers, parameters_of

Call = Callable[[nn.Module, PygData], object]
Found = TypeVar("Found")


@dataclasses.dataclass
class ModuleStep:
    """One call of a method of a submodule.

    To save memory, only a graph layer or a method that is given the data's edges keeps its tensors.

    Attributes:
        name: the submodule's name, which is empty for the model itself.
        method: the method's name.
        is_layer: whether this is the `forward` of a message-passing layer.
        has_edges: whether the data's own edges are among the arguments.
        names: the names of the method's parameters.
        arguments: the leaves of its arguments, as they were at the start of the call.
        returned: its result.
        inside: the calls that it made, at any depth.
    """

    name: str
    method: str
    is_layer: bool
    has_edges: bool
    names: list[str]
    arguments: list[tuple[Place, object]]
    returned: object = None
    inside: list["ModuleStep"] = dataclasses.field(default_factory=list)

    def find(self, wanted: Callable[[object], TypeGuard[Found]]) -> tuple[Place, Found] | None:
        """Returns the first argument that is `wanted` with its place, or None if there is none."""
        return next(((place, leaf) for place, leaf in self.arguments if wanted(leaf)), None)


@dataclasses.dataclass
class CallTrace:
    """The record of one call of a model.

    Attributes:
        data: the data as it was before the call, holding the very tensors that the module got.
        steps: the calls of methods, in the order in which they began.
        result: what the whole call returned.
    """

    data: PygData
    steps: list[ModuleStep]
    result: object


@contextlib.contextmanager
def intercepted(module: nn.Module, method: str, handler: Callable[..., object]) -> Iterator[None]:
    """Makes `handler(original, *args, **kwargs)` run in place of the method, inside the context."""
    original, before = getattr(module, method), vars(module).get(method)
    stand_in = functools.partial(handler, original)
    name, signature = getattr(original, "__name__", method), inspect.signature(original)
    vars(stand_in).update(__name__=name, __signature__=signature)
    vars(module)[method] = stand_in
    try:
        yield
    finally:
        del vars(module)[method]
        if before is not None:
            vars(module)[method] = before


@torch.no_grad()
def trace(module: nn.Module, data: PygData, call: Call) -> CallTrace:
    """Runs `call(module, data)`, watching each submodule's `forward` and the public methods."""
    steps: list[ModuleStep] = []
    layers, edges = graph_layers(module), {id(e) for e in edges_by_relation(data).values()}

    def watch(
        name: str, method: str, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        names = [parameter.name for parameter in parameters_of(original)]
        leaves = list(arguments(names, args, kwargs))
        is_layer = name in layers and method == "forward"
        has_edges = any(id(leaf) in edges for _, leaf in leaves)
        kept = leaves if is_layer or has_edges else []
        step = ModuleStep(name, method, is_layer, has_edges, names, kept)
        steps.append(step)
        start, returned = len(steps), original(*args, **kwargs)
        step.returned, step.inside = returned if step.arguments else None, steps[start:]
        return returned

    methods = [
        name
        for name, function in inspect.getmembers(type(module), inspect.isfunction)
        if not (name.startswith("_") or hasattr(nn.Module, name))
    ]
    watched = [("", module, method) for method in methods]
    watched += [(name, part, "forward") for name, part in module.named_modules()]
    with contextlib.ExitStack() as stack:
        for name, part, method in watched:
            if not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(
                    intercepted(part, method, functools.partial(watch, name, method))
                )
        return CallTrace(data, steps, call(module, copy.copy(data)))
