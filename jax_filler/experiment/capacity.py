"""Refusing at the start a job that cannot fit in memory."""

from typing import Any

import numpy as np

from jax_filler.errors import InputError
from jax_filler.experiment.methods import METHODS
from jax_filler.experiment.setup import Setup
from jax_filler.training import NeighborSampling, memory


def check_memory(setup: Setup, parallel_seeds: int | None) -> None:
    """Raises if the estimate exceeds the device's memory, and names the flags that would help."""
    settings = setup.settings
    nodes, features = np.shape(setup.dataset.graph.nodes)
    sampling = NeighborSampling(settings.fanout, settings.batch_size)
    job: dict[str, Any] = {
        "nodes": nodes,
        "edges": len(setup.dataset.graph.senders),
        "features": features,
        "buffer": any(METHODS[method].two_passes for method in settings.methods),
        "batching": None if settings.batching == "full" else sampling,
        "parallel_seeds": min(parallel_seeds or 1, settings.seeds),
    }
    needed, available = memory.estimate_bytes(setup.model, **job), memory.available_bytes()
    if needed <= available:
        return
    small_batches = NeighborSampling(settings.fanout, max(settings.batch_size // 8, 1))
    remedies: dict[str, dict[str, Any]] = {
        "--parallel-seeds 1": {"parallel_seeds": 1},
        "--batching neighbor": {"parallel_seeds": 1, "batching": sampling},
        f"--batching neighbor --batch-size {small_batches.batch_size}": {
            "parallel_seeds": 1,
            "batching": small_batches,
        },
    }
    advice = "Use narrower --hidden layers, or a machine with more memory"
    for flags, changes in remedies.items():
        if (smaller := memory.estimate_bytes(setup.model, **job | changes)) <= available:
            advice = f"With {flags} it needs about {smaller / 1e9:.1f} GB"
            break
    raise InputError(
        f"This job needs about {needed / 1e9:.1f} GB of memory, but there are "
        f"{available / 1e9:.1f} GB. {advice}. --no-memory-check starts it anyway."
    )
