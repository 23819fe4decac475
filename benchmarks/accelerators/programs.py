"""The programs that the command compiles, with its own settings for the dataset."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_filler as jf
from benchmarks.tasks import TASKS, problem
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.setup import build_model
from jax_filler.datasets import Dataset
from jax_filler.methods.buffer.fit import _Buffer
from jax_filler.training import (
    Objective,
    Schedule,
    Supervised,
    TrainingData,
    loop,
    make_training_data,
    seeds,
)


class Program(NamedTuple):
    """`epochs` is how many one turn of its loop runs, or 0 if it does not train."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    epochs: int = 0


@dataclasses.dataclass
class Programs:
    """For one dataset and architecture, as a platform with this `stride` runs them."""

    dataset: Dataset
    graph: jf.Graph
    preset: str
    architecture: str
    stride: int
    protocol: str = "filler"

    def __post_init__(self) -> None:
        given = {"preset": self.preset, "model": self.architecture, "protocol": self.protocol}
        self.settings = resolve(given, self.dataset)
        self.model = build_model(self.settings, self.dataset.num_classes, self.architecture)
        shapes = jax.eval_shape(self.model.init, jax.random.key(0), self.graph)
        self.params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def named(self, program: str, count: int) -> Program:
        """A method's name, or a task's."""
        return self.train_for(program, count) if program in TASKS else getattr(self, program)(count)

    def train(self, count: int) -> Program:
        return self._loop(
            Supervised(self.model), self._task(count, None), self.settings.weight_decay
        )

    def train_for(self, task: str, count: int) -> Program:
        model = self.model.clone(num_classes=1) if task == "binary" else self.model
        made = problem(task, model, self.graph, self.dataset, () if count == 1 else (count,))
        return self._loop(*made, self.settings.weight_decay)

    def buffer(self, count: int) -> Program:
        settings = self.settings
        objective = _Buffer(
            self.model, settings.edge_rate, settings.buffer_dropout, settings.balance
        )
        return self._loop(objective, self._task(count, self.params), 0.0)

    def inference(self, count: int) -> Program:
        hardened = jf.with_zero_filler(self.model, self.params, self.graph, local=True)
        return Program(self.model.apply, (hardened, self.graph))

    def filler(self, count: int, local: bool = False) -> Program:
        """One iteration, with the features' factorisation."""
        step = functools.partial(jf.filler_step, self.model, local=local)
        return Program(step, (self.params, self.graph))

    def filler_local(self, count: int) -> Program:
        return self.filler(count, local=True)

    def _task(self, count: int, params: Any) -> TrainingData:
        axis = () if count == 1 else (count,)
        params = jax.tree.map(lambda leaf: np.broadcast_to(leaf, axis + leaf.shape), params)
        return make_training_data(self.graph, self.dataset.labels, self.dataset.split, axis, params)

    def _loop(self, objective: Objective, task: TrainingData, decay: float) -> Program:
        settings, key = self.settings, jax.random.split(jax.random.key(0), task.train.shape[:-1])
        optimizer = loop.adam(settings.learning_rate, decay)
        schedule = Schedule(optimizer, settings.max_epochs, settings.patience, self.stride)
        state = jax.eval_shape(
            functools.partial(seeds.start.__wrapped__, objective, schedule), task, key
        )
        advance = functools.partial(seeds.advance, objective, schedule)
        return Program(advance, (task, key, state, 10), self.stride)
