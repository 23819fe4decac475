"""Converts the description in a checkpoint of format 1, 2 or 3 to the current format.

A description is the JSON that identifies the run and lists the shapes of its arrays. All knowledge
of the earlier formats is in this file.

Formats 1 and 2 stored each setting as Python's text for it, which is parsed here. Some checksums
depended on how things were stored, and cannot be computed again: those of the caller's functions in
formats 1 and 2, and those of the graph in all three. They are dropped, and all else is compared.
"""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_filler.checkpoints.record import CUSTOM_OPTIMIZER, Plain, Record

_METHODS = {
    "Supervised": "train",
    "_Buffer": "buffer",
    "_AuthorsBuffer": "buffer by its authors' recipe",
    "_JointBuffer": "buffer-joint",
    "_DropEdge": "dropedge",
    "_DropNode": "dropnode",
    "_DropMessage": "dropmessage",
    "_TuneUp": "tuneup",
    "_Distil": "glnn",
    "_Patching": "graphpatcher",
}
_UNCHANGED = ("key", "labelling or split", "starting point", "stopping rule")
_LITERAL = r"\([\d, .]*\)|'[^']*'|[-+\d.e]+|True|False|None"


def format_1_folders(folder: Path) -> list[Path]:
    """Returns the `checkpoint-N/` folders of format 1, oldest first.

    Each holds its description in `run.json`, and Orbax's arrays in `state/`.
    """
    numbered = {path.name.removeprefix("checkpoint-"): path for path in folder.glob("checkpoint-*")}
    return [numbered[name] for name in sorted(filter(str.isdecimal, numbered), key=int)]


def from_format_1(description: Mapping[str, Any]) -> dict[str, Any]:
    """Converts format 1, which is format 2 without a choice of metric or class weights."""
    settings = description["settings"] | {"metric and class weights": "('accuracy', None)"}
    is_buffer = settings["objective"].startswith("_Buffer(")
    settings["stopping rule"] = "validation_loss" if is_buffer else "validation_accuracy"
    return from_format_2({**description, "settings": settings})


def from_format_2(description: Mapping[str, Any]) -> dict[str, Any]:
    """Converts format 2, by parsing the text of each setting into a plain value."""
    texts = description["settings"]
    record = {name: texts[name] for name in _UNCHANGED} | _objective(texts["objective"])
    for name in ("max_epochs", "patience", "number of seeds at once"):
        record[name] = int(texts[name])
    record["optimizer"] = CUSTOM_OPTIMIZER
    if adam := re.fullmatch(r"Adam at rate (\S+) with decay (\S+)", texts["optimizer"]):
        record |= {"optimizer": "Adam", "learning_rate": float(adam[1])}
        record["weight_decay"] = float(adam[2])
    record["batching"] = "full" if texts["batching"] == "None" else "neighbor"
    record |= _assignments(texts["batching"], "=")
    record["metric"], record["class_weights"] = _value(texts["metric and class weights"])
    return {"record": record, "functions": {}, "arrays": description["arrays"]}


def from_format_3(description: Mapping[str, Any]) -> dict[str, Any]:
    """Converts format 3, which differs only in how it computed the graph's two checksums."""
    of_graph = "list of edges", "table of features"
    record = {name: value for name, value in description["record"].items() if name not in of_graph}
    return {**description, "record": record}


READERS = {1: from_format_1, 2: from_format_2, 3: from_format_3}


def _objective(text: str) -> Record:
    """Parses an objective's text, such as `_Buffer(model=GCN( hidden = (8,) ... ), ...)`."""
    record: Record = {"method": _METHODS.get(text.partition("(")[0], "custom")}
    # Flax puts spaces around a module's `=`, and dataclasses do not.
    if model := re.match(r"\w+\(model=(\w+)\( (.*?) \), ", text):
        fields = _assignments(model[2], " = ")
        record |= {"model": model[1]} | {f"model.{name}": value for name, value in fields.items()}
    return record | _assignments("".join(text.rpartition("track_robustness")[1:]), "=")


def _assignments(text: str, sign: str) -> Record:
    """Finds each name in `text` that is followed by `sign` and a literal, and parses the value."""
    return {name: _value(value) for name, value in re.findall(rf"(\w+){sign}({_LITERAL})", text)}


def _value(text: str) -> Any:
    """Parses a Python literal. Tuples become lists, as they do in JSON."""

    def plain(value: Plain | tuple[Plain, ...]) -> Plain:
        return [plain(part) for part in value] if isinstance(value, tuple) else value

    return plain(ast.literal_eval(text))
