"""What a run tells its caller: on the way, and at its end."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np

from jax_filler.training.loop import LoopState, Schedule


class Progress(NamedTuple):
    """Where a run stands.

    Attributes:
        epoch: how many have run.
        max_epochs: the most that will.
        metrics: the latest of each in the `History`. With several seeds at once, their means.
        seconds_left: the fewest, if validation improves no more, and the most. None at first,
            while the time would be that of compiling.
    """

    epoch: int
    max_epochs: int
    metrics: Mapping[str, float]
    seconds_left: tuple[float, float] | None = None

    @classmethod
    def of(cls, status: LoopState, schedule: Schedule, epoch_seconds: float | None) -> Self:
        epochs = np.asarray(status.epoch)[..., None]
        latest = {
            name: float(np.take_along_axis(np.asarray(values), epochs, axis=-1).mean())
            for name, values in status.history.items()
        }
        epoch, last = int(epochs.max()), schedule.max_epochs
        if epoch_seconds is None:
            return cls(epoch, last, latest)
        soonest = int(np.clip(np.max(status.best_epoch) + (schedule.patience or last), epoch, last))
        left = (soonest - epoch) * epoch_seconds, (last - epoch) * epoch_seconds
        return cls(epoch, last, latest, left)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """The course of a run: `history["validation_accuracy"][i]` belongs to epoch `i + 1`.

    With several seeds every array has a leading seed axis, and NaN after a seed has stopped.

    Attributes:
        epochs: how many ran.
        best_epoch: the one whose weights were returned.
        metrics: `loss`, `validation_loss`, the task's metric, such as `validation_accuracy` or
            `validation_roc_auc`, and those of the method.
        task: the one that was given or inferred.
    """

    epochs: np.ndarray
    best_epoch: np.ndarray
    metrics: dict[str, np.ndarray]
    task: str | None = dataclasses.field(default=None, metadata={"static": True})

    def __getitem__(self, name: str) -> np.ndarray:
        return self.metrics[name]

    @classmethod
    def of(cls, state: LoopState) -> Self:
        epochs = np.asarray(state.epoch)
        ran = np.arange(1, epochs.max() + 1) <= epochs[..., None]
        metrics = {
            name: np.where(ran, np.asarray(values)[..., 1 : epochs.max() + 1], np.float32("nan"))
            for name, values in state.history.items()
        }
        return cls(epochs, np.asarray(state.best_epoch), metrics)
