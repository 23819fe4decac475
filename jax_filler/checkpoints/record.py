"""Describes a training run, so that no run resumes from the checkpoint of a different one.

The description is a *record*, which maps names to plain values that JSON holds unchanged. The names
are the options that users type, or plain words for the data, because error messages quote them. A
record mentions no private class and does not depend on how a graph is laid out in memory.
"""

import dataclasses
import functools
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_filler.graph import Graph, features, takes_graphs
from jax_filler.graph.sharding import is_key
from jax_filler.graph.stream import Stream
from jax_filler.heads import Head
from jax_filler.heads.metrics import UsersScore
from jax_filler.ops.bits import mix
from jax_filler.params import as_arrays
from jax_filler.training import NeighborSampling, Objective, Schedule, TrainingData, seeds
from jax_filler.version import __version__

Plain = str | int | float | bool | None | list["Plain"]
Record = dict[str, Plain]

CUSTOM_OPTIMIZER = "the caller's"
# The key of the libraries' versions in `Run.functions`, whose checksums hold only for those.
VERSIONS = "versions"


@dataclasses.dataclass(frozen=True)
class Run:
    """The arguments of one call of `optimise`, which together decide its result.

    Attributes:
        objective: what is minimised.
        schedule: the optimizer and the stopping rule.
        adam: Adam's learning rate and weight decay, or None if the user gave an optimizer.
        batching: the settings of neighbour sampling, or the stream whose sample `task` is, if any.
        task: the graph, labels, split and starting params.
        key: one key, or one for each seed.
        seeds_at_once: the size of a group of seeds, on which the saved arrays' shapes depend.
    """

    objective: Objective
    schedule: Schedule
    adam: tuple[float, float] | None
    batching: NeighborSampling | Stream | None
    task: TrainingData
    key: jax.Array
    seeds_at_once: int

    @functools.cached_property
    def record(self) -> Record:
        """The run's settings, and checksums of its data and keys.

        It is computed only when needed, since it reads the whole graph. If the graph spans several
        hosts, all of them must ask for the record together.
        """
        task, head = self.task, self._head
        sampling = self.batching if isinstance(self.batching, NeighborSampling) else None
        graphs = (self._task_of(i).graph for i in range(self.key.size if task.variation else 1))
        edges, nodes = np.array([_graph_checksums(graph) for graph in graphs]).T
        return {
            "method": self.objective.name,
            **dict(_settings(self.objective)),
            "optimizer": "Adam" if self.adam else CUSTOM_OPTIMIZER,
            "learning_rate": float(self.adam[0]) if self.adam else None,
            "weight_decay": float(self.adam[1]) if self.adam else None,
            "max_epochs": int(self.schedule.max_epochs),
            "patience": _plain(self.schedule.patience),
            "batching": "neighbor" if sampling else "stream" if self.batching else "full",
            "fanout": _plain(sampling and sampling.fanout),
            "batch_size": _plain(sampling and sampling.batch_size),
            "key": checksum(jax.tree.leaves(self.key)),
            "number of seeds at once": int(self.seeds_at_once),
            "list of edges": checksum([edges]),
            "table of features": checksum([nodes]),
            "labelling or split": checksum((task.labels, task.train, task.validation)),
            "starting point": checksum(jax.tree.leaves(as_arrays(task.params))),
            "metric": head.metric.name if head else None,
            "class_weights": _plain(head and head.class_weights),
            "stopping rule": self.objective.stop_on,
        }

    @functools.cached_property
    def functions(self) -> dict[str, str]:
        """Fingerprints of the user's own optimizer, model and metric, for those that are given.

        An optimizer or a model is identified by a checksum of its lowered program, and a metric by
        its value on made-up outputs. Unless the result is empty, it also has the libraries'
        versions.
        """
        task, objective = self._task_of(0), self.objective
        weights = jax.eval_shape(objective.init, task, jax.random.key(0))
        found, optimizer = {}, self.schedule.optimizer
        if self.adam is None:
            state = jax.eval_shape(optimizer.init, weights)
            update = _program(optimizer.update, weights, state, weights)
            found["optimizer"] = f"{_program(optimizer.init, weights)} {update}"
        if users_code := getattr(getattr(objective, "model", None), "_user_code", None):
            params = jax.eval_shape(objective.merge, weights, task.params)  # type: ignore[attr-defined]
            if function_and_argument := users_code(params, task.graph):
                found["model"] = _program(*function_and_argument)
        if self._head and isinstance(self._head.metric.score, UsersScore):
            found["metric"] = _score_on_a_probe(self._head, task)
        versions = f"jax {jax.__version__}, optax {optax.__version__}, jax_filler {__version__}"
        return found and found | {VERSIONS: versions}

    def difference(self, record: Record, functions: Mapping[str, str]) -> str | None:
        """Describes the first difference from a saved run, or returns None if there is none.

        A setting that only one of the two records has is skipped. If other versions of the
        libraries wrote the checkpoint, the user's functions cannot be compared, which gives a
        warning.
        """
        for name, value in self.record.items():
            if record.get(name, value) != value:
                return f"its {name} is {record[name]}, not {value}"
        if self.functions and functions.get(VERSIONS) != self.functions[VERSIONS]:
            names = " and ".join(name for name in self.functions if name != VERSIONS)
            warnings.warn(
                f"Other versions wrote this checkpoint, so your {names} cannot be compared with "
                "its. Training goes on from it.",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        differing = (name for name, value in self.functions.items() if functions.get(name) != value)
        return next((f"its {name} is another function" for name in differing), None)

    @property
    def _head(self) -> Head | None:
        return getattr(self.objective, "head", None)

    def _task_of(self, seed: int) -> TrainingData:
        return (
            seeds.take_training_data(self.task, seed).of_one_seed() if self.key.ndim else self.task
        )


def checksum(arrays: Iterable[jax.Array | np.ndarray]) -> str:
    """Returns a CRC-32 of the arrays' shapes, dtypes and values, as text for a record."""
    total = 0
    for given in arrays:
        array = np.ascontiguousarray(as_numbers(given))
        total = zlib.crc32(f"{array.shape} {array.dtype}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"checksum {total:08x}"


def as_numbers(array: Any) -> Any:
    """Returns the integers of a typed random key, which NumPy can hold, or else `array` itself."""
    return jax.random.key_data(array) if is_key(array) else array


def _settings(holder: object, prefix: str = "") -> Iterator[tuple[str, Plain]]:
    """Yields an objective's fields as plain values, and its models' as `model.hidden` and so on."""
    fields = dataclasses.fields(holder) if dataclasses.is_dataclass(holder) else ()
    for field in (field for field in fields if field.repr and field.name not in ("parent", "name")):
        name, value = prefix + field.name, getattr(holder, field.name)
        if type(value).__module__.startswith("jax_filler.adapters"):
            yield name, "attached"  # `Run.functions` tells two of them apart
        elif hasattr(value, "apply"):
            yield name, type(value).__name__
            yield from _settings(value, f"{name}.")
        elif callable(value):
            yield name, "a function"
        elif all(np.isscalar(part) for part in jax.tree.leaves(value)):
            yield name, _plain(value)
        elif isinstance(value, np.ndarray | jax.Array):
            yield name, checksum([value])


def _plain(value: Any) -> Plain:
    """Converts a setting to what JSON would give back: lists and Python's own scalars."""
    if isinstance(value, Mapping):
        return _plain(sorted(value.items()))
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


@takes_graphs()
@jax.jit
def _graph_checksums(graph: Graph) -> tuple[jax.Array, jax.Array]:
    """Returns one checksum of the nodes and edges that are present, and one of the features.

    Both are sums of hashes, so they do not depend on how the graph is laid out on devices.
    """
    ids, (senders, receivers) = graph.node_ids().astype(jnp.uint32), graph.ends()
    weights = graph.link_weights().view(jnp.uint32)
    edges = mix(mix(mix(senders.astype(jnp.uint32)) + receivers.astype(jnp.uint32)) + weights)
    present = (mix(ids + 1) * graph.node_mask).sum() + (edges * graph.links).sum()
    return present, features.checksum(graph.nodes, ids) + graph.nodes.shape[1]


def _program(function: Callable[..., object], *arguments: object) -> str:
    """Returns a checksum of the function's lowered program.

    The program's text includes every constant. It is always lowered for a CPU, so that the checksum
    is the same on every device.
    """
    traced = jax.jit(lambda *given: function(*given)).trace(*arguments)
    return f"{zlib.crc32(traced.lower(lowering_platforms=('cpu',)).as_text().encode()):08x}"


def _score_on_a_probe(head: Head, task: TrainingData) -> str:
    """Returns the user's metric on fixed random outputs for the validation rows, as text."""
    targets = np.asarray(task.labels)[np.asarray(task.validation)]
    outputs = head.ideal(targets, 0)
    outputs = outputs * np.random.default_rng(0).normal(0.2, 0.5, outputs.shape)
    return f"{head.score(outputs, targets, np.ones(len(targets), bool)):.5g}"
