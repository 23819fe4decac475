"""Gives a module the methods that apply its repairs, by making it an instance of a new subclass.

A class survives every kind of copy, whereas a hook or a patched method may be lost. The module also
keeps its attributes and the names of its weights. Each submodule that has a part in a repair gets a
subclass of its own, whose methods wrap the original ones.

An *entry* is a method whose result is repaired, such as `forward`. An *output repair* is the set of
corrections around an entry: the screen, which drops edges before it runs, and backfill and the
blend, which change its result. A *relation* is one type of edges among a call's arguments.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, SupportsIndex

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.repaired import equations, scripting
from jax_filler.pytorch.repaired.arguments import Arguments, argument, fetch, replaced
from jax_filler.pytorch.repaired.edges import edge_list, screened
from jax_filler.pytorch.repaired.record import (
    BUFFER,
    FINGERPRINT,
    PROFILES,
    EdgeArgument,
    Entry,
    LayerRepair,
    OutputRepair,
    as_bytes,
    as_text,
    check_weights,
    fingerprint_of,
    from_json,
    from_state_dict,
    state_key,
)
from jax_filler.support.pyg_modules import shallow_copy

Function = Callable[..., object]
_read_plan = functools.lru_cache(16)(from_json)


class _Running(threading.local):
    """The output repairs that methods further up this thread's call stack are going to apply."""

    repairs: tuple[str, ...] = ()


_running = _Running()


class Repaired(nn.Module):
    """The first base of a repaired module's class, which makes it copy, save and load rightly.

    The class attributes hold the whole model's `RepairPlan` and the profiles of its training graph
    as JSON, what is needed to undo the repair, and this submodule's name in the model. That name is
    empty for the model itself, which alone saves and checks the fingerprint of the weights.
    """

    _plain_class: ClassVar[type]
    _plan_json: ClassVar[str]
    _profiles_json: ClassVar[str]
    _name_in_model: ClassVar[str]
    _repair_buffers: ClassVar[tuple[str, ...]]
    # Repaired methods that were attributes of the instance, as PyG's `Sequential` sets them.
    _instance_methods: ClassVar[dict[str, Function]]

    # Setting these to None makes `copy` use `__reduce_ex__`, even if the user's class defines them.
    __copy__ = __deepcopy__ = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Function, tuple[object, ...]]:
        """Copies or pickles the unrepaired module in its own way, and then repairs it again."""
        buffers = {name: self._buffers[name] for name in self._repair_buffers}
        repair = self._plan_json, self._name_in_model, buffers, self._profiles_json
        return repaired, (unrepaired(self), *repair)

    def __prepare_scriptable__(self) -> nn.Module:
        """Returns the form of this module that `torch.jit.script` compiles in its place."""
        plan = _read_plan(self._plan_json)
        return scripting.scriptable(self, self._name_in_model, plan, unrepaired)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Carries out `.to()` and its like, but keeps the corrections in float32 or wider."""
        before = {name: self.get_buffer(name) for name in self._repair_buffers}
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self.get_buffer(name)
            if new.dtype != old.dtype and (new.element_size() < 4 or name == BUFFER):
                self._buffers[name] = old.to(new.device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        """Adds the profiles, and a fingerprint of the weights as they are now."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._name_in_model:
            destination[prefix + FINGERPRINT] = fingerprint_of(dict(self.named_parameters()))
            if self._profiles_json:
                destination[prefix + PROFILES] = as_bytes(self._profiles_json)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Checks the incoming base weights, and takes out the entries that are not buffers.

        Torch calls this with its own copy of the dict, before it loads any submodule.
        """
        if not self._name_in_model:
            self._check_incoming(state_dict, prefix, state_dict.pop(prefix + FINGERPRINT, None))
            if (profiles := state_dict.pop(prefix + PROFILES, None)) is not None:
                type(self)._profiles_json = as_text(profiles)  # No other module has this class.
            mine = {
                k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)
            }
            if BUFFER in mine and from_state_dict(mine, self) == _read_plan(self._plan_json):
                # An older format's JSON has another length, which torch would refuse to load.
                state_dict[prefix + BUFFER] = as_bytes(self._plan_json).to(mine[BUFFER].device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_incoming(
        self, state_dict: Mapping[str, Tensor], prefix: str, fingerprint: Tensor | None
    ) -> None:
        """Raises unless the weights after loading will be those that the repair belongs to.

        Corrections that come with the state dict belong to its `fingerprint`. Those that stay
        belong to the module's present weights.
        """
        own = dict(self.named_parameters())
        weights = {name: state_dict.get(prefix + name, weight) for name, weight in own.items()}
        keys = (state_key(*key) for key in _read_plan(self._plan_json).buffers())
        comes = [prefix + key in state_dict for key in keys]
        if any(comes) and fingerprint is not None:
            check_weights(weights, fingerprint)
        if not all(comes):
            check_weights(weights, fingerprint_of(own))


def repaired(
    module: nn.Module,
    plan_json: str,
    name: str,
    buffers: Mapping[str, Tensor],
    profiles_json: str = "",
) -> nn.Module:
    """Gives one submodule its part of the model's repairs, in place, and returns it.

    Pickles call this function, so its signature must stay as it is.

    Args:
        module: the submodule, which must not be repaired yet.
        plan_json: the whole model's `RepairPlan`.
        name: the submodule's name in the model, which is empty for the model itself.
        buffers: the fitted arrays that this submodule holds.
        profiles_json: for the model itself, what `harden` recorded of the training graph.
    """
    plan = _read_plan(plan_json)
    methods: dict[str, Function] = {}

    def wrap(method: str, wrapper: Callable[..., Function], *settings: object) -> None:
        inner = methods.get(method) or _unbound(module, method)
        methods[method] = outer = wrapper(inner, *settings)
        # With `functools.wraps`, TorchScript would follow `__wrapped__` to the unrepaired source.
        outer.__name__, outer.__doc__ = method, inner.__doc__
        outer.__signature__ = inspect.signature(inner)  # type: ignore[attr-defined]
        # `torch.compile` keeps only a few programs for a code object, so each method gets its own.
        outer.__code__ = outer.__code__.replace(co_name=method)

    if name in plan.layers:
        wrap("forward", _with_filler, plan.layers[name])
    keyed = {f"{hash(plan_json)} {output.node_type}": output for output in plan.outputs}
    for key, output in keyed.items():
        if name in output.layers:
            wrap("forward", _guarded, key, scripting.skipped(f"The layer {name!r}", output))
        for entry in output.entries if name == output.owner else ():
            wrap(entry.method, _with_output_repair, key, output, entry)
    for buffer, values in buffers.items():
        module.register_buffer(buffer, values)
    attributes = {
        "_plain_class": type(module),
        "_plan_json": plan_json,
        "_profiles_json": profiles_json,
        "_name_in_model": name,
        "_repair_buffers": tuple(buffers),
        "_instance_methods": {m: vars(module).pop(m) for m in methods if m in vars(module)},
    }
    # Exporters run a GraphModule's graph and not its `forward`, so the result must not be one.
    is_graph = isinstance(module, torch.fx.GraphModule) and "forward" in methods
    bases = (Repaired,) if is_graph else (Repaired, type(module))
    module.__class__ = type(type(module).__name__, bases, methods | attributes)
    return module


def unrepaired(module: nn.Module) -> nn.Module:
    """Returns a shallow copy of the module without its repair. Its submodules stay repaired."""
    if not isinstance(module, Repaired):
        return shallow_copy(module, type(module), {})
    plain = shallow_copy(module, module._plain_class, module._instance_methods)
    for name in module._repair_buffers:
        del plain._buffers[name]
    return plain


def _unbound(module: nn.Module, name: str) -> Function:
    """Returns the module's method `name` as a function that takes the module first."""
    method = getattr(module, name)
    if isinstance(method, types.MethodType):
        return method.__func__
    return lambda _, *args, **kwargs: method(*args, **kwargs)


def _edges(
    rows: Tensor,
    relations: Sequence[EdgeArgument],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Iterator[tuple[Tensor, list[int], bool]]:
    """Yields `(edges, receivers, looped)` for each of the `relations` that the call has.

    The edges are moved to the device of `rows`. `receivers` lists the rows of the `edge_index` at
    which messages arrive, and `looped` says whether both ends are of one node type.
    """
    for relation in relations:
        if (edges := argument(relation.place, args, kwargs)) is not None:
            edges = edges if isinstance(edges, Tensor) else edge_list(edges)
            yield _beside(edges, rows), list(relation.receivers), relation.looped


def _degree(
    rows: Tensor,
    relations: Sequence[EdgeArgument],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Tensor:
    """Returns the number of the call's edges that arrive at each of the `rows`."""
    degree = equations.no_degree(rows)
    for relation in _edges(rows, relations, args, kwargs):
        degree = equations.add_degree(degree, *relation)
    return degree


def _links(
    rows: Tensor,
    relations: Sequence[EdgeArgument],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> list[Tensor]:
    """Returns the call's edges among nodes of the repaired type, whose features a student reads."""
    among = _edges(rows, [relation for relation in relations if relation.looped], args, kwargs)
    return [
        links for edges, receivers, _ in among for links in equations.links_of(edges, receivers)
    ]


def _beside(values: Tensor, other: Tensor) -> Tensor:
    """Returns `values` on the device of `other`. Layer-wise inference keeps its graph on the CPU.

    It does not call `.to()` without need, since a trace would record the device.
    """
    return values if values.device == other.device else values.to(other.device)


# Each wrapper reads the arguments before the original method runs, since that may write to them.


def _with_filler(inner: Function, repair: LayerRepair) -> Function:
    """Wraps a layer's `forward`, so that FILLER's term is added to its result."""
    place = repair.input._replace(path=())

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        arrays = {name: getattr(self, f"filler_{name}") for name in repair.arrays}
        h = argument(place, args, kwargs)
        h = h if isinstance(h, Tensor) else fetch(h, repair.input.path or (0,))
        term, degree = equations.filler_term(arrays, h), _degree(h, [repair.edges], args, kwargs)
        result = inner(self, *args, **kwargs)
        path = () if isinstance(result, Tensor) else (0,)  # Attention weights may follow.
        return replaced(
            result, path, equations.with_filler(arrays, fetch(result, path), term, degree)
        )

    return method


def _with_output_repair(inner: Function, key: str, repair: OutputRepair, entry: Entry) -> Function:
    """Wraps an entry, so that its edges are screened and its result is corrected.

    If one entry calls another, only the outer one applies the repair, which `key` identifies.
    """

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        outer = _running.repairs
        call: Arguments = args, kwargs
        if key in outer:
            return inner(self, *args, **kwargs)
        if (x := argument(entry.features, args, kwargs)) is not None:
            arrays = {
                kind: {name: _beside(getattr(self, buffer), x) for name, buffer in buffers.items()}
                for kind, buffers in repair.buffers.items()
            }
            if "screen" in arrays:
                call = screened(arrays["screen"], x, entry, *call)
            degree = _degree(x, entry.edges, *call)
            if "backfill" in arrays:
                predictions, share = equations.student(arrays["backfill"], x, degree)
            if "blend" in arrays:
                opinions = equations.estimates(arrays["blend"], x, _links(x, entry.edges, *call))
                in_range = equations.within_range(arrays["blend"], x)
        _running.repairs = (*outer, key)
        try:
            result = inner(self, *call[0], **call[1])
        finally:
            _running.repairs = outer
        if (given := fetch(result, entry.output)) is None:
            return result
        if x is None:
            raise InputError(f"The repair needs the nodes' features in {entry.features.name!r}.")
        outputs = _beside(equations.as_outputs(given, entry.squash), x)
        if "backfill" in arrays:
            outputs = equations.mixed(repair.task, outputs, predictions, share)
        if "blend" in arrays:
            outputs = equations.blended(
                repair.task, arrays["blend"], outputs, opinions, degree, in_range
            )
        if "calibration" in arrays:
            outputs = equations.calibrated(arrays["calibration"], outputs, degree)
        outputs = _beside(equations.as_given(outputs, given, entry.squash), given)
        return replaced(result, entry.output, outputs)

    return method


def _guarded(inner: Function, key: str, message: str) -> Function:
    """Wraps a layer's `forward`, so that it raises unless an entry of the repair `key` runs it.

    A call that reached the layer in another way would silently give unrepaired outputs.
    """

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        if key not in _running.repairs:
            raise InputError(message)
        return inner(self, *args, **kwargs)

    return method
