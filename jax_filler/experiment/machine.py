"""How an experiment uses this machine. Nothing here changes a result beyond rounding."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from jax_filler.core import Model, in_blocks
from jax_filler.core.blocks import MAX_SLOTS
from jax_filler.errors import InputError, check_positive
from jax_filler.experiment.settings import Settings, flag
from jax_filler.graph import Graph, replicate
from jax_filler.graph.sharding import from_first_host, mesh_of
from jax_filler.models import GNN
from jax_filler.training import join_hosts
from jax_filler.training.grouping import group_size

_BLOCKS_WORTH_CUTTING = 8
_VALUES_OF_A_SMALL_GRAPH = 10**7  # below which a seed takes little memory
_MOST_THREADS = 4  # more would wait for Python's lock


@dataclasses.dataclass(frozen=True)
class Machine:
    devices: Sequence[jax.Device]
    parallel_seeds: int | None
    checkpoint_seconds: float

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace) -> Self:
        """Joins the other hosts, if there are any."""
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
            devices[: arguments.devices], arguments.parallel_seeds, arguments.checkpoint_seconds
        )

    def __str__(self) -> str:
        return f"{len(self.devices)} x {self.devices[0].device_kind}"

    def seed_groups(self, settings: Settings) -> list[range]:
        """The seeds that train together, and are written together when they end."""
        count, size = settings.seeds, 1  # sampled batches are spread over the devices instead
        if settings.batching == "full":
            size = group_size(count, len(self.devices), self.parallel_seeds)
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def groups_at_once(self, settings: Settings, graph: Graph) -> int:
        """A small graph's operations are too short to keep a CPU's cores busy; several seeds do."""
        is_one_cpu = len(self.devices) == 1 and self.devices[0].platform == "cpu"
        values = len(graph.links) + graph.num_nodes * (graph.nodes.shape[1] + sum(settings.hidden))
        if not is_one_cpu or self.parallel_seeds is not None or values > _VALUES_OF_A_SMALL_GRAPH:
            return 1
        cores = (
            os.sched_getaffinity(0)
            if hasattr(os, "sched_getaffinity")
            else range(os.cpu_count() or 1)
        )
        return min(len(cores), _MOST_THREADS)

    def for_inference(self, settings: Settings, model: Model, graph: Graph) -> tuple[Model, Graph]:
        """In blocks, to share a large graph between devices or to bound the scratch of one."""
        most_slots = MAX_SLOTS * (1 if len(self.devices) > 1 else _BLOCKS_WORTH_CUTTING)
        if isinstance(model, GNN) and (
            settings.batching != "full" or len(graph.links) > most_slots
        ):
            return in_blocks(model, graph, devices=self.devices), replicate(graph, self.devices)
        return model, graph

    def as_first_host(self, values: np.ndarray) -> np.ndarray:
        """What the host that writes passed, so that all hosts take the same steps."""
        return from_first_host(values, mesh_of(self.devices))
