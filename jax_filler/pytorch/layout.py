"""Where a module's repairs apply and what they read, and that record as JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.argument_paths import Path, Place
from jax_filler.support.pyg_modules import graph_layers

BUFFER = "hardening_layout"  # holds the JSON's bytes, so that a state dict has only tensors
# Two more entries of a state dict. No pass reads them, so they are no buffers of the module.
PROFILES, FINGERPRINT = "hardening_profiles", "hardening_fingerprint"
VERSION = 3


class Edges(NamedTuple):
    """One relation, as it counts towards a node's degree.

    Attributes:
        receivers: the rows of its `edge_index` at which messages arrive.
        looped: whether both ends are of one type, so that equal ids are a self loop.
    """

    place: Place
    receivers: tuple[int, ...]
    looped: bool


class LayerRepair(NamedTuple):
    """FILLER at one layer, which holds a buffer `filler_NAME` for each of the `arrays`."""

    input: Place
    edges: Edges
    arrays: tuple[str, ...] = ()


class Entry(NamedTuple):
    """A method that gives the repaired output.

    Attributes:
        squash: the form that its output keeps. `"softmax"` is for probabilities of classes that
            exclude each other, and `"sigmoid"` for independent ones; both are repaired as logits.
            `"fractions"` are plain values in 0..1, and `"shares"` also sum to 1. Any other is `""`.
        by_edge: its arguments with a row for each edge, but for those in a `Data` with the edges.
    """

    method: str
    features: Place
    edges: tuple[Edges, ...]
    output: Path
    squash: str = ""
    by_edge: tuple[Place, ...] = ()


class OutputRepair(NamedTuple):
    """The corrections of the graph and at the output, for one type of nodes.

    Attributes:
        owner: the submodule that has the entries, and the buffers.
        layers: those that refuse to run outside an entry, since that would skip the repair.
        buffers: by kind of correction and name of array, the name of its buffer.
    """

    node_type: str | None
    task: str
    owner: str
    entries: tuple[Entry, ...]
    layers: tuple[str, ...]
    buffers: Mapping[str, Mapping[str, str]]


class Layout(NamedTuple):
    layers: Mapping[str, LayerRepair]
    outputs: tuple[OutputRepair, ...]

    def buffers(self) -> Iterator[tuple[str, str]]:
        """The submodule and the name of each."""
        for layer, repair in self.layers.items():
            yield from ((layer, f"filler_{name}") for name in repair.arrays)
        for output in self.outputs:
            for names in output.buffers.values():
                yield from ((output.owner, name) for name in names.values())

    def changed_modules(self) -> set[str]:
        at_outputs = (name for output in self.outputs for name in (output.owner, *output.layers))
        return {"", *self.layers, *at_outputs}


def to_json(layout: Layout) -> str:
    def plain(value: Any) -> Any:
        value = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, tuple) else value

    return json.dumps({"version": VERSION, **plain(layout)})


def from_json(text: str) -> Layout:
    record = json.loads(text)
    if record["version"] > VERSION:
        raise InputError("A newer jax_filler hardened this module. Upgrade to load it.")
    layers = {
        name: LayerRepair(_place(**layer["input"]), _edges(**layer["edges"]), (*layer["arrays"],))
        for name, layer in record["layers"].items()
    }
    return Layout(layers, tuple(_output(**output) for output in record["outputs"]))


def from_state_dict(state_dict: Mapping[str, Any], module: nn.Module) -> Layout:
    if BUFFER not in state_dict:
        raise InputError("This is not the state dict of a hardened module.")
    text = as_text(state_dict[BUFFER])
    record = json.loads(text)
    return (
        _version_1(record, list(state_dict), module) if record["version"] == 1 else from_json(text)
    )


def as_bytes(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def as_text(data: Tensor) -> str:
    return bytes(data.tolist()).decode()


def _path(keys: list[Any]) -> Path:
    return tuple(tuple(key) if isinstance(key, list) else key for key in keys)


def _place(position: int | None, name: str | None, path: list[Any]) -> Place:
    return Place(position, name, _path(path))


def _edges(place: Any, receivers: list[int], looped: bool) -> Edges:
    return Edges(_place(**place), tuple(receivers), looped)


def _entry(
    method: str, features: Any, edges: list[Any], output: list[Any], squash: str, by_edge: Any = ()
) -> Entry:
    relations = tuple(_edges(**relation) for relation in edges)
    others = tuple(_place(**place) for place in by_edge)
    return Entry(method, _place(**features), relations, _path(output), squash, others)


def _output(entries: list[Any], layers: list[str], **rest: Any) -> OutputRepair:
    return OutputRepair(entries=tuple(_entry(**e) for e in entries), layers=tuple(layers), **rest)


def _version_1(record: Mapping[str, Any], keys: list[str], module: nn.Module) -> Layout:
    """It repaired `forward` alone, for one type of nodes, and only the keys say with what."""

    def arrays(owner: str, kind: str) -> tuple[str, ...]:
        prefix = f"{owner}.{kind}_".lstrip(".")
        return tuple(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    layers = {
        name: LayerRepair(_place(*site["input"]), Edges(_place(*site["edges"]), (1,), True), found)
        for name, site in record["sites"].items()
        if (found := arrays(name, "filler"))
    }
    if not (student := arrays("", "backfill")):
        return Layout(layers, ())
    edges = tuple(
        Edges(_place(*place), (1,), looped)
        for place, looped in zip(record["edges"], record["looped"], strict=True)
    )
    relations = [key for relation in edges for key in relation.place.path if isinstance(key, tuple)]
    features, output = _place(*record["features"]), _path(record["output"])
    repair = OutputRepair(
        relations[0][2] if relations else None,
        record["task"],
        "",
        (Entry("forward", features, edges, output, record["squash"] or ""),),
        tuple(name for name in graph_layers(module) if name),
        {"backfill": {name: f"backfill_{name}" for name in student}},
    )
    return Layout(layers, (repair,))
