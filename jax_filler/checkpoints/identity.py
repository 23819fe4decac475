"""What tells one training run from another, so that none goes on from another's checkpoint."""

import dataclasses
import functools
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jax_filler.graph.sharding import is_key
from jax_filler.heads import DEFAULT_HEAD
from jax_filler.heads.metrics import UsersScore
from jax_filler.training import Schedule, Task, seeds

OWN_OPTIMIZER = "the caller's"
_VERSIONS = "versions of jax and optax"


@dataclasses.dataclass(frozen=True)
class Run:
    """A call of `optimise`. `adam` is the rate and decay, unless the user gave an optimizer."""

    objective: Any
    schedule: Schedule
    adam: tuple[float, float] | None
    batching: Any
    task: Task
    key: jax.Array
    seeds_at_once: int

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """Computed only when needed, since it reads the whole graph."""
        task, head = self.task, getattr(self.objective, "head", DEFAULT_HEAD)
        adam = self.adam and "Adam at rate {} with decay {}".format(*map(float, self.adam))
        settings = {
            "objective": self.objective,
            "optimizer": adam or OWN_OPTIMIZER,
            "max_epochs": self.schedule.max_epochs,
            "patience": self.schedule.patience,
            "batching": self.batching,
            "key": digest(self.key),
            "number of seeds at once": self.seeds_at_once,
            "graph": digest((without_layouts(task.graph), task.variation)),
            "labelling or split": digest((task.labels, task.train, task.validation)),
            "starting point": digest(task.params),
            "stopping rule": self.objective.stop_on,
            "metric and class weights": (head.metric.name, head.class_weights),
        }
        return {name: one_line(value) for name, value in settings.items()}

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """Checksums of what the user's own functions compute, which no `repr` shows."""
        task = seeds.take_task(self.task, 0).of_one_seed() if self.key.ndim else self.task
        weights = jax.eval_shape(self.objective.init, task, jax.random.key(0))
        found, optimizer = {}, self.schedule.optimizer
        if self.adam is None:
            state = jax.eval_shape(optimizer.init, weights)
            both = (
                _program(optimizer.init, weights),
                _program(optimizer.update, weights, state, weights),
            )
            found["optimizer"] = " ".join(both)
        if own_code := getattr(getattr(self.objective, "model", None), "_own_code", None):
            params = jax.eval_shape(self.objective.merge, weights, task.params)
            if function_and_argument := own_code(params, task.graph):
                found["model"] = _program(*function_and_argument)
        head = getattr(self.objective, "head", DEFAULT_HEAD)
        if isinstance(head.metric.score, UsersScore):
            found["metric"] = _score_on_a_probe(head, task)
        return found and found | {_VERSIONS: f"{jax.__version__}, {optax.__version__}"}

    def difference(self, settings: Mapping[str, str], code: Mapping[str, str]) -> str | None:
        """The first way in which a saved run is another, if there is one."""
        for name, value in self.settings.items():
            if settings.get(name) != value:
                return f"its {name} is {settings.get(name)}, not {value}"
        if self.code and code.get(_VERSIONS) != self.code[_VERSIONS]:
            own = " and ".join(name for name in self.code if name != _VERSIONS)
            message = (
                f"Other versions wrote this checkpoint, so your {own} cannot be compared with its."
            )
            warnings.warn(f"{message} Training goes on from it.", RuntimeWarning, stacklevel=2)
            return None
        differing = (name for name, value in self.code.items() if code.get(name) != value)
        return next((f"its {name} is another function" for name in differing), None)


def without_layouts(graph: Any) -> Any:
    """A back end's own arrays are no part of the graph."""

    def bare(node: Any) -> Any:
        return dataclasses.replace(node, buckets=None) if hasattr(node, "buckets") else node

    return jax.tree.map(bare, graph, is_leaf=lambda node: hasattr(node, "buckets"))


def digest(tree: Any) -> str:
    """A checksum of the arrays' shapes, types and values."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(numbers(leaf))
        checksum = zlib.crc32(f"{array.shape} {array.dtype}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"checksum {checksum:08x}"


def one_line(value: Any) -> str:
    """Without the addresses that differ from one process to the next."""
    return " ".join(re.sub(r"# \w+| at 0x[0-9a-fA-F]+", "", str(value)).split())


def numbers(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _program(function: Callable[..., Any], *arguments: Any) -> str:
    """The lowered text has every constant, and is the same on every device."""
    traced = jax.jit(lambda *given: function(*given)).trace(*arguments)
    return f"{zlib.crc32(traced.lower(lowering_platforms=('cpu',)).as_text().encode()):08x}"


def _score_on_a_probe(head: Any, task: Task) -> str:
    targets = np.asarray(task.labels)[np.asarray(task.validation)]
    outputs = head.ideal(targets, 0)
    outputs = outputs * np.random.default_rng(0).normal(0.2, 0.5, outputs.shape)
    return f"{head.score(outputs, targets, np.ones(len(targets), bool)):.5g}"
