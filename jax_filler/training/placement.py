"""Decides what a training run divides over its devices: the seeds, the batches or the graph.

It also puts the data there, and chooses how many seeds train at once as one program under `vmap`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jax_filler.errors import InputError
from jax_filler.graph import Graph, Partitioned
from jax_filler.graph.sharding import Devices, Tree, mesh_of, place, replicate, replicate_on
from jax_filler.heads import Head
from jax_filler.ops import backends
from jax_filler.ops.rows import BY_PART
from jax_filler.training.data import ROWS_ROUNDED_TO, TrainingData


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a run uses its devices. At most one of `seeds`, `batches` and `parts` is set.

    Attributes:
        hosts: a mesh of all the given devices, over which the hosts agree on what to do next.
        used: the devices that get a copy of the data. It is None for the default device, and for a
            partitioned graph.
        seeds: the mesh, if each device trains different seeds.
        batches: the mesh, if the devices share each batch of one seed.
        parts: the mesh, if each device holds a part of the graph.
    """

    hosts: Mesh | None
    used: Devices | None
    seeds: Mesh | None = None
    batches: Mesh | None = None
    parts: Mesh | None = None

    @classmethod
    def of(cls, graph: Graph, devices: Devices | None, num_seeds: int, has_batches: bool) -> Self:
        """Chooses the placement for a run with `num_seeds` seeds.

        A partitioned graph stays on its own devices. Otherwise the devices share each batch if
        there are batches and fewer seeds than devices, and else they divide the seeds.
        """
        mesh = mesh_of(devices)
        if isinstance(graph, Partitioned):
            if mesh is not None and set(mesh.devices) != set(graph.mesh.devices):
                raise InputError("A partitioned graph trains on its own devices. Name no others.")
            if has_batches:
                raise InputError(
                    "Sampling needs the whole graph on each device, but this one is partitioned. "
                    "Train on it without batching."
                )
            return cls(graph.mesh, None, parts=graph.mesh)
        if devices is None or mesh is None:
            return cls(None, None)
        if has_batches and num_seeds < mesh.size:
            return cls(mesh, devices, batches=mesh)
        if min(num_seeds, mesh.size) == 1:
            # There is nothing to divide, so each host computes the result for itself.
            local = [device for device in devices if device.process_index == jax.process_index()]
            return cls(mesh, local[:1])
        # Every host has to take part in a program that any of them runs.
        used = devices if mesh.is_multi_process else devices[:num_seeds]
        return cls(mesh, used, seeds=mesh_of(used))

    @property
    def lanes(self) -> int:
        """The number of devices that train different seeds."""
        return 1 if self.seeds is None else self.seeds.size

    @property
    def runs_seeds_in_turn(self) -> bool:
        """Whether each seed needs all the devices, so that no two can train at once."""
        return self.batches is not None or self.parts is not None

    def put_graph(self, data: TrainingData) -> TrainingData:
        """Returns `data` with the arrays that all seeds share on the run's devices."""
        if self.parts is not None:
            return data
        graph, neighbours = self.put((data.graph, data.neighbours))
        return data._replace(graph=graph, neighbours=neighbours)

    def put_group(self, data: TrainingData, head: Head) -> TrainingData:
        """Returns the data of one group of seeds as the compiled loop takes it."""
        return self.put(data) if self.parts is None else _dealt(data, head)

    def put_state(self, state: Tree) -> Tree:
        """Returns a fresh state of the loop, on the devices where later epochs will leave it."""
        return state if self.parts is None else self.put(state)

    def put(self, tree: Tree) -> Tree:
        """Returns `tree` with a copy on each device that the run uses."""
        return replicate(tree, self.used) if self.parts is None else replicate_on(tree, self.parts)


def group_size(
    count: int,
    lanes: int,
    parallel_seeds: int | None,
    share_of_memory: Callable[[int], float] = lambda size: 0.0,
) -> int:
    """Returns how many of `count` seeds run at once, on all `lanes` devices together.

    Unless `parallel_seeds` is given, each CPU device takes one seed: there a batch of seeds is no
    faster per seed, and must wait for its slowest member. An accelerator takes as many as fit into
    its memory, in groups of about equal size.

    Args:
        count: the number of seeds.
        lanes: the number of devices that run different seeds.
        parallel_seeds: the most seeds that one device may take.
        share_of_memory: maps a group's size to the share of a device's free memory that it needs.
    """
    most = math.ceil(count / lanes)
    if parallel_seeds is not None or not backends.this_platform().is_accelerator:
        return lanes * min(parallel_seeds or 1, most)
    each = most
    while each > 1 and (share := share_of_memory(lanes * each)) > 1:
        groups = math.ceil(most / max(min(int(each / share), each - 1), 1))
        each = math.ceil(most / groups)
    return lanes * each


def _dealt(data: TrainingData, head: Head) -> TrainingData:
    """Returns `data` with its arrays placed on the devices of its partitioned graph.

    The graph is replaced by its `parts`, and each device's `validation_rows` count from the start
    of its own part. The params are replicated. For link prediction, the validation pairs are split
    evenly over the devices, and the two masks become None.
    """
    graph = data.graph
    assert isinstance(graph, Partitioned)
    by_part = NamedSharding(graph.mesh, BY_PART)
    if head.is_by_node:
        rows = [np.flatnonzero(data.validation[nodes]) for nodes in graph.members]
        labels, train, validation = map(
            graph.distribute, (data.labels, data.train, data.validation)
        )
        statistics = replicate_on(data.statistics, graph.mesh)
    else:
        # Pairs belong to no part. The loss finds the training pairs among the graph's edges.
        pairs = np.array_split(graph.rows_of(data.labels[data.validation]), graph.mesh.size)
        rows = [np.arange(len(some)) for some in pairs]
        labels, train, validation = place(_end_to_end(pairs, 0), by_part), None, None
        statistics = graph.distribute_slots(data.statistics)
    listed, params = place(_end_to_end(rows, -1), by_part), replicate_on(data.params, graph.mesh)
    return TrainingData(graph.parts, labels, train, validation, listed, statistics, params)


def _end_to_end(lists: list[np.ndarray], fill: int) -> np.ndarray:
    """Pads the lists to one length with `fill` and concatenates them, one for each device."""
    longest = max(map(len, lists))
    shape = len(lists), longest + -longest % ROWS_ROUNDED_TO, *lists[0].shape[1:]
    table = np.full(shape, fill, np.int32)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return table.reshape(-1, *shape[2:])
