"""The keyword options that every training function accepts, and the checks of their values.

The two protocols say what training needs of `jax_filler.checkpoints`. That package imports this
one, so its classes cannot be named here.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import optax
from jax.sharding import Mesh

from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.graph.sharding import Devices
from jax_filler.heads import TaskOptions
from jax_filler.training.batching import NeighborSampling
from jax_filler.training.history import Progress
from jax_filler.training.loop import LoopState


class Resuming(Protocol):
    """One run's access to its checkpoints."""

    def restore(self, fresh: LoopState) -> LoopState:
        """Returns the saved state of the next group of seeds, or `fresh` if there is none."""
        ...

    def advanced(self, state: LoopState, is_end: bool) -> None:
        """Takes the state after a chunk of epochs, and saves it if a checkpoint is due."""
        ...


class Resumable(Protocol):
    """A place for checkpoints, as the option `checkpoint` takes it. `Checkpoints` is one."""

    def resumption(self, hosts: Mesh | None, *run: object) -> AbstractContextManager[Resuming]: ...


class LoopOptions(TaskOptions, total=False):
    """The options of every function that trains, beside those of `TaskOptions`.

    Attributes:
        learning_rate: Adam's learning rate.
        weight_decay: the weight of an L2 term in the gradient, as in PyTorch's Adam.
        optimizer: any optax optimizer. It replaces Adam, `learning_rate` and `weight_decay`.
        max_epochs: the most epochs to run.
        patience: stop after this many epochs without a better validation score. With None all
            `max_epochs` run, and the last weights are kept.
        parallel_seeds: how many seeds `vmap` runs at once on each device; 1 runs them one after
            another. By default 1 on a CPU, and elsewhere as many as fit in memory.
        progress: called with a `Progress` after each compiled chunk of epochs. By default a long
            run shows its epoch and the time left, on a terminal and in a notebook.
        track_robustness: a DropEdge rate. The history gains `validation_robustness`, the divergence
            of the predictions on the thinned graph from those on the intact one.
        batching: a `NeighborSampling`. By default each epoch is one step on the whole graph.
        devices: a list of devices, of this host or of several. A batch of keys is spread over them.
            With `batching` and fewer keys than devices, each batch of nodes is spread over them
            instead. A graph that is divided among devices brings them, and its seeds run in turn.
        checkpoint: a `Checkpoints`, with which the same call resumes an interrupted run.
    """

    learning_rate: float
    weight_decay: float
    optimizer: optax.GradientTransformation | None
    max_epochs: int
    patience: int | None
    parallel_seeds: int | None
    progress: Callable[[Progress], None] | None
    track_robustness: float | None
    batching: NeighborSampling | None
    devices: Devices | None
    checkpoint: Resumable | None


class _UnknownOptionError(InputError, TypeError):
    """An unknown option. It is also a `TypeError`, as Python raises for an unknown keyword."""


def check_options(options: Mapping[str, Any]) -> None:
    """Raises an `InputError` for a name that `LoopOptions` lacks, or for a value out of range."""
    for name, value in options.items():
        check_choice("option", name, LoopOptions.__annotations__, _UnknownOptionError)
        if name in ("learning_rate", "weight_decay", "max_epochs"):
            check_positive(name, value, or_zero=name == "weight_decay")
        elif value is None:
            continue
        elif name in ("patience", "parallel_seeds"):
            check_positive(name, value)
        elif name == "track_robustness":
            check_rate(name, value)
        elif name == "checkpoint" and not hasattr(value, "resumption"):
            raise InputError(f"checkpoint must be jax_filler.Checkpoints(folder), not {value!r}.")
