"""An epoch under each task's head, beside a multiclass epoch of the same width."""

from collections.abc import Callable

import jax

from benchmarks.speed.ours import Result, load
from benchmarks.speed.timing import median_seconds
from benchmarks.tasks import problem
from jax_filler.training import Schedule, loop, seeds

_WIDTHS = {"binary": 2, "multilabel": 14, "regression": 2, "link": 64}


def epochs(graph: str, hidden: list[int], budget: float) -> Result:
    """For each task, the seconds of the multiclass epoch and of its own, timed in turn."""
    model, prepared, data = load(graph, "gcn", hidden)
    count, key = (
        max(2, min(100, 10**7 // prepared.index.nnz // len(hidden) ** 2)),
        jax.random.key(0),
    )
    schedule = Schedule(loop.adam(0.01, 1e-3), count, count)

    def chunk(name: str, width: int) -> Callable[[], object]:
        objective, task = problem(name, model.clone(num_classes=width), prepared, data)
        run = objective, schedule, jax.device_put(task), key
        state = seeds.start(*run)
        return lambda: jax.block_until_ready(seeds.advance(*run, state, count - 1))

    found = {
        name: median_seconds(chunk("multiclass", width), chunk(name, width), budget=2 * budget)
        for name, width in _WIDTHS.items()
    }
    return {"tasks": {name: [seconds / count for seconds in pair] for name, pair in found.items()}}
