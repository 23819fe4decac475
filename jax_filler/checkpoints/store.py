"""`Checkpoints`, and the files that it keeps on disk.

Orbax writes each checkpoint, marks it as complete and deletes the one before. In format 4, a
checkpoint is a folder `jax_filler_N/` with two parts. `run/` holds the description: the format's
number, the record that identifies the run, and the arrays' shapes. `state/` holds the arrays.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jax_filler.checkpoints import older
from jax_filler.checkpoints.record import Run
from jax_filler.checkpoints.resuming import ADVICE, OtherRunError, Resumption, Snapshot
from jax_filler.errors import InputError, check_positive
from jax_filler.support.files import exclusive

if TYPE_CHECKING:
    import orbax.checkpoint

FORMAT = 4
_PREFIX = "jax_filler"


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Saves a training run from time to time, so that it can resume after an interruption.

    Pass it as `checkpoint=`, and the same call goes on where it was interrupted. The result is that
    of an undisturbed run, bit for bit. A folder belongs to one call, and a call with other
    settings, data, keys or functions is refused. If a checkpoint cannot be written, as on a full
    disk, the last one stays and training goes on with a warning.

    Attributes:
        folder: where the latest checkpoint is kept. Only one run at a time may use it.
        every_seconds: the least time between two checkpoints. A shorter run writes none.

    Example:
        >>> checkpoint = jf.Checkpoints("run", every_seconds=60)
        >>> problem = model, graph, data.labels, data.split
        >>> params, _ = jf.train(*problem, key=key, max_epochs=5, checkpoint=checkpoint)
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
        """Returns the same settings for the subfolder `name`, for one of several runs."""
        return dataclasses.replace(self, folder=self._path / name)

    @contextlib.contextmanager
    def resumption(self, hosts: Mesh | None, *run: Any) -> Iterator[Resumption]:
        """Opens the folder for one training call. `run` holds the fields of a `Run`, in order."""
        with contextlib.ExitStack() as held:
            resumption = Resumption(self, Run(*run), hosts, held)
            yield resumption
            resumption.close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self._path.exists()
        with exclusive(self._path, "Wait for it to end, or use another folder."):
            yield
        with contextlib.suppress(OSError):  # a new folder is removed only if it stayed empty
            if is_new:
                self._path.rmdir()

    def load(self, run: Run) -> Snapshot:
        """Returns the arrays of the latest complete checkpoint, or an empty list if there is none.

        Raises:
            OtherRunError: if a different run wrote the checkpoint.
            InputError: if it is damaged, or has a newer format.
        """
        try:
            if (found := self._latest()) is None:
                return []
            saved, state = found
            if saved["format"] > FORMAT:
                raise InputError(
                    f"The checkpoint in {self} has format {saved['format']}, but this version of "
                    f"jax_filler reads up to format {FORMAT}. Upgrade it."
                )
            if saved["format"] < FORMAT:
                saved = older.READERS[saved["format"]](saved)
            if difference := run.difference(saved["record"], saved["functions"]):
                raise OtherRunError(
                    f"The checkpoint in {self} belongs to another run: {difference}. {ADVICE}"
                )
            return [
                [
                    np.asarray(arrays.get(str(i), []), dtype).reshape(shape)
                    for i, (shape, dtype) in enumerate(saved["arrays"])
                ]
                for arrays in _read(state)["groups"]
            ]
        except InputError:
            raise
        except Exception as error:  # Orbax also raises the bare class
            raise InputError(
                f"The checkpoint in {self} is damaged ({error!r}). {ADVICE}"
            ) from error

    def save(self, run: Run, snapshot: Snapshot) -> None:
        """Writes a checkpoint, and only then deletes the older ones."""
        ocp, arrays = _orbax(), [(array.shape, array.dtype.name) for array in snapshot[0]]
        saved = {"format": FORMAT, "record": run.record, "functions": run.functions}
        saved["arrays"] = arrays
        # Orbax takes no empty array.
        groups = [{str(i): np.asarray(a) for i, a in enumerate(g) if a.size} for g in snapshot]
        items = {"run": ocp.args.JsonSave(saved), "state": ocp.args.PyTreeSave({"groups": groups})}
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with self._manager() as manager:
                manager.save((manager.latest_step() or 0) + 1, args=ocp.args.Composite(**items))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter
            cause = str(error).partition(" [")[0]
            message = f"No checkpoint could be written to {self} ({cause}). Training goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            outdated = list(self._path.glob(f"{_PREFIX}_*tmp*"))  # they would keep the disk full
        else:
            outdated = older.format_1_folders(self._path)
        for folder in outdated:
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def _path(self) -> Path:
        return Path(self.folder).expanduser().absolute()

    def _latest(self) -> tuple[dict[str, Any], Path] | None:
        """Returns the latest checkpoint's description and the folder of its arrays, if any."""
        if any(self._path.glob(f"{_PREFIX}_*")):
            ocp = _orbax()
            with self._manager() as manager:
                if (step := manager.latest_step()) is not None:
                    saved = manager.restore(
                        step, args=ocp.args.Composite(run=ocp.args.JsonRestore())
                    )
                    return saved["run"], self._path / f"{_PREFIX}_{step}" / "state"
        if folders := older.format_1_folders(self._path):
            return json.loads((folders[-1] / "run.json").read_bytes()), folders[-1] / "state"
        return None

    def _manager(self) -> "orbax.checkpoint.CheckpointManager":
        """Returns an Orbax manager that writes synchronously and keeps only one checkpoint."""
        ocp, alone = _orbax(), _alone()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix=_PREFIX,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            multiprocessing_options=alone,
        )
        handlers = {
            "run": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
            "state": ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        }
        return ocp.CheckpointManager(self._path, options=options, item_handlers=handlers)


def _read(state: Path) -> dict[str, list[dict[str, np.ndarray]]]:
    """Returns the tree of arrays that Orbax wrote to the folder `state`."""
    handler = _orbax().PyTreeCheckpointHandler(multiprocessing_options=_alone())
    return _orbax().Checkpointer(handler, multiprocessing_options=_alone()).restore(state)


def _alone() -> "orbax.checkpoint.options.MultiprocessingOptions":
    """Returns Orbax's options for a process that works alone, and must not wait for the others."""
    process = jax.process_index()
    return _orbax().options.MultiprocessingOptions(primary_host=process, active_processes={process})


def _orbax() -> ModuleType:
    import orbax.checkpoint  # takes seconds, which short runs should not pay

    return orbax.checkpoint
