"""Reads and writes the folder that holds an experiment's results, and lets a run resume there.

Every file is written atomically, and a seed's scores come after its models. The folder holds:

    settings.json      the `Manifest`
    seeds/3.json       the `SeedResult` of a finished seed
    models/            3-base.safetensors, ..., and deploy.safetensors, whose row is in deploy.json
    checkpoints/       the checkpoints of unfinished training
    results.csv        all test scores, made from seeds/ as the plots are
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax_filler import storage
from jax_filler.cli.experiment.manifest import Manifest
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.settings import SOURCE_FIELDS, Settings
from jax_filler.datasets import Dataset, write_text_csv
from jax_filler.errors import InputError
from jax_filler.support.files import exclusive, reading, replacing

RUNS = Path("runs")
COLUMNS = ("dataset", "protocol", "model", "method", "scenario", "level", "group", "seed")
_SUMMARIES = ("results.csv", "accuracy.png", "terms.png")
_OURS = ("seeds", "models", "checkpoints", *_SUMMARIES)


@dataclasses.dataclass(frozen=True)
class ResultFolder:
    """The files of one experiment.

    Attributes:
        path: the folder.
        writes: whether this process writes there. With several hosts, only the first one does.
    """

    path: Path
    writes: bool = True

    @property
    def has_work(self) -> bool:
        """Whether the folder has any entry that a run writes, other than `settings.json`."""
        return any((self.path / entry).exists() for entry in _OURS)

    @property
    def deployed_path(self) -> Path:
        return self.path / "models" / "deploy.safetensors"

    def model_path(self, seed: int, method: str) -> Path:
        return self.path / "models" / f"{seed}-{method}.safetensors"

    def has_deployed(self, row: str) -> bool:
        """Tells whether this row's model to deploy exists. Before format 4, any row's counts."""
        with reading(path := self.deployed_path.with_suffix(".json")):
            recorded = json.loads(path.read_bytes())["row"] if path.exists() else row
        return self.deployed_path.exists() and recorded == row

    def begin_deploying(self, row: str) -> None:
        """Makes way for the model to deploy, and records which row it will be."""
        self.deployed_path.unlink(missing_ok=True)
        self._write_json(self.deployed_path.with_suffix(".json"), {"row": row})

    def checkpoint_path(self, seeds: Sequence[int]) -> Path:
        return self.path / "checkpoints" / f"{seeds[0]}-{seeds[-1]}"

    def manifest(self) -> Manifest:
        """Reads `settings.json`. Raises if the folder has a run's files but no manifest."""
        if self.has_work and not (self.path / "settings.json").exists():
            raise InputError(
                f"{self.path} holds files that would be overwritten. Use another --out."
            )
        return Manifest.read(self.path / "settings.json")

    @contextlib.contextmanager
    def claimed(self, manifest: Manifest) -> Iterator[None]:
        """Locks the folder during the block, and records the manifest if it has no work yet.

        A run that fails before it has written any work leaves nothing behind.
        """
        if not self.writes:
            yield
            return
        path, is_new = self.path / "settings.json", not self.path.exists()
        try:
            with exclusive(self.path, "Wait for it to end, or use another --out."):
                if path.exists() or self.has_work:
                    self.manifest()  # It raises if the files are another program's.
                if not self.has_work:
                    self._write_json(path, manifest.as_json(), indent=2)
                try:
                    yield
                    self._clear_scratch()
                finally:
                    with contextlib.suppress(OSError):
                        _remove_if_empty(self.path / "checkpoints")
                        if not self.has_work:
                            path.unlink()
        finally:
            if is_new:
                _remove_if_empty(self.path)

    def check_same_experiment(
        self, dataset: Dataset, settings: Settings, free: Collection[str]
    ) -> None:
        """Raises if the folder's work is for other data, or other settings than the `free` ones."""
        stored = self.manifest()
        difference = stored.data_difference(dataset) or stored.settings_difference(
            vars(settings), free=("methods", *free)
        )
        if difference:
            raise InputError(
                f"{self.path} holds results for other settings: {difference}. "
                "Repeat those to resume, or use another --out."
            )

    def finished(self) -> dict[int, SeedResult]:
        """Returns the stored results by seed, in order. A host that does not write gets none."""
        results = {}
        for path in (self.path / "seeds").glob("[0-9]*.json") if self.writes else ():
            with reading(path):
                result = SeedResult.from_json(json.loads(path.read_bytes()))
            results[result.seed] = result
        return dict(sorted(results.items()))

    def metric_name(self) -> str:
        """Returns the name of the metric, which heads the last column of `results.csv`."""
        with reading(path := self.path / "results.csv"), path.open(encoding="utf-8") as file:
            return file.readline().strip().rpartition(",")[2]

    def record_settings(self, values: Mapping[str, object]) -> None:
        """Updates these settings in `settings.json`, if any of them has changed."""
        stored = self.manifest()
        if self.writes and stored.settings_difference(values, free=()):
            self.deployed_path.unlink(missing_ok=True)
            revised = dataclasses.replace(stored, settings=stored.settings | dict(values))
            self._write_json(self.path / "settings.json", revised.as_json(), indent=2)

    def check_names(self, dataset: Dataset) -> None:
        """Raises if the saved models know the classes or features by other names."""
        paths = sorted((self.path / "models").glob("[0-9]*.safetensors")) if self.writes else []
        for saved in map(storage.load, paths[:1]):
            for what in ("class_names", "feature_names"):
                before, now = (tuple(getattr(holder, what) or ()) for holder in (saved, dataset))
                if before and now and before != now:
                    old, new = next(p for p in itertools.zip_longest(before, now) if p[0] != p[1])
                    raise InputError(
                        f"The models in {self.path} have {old!r} among their "
                        f"{what.replace('_', ' ')}, where the data now has {new!r}. "
                        "Use another --out."
                    )

    def add(self, result: SeedResult) -> None:
        """Stores a seed's result. The model to deploy goes, since it was chosen without that."""
        if self.writes:
            self.deployed_path.unlink(missing_ok=True)
            self._write_json(self._result_path(result.seed), vars(result))

    def keep_only(self, results: Mapping[int, SeedResult], restart: bool) -> None:
        """Deletes the scores and models of every seed and row that `results` lacks.

        With `restart`, it also deletes the checkpoints of unfinished training.
        """
        for seed, stored in self.finished().items():
            kept = results[seed].test if seed in results else {}
            if not kept:
                self.deployed_path.unlink(missing_ok=True)
                self._result_path(seed).unlink()
            elif len(kept) < len(stored.test):
                self.add(results[seed])
            for row in stored.test.keys() - kept.keys():
                self.model_path(seed, row).unlink(missing_ok=True)
                for name in _SUMMARIES:
                    (self.path / name).unlink(missing_ok=True)
        if self.writes and restart:
            shutil.rmtree(self.path / "checkpoints", ignore_errors=True)

    def clear_checkpoints(self, seeds: Sequence[int]) -> None:
        if self.writes:
            shutil.rmtree(self.checkpoint_path(seeds), ignore_errors=True)

    def write_table(
        self, name: str, settings: Settings, results: Mapping[int, SeedResult], metric: str
    ) -> None:
        """Writes `results.csv`, with a test score for each seed, method, node group and level."""
        what, scenario = (name, settings.protocol, settings.model), settings.scenario
        scenario += f"-{settings.wrong_edges}" * (settings.wrong_edges != "random")
        rows = [
            (*what, method, scenario, _plain(level), group, seed, _cell(value))
            for seed in sorted(results)
            for method, groups in results[seed].test.items()
            for group, values in groups.items()
            for level, value in zip(settings.levels, values, strict=True)
        ]
        if self.writes and rows:
            columns = dict(zip((*COLUMNS, metric), zip(*rows, strict=True), strict=True))
            write_text_csv(self.path / "results.csv", columns)

    def _result_path(self, seed: int) -> Path:
        return self.path / "seeds" / f"{seed}.json"

    def _clear_scratch(self) -> None:
        """Removes checkpoints, and what a killed run left half-written."""
        shutil.rmtree(self.path / "checkpoints", ignore_errors=True)
        for folder in (self.path, self.path / "seeds", self.path / "models"):
            for path in folder.glob(".*.part"):
                path.unlink(missing_ok=True)

    def _write_json(
        self, path: Path, content: Mapping[str, object], indent: int | None = None
    ) -> None:
        try:
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(content, indent=indent) + "\n", "utf-8")
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Finished seeds are kept; mend that and "
                "run the same command again."
            ) from error


def default_path(manifest: Manifest) -> Path:
    """Returns the folder under `runs/` for an experiment that was given no `--out`.

    Its name shows the dataset, protocol, model and scenario. It ends in a hash of the data's
    checksums and of all settings but the data's paths.
    """
    settings = {k: v for k, v in manifest.settings.items() if k not in SOURCE_FIELDS}
    code = hashlib.sha256(json.dumps([settings, manifest.data], sort_keys=True).encode())
    shown = (settings[name] for name in ("protocol", "model", "scenario"))
    return RUNS / "-".join((re.sub(r"[^\w.-]+", "_", manifest.name), *shown, code.hexdigest()[:6]))


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not any(path.is_file() for path in folder.rglob("*")):
        shutil.rmtree(folder, ignore_errors=True)


def _cell(score: float) -> float | None:
    """Rounds a score for the CSV file: to six decimals, or to six digits if it is tiny.

    A score that is not defined becomes None, which is written as an empty cell.
    """
    if np.isnan(score):
        return None
    return round(score, 6) if abs(score) >= 1e-3 else float(f"{score:.6g}")


def _plain(level: float) -> float:
    return int(level) if level == int(level) else level
