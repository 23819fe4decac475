"""Decides how an experiment uses the devices, cores and memory that it runs on.

The choices are which seeds train together, whether the graph is partitioned, and whether inference
runs in blocks. None of them changes a result beyond rounding.
"""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import jraph
import numpy as np
import scipy.sparse

from jax_filler.cli.experiment.settings import Settings, flag
from jax_filler.core import Model, in_blocks
from jax_filler.core.blocks import MAX_SLOTS
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Graph, Partitioned
from jax_filler.graph.sharding import from_each_host, from_first_host, mesh_of
from jax_filler.models import GNN
from jax_filler.training import join_hosts, memory
from jax_filler.training.placement import group_size

_BLOCKS_WORTH_CUTTING = 8
_VALUES_OF_A_SMALL_GRAPH = 10**7  # Below this, a seed takes little memory.
_MOST_THREADS = 4  # More threads would only wait for the GIL.
# Upper bounds on a run's memory, from the table in docs/scale.md. A stored entry of sparse
# features counts as `_SPARSE_ENTRY` dense values.
_BYTES_PER_VALUE, _BYTES_PER_UNIT, _BYTES_PER_EDGE, _BYTES_PER_HEAD, _SPARSE_ENTRY = (
    16,
    62,
    75,
    12,
    3,
)


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices of a run, and the flags that say how to use them.

    Attributes:
        devices: the devices to use, on all hosts.
        parallel_seeds: how many seeds to train at once, or None to choose automatically.
        checkpoint_seconds: the time between the checkpoints of a long training.
        partitions: whether to partition the graph over the devices. If it is None, the graph is
            partitioned when it may not fit on one.
    """

    devices: Sequence[jax.Device]
    parallel_seeds: int | None
    checkpoint_seconds: float
    partitions: bool | None = None

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace) -> Self:
        """Checks the flags and returns the machine, after joining any other hosts."""
        check_positive("--checkpoint-seconds", arguments.checkpoint_seconds, or_zero=True)
        for name in ("parallel_seeds", "devices"):
            if getattr(arguments, name) is not None:
                check_positive(flag(name), getattr(arguments, name))
        address = arguments.coordinator, arguments.num_processes, arguments.process_id
        if arguments.distributed or address != (None, None, None):
            if arguments.devices is not None:
                raise InputError("Several hosts use all their devices. Leave out --devices.")
            join_hosts(*address)
            if jax.default_backend() == "cpu":
                # On jax 0.12 a collective that was read from the cache never returns.
                jax.config.update("jax_enable_compilation_cache", False)
        devices = jax.devices()
        if (arguments.devices or 0) > len(devices):
            raise InputError(f"--devices is {arguments.devices}, but JAX finds {len(devices)}.")
        options = arguments.parallel_seeds, arguments.checkpoint_seconds, arguments.partition
        return cls(devices[: arguments.devices], *options)

    def __str__(self) -> str:
        return f"{len(self.devices)} x {self.devices[0].device_kind}"

    def seed_groups(self, settings: Settings, graph: Graph) -> list[range]:
        """Splits the seeds into groups that train together, and are written together at the end."""
        count, size = settings.seeds, 1  # 1 if the devices share out batches or the graph
        if settings.batching == "full" and not isinstance(graph, Partitioned):
            size = group_size(count, len(self.devices), self.parallel_seeds)
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def groups_at_once(self, settings: Settings, graph: Graph) -> int:
        """Returns how many groups of seeds to run at once, each in its own thread.

        That is more than one only for a small graph on a CPU, where a single seed's operations are
        too short to keep the cores busy.
        """
        is_one_cpu = len(self.devices) == 1 and self.devices[0].platform == "cpu"
        graph = graph.parts
        values = len(graph.links) + graph.num_nodes * (graph.nodes.shape[1] + sum(settings.hidden))
        if not is_one_cpu or self.parallel_seeds is not None or values > _VALUES_OF_A_SMALL_GRAPH:
            return 1
        cores = (
            os.sched_getaffinity(0)
            if hasattr(os, "sched_getaffinity")
            else range(os.cpu_count() or 1)
        )
        return min(len(cores), _MOST_THREADS)

    def parts_for(self, settings: Settings, graph: jraph.GraphsTuple) -> Sequence[jax.Device]:
        """Returns the devices to partition the graph over, or none. All hosts must call it."""
        if self.partitions and settings.batching != "full":
            raise InputError(
                "Sampling needs the whole graph. With --partition, use --batching full."
            )
        if len(self.devices) == 1 or settings.batching != "full":
            return ()
        if self.partitions is not None:
            return self.devices if self.partitions else ()
        may_not_fit = _bytes_at_most(settings, graph) > memory.available_bytes()
        return self.devices if from_each_host(may_not_fit, mesh_of(self.devices)).any() else ()

    def for_inference(self, settings: Settings, model: Model, graph: Graph) -> Model:
        """Returns the model to predict with, in blocks if the graph is large or training samples.

        Blocks bound the temporary memory of a pass. Only built-in models are run in them.
        """
        is_large = graph.parts.index.nnz > MAX_SLOTS * _BLOCKS_WORTH_CUTTING
        if isinstance(model, GNN) and (settings.batching != "full" or is_large):
            return in_blocks(model, graph)
        return model

    def as_first_host(self, values: np.ndarray) -> np.ndarray:
        """Returns the first host's `values`, so that all hosts take the same steps."""
        return from_first_host(values, mesh_of(self.devices))


def _bytes_at_most(settings: Settings, graph: jraph.GraphsTuple) -> int:
    """Estimates an upper bound on a run's memory from the sizes of the graph and the model.

    It cannot ask a compiled program, since the graph alone may be too large to compile one for.
    """
    nodes: Any = graph.nodes
    values = _SPARSE_ENTRY * nodes.nnz if scipy.sparse.issparse(nodes) else nodes.size
    units, heads = nodes.shape[0] * sum(settings.hidden), settings.heads * (settings.model == "gat")
    per_edge = _BYTES_PER_EDGE + _BYTES_PER_HEAD * heads * len(settings.hidden)
    return _BYTES_PER_VALUE * values + _BYTES_PER_UNIT * units + per_edge * len(graph.senders)
