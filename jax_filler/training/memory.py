"""How much memory a run will take, and how much there is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from jax_filler.core.blocks import MAX_SLOTS
from jax_filler.graph.sampling import most_nodes
from jax_filler.training.batching import NeighborSampling

_FLOAT = 4
# Python, JAX and the compiler's work space.
_RUNTIME = 700 * 10**6
# The caller's edge list and the prepared graph; then what is added for a while.
_HELD_PER_SLOT, _PREPARING_PER_SLOT, _NEIGHBOURS_PER_SLOT = 30, 20, 4


def estimate_bytes(
    model: Any,
    *,
    nodes: int,
    edges: int,
    features: int,
    batching: NeighborSampling | None = None,
    buffer: bool = False,
    parallel_seeds: int = 1,
) -> int:
    """The peak memory on one device of preparing a graph, training, fitting FILLER and evaluating.

    Args:
        model: a built-in model.
        nodes: how many the graph has.
        edges: how many, counting both directions.
        features: for each node. They count as dense.
        batching: as for `train`. With it, the fit and the evaluation count as run `in_blocks`.
        buffer: whether an Aggregation Buffer is trained too.
        parallel_seeds: how many seeds the device trains at once.
    """
    slots = nodes + edges
    widths = [features, *model.hidden, model.num_classes]
    held = _RUNTIME + _HELD_PER_SLOT * slots + 2 * _FLOAT * nodes * features
    training = _FLOAT * nodes * 6 * sum(widths[1:]) + 4 * slots * len(widths)
    if batching is not None:
        rows = most_nodes(batching.fanout, batching.batch_size, nodes)
        training = _FLOAT * rows[-1] * sum(widths) + _NEIGHBOURS_PER_SLOT * slots + MAX_SLOTS
    return held + max(_PREPARING_PER_SLOT * slots, parallel_seeds * training * (1 + buffer))


def available_bytes(device: Any = None) -> int:
    """The most that this process can hold on `device`, counting what it holds already.

    For a CPU that is the host's memory, within the limits of the process's control groups.
    """
    statistics = (device or jax.local_devices()[0]).memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"])
    host = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return min([host, *cgroup_limits()])


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's control groups and their parents, version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            limit = _read(root / "sys/fs/cgroup" / mount / folder / name).strip()
            if limit.isdecimal():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
