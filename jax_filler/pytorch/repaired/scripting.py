"""Rewrites a repaired module for TorchScript, which compiles source code and takes no `*args`.

The wrappers in `module.py` accept any arguments, so TorchScript cannot compile them. Here each
repaired method is written out as source text with the original's signature. It calls the same
`equations`, and calls the original method on a child module named `unrepaired`.

An *entry* is a method whose result is repaired. A method's *body* is a list of lines of source, in
which `_CALL` stands for the call of the original method.
"""

import inspect
import itertools
import linecache
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jax_filler.pytorch.repaired import equations
from jax_filler.pytorch.repaired.arguments import Path, Place
from jax_filler.pytorch.repaired.record import (
    EdgeArgument,
    Entry,
    LayerRepair,
    OutputRepair,
    RepairPlan,
)
from jax_filler.support.pyg_modules import SparseAdjacency, shallow_copy

_numbers = itertools.count()
_CALL = "<the original method>"


def skipped(what: str, repair: OutputRepair) -> str:
    """Returns the error message for a call into the model that would bypass the repair."""
    methods = ", ".join(f"{repair.owner}.{entry.method}".lstrip(".") for entry in repair.entries)
    return (
        f"{what} ran outside {methods}, which would skip this hardened module's repair. To have "
        "another method repaired too, list it when you harden: call=[lambda module, data: "
        "module(data.x, data.edge_index), lambda module, data: module.inference(...)]. For "
        "values from inside the model, use the original module."
    )


def scriptable(
    module: nn.Module, name: str, plan: RepairPlan, unrepaired: Callable[[nn.Module], nn.Module]
) -> nn.Module:
    """Returns a shallow copy of `module` and of all below it, with methods that can be scripted.

    `name` is the module's name in the whole model, and `unrepaired` removes one module's wrappers.
    """
    paths = {id(part): path for path, part in module.named_modules(prefix=name)}
    done: dict[int, nn.Module] = {}

    def convert(part: nn.Module) -> nn.Module:
        if isinstance(part, torch.jit.ScriptModule):
            return part
        if id(part) not in done:
            plain = unrepaired(part)
            plain._modules.update(
                {key: convert(child) for key, child in part._modules.items() if child is not None}
            )
            bodies = _bodies(plain, paths[id(part)], plan)
            done[id(part)] = _with_methods(plain, part._buffers, bodies) if bodies else plain
        return done[id(part)]

    return convert(module)


def _bodies(module: nn.Module, name: str, plan: RepairPlan) -> dict[str, list[str]]:
    """Returns the lines of each method that changes. They leave its return value in `_result`."""
    bodies: dict[str, list[str]] = {}
    if name in plan.layers:
        bodies["forward"] = _filler(plan.layers[name])
    for number, repair in enumerate(plan.outputs):
        for entry in repair.entries if name == repair.owner else ():
            inner = bodies.get(entry.method, [_CALL])
            bodies[entry.method] = _output(repair, entry, f"_{number}", inner)
    for repair in plan.outputs:
        for method in _ways_around(module, repair) if name in ("", repair.owner) else ():
            refusal = f"    raise RuntimeError({skipped(f'The method {method}', repair)!r})"
            # The call is never reached, but gives the method its return type.
            bodies.setdefault(method, ["if self.refuses:", refusal, _CALL])
    return bodies


def _ways_around(module: nn.Module, repair: OutputRepair) -> Iterator[str]:
    """Yields the module's methods whose code names a layer that must only run inside an entry.

    Calling such a method would skip the repair. In Python the layer itself refuses, but it needs
    thread-local state for that, which a script lacks. So these methods are made to raise instead.
    """
    below = (layer.removeprefix(repair.owner).lstrip(".") for layer in repair.layers)
    parts = {layer.partition(".")[0] for layer in below}

    def names(code: types.CodeType) -> set[str]:
        nested = (names(value) for value in code.co_consts if isinstance(value, types.CodeType))
        return set(code.co_names).union(*nested)

    for method in dir(type(module)):
        function = inspect.getattr_static(type(module), method)
        is_users = method == "forward" or not hasattr(nn.Module, method)
        if not is_users or not inspect.isfunction(function) or "reset" in method:
            continue
        if parts & names(inspect.unwrap(function).__code__):
            yield method


def _filler(repair: LayerRepair) -> list[str]:
    """Returns the lines that do what `module._with_filler` does."""
    arrays = _dictionary({name: f"filler_{name}" for name in repair.arrays})
    return [
        f"_h = _first_tensor({repair.input.name})",
        f"_term = _equations.filler_term({arrays}, _h)",
        *_degree("_degree", "_h", [repair.edges]),
        _CALL,
        f"_result = _equations.with_filler({arrays}, _result, _term, _degree)",
    ]


def _output(repair: OutputRepair, entry: Entry, tag: str, inner: list[str]) -> list[str]:
    """Returns the lines that do what `module._with_output_repair` does, around the lines `inner`.

    `tag` keeps the variables of the repairs for several types of nodes apart.
    """
    arrays = {kind: _dictionary(names) for kind, names in repair.buffers.items()}
    x, degree, given = f"_x{tag}", f"_degree{tag}", f"_result{_subscripts(entry.output)}"
    before = [f"{x} = _first_tensor({_value(entry.features)})"]
    before += _screen(arrays["screen"], x, entry) if "screen" in arrays else ()
    before += _degree(degree, x, entry.edges)
    after = [f"_outputs = _equations.as_outputs({given}, {entry.squash!r})"]
    if "backfill" in arrays:
        student = f"_student{tag}, _share{tag}"
        before.append(f"{student} = _equations.student({arrays['backfill']}, {x}, {degree})")
        after.append(f"_outputs = _equations.mixed({repair.task!r}, _outputs, {student})")
    if "blend" in arrays:
        links, opinions, in_range = f"_links{tag}", f"_opinions{tag}", f"_in_range{tag}"
        before += _links(links, entry.edges)
        before.append(f"{opinions} = _equations.estimates({arrays['blend']}, {x}, {links})")
        before.append(f"{in_range} = _equations.within_range({arrays['blend']}, {x})")
        read = f"{arrays['blend']}, _outputs, {opinions}, {degree}, {in_range}"
        after.append(f"_outputs = _equations.blended({repair.task!r}, {read})")
    if "calibration" in arrays:
        after.append(
            f"_outputs = _equations.calibrated({arrays['calibration']}, _outputs, {degree})"
        )
    outputs = f"_equations.as_given(_outputs, {given}, {entry.squash!r})"
    after.append(f"{given}.copy_({outputs})" if entry.output else f"_result = {outputs}")
    return [*before, *inner, *after]


def _screen(arrays: str, x: str, entry: Entry) -> Iterator[str]:
    """Yields the lines that replace the edge arguments by the parts that pass the screen."""
    ((place, receivers, _),) = entry.edges
    yield f"_edges = _first_tensor({_value(place)})"
    yield "if _edges.layout != _equations.torch.strided:"
    yield "    raise RuntimeError('In TorchScript the screen needs an edge_index.')"
    yield f"_kept = _equations.kept_edges({arrays}, {x}, _edges, {len(receivers)})"
    yield f"{_value(place)} = _edges[:, _kept]"
    for values in map(_value, entry.by_edge):
        yield f"if {values} is not None:"
        yield f"    {values} = {values}[_kept]"


def _degree(name: str, rows: str, relations: Sequence[EdgeArgument]) -> Iterator[str]:
    """Yields the lines that count each row's incoming edges into the variable `name`."""
    yield f"{name} = _equations.no_degree({rows})"
    for place, receivers, looped in relations:
        settings = f"_edge_tensor({_value(place)}), {list(receivers)}, {looped}"
        yield from _if_given(place, f"{name} = _equations.add_degree({name}, {settings})")


def _links(name: str, relations: Sequence[EdgeArgument]) -> Iterator[str]:
    """Yields the lines that list the edges among nodes of the repaired type in `name`."""
    yield f"{name} = []"
    for place, receivers, _ in (relation for relation in relations if relation.looped):
        links = f"_equations.links_of(_edge_tensor({_value(place)}), {list(receivers)})"
        yield from _if_given(place, f"{name}.extend({links})")


def _if_given(place: Place, line: str) -> Iterator[str]:
    """Yields `line`, under a condition if `place` is in a dict that may lack this relation."""
    if is_keyed := bool(place.path) and isinstance(place.path[-1], str):
        yield f"if {place.path[-1]!r} in {_value(place._replace(path=place.path[:-1]))}:"
    yield "    " * is_keyed + line


def _dictionary(buffers: Mapping[str, str]) -> str:
    """Returns the source of a dict from each array's name to its buffer."""
    return "{" + ", ".join(f"{name!r}: self.{buffer}" for name, buffer in buffers.items()) + "}"


def _value(place: Place) -> str:
    """Returns the source of the expression that reads the argument at `place`."""
    return f"{place.name}{_subscripts(place.path)}"


def _subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _with_methods(
    plain: nn.Module, buffers: Mapping[str, Tensor | None], bodies: Mapping[str, list[str]]
) -> nn.Module:
    """Returns a copy of `plain` with these buffers, whose methods have these `bodies`."""
    methods = {name: _compiled(getattr(plain, name), name, body) for name, body in bodies.items()}
    # Under the original's name, TorchScript would seek the original's overloads in this class.
    module = shallow_copy(
        plain, type(f"Hardened{type(plain).__name__}", (type(plain),), methods), {}
    )
    for name in methods:
        vars(module).pop(name, None)
    # The user's hooks run once, around the repaired method.
    plain._forward_hooks, plain._forward_pre_hooks = {}, {}
    module._buffers.update(buffers)
    module.unrepaired, vars(module)["refuses"] = plain, True
    return module


def _compiled(original: types.MethodType, name: str, body: Sequence[str]) -> Callable[..., object]:
    """Defines a function with the signature of `original` and these lines as its body.

    Its source goes into `linecache`, where TorchScript looks for it.
    """
    scope = {
        **inspect.unwrap(original).__globals__,
        "_equations": equations,
        "_first_tensor": _first_tensor,
    }
    sparse = sys.modules.get("torch_sparse")
    scope["_edge_tensor"] = _first_tensor if sparse is None else _edge_tensor(sparse.SparseTensor)
    declared, passed = ["self"], []
    for number, parameter in enumerate(inspect.signature(original).parameters.values()):
        # It selects among the overloads of PyG's attention layers, and was off in the fit.
        if parameter.name == "return_attention_weights":
            continue
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        passed.append(text if "*" in text else f"{text}={text}")
        if isinstance(parameter.annotation, str):
            text += f": {parameter.annotation!r}"
        elif parameter.annotation is not parameter.empty:
            scope[f"_type_{number}"], text = parameter.annotation, f"{text}: _type_{number}"
        if parameter.default is not parameter.empty:
            scope[f"_default_{number}"], text = parameter.default, f"{text} = _default_{number}"
        declared.append(text)
    call = f"_result = self.unrepaired.{name}({', '.join(passed)})"
    lines = [call if line == _CALL else line for line in (*body, "return _result")]
    source = "\n    ".join([f"def {name}({', '.join(declared)}):", *lines]) + "\n"
    file = f"<hardened method {next(_numbers)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    vars(scope[name]).update({k: v for k, v in vars(original).items() if "torchscript" in k})
    return scope[name]


def _first_tensor(value: Any) -> Tensor:
    """Returns the tensor, or the first of a pair, from a union that PyG's layers declare."""
    if isinstance(value, Tensor):
        return value
    if torch.jit.isinstance(value, tuple[Tensor, Tensor | None]):
        return value[0]
    raise RuntimeError("The repair needs a tensor here.")


def _edge_tensor(sparse_tensor: type[SparseAdjacency]) -> Callable[[object], Tensor]:
    """Returns a version of `_first_tensor` that also converts torch_sparse's `SparseTensor`."""

    def edge_tensor(edges: Any) -> Tensor:
        if isinstance(edges, sparse_tensor):
            receivers, senders, _ = edges.coo()
            return torch.stack([senders, receivers])
        return _first_tensor(edges)

    return edge_tensor
