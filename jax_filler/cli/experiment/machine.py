"""Decides how an experiment uses the devices, cores and memory that it runs on.

The choices are which seeds train together, whether the graph is partitioned, and whether inference
runs in blocks. None of them changes a result beyond rounding. No other part of the command knows
how the graph lies on the devices.
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

import jax
import jraph
import numpy as np
import scipy.sparse

from jax_filler import ops
from jax_filler.cli.experiment.settings import Settings, flag
from jax_filler.core import Model, in_blocks
from jax_filler.core.blocks import MAX_SLOTS
from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.graph import Graph, partition, prepare
from jax_filler.graph.sharding import from_each_host, from_first_host, mesh_of
from jax_filler.models import GNN
from jax_filler.ops.backends import this_platform
from jax_filler.support.progress import mapped
from jax_filler.training import join_hosts, memory
from jax_filler.training.placement import group_size

Result = TypeVar("Result")

_BLOCKS_WORTH_CUTTING = 8
_VALUES_OF_A_SMALL_GRAPH = 10**7  # Below this, a seed takes little memory.
_MOST_THREADS = 4  # More threads would only wait for the GIL.
# Upper bounds on a run's memory, from the table in docs/reference/scale.md.
_BYTES_PER_FEATURE_VALUE = 16
_BYTES_PER_SPARSE_ENTRY = 48
_BYTES_PER_HIDDEN_VALUE = 62
_BYTES_PER_EDGE = 75
_BYTES_PER_ATTENTION_WEIGHT = 12


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices of a run, and the flags that say how to use them.

    Attributes:
        devices: the devices to use, on all hosts.
        parallel_seeds: how many seeds to train at once, or None to choose automatically.
        checkpoint_seconds: the time between the checkpoints of a long training.
        backend: the implementation of the sparse product.
        partitions: whether to partition the graph over the devices. If it is None, the graph is
            partitioned when it may not fit on one.
    """

    devices: Sequence[jax.Device]
    parallel_seeds: int | None
    checkpoint_seconds: float
    backend: str = "auto"
    partitions: bool | None = None

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        """Declares the flags that `from_flags` reads."""
        add = parser.add_argument_group(
            "machines (these change no result beyond rounding)"
        ).add_argument
        add(
            "--backend",
            default="auto",
            metavar="NAME",
            help=f"the code that sums over neighbours: {', '.join(ops.BACKENDS)}",
        )
        add(
            "--parallel-seeds",
            type=int,
            metavar="N",
            help="how many seeds to train at once",
        )
        add("--devices", type=int, metavar="N", help="how many devices to use; by default all")
        add(
            "--partition",
            action=argparse.BooleanOptionalAction,
            help="give each device a part of the graph; by default if it may not fit one",
        )
        add(
            "--checkpoint-seconds",
            type=float,
            default=60.0,
            metavar="S",
            help="the seconds between checkpoints of a long training",
        )
        add("--no-memory-check", action="store_true", help="start even if the job seems too large")
        add("--distributed", action="store_true", help="run as one of several hosts")
        add(
            "--coordinator",
            metavar="HOST:PORT",
            help="the address of host 0, if JAX cannot detect it",
        )
        add(
            "--num-processes",
            type=int,
            metavar="N",
            help="the number of hosts, if JAX cannot detect it",
        )
        add(
            "--process-id",
            type=int,
            metavar="I",
            help="this host's number, if JAX cannot detect it",
        )

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace) -> Self:
        """Checks the flags and returns the machine, after joining any other hosts."""
        check_choice("back end", arguments.backend, ops.BACKENDS)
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
        return cls(
            devices[: arguments.devices],
            arguments.parallel_seeds,
            arguments.checkpoint_seconds,
            arguments.backend,
            arguments.partition,
        )

    def describe(self, graph: Graph) -> dict[str, str]:
        """Says in words on which devices `graph` lies, and which code multiplies by its edges."""
        device = f"{len(self.devices)} x {self.devices[0].device_kind}"
        device += ", each with a part of the graph" * graph.is_divided
        return {"device": device, "sparse_product": graph.describe_backend()}

    def seed_groups(self, settings: Settings, graph: Graph) -> list[range]:
        """Splits the seeds into groups that train together, and are written together at the end."""
        count, size = settings.seeds, 1  # 1 if the devices share out batches or the graph
        if settings.batching == "full" and not graph.is_divided:
            size = group_size(count, len(self.devices), self.parallel_seeds)
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def groups_at_once(self, settings: Settings, graph: Graph) -> int:
        """Returns how many groups of seeds to run at once, each in its own thread.

        That is more than one only for a small graph on a CPU, where a single seed's operations are
        too short to keep the cores busy.
        """
        is_one_cpu = len(self.devices) == 1 and self.devices[0].platform == "cpu"
        if not is_one_cpu or self.parallel_seeds is not None:
            return 1
        values = len(graph.links) + graph.num_nodes * (graph.num_features + sum(settings.hidden))
        if values > _VALUES_OF_A_SMALL_GRAPH:
            return 1
        cores = (
            os.sched_getaffinity(0)
            if hasattr(os, "sched_getaffinity")
            else range(os.cpu_count() or 1)
        )
        return min(len(cores), _MOST_THREADS)

    def for_each(self, function: Callable[..., Result], *by_seed: Sequence[object]) -> list[Result]:
        """Maps a fit or a scoring over the seeds of a group.

        On one accelerator each seed gets a thread, so that the device runs one seed's programs
        while the host steers another's.
        """
        seeds = list(zip(*by_seed, strict=True))
        is_together = len(self.devices) == 1 and this_platform().is_accelerator
        threads = min(len(seeds), _MOST_THREADS) if is_together else 1
        with mapped(lambda arguments: function(*arguments), seeds, threads) as results:
            return list(results)

    def preparation(self, settings: Settings, graph: jraph.GraphsTuple) -> Callable[..., Graph]:
        """Returns `prepare`, or its like that partitions the graph. All hosts must call this."""
        if self._partitions(settings, graph):
            return functools.partial(partition, devices=self.devices, backend=self.backend)
        return functools.partial(prepare, backend=self.backend)

    def _partitions(self, settings: Settings, graph: jraph.GraphsTuple) -> bool:
        if self.partitions and settings.batching != "full":
            raise InputError(
                "Sampling needs the whole graph. With --partition, use --batching full."
            )
        if len(self.devices) == 1 or settings.batching != "full":
            return False
        if self.partitions is not None:
            return self.partitions
        may_not_fit = _bytes_at_most(settings, graph) > memory.available_bytes()
        return bool(from_each_host(may_not_fit, mesh_of(self.devices)).any())

    def for_inference(self, settings: Settings, model: Model, graph: Graph) -> Model:
        """Returns the model to predict with, in blocks if the graph is large or training samples.

        Blocks bound the temporary memory of a pass. Only built-in models are run in them.
        """
        is_large = not graph.is_divided and graph.index.nnz > MAX_SLOTS * _BLOCKS_WORTH_CUTTING
        if isinstance(model, GNN) and (settings.batching != "full" or is_large):
            return in_blocks(model, graph)
        return model

    def as_first_host(self, values: np.ndarray) -> np.ndarray:
        """Returns the first host's `values`, so that all hosts take the same steps."""
        return from_first_host(values, mesh_of(self.devices))


def _bytes_at_most(settings: Settings, graph: jraph.GraphsTuple) -> int:
    """Estimates an upper bound on a run's memory from the sizes of the graph and the model.

    The compiler's own figure cannot serve here. It exists only for a graph that already lies on the
    devices, and this estimate decides how it is put there.
    """
    features = cast(np.ndarray | scipy.sparse.csr_array, graph.nodes)
    each = _BYTES_PER_SPARSE_ENTRY if scipy.sparse.issparse(features) else _BYTES_PER_FEATURE_VALUE
    heads = settings.heads * len(settings.hidden) if settings.model == "gat" else 0
    return (
        each * features.size  # The size of a sparse array is the number of its stored entries.
        + _BYTES_PER_HIDDEN_VALUE * features.shape[0] * sum(settings.hidden)
        + (_BYTES_PER_EDGE + _BYTES_PER_ATTENTION_WEIGHT * heads) * len(graph.senders)
    )
