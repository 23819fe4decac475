"""Checkpoints of a training run on disk, written by Orbax.

Format 1: `folder/checkpoint-N/` has `run.json`, with the format and the run's settings, and
`state/`, with the arrays. A checkpoint gets that name only when it is complete.
"""

import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jax_filler.errors import InputError, check_positive
from jax_filler.training.resuming import Settings, Snapshot

FORMAT = 1
_PREFIX, _PARTIAL = "checkpoint-", "checkpoint-partial"
_ADVICE = "Use another folder, or delete it to start again."


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Pass it as `checkpoint=`, and the same call goes on where it was interrupted.

    The result is that of an undisturbed run, bit for bit. A folder belongs to one call: one with
    other settings, data or keys is refused. If a checkpoint cannot be written, as on a full disk,
    the last one stays and training goes on with a warning.

    Attributes:
        folder: made when the first checkpoint is due. It keeps the latest only.
        every_seconds: the least time between two checkpoints. A shorter run writes none.
    """

    folder: str | os.PathLike[str]
    every_seconds: float = 300.0

    def __post_init__(self) -> None:
        check_positive("every_seconds", self.every_seconds, or_zero=True)
        existing = next(path for path in (self._path, *self._path.parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"Checkpoints need a folder, but {existing} is a file.")

    def __str__(self) -> str:
        return str(self.folder)

    def within(self, name: str) -> Self:
        """The checkpoints of one of several runs, in a subfolder."""
        return dataclasses.replace(self, folder=self._path / name)

    def load(self, settings: Callable[[], Settings]) -> Snapshot:
        """The latest complete snapshot, or an empty one."""
        if not (numbers := self._numbers()):
            return []
        latest = self._path / f"{_PREFIX}{max(numbers)}"
        try:
            run = json.loads((latest / "run.json").read_text(encoding="utf-8"))
            if run["format"] != FORMAT:
                raise InputError(
                    f"The checkpoint in {self} has format {run['format']}, but this version of "
                    f"jax_filler reads format {FORMAT}. Upgrade it."
                )
            self._check_same(run["settings"], settings())
            groups = _checkpointer().restore(latest / "state")["groups"]
            return [
                [
                    np.asarray(arrays.get(str(i), []), dtype).reshape(shape)
                    for i, (shape, dtype) in enumerate(run["arrays"])
                ]
                for arrays in groups
            ]
        except InputError:
            raise
        except Exception as error:  # Orbax also raises the bare class
            raise InputError(
                f"The checkpoint {latest} is damaged ({error!r}). {_ADVICE}"
            ) from error

    def save(self, settings: Settings, snapshot: Snapshot) -> None:
        """Writes a checkpoint, and only then deletes the older ones."""
        partial, older = self._path / _PARTIAL, self._numbers()
        arrays = [(array.shape, array.dtype.name) for array in snapshot[0]]
        run = {"format": FORMAT, "settings": dict(settings), "arrays": arrays}
        # Orbax takes no empty array.
        groups = [{str(i): np.asarray(a) for i, a in enumerate(g) if a.size} for g in snapshot]
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            with (partial / "run.json").open("w", encoding="utf-8") as file:
                json.dump(run, file)
                file.flush()
                os.fsync(file.fileno())
            _checkpointer().save(partial / "state", {"groups": groups})
            partial.rename(self._path / f"{_PREFIX}{max(older, default=0) + 1}")
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter
            shutil.rmtree(partial, ignore_errors=True)
            cause = str(error).partition(" [")[0]
            message = f"No checkpoint could be written to {self} ({cause}). Training goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        for number in older:
            shutil.rmtree(self._path / f"{_PREFIX}{number}", ignore_errors=True)

    @property
    def _path(self) -> Path:
        return Path(self.folder).expanduser().absolute()

    def _numbers(self) -> list[int]:
        endings = (path.name.removeprefix(_PREFIX) for path in self._path.glob(f"{_PREFIX}*"))
        return [int(ending) for ending in endings if ending.isdecimal()]

    def _check_same(self, saved: Settings, wanted: Settings) -> None:
        for name, value in wanted.items():
            if saved.get(name) != value:
                raise InputError(
                    f"The checkpoint in {self} belongs to another run: its {name} is "
                    f"{saved.get(name)}, not {value}. {_ADVICE}"
                )


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # takes seconds, which short runs should not pay

    # One process writes by itself, so Orbax must not wait for the others.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
