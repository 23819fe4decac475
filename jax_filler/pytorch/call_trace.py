"""Watching one call of a module: which of its parts run, and what each is given."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from jax_filler.pytorch.argument_paths import Place, arguments
from jax_filler.pytorch.data import PygData, edges_by_relation
from jax_filler.support.pyg_modules import graph_layers, parameters_of

Call = Callable[[nn.Module, PygData], object]


@dataclasses.dataclass
class Step:
    """One run of a method of the submodule `name`.

    Only a graph layer, or a method that is given the data's edges, keeps its tensors.

    Attributes:
        names: those of its parameters.
        arguments: the leaves of its arguments, as they were at the start.
        inside: the steps that it made, at any depth.
    """

    name: str
    method: str
    is_layer: bool
    has_edges: bool
    names: list[str]
    arguments: list[tuple[Place, Any]]
    returned: Any = None
    inside: list["Step"] = dataclasses.field(default_factory=list)

    def find(self, wanted: Callable[[Any], bool]) -> tuple[Place, Any] | None:
        return next(((place, leaf) for place, leaf in self.arguments if wanted(leaf)), None)


@dataclasses.dataclass
class Trace:
    """`data` is as it was before the call, with the very tensors that the module got."""

    data: PygData
    steps: list[Step]
    result: Any


@contextlib.contextmanager
def intercepted(module: nn.Module, method: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For a while `handler(original, *args, **kwargs)` runs in place of the method."""
    original, before = getattr(module, method), vars(module).get(method)
    stand_in: Any = functools.partial(handler, original)
    stand_in.__name__ = getattr(original, "__name__", method)
    stand_in.__signature__ = inspect.signature(original)
    vars(module)[method] = stand_in
    try:
        yield
    finally:
        del vars(module)[method]
        if before is not None:
            vars(module)[method] = before


@torch.no_grad()
def trace(module: nn.Module, data: PygData, call: Call) -> Trace:
    """Sees the `forward` of each submodule, and the public methods of the module itself."""
    steps: list[Step] = []
    layers, edges = graph_layers(module), {id(e) for e in edges_by_relation(data).values()}

    def watch(name: str, method: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = [parameter.name for parameter in parameters_of(original)]
        leaves = list(arguments(names, args, kwargs))
        is_layer = name in layers and method == "forward"
        has_edges = any(id(leaf) in edges for _, leaf in leaves)
        step = Step(name, method, is_layer, has_edges, names, leaves * (is_layer or has_edges))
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
        return Trace(data, steps, call(module, copy.copy(data)))
