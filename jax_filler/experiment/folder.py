"""The result folder. Every file is written atomically, and a finished seed only once.

settings.json      the format's version, the settings, the data's digest, versions and device
seeds/3.json       a finished seed's `SeedResult`
models/3-base.safetensors, ...
checkpoints/       of unfinished seeds
results.csv        made from seeds/, as are the plots
"""

import dataclasses
import hashlib
import itertools
import json
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from jax_filler import storage
from jax_filler.datasets import Dataset, write_text_csv
from jax_filler.errors import InputError
from jax_filler.experiment.results import SeedResult
from jax_filler.experiment.settings import LATER_FIELDS, Settings, flag
from jax_filler.files import exclusive, reading, replacing

FORMAT_VERSION = 2
COLUMNS = ("dataset", "protocol", "model", "method", "scenario", "level", "group", "seed")
_OURS = ("seeds", "models", "checkpoints", "results.csv", "accuracy.png", "terms.png")


class ResultFolder:
    """The files of one experiment. With several hosts, only one of them `writes`."""

    def __init__(self, path: Path, *, writes: bool = True) -> None:
        self.path, self.writes = path, writes
        self._to_repeat: set[int] = set()

    def locked(self) -> AbstractContextManager[None]:
        advice = "Wait for it to end, or use another --out."
        return exclusive(self.path, advice) if self.writes else nullcontext()

    def check_models(self, dataset: Dataset) -> list[int]:
        """Raises if they know the data by other names. Returns the seeds that lack one of theirs.

        Those no longer count as finished.
        """
        paths = {
            seed: [self.model_path(seed, method) for method in result.test]
            for seed, result in (self.finished() if self.writes else {}).items()
        }
        if first := next((path for own in paths.values() for path in own if path.exists()), None):
            saved = storage.load(first)
            for what in ("class_names", "feature_names"):
                before, now = (tuple(getattr(own, what) or ()) for own in (saved, dataset))
                if before and now and before != now:
                    old, new = next(p for p in itertools.zip_longest(before, now) if p[0] != p[1])
                    raise InputError(
                        f"The models in {self.path} have {old!r} among their "
                        f"{what.replace('_', ' ')}, where the data now has {new!r}. "
                        "Use another --out."
                    )
        self._to_repeat = {seed for seed, own in paths.items() if not all(map(Path.exists, own))}
        return sorted(self._to_repeat)

    def claim(
        self, name: str, settings: Settings, digest: str, environment: Mapping[str, str]
    ) -> None:
        """Makes the folder this experiment's, unless it holds the work of another."""
        if not self.writes:
            return
        manifest = self.path / "settings.json"
        has_work = any((self.path / entry).exists() for entry in _OURS)
        if has_work and not manifest.exists():
            raise InputError(
                f"{self.path} holds files that would be overwritten. Use another --out."
            )
        if manifest.exists():
            stored = self.manifest()
            differences = _differences(stored, settings, digest)
            if not differences:
                return
            if has_work:
                raise InputError(
                    f"{self.path} holds results for other settings: {'; '.join(differences)}. "
                    "Repeat those to resume, or use another --out."
                )
        content = {
            "format_version": FORMAT_VERSION,
            "name": name,
            "settings": dataclasses.asdict(settings),
            "data_digest": digest,
            "environment": dict(environment),
        }
        self._write_json(manifest, content, indent=2)

    def manifest(self) -> dict[str, Any]:
        """The content of settings.json, with a `Settings` under `"settings"`."""
        path = self.path / "settings.json"
        with reading(path):
            content = json.loads(path.read_text("utf-8"))
            if not isinstance(content, dict) or "data_digest" not in content:
                raise InputError(f"{path} is not jax_filler's. Use another --out.")
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} was written by a newer jax_filler. Upgrade to read it."
                )
            fields: dict[str, Any] = {
                k: tuple(v) if isinstance(v, list) else v for k, v in content["settings"].items()
            }
            return content | {"settings": Settings(**fields)}

    def environment_of(self, settings: Settings, digest: str) -> dict[str, str]:
        """In which this experiment began, if the folder holds it."""
        if not (self.path / "settings.json").is_file():
            return {}
        stored = self.manifest()
        return {} if _differences(stored, settings, digest) else stored["environment"]

    def finished(self) -> dict[int, SeedResult]:
        results = {}
        for path in (self.path / "seeds").glob("[0-9]*.json"):
            with reading(path):
                result = SeedResult(**json.loads(path.read_text("utf-8")))
            results[result.seed] = result
        return {seed: results[seed] for seed in sorted(results.keys() - self._to_repeat)}

    def add(self, result: SeedResult) -> None:
        self._write_json(self.path / "seeds" / f"{result.seed}.json", dataclasses.asdict(result))

    def model_path(self, seed: int, method: str) -> Path:
        return self.path / "models" / f"{seed}-{method}.safetensors"

    def checkpoint_path(self, seeds: Sequence[int], run: str) -> Path:
        return self.path / "checkpoints" / f"{seeds[0]}-{seeds[-1]}" / run

    def clear_scratch(self) -> None:
        """Removes checkpoints, and what a killed run left half-written."""
        if self.writes:
            shutil.rmtree(self.path / "checkpoints", ignore_errors=True)
            for folder in (self.path, self.path / "seeds", self.path / "models"):
                for path in folder.glob(".*.part"):
                    path.unlink(missing_ok=True)

    def write_table(
        self, name: str, settings: Settings, results: Sequence[SeedResult], metric: str
    ) -> None:
        what = name, settings.protocol, settings.model
        rows = [
            (*what, method, settings.scenario, _plain(level), group, result.seed, _cell(value))
            for result in results
            for method, groups in result.test.items()
            for group, values in groups.items()
            for level, value in zip(settings.levels, values, strict=True)
        ]
        if self.writes and rows:
            columns = dict(zip((*COLUMNS, metric), zip(*rows, strict=True), strict=True))
            write_text_csv(self.path / "results.csv", columns)

    def _write_json(
        self, path: Path, content: Mapping[str, Any], indent: int | None = None
    ) -> None:
        if not self.writes:
            return
        try:
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(content, indent=indent) + "\n", "utf-8")
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Finished seeds are kept; mend that and "
                "run the same command again."
            ) from error


def default_path(name: str, settings: Settings, digest: str) -> Path:
    """Under `runs/`. Its last part stands for all the settings that the name does not show."""
    named = {k: v for k, v in _identity(settings).items() if v or k not in LATER_FIELDS}
    code = hashlib.sha256(repr((named, digest)).encode()).hexdigest()[:6]
    parts = (
        re.sub(r"[^\w.-]+", "_", name),
        settings.protocol,
        settings.model,
        settings.scenario,
        code,
    )
    return Path("runs") / "-".join(parts)


def data_digest(dataset: Dataset) -> str:
    """Tells whether the data has changed between a run and its resumption."""
    graph, checksum = dataset.graph, 0
    masks = [mask for split in dataset.own_splits for mask in split]
    extras = [array for array in (graph.edges, dataset.arrival) if array is not None]
    for array in (graph.nodes, graph.senders, graph.receivers, dataset.labels, *masks, *extras):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"


def _identity(settings: Settings) -> dict[str, Any]:
    """Without the dataset's path: the digest stands for the data, wherever it lies."""
    paths = ("dataset", "nodes", "edges")
    return {name: value for name, value in vars(settings).items() if name not in paths}


def _differences(stored: Mapping[str, Any], settings: Settings, digest: str) -> list[str]:
    if stored["data_digest"] != digest:
        return [f"the data of {stored['settings'].dataset} as it was then, which differs from this"]
    before, now = _identity(stored["settings"]), _identity(settings)
    return [
        f"{flag(name)} {_shown(before[name])}, not {_shown(now[name])}"
        for name in now
        if before[name] != now[name]
    ]


def _shown(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _cell(score: float) -> float | None:
    """Empty where the score is not defined. A small error keeps its digits."""
    if np.isnan(score):
        return None
    return round(score, 6) if abs(score) >= 1e-3 else float(f"{score:.6g}")


def _plain(level: float) -> float:
    return int(level) if level == int(level) else level
