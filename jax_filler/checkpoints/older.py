"""Reading the descriptions of earlier formats as today's. Nothing else knows of those formats.

Formats 1 and 2 held Python's text for each setting. Their checksums of the caller's functions, and
all three's of the graph, went by how things were stored, so they are dropped; all else is compared.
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
    """`checkpoint-N/`, from the oldest. Each has `run.json`, and Orbax's arrays in `state/`."""
    numbered = {path.name.removeprefix("checkpoint-"): path for path in folder.glob("checkpoint-*")}
    return [numbered[name] for name in sorted(filter(str.isdecimal, numbered), key=int)]


def from_format_1(description: Mapping[str, Any]) -> dict[str, Any]:
    """It knew one metric and no class weights."""
    settings = description["settings"] | {"metric and class weights": "('accuracy', None)"}
    is_buffer = settings["objective"].startswith("_Buffer(")
    settings["stopping rule"] = "validation_loss" if is_buffer else "validation_accuracy"
    return from_format_2({**description, "settings": settings})


def from_format_2(description: Mapping[str, Any]) -> dict[str, Any]:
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
    of_graph = "list of edges", "table of features"
    record = {name: value for name, value in description["record"].items() if name not in of_graph}
    return {**description, "record": record}


READERS = {1: from_format_1, 2: from_format_2, 3: from_format_3}


def _objective(text: str) -> Record:
    """From `_Buffer(model=GCN( hidden = (8,) ... ), edge_rate=0.5, ...)`."""
    record: Record = {"method": _METHODS.get(text.partition("(")[0], "custom")}
    # Flax puts spaces around a module's `=`, and dataclasses do not.
    if model := re.match(r"\w+\(model=(\w+)\( (.*?) \), ", text):
        fields = _assignments(model[2], " = ")
        record |= {"model": model[1]} | {f"model.{name}": value for name, value in fields.items()}
    return record | _assignments("".join(text.rpartition("track_robustness")[1:]), "=")


def _assignments(text: str, sign: str) -> Record:
    return {name: _value(value) for name, value in re.findall(rf"(\w+){sign}({_LITERAL})", text)}


def _value(text: str) -> Any:
    def plain(value: Any) -> Plain:
        return [plain(part) for part in value] if isinstance(value, tuple) else value

    return plain(ast.literal_eval(text))
