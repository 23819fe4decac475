"""How much memory a run will take, and how much there is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from jax_filler.graph.sampling import most_nodes
from jax_filler.models import GAT, GCN, GIN, GNN, SGC
from jax_filler.training.batching import NeighborSampling

# The figures come from XLA's buffer plans and from resident peaks on a CPU; see docs/scale.md.
_FLOAT = 4
_USABLE = 0.85  # of free memory, which is not all in one piece
_RUNTIME = 800 * 10**6  # Python, JAX and the compiler

# Bytes for each slot, of which an edge and a node each have one.
_PREPARED, _EDGE_LIST, _PREPARING, _DROPPING, _NEIGHBOURS = 22, 8, 26, 17, 4
_WEIGHTS, _WEIGHTS_WITH_BUFFER, _PER_HEAD = 4, 36, 12

# Floats alive at the peak, for each entry of each layer's output.
_TRAINING = {GCN: 3.0, GAT: 4.0, GIN: 9.5, GNN: 4.0}
_MORE_WITH_BUFFER, _FITTING = 6.0, 5.3


def estimate_bytes(
    model: GNN,
    *,
    nodes: int,
    edges: int,
    features: int,
    batching: NeighborSampling | None = None,
    buffer: bool = False,
    parallel_seeds: int = 1,
    device: Any = None,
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
        device: by default the first. On a CPU, what the host holds counts as well.
    """
    slots, feature_bytes = nodes + edges, _FLOAT * nodes * features
    held = _PREPARED * slots + feature_bytes
    # With the fit's factor of the features, the measured peak has three more copies of them.
    fitting = 3 * feature_bytes + _FLOAT * _FITTING * nodes * sum(_widths(model))
    training = parallel_seeds * step_bytes(model, nodes, slots, features, batching, buffer)
    stages = [fitting, _DROPPING * slots, training + (_NEIGHBOURS * slots if batching else 0)]
    if (device or jax.local_devices()[0]).platform == "cpu":
        held += _RUNTIME + _EDGE_LIST * slots + feature_bytes
        stages.append(_PREPARING * slots)
    return int(held + max(stages))


def _widths(model: GNN) -> list[int]:
    hidden = [model.num_classes] * len(model.hidden) if isinstance(model, SGC) else model.hidden
    return [*hidden, model.num_classes]


def step_bytes(
    model: GNN,
    nodes: int,
    slots: int,
    features: int,
    batching: NeighborSampling | None,
    buffer: bool,
) -> float:
    widths = _widths(model)
    receivers, gathered = [nodes] * len(widths), 0
    if batching is not None:
        fanout, batch = batching.by_hop([True] * len(widths)), min(batching.batch_size, nodes)
        *reached, gathered = most_nodes(fanout, batch, nodes)
        receivers = [*reversed(reached), batch]
        slots = receivers[0] * (fanout[-1] + 1)
    copies = next(count for kind, count in _TRAINING.items() if isinstance(model, kind))
    outputs = sum(rows * width for rows, width in zip(receivers, widths, strict=True))
    floats = (copies + buffer * _MORE_WITH_BUFFER) * outputs + (gathered + receivers[0]) * features
    per_slot = _WEIGHTS_WITH_BUFFER if buffer else _WEIGHTS
    if isinstance(model, GAT):
        per_slot = max(per_slot, _PER_HEAD * (model.heads * len(model.hidden) + model.output_heads))
    return _FLOAT * floats + per_slot * slots


def compiled_bytes(program: jax.stages.Compiled) -> int:
    """What a program needs on each device beside its arguments, by the compiler's own plan."""
    plan = program.memory_analysis()
    assert plan is not None
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes


def share_of(program: jax.stages.Lowered, free: int) -> float:
    """How much of the `free` bytes the program would take. Above 1 it does not fit."""
    try:
        return compiled_bytes(program.compile()) / max(_USABLE * free, 1)
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and gives no plan.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 2.0


def free_bytes() -> int | None:
    """On the first device, if it tells."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in statistics:
        return None
    return statistics["bytes_limit"] - statistics["bytes_in_use"]


def available_bytes(device: Any = None) -> int:
    """The most that this process can hold on `device`, counting what it holds already.

    For a CPU that is the host's memory, within the limits of the process's control groups and of
    its address space.
    """
    statistics = (device or jax.local_devices()[0]).memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"])
    process = psutil.Process()
    held = process.memory_info()
    limits = [psutil.virtual_memory().available + held.rss, *cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS") and (space := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(max(space - held.vms, 0) + held.rss)  # much is mapped but never used
    return min(limits)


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
