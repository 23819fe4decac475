"""What a training run tells its caller: `Progress` on the way, and a `History` at its end.

Both are built on the host from the loop's `LoopState`.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np

from jax_filler.training.loop import LoopState, Schedule


class Progress(NamedTuple):
    """The state of a run after a chunk of epochs, which the option `progress` is called with.

    Attributes:
        epoch: how many epochs have run.
        max_epochs: the most epochs that will run.
        metrics: the latest value of each metric in the `History`. With several seeds at once, it is
            the mean over the seeds.
        seconds_left: the time left if validation improves no more, and the time left if all
            `max_epochs` run. It is None after the first chunk, whose time includes compiling.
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
    """The losses and metrics of a training run, for each epoch.

    `history["validation_accuracy"][i]` belongs to epoch `i + 1`. With several seeds, every array
    has a leading seed axis, and a seed's metrics are NaN after it has stopped.

    Attributes:
        epochs: how many epochs ran.
        best_epoch: the epoch whose weights were returned.
        metrics: a curve for each of `loss`, `validation_loss`, the task's metric, such as
            `validation_accuracy` or `validation_roc_auc`, and any that the method adds.
        task: the name of the task that was given or inferred.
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
