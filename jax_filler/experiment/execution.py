"""How an experiment runs on this machine. Nothing here changes a result beyond rounding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_filler.checkpoints import Checkpoints
from jax_filler.core import Model, in_blocks
from jax_filler.core.blocks import MAX_SLOTS
from jax_filler.experiment.folder import ResultFolder
from jax_filler.experiment.progress import Reporter
from jax_filler.experiment.settings import Settings
from jax_filler.graph import Graph, replicate
from jax_filler.graph.sharding import from_first_host, mesh_of
from jax_filler.models import GNN
from jax_filler.training import NeighborSampling
from jax_filler.training.grouping import group_size

_BLOCKS_WORTH_CUTTING = 8


@dataclasses.dataclass
class Execution:
    settings: Settings
    folder: ResultFolder
    reporter: Reporter
    devices: Sequence[Any]
    parallel_seeds: int | None
    checkpoint_seconds: float
    _factors: dict[Any, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def seed_groups(self) -> list[range]:
        """The seeds that train together, and are written together when they end."""
        count, size = self.settings.seeds, 1  # sampled batches are spread over the devices instead
        if self.settings.batching == "full":
            size = group_size(count, len(self.devices), self.parallel_seeds)
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def batching(self) -> NeighborSampling | None:
        sampling = NeighborSampling(self.settings.fanout, self.settings.batch_size)
        return None if self.settings.batching == "full" else sampling

    def loop_options(self, seeds: Sequence[int], run: str) -> dict[str, Any]:
        label = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]} to {seeds[-1]}"
        return {
            "batching": self.batching(),
            "parallel_seeds": self.parallel_seeds,
            "progress": self.reporter.epochs(f"{label}, {run}"),
            "devices": self.devices,
            "checkpoint": Checkpoints(
                self.folder.checkpoint_path(seeds, run), self.checkpoint_seconds
            ),
        }

    def for_inference(self, model: Model, graph: Graph) -> tuple[Model, Graph]:
        """The model and graph to solve and predict with: in blocks, if the graph is large."""
        if not (isinstance(model, GNN) and self._needs_blocks(graph)):
            return model, graph
        return in_blocks(model, graph, devices=self.devices), replicate(graph, self.devices)

    def factor(self, factorise: Callable[..., Any], graph: Graph, **options: Any) -> Any:
        """One factorisation serves all seeds and methods that see the same features."""
        if self._factors.get(factorise, (None,))[0] is not graph.nodes:
            self._factors.pop(factorise, None)  # frees the last one first
            placed = replicate(graph, self.devices) if self._needs_blocks(graph) else graph
            self._factors[factorise] = graph.nodes, factorise(placed, **options)
        return self._factors[factorise][1]

    def as_first_host(self, values: np.ndarray) -> np.ndarray:
        """What the host that writes passed, so that all hosts take the same steps."""
        return from_first_host(values, mesh_of(self.devices))

    def _needs_blocks(self, graph: Graph) -> bool:
        """To share the work between devices, or to bound the scratch memory of one."""
        most_slots = MAX_SLOTS * (1 if len(self.devices) > 1 else _BLOCKS_WORTH_CUTTING)
        return self.settings.batching != "full" or len(graph.links) > most_slots
