"""The class of a repaired module: a subclass of its own, whose methods apply the corrections.

A class survives every kind of copy, where a hook or a patched method may be lost, and the module
keeps its attributes and the names of its weights.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch import scripting, terms
from jax_filler.pytorch.argument_paths import argument, fetch, replaced
from jax_filler.pytorch.edge_changes import screened
from jax_filler.pytorch.fingerprint import check_weights, fingerprint_of
from jax_filler.pytorch.layout import (
    BUFFER,
    FINGERPRINT,
    PROFILES,
    Edges,
    Entry,
    LayerRepair,
    OutputRepair,
    as_bytes,
    as_text,
    from_json,
    from_state_dict,
)
from jax_filler.support.pyg_modules import ends_of, shallow_copy

Method = Callable[..., Any]
_read_layout = functools.lru_cache(16)(from_json)


class _Running(threading.local):
    """The output repairs that a method further up this thread's stack is going to apply."""

    repairs: tuple[str, ...] = ()


_running = _Running()


class Repaired(nn.Module):
    """Comes before the module's own class among the bases of a repaired one."""

    _plain_class: ClassVar[type]
    _layout_json: ClassVar[str]
    _profiles_json: ClassVar[str]
    _name_in_model: ClassVar[str]
    _repair_buffers: ClassVar[tuple[str, ...]]
    # The module's own methods that were attributes of the instance, as in PyG's `Sequential`.
    _instance_methods: ClassVar[dict[str, Method]]

    # These send `copy` to `__reduce_ex__`, also where the module's own class defines them.
    __copy__ = __deepcopy__ = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The module's own class does the copying, as it may have its own way."""
        buffers = {name: self._buffers[name] for name in self._repair_buffers}
        repair = self._layout_json, self._name_in_model, buffers, self._profiles_json
        return repaired, (unrepaired(self), *repair)

    def __prepare_scriptable__(self) -> nn.Module:
        layout = _read_layout(self._layout_json)
        return scripting.scriptable(self, self._name_in_model, layout, unrepaired)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The corrections follow `.to()`, but not below float32, whose range they need."""
        before: Any = {name: self._buffers[name] for name in self._repair_buffers}
        super()._apply(fn, recurse)
        for name, old in before.items():
            new: Any = self._buffers[name]
            if new.dtype != old.dtype and (new.element_size() < 4 or name == BUFFER):
                self._buffers[name] = old.to(new.device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        """The fingerprint is of the weights as they are now, so it follows any fine-tuning."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._name_in_model:
            destination[prefix + FINGERPRINT] = fingerprint_of(dict(self.named_parameters()))
            if self._profiles_json:
                destination[prefix + PROFILES] = as_bytes(self._profiles_json)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Torch calls this with its own copy of the dict, before it loads any submodule."""
        if not self._name_in_model:
            self._check_incoming(state_dict, prefix, state_dict.pop(prefix + FINGERPRINT, None))
            if (profiles := state_dict.pop(prefix + PROFILES, None)) is not None:
                type(self)._profiles_json = as_text(profiles)  # each module has a class of its own
            mine = {
                k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)
            }
            if BUFFER in mine and from_state_dict(mine, self) == _read_layout(self._layout_json):
                # An older version spells the same layout in another number of bytes.
                state_dict[prefix + BUFFER] = as_bytes(self._layout_json).to(mine[BUFFER].device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_incoming(
        self, state_dict: Mapping[str, Tensor], prefix: str, fingerprint: Tensor | None
    ) -> None:
        """The new weights must be those of each part of the repair, whether it comes or stays."""
        own = dict(self.named_parameters())
        weights = {name: state_dict.get(prefix + name, weight) for name, weight in own.items()}
        keys = (".".join(key).lstrip(".") for key in _read_layout(self._layout_json).buffers())
        comes = [prefix + key in state_dict for key in keys]
        if any(comes) and fingerprint is not None:
            check_weights(weights, fingerprint)
        if not all(comes):
            check_weights(weights, fingerprint_of(own))


def repaired(
    module: nn.Module,
    layout_json: str,
    name: str,
    buffers: Mapping[str, Tensor],
    profiles_json: str = "",
) -> nn.Module:
    """Gives the model's submodule `name` its part of the repairs. Pickles call this by name."""
    layout = _read_layout(layout_json)
    methods: dict[str, Method] = {}

    def wrap(method: str, wrapper: Callable[..., Method], *settings: Any) -> None:
        inner = methods.get(method) or _unbound(module, method)
        methods[method] = outer = wrapper(inner, *settings)
        # Not `functools.wraps`: TorchScript would follow `__wrapped__` to the unrepaired source.
        outer.__name__, outer.__doc__ = method, inner.__doc__
        outer.__signature__ = inspect.signature(inner)  # type: ignore[attr-defined]
        # `torch.compile` keeps only a few programs for each code object.
        outer.__code__ = outer.__code__.replace(co_name=method)

    if name in layout.layers:
        wrap("forward", _with_filler, layout.layers[name])
    keyed = {f"{hash(layout_json)} {output.node_type}": output for output in layout.outputs}
    for key, output in keyed.items():
        if name in output.layers:
            wrap("forward", _guarded, key, scripting.skipped(f"The layer {name!r}", output))
        for entry in output.entries if name == output.owner else ():
            wrap(entry.method, _with_output_repair, key, output, entry)
    for buffer, values in buffers.items():
        module.register_buffer(buffer, values)
    attributes = {
        "_plain_class": type(module),
        "_layout_json": layout_json,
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
    """A shallow copy without the module's own repair. Its submodules keep theirs."""
    if not isinstance(module, Repaired):
        return shallow_copy(module, type(module), {})
    plain = shallow_copy(module, module._plain_class, module._instance_methods)
    for name in module._repair_buffers:
        del plain._buffers[name]
    return plain


def _unbound(module: nn.Module, name: str) -> Method:
    method = getattr(module, name)
    if isinstance(method, types.MethodType):
        return method.__func__
    return lambda _, *args, **kwargs: method(*args, **kwargs)


def _edges(
    rows: Tensor, relations: Sequence[Edges], args: Any, kwargs: Any
) -> Iterator[tuple[Tensor, list[int], bool]]:
    """Those that the call has, beside the `rows`, each with its `receivers` and `looped`."""
    for relation in relations:
        if (edges := argument(relation.place, args, kwargs)) is not None:
            edges = edges if isinstance(edges, Tensor) else torch.stack(ends_of(edges)[:2])
            yield _beside(edges, rows), list(relation.receivers), relation.looped


def _degree(rows: Tensor, relations: Sequence[Edges], args: Any, kwargs: Any) -> Tensor:
    degree = terms.no_degree(rows)
    for relation in _edges(rows, relations, args, kwargs):
        degree = terms.add_degree(degree, *relation)
    return degree


def _links(rows: Tensor, relations: Sequence[Edges], args: Any, kwargs: Any) -> list[Tensor]:
    """Among nodes of the repaired type, since no other has the features that a student reads."""
    among = _edges(rows, [relation for relation in relations if relation.looped], args, kwargs)
    return [links for edges, receivers, _ in among for links in terms.links_of(edges, receivers)]


def _beside(values: Tensor, other: Tensor) -> Tensor:
    """Layer-wise inference keeps the graph on the host. A trace must not record a device."""
    return values if values.device == other.device else values.to(other.device)


# Each wrapper reads the arguments before the module runs, as that may write to them.


def _with_filler(inner: Method, repair: LayerRepair) -> Method:
    place = repair.input._replace(path=())

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arrays = {name: getattr(self, f"filler_{name}") for name in repair.arrays}
        h = argument(place, args, kwargs)
        h = h if isinstance(h, Tensor) else fetch(h, repair.input.path or (0,))
        term, degree = terms.filler_term(arrays, h), _degree(h, [repair.edges], args, kwargs)
        result = inner(self, *args, **kwargs)
        path = () if isinstance(result, Tensor) else (0,)  # with attention weights
        return replaced(result, path, terms.with_filler(arrays, fetch(result, path), term, degree))

    return method


def _with_output_repair(inner: Method, key: str, repair: OutputRepair, entry: Entry) -> Method:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer = _running.repairs
        if key in outer:
            return inner(self, *args, **kwargs)
        if (x := argument(entry.features, args, kwargs)) is not None:
            arrays = {
                kind: {name: _beside(getattr(self, buffer), x) for name, buffer in buffers.items()}
                for kind, buffers in repair.buffers.items()
            }
            if "screen" in arrays:
                args, kwargs = screened(arrays["screen"], x, entry, args, kwargs)
            degree = _degree(x, entry.edges, args, kwargs)
            if "backfill" in arrays:
                predictions, share = terms.student(arrays["backfill"], x, degree)
            if "blend" in arrays:
                opinions = terms.estimates(arrays["blend"], x, _links(x, entry.edges, args, kwargs))
                in_range = terms.within_range(arrays["blend"], x)
        _running.repairs = (*outer, key)
        try:
            result = inner(self, *args, **kwargs)
        finally:
            _running.repairs = outer
        if (given := fetch(result, entry.output)) is None:
            return result
        if x is None:
            raise InputError(f"The repair needs the nodes' features in {entry.features.name!r}.")
        outputs = _beside(terms.as_outputs(given, entry.squash), x)
        if "backfill" in arrays:
            outputs = terms.blend(repair.task, outputs, predictions, share)
        if "blend" in arrays:
            outputs = terms.blended(
                repair.task, arrays["blend"], outputs, opinions, degree, in_range
            )
        if "calibration" in arrays:
            outputs = terms.calibrated(arrays["calibration"], outputs, degree)
        outputs = _beside(terms.as_given(outputs, given, entry.squash), given)
        return replaced(result, entry.output, outputs)

    return method


def _guarded(inner: Method, key: str, message: str) -> Method:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if key not in _running.repairs:
            raise InputError(message)
        return inner(self, *args, **kwargs)

    return method
