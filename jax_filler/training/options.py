"""The options of every function that trains, and their checks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import optax

from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.graph.sharding import Devices
from jax_filler.heads import TaskOptions
from jax_filler.training.batching import NeighborSampling
from jax_filler.training.history import Progress


class Resumable(Protocol):
    """What the loop needs of `Checkpoints`."""

    def resumption(self, hosts: Any, *run: Any) -> AbstractContextManager[Any]: ...


class LoopOptions(TaskOptions, total=False):
    """The options of every function that trains, beside those of `TaskOptions`.

    Attributes:
        learning_rate: Adam's.
        weight_decay: an L2 term in the gradient, as in PyTorch's Adam.
        optimizer: any optax optimizer, in place of Adam and the two above.
        max_epochs: the most epochs to run.
        patience: stop after this many epochs without a better validation score. With None all
            `max_epochs` run, and the last weights are kept.
        parallel_seeds: how many seeds `vmap` runs at once on each device; 1 runs them one after
            another. By default 1 on a CPU, and elsewhere as many as fit in memory.
        progress: called with a `Progress` after each compiled chunk of epochs. By default a long
            run shows its epoch and the time left, on a terminal and in a notebook.
        track_robustness: a DropEdge rate. The history gains `validation_robustness`, the
            divergence of the predictions on the thinned graph from those on the intact one.
        batching: a `NeighborSampling`. By default each epoch is one step on the whole graph.
        devices: a list of devices, of this host or of several. A batch of keys is spread over
            them; with `batching` and fewer keys than devices, each batch of nodes is. A
            partitioned graph brings its own, and its seeds run in turn.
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
    """Also what Python raises for a keyword that a function lacks."""


def check_options(options: Mapping[str, Any]) -> None:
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
