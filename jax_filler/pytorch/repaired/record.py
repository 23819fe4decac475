"""What a repaired module records of its repairs, and how a state dict stores that.

The `RepairPlan` says which methods are repaired, where they find the features and the edges among
their arguments, and which buffers hold the fitted arrays. The *fingerprint* is a sample of entries
from each of the model's own weights, and ties the repair to the weights that it was fitted for. The
*profiles* are statistics of the training graph, by which drift is detected. A *relation* is one
type of edges. docs/reference/file-formats.md describes the format, in which the fields of these
records are the keys of the JSON.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.repaired.arguments import Path, Place
from jax_filler.support.pyg_modules import graph_layers

# The buffer that holds the plan's JSON, as bytes, so that a state dict has only tensors.
BUFFER = "hardening_layout"
# Two more entries of a state dict. No forward pass reads them, so they are not buffers.
PROFILES, FINGERPRINT = "hardening_profiles", "hardening_fingerprint"
VERSION = 3
# The kinds of correction that `equations.py` can apply.
KINDS = ("filler", "screen", "backfill", "blend", "calibration")

_SAMPLES, _GOLDEN_RATIO = 32, 0.6180339887498949
# A fingerprint must still match after a cast to bfloat16, which keeps 8 bits of each weight, and to
# float16, in which tiny weights vanish.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.02, 1e-6


JsonObject = Mapping[str, Any]


class EdgeArgument(NamedTuple):
    """The edges of one relation among a call's arguments, and how they count towards degrees.

    Attributes:
        place: where the `edge_index` or `adj_t` is.
        receivers: the rows of the `edge_index` at which messages arrive: `(1,)` in PyG's usual
            direction, and both rows if messages cross each edge both ways.
        looped: whether both ends are of one node type, so that equal ids make a self loop.
    """

    place: Place
    receivers: tuple[int, ...]
    looped: bool


class LayerRepair(NamedTuple):
    """FILLER's correction at one message-passing layer.

    Attributes:
        input: where the layer's `forward` gets the node states.
        edges: where it gets the edges.
        arrays: the names of the fitted arrays. The layer has a buffer `filler_NAME` for each.
    """

    input: Place
    edges: EdgeArgument
    arrays: tuple[str, ...] = ()


class Entry(NamedTuple):
    """A method whose result is repaired, and so an entry point into the repaired model.

    Attributes:
        method: its name.
        features: where it gets the features of the repaired nodes.
        edges: where it gets each relation that leads into those nodes.
        output: the keys that lead to those nodes' outputs in the method's result.
        squash: the form that the outputs keep. `"softmax"` is for probabilities of classes that
            exclude each other, and `"sigmoid"` for independent ones; both are repaired as logits.
            `"fractions"` are plain values between 0 and 1, and `"shares"` also sum to 1. Any other
            form is `""`.
        by_edge: the method's other arguments with a row for each edge, which must be shortened too
            when the screen drops edges. Tensors in the same `Data` as the edges are found without
            being listed.
    """

    method: str
    features: Place
    edges: tuple[EdgeArgument, ...]
    output: Path
    squash: str = ""
    by_edge: tuple[Place, ...] = ()


class OutputRepair(NamedTuple):
    """The corrections around the whole network, for one type of nodes.

    The screen acts on an entry's edges before it runs. Backfill and the blend act on its result.

    Attributes:
        node_type: the type in a `HeteroData`, or None for a `Data`.
        task: the task's name, which decides how outputs are mixed.
        owner: the name of the submodule that has the entries and the buffers.
        entries: the methods that are repaired.
        layers: the submodules that refuse to run outside an entry, since that would skip the
            repair.
        buffers: the name of the buffer for each kind of correction and each of its arrays.
    """

    node_type: str | None
    task: str
    owner: str
    entries: tuple[Entry, ...]
    layers: tuple[str, ...]
    buffers: Mapping[str, Mapping[str, str]]


class RepairPlan(NamedTuple):
    """Where all of a model's repairs apply.

    Attributes:
        layers: FILLER's corrections, by the layer's name.
        outputs: the other corrections, for each repaired type of nodes.
    """

    layers: Mapping[str, LayerRepair]
    outputs: tuple[OutputRepair, ...]

    def buffers(self) -> Iterator[tuple[str, str]]:
        """Yields the submodule's name and the buffer's name for each fitted array."""
        for layer, repair in self.layers.items():
            yield from ((layer, f"filler_{name}") for name in repair.arrays)
        for output in self.outputs:
            for names in output.buffers.values():
                yield from ((output.owner, name) for name in names.values())

    def changed_modules(self) -> set[str]:
        """Returns the names of the submodules that get a new class, with `""` for the model."""
        at_outputs = (name for output in self.outputs for name in (output.owner, *output.layers))
        return {"", *self.layers, *at_outputs}


def to_json(plan: RepairPlan) -> str:
    """Returns the plan as JSON, in the present version of the format."""

    def plain(value: object) -> object:
        value = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, tuple) else value

    return json.dumps(plain({"version": VERSION, **plan._asdict()}))


def from_json(text: str) -> RepairPlan:
    """Reads a plan of version 2 or later."""
    record = json.loads(text)
    if record["version"] > VERSION:
        raise InputError("A newer jax_filler hardened this module. Upgrade to load it.")
    layers = {name: _layer(layer) for name, layer in record["layers"].items()}
    return RepairPlan(layers, tuple(map(_output, record["outputs"])))


def from_state_dict(state_dict: Mapping[str, Tensor], module: nn.Module) -> RepairPlan:
    """Reads the plan of any version from a state dict. `module` has its architecture."""
    if BUFFER not in state_dict:
        raise InputError("This is not the state dict of a hardened module.")
    text = as_text(state_dict[BUFFER])
    record = json.loads(text)
    return (
        _version_1(record, list(state_dict), module) if record["version"] == 1 else from_json(text)
    )


def state_key(owner: str, buffer: str) -> str:
    """Returns the key that a buffer of the submodule `owner` has in the model's state dict."""
    return f"{owner}.{buffer}" if owner else buffer


def as_bytes(text: str) -> Tensor:
    """Returns the text as a tensor of its UTF-8 bytes."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def as_text(data: Tensor) -> str:
    """Undoes `as_bytes`."""
    return bytes(data.tolist()).decode()


def _path(keys: list[int | str | list[str]]) -> Path:
    return tuple(tuple(key) if isinstance(key, list) else key for key in keys)


def _place(position: int | None, name: str | None, path: list[int | str | list[str]]) -> Place:
    return Place(position, name, _path(path))


def _edges(record: JsonObject) -> EdgeArgument:
    return EdgeArgument(_place(**record["place"]), tuple(record["receivers"]), record["looped"])


def _layer(record: JsonObject) -> LayerRepair:
    return LayerRepair(_place(**record["input"]), _edges(record["edges"]), tuple(record["arrays"]))


def _entry(record: JsonObject) -> Entry:
    return Entry(
        record["method"],
        _place(**record["features"]),
        tuple(map(_edges, record["edges"])),
        _path(record["output"]),
        record["squash"],
        tuple(_place(**place) for place in record.get("by_edge", ())),
    )


def _output(record: JsonObject) -> OutputRepair:
    entries, layers = tuple(map(_entry, record["entries"])), tuple(record["layers"])
    return OutputRepair(
        record["node_type"], record["task"], record["owner"], entries, layers, record["buffers"]
    )


def _version_1(record: JsonObject, keys: list[str], module: nn.Module) -> RepairPlan:
    """Reads a plan of version 1, which repaired only `forward`, for one type of nodes.

    That version did not list the arrays, so they are found among the state dict's `keys`.
    """

    def arrays(owner: str, kind: str) -> tuple[str, ...]:
        prefix = state_key(owner, f"{kind}_")
        return tuple(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    layers = {
        name: LayerRepair(
            _place(*site["input"]), EdgeArgument(_place(*site["edges"]), (1,), True), found
        )
        for name, site in record["sites"].items()
        if (found := arrays(name, "filler"))
    }
    if not (student := arrays("", "backfill")):
        return RepairPlan(layers, ())
    edges = tuple(
        EdgeArgument(_place(*place), (1,), looped)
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
    return RepairPlan(layers, (repair,))


def fingerprint_of(weights: Mapping[str, Tensor]) -> Tensor:
    """Returns some entries of each weight, as `[weights, samples]` in the order of their names."""
    rows = [_sampled(weights[name]) for name in sorted(weights)]
    return torch.stack(rows) if rows else torch.zeros(0, _SAMPLES)


def check_weights(weights: Mapping[str, Tensor], fingerprint: Tensor) -> None:
    """Raises unless the weights match the fingerprint, in any precision and on any device."""
    found, expected = fingerprint_of(weights), fingerprint.to("cpu", torch.float32)
    which = "their number differs"
    if found.shape == expected.shape:
        allowed = _RELATIVE_TOLERANCE * expected.norm(dim=1) + _ABSOLUTE_TOLERANCE
        if not (differs := (found - expected).norm(dim=1) > allowed).any():
            return
        which = f"{sorted(weights)[int(differs.int().argmax())]!r} differs"
    raise InputError(
        f"These base weights are not the ones that the repair belongs to ({which}), so nodes with "
        "few edges would get the old model's answers. Load them into your original module, and "
        "harden that again."
    )


def _sampled(weight: Tensor) -> Tensor:
    """Returns evenly spread entries of a weight on the CPU, or zeros if it has no values yet."""
    if nn.parameter.is_lazy(weight) or weight.is_meta or not weight.numel():
        return torch.zeros(_SAMPLES, dtype=torch.float32, device="cpu")
    # Multiples of the golden ratio spread evenly, and depend on no release's random numbers.
    places = [int(k * _GOLDEN_RATIO % 1 * weight.numel()) for k in range(1, _SAMPLES + 1)]
    return weight.detach().flatten()[places].to("cpu", torch.float32)
