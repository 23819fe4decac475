"""The record of an experiment that its result folder keeps in `settings.json`.

A later run compares itself with this record to decide whether it may resume there. The record holds
only plain values, and this is the only module that knows its present and earlier formats.
"""

import dataclasses
import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jax_filler import storage
from jax_filler.checkpoints.record import checksum
from jax_filler.cli.experiment.settings import SOURCE_FIELDS, Settings, flag
from jax_filler.datasets import NAMES, Dataset
from jax_filler.datasets.matrices import arrays_of
from jax_filler.datasets.periods import NODE_TIME
from jax_filler.errors import InputError
from jax_filler.support.files import reading

FORMAT_VERSION = 4
_ALL_DATA = "data"  # Formats 1 and 2 had one checksum for all the data, under this name.

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The settings, data and environment of one experiment.

    A run is compared with the record only in the settings and checksums that both have.

    Attributes:
        name: the dataset's name.
        settings: the value of each flag, by its name with `_` for `-`.
        defaulted: the flags that were not given. A resumed run takes their values from here, so
            that a default may change from one release to the next.
        data: a checksum for each part of the data: features, edges, labels and split.
        environment: the device, the sparse product's back end, and the packages' versions.
    """

    name: str
    settings: Json
    defaulted: list[str]
    data: dict[str, str]
    environment: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a `settings.json` of the present or any earlier format."""
        with reading(path):
            content = json.loads(path.read_bytes())
            if not (isinstance(content, dict) and {"format_version", "settings"} <= content.keys()):
                raise InputError(f"{path} is not jax_filler's. Use another --out.")
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path.parent} was written by a newer jax_filler. Upgrade to read it."
                )
            for upgrade in _UPGRADES[content["format_version"] - 1 :]:
                content = upgrade(content, path.parent)
            settings = {
                k: tuple(v) if isinstance(v, list) else v for k, v in content["settings"].items()
            }
            return cls(
                content["name"],
                settings,
                content["defaulted"],
                content["data"],
                content["environment"],
            )

    def as_json(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    @property
    def defaults(self) -> Json:
        """The values that the flags which were not given had when the experiment began."""
        known = {field.name for field in dataclasses.fields(Settings)} - set(SOURCE_FIELDS)
        return {name: self.settings[name] for name in self.defaulted if name in known}

    def data_difference(self, dataset: Dataset) -> str | None:
        """Returns a phrase that says which parts of `dataset` differ from the record, or None."""
        now = (
            {_ALL_DATA: _single_checksum(dataset)} if _ALL_DATA in self.data else checksums(dataset)
        )
        changed = [part for part, value in self.data.items() if now.get(part, value) != value]
        if not changed:
            return None
        source = self.settings["dataset"]
        return f"the {' and '.join(changed)} of {source} as it was then, which differs from this"

    def settings_difference(
        self, settings: Mapping[str, object], free: Collection[str]
    ) -> str | None:
        """Returns a phrase that lists the settings that differ from the record, or None.

        The `free` settings are not compared. Nor are the data's paths, since the checksums identify
        the data wherever it lies.
        """
        differences = [
            f"{flag(name)} {_shown(self.settings[name])}, not {_shown(value)}"
            for name, value in settings.items()
            if name not in (*SOURCE_FIELDS, *free) and self.settings.get(name, value) != value
        ]
        return "; ".join(differences) or None


def checksums(dataset: Dataset) -> dict[str, str]:
    """Returns a checksum for each part of the data, by the word that a message uses for it."""
    graph = dataset.graph
    parts = {
        "features": arrays_of(graph.nodes),
        "edges": [graph.senders, graph.receivers, graph.edges, dataset.is_item],
        "labels": [dataset.labels],
        "split": [*(mask for split in dataset.own_splits for mask in split), dataset.arrival],
    }
    return {part: checksum(a for a in arrays if a is not None) for part, arrays in parts.items()}


def _shown(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _from_format_1(content: Json, folder: Path) -> Json:
    """Upgrades format 1 to 2. Format 1 knew only classification on plain undirected graphs."""
    unset = dict.fromkeys(("task", "metric", "weight_column", "class_weights", "buffer_recipe"))
    return content | {"settings": content["settings"] | unset | {"directed": False}}


def _from_format_2(content: Json, folder: Path) -> Json:
    """Upgrades format 2 to 3. Format 2 did not record which flags were given.

    The flags whose defaults have changed since are marked as defaulted if they have the old value.
    """
    settings = content["settings"] | {"wrong_edges": "random"}
    rows = ["buffer"] if settings["protocol"] == "buffer" else ["filler", "filler-local"]
    defaults: dict[str, list[object]] = {"protocol": ["filler"], "methods": [rows, [*rows, "auto"]]}
    defaulted = [name for name, values in defaults.items() if settings[name] in values]
    if not settings.get("nodes"):  # the features in a folder of tables stayed as they were
        settings, defaulted = settings | {"scale": False}, [*defaulted, "scale"]
    unknown_then = {"text_columns": [], "two_kinds": False}
    if settings.get("nodes") or settings["dataset"].lower() not in NAMES:
        unknown_then["unlabelled"] = ["-1"] * _read_minus_one_as_no_label(folder, settings["task"])
    settings, defaulted = settings | unknown_then, [*defaulted, *unknown_then]
    # A split by time had other edges, so its checksum says nothing any more.
    data = {} if settings.get("time_column") else {_ALL_DATA: content["data_digest"]}
    return content | {"settings": settings, "defaulted": defaulted, "data": data}


def _read_minus_one_as_no_label(folder: Path, task: str | None) -> bool:
    """Tells how a run of format 1 or 2 read the label -1, which its settings do not record.

    It meant no label, unless it was a value to regress or one class among named ones. The first
    saved model shows whether it was. No other word meant that a label is missing.
    """
    classes: Collection[str] = ()
    if (path := folder / "models" / "0-base.safetensors").exists():
        saved = storage.load(path)
        task, classes = saved.task, saved.class_names or ()
    return task != "regression" and "-1" not in classes


def _from_format_3(content: Json, folder: Path) -> Json:
    """Upgrades format 3 to 4.

    Format 3 knew no tags, and ignored an `.npz` file's times. So a resumed run does the same.
    """
    unknown_then: Json = {"tag_columns": []}
    if content["settings"]["dataset"].lower().endswith(".npz"):
        unknown_then["ignore_columns"] = [NODE_TIME]
    defaulted = [*content["defaulted"], *unknown_then]
    return content | {"settings": content["settings"] | unknown_then, "defaulted": defaulted}


_UPGRADES = (_from_format_1, _from_format_2, _from_format_3)


def _single_checksum(dataset: Dataset) -> str:
    """Returns the one CRC-32 of all the data that formats 1 and 2 recorded."""
    graph, total = dataset.graph, 0
    masks = [mask for split in dataset.own_splits for mask in split]
    extras = [array for array in (graph.edges, dataset.arrival) if array is not None]
    ends = graph.senders, graph.receivers
    for array in (*arrays_of(graph.nodes), *ends, dataset.labels, *masks, *extras):
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return f"{total:08x}"
