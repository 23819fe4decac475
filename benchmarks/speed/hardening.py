"""`backfill`, `harden` and the predictor, beside a forward pass of the same model."""

import functools
import time

import jax
import numpy as np

import jax_filler as jf
from benchmarks.speed.features import Stopwatch
from benchmarks.speed.ours import Result, load
from benchmarks.speed.timing import median_seconds
from jax_filler.core import Model, Params, predict
from jax_filler.datasets import Dataset


def fits(graph: str, hidden: list[int], budget: float) -> Result:
    """The times are those of a second call, without compilation."""
    model, params, prepared, data, forward = _trained(graph, hidden, budget)
    timed = Stopwatch(budget=0)
    timed("backfill", jf.fit_backfill, model, params, prepared)
    _, report = timed("harden", jf.harden, model, params, prepared, data.labels, data.split)
    later = {name: seconds for name, (_, seconds) in timed.times.items()}
    return later | {"forward": forward, "chosen": report.chosen}


def off_the_device(graph: str, hidden: list[int]) -> Result:
    """What would cross the bus in `harden`, and the main thread's CPU time in a second call."""
    from benchmarks.like_device import as_accelerator, counting_the_bus

    model, params, prepared, data, _ = _trained(graph, hidden, budget=0)
    harden = functools.partial(jf.harden, model, params, prepared, data.labels, data.split)
    with counting_the_bus() as traffic:
        harden()
    with as_accelerator():
        harden()
        began = time.thread_time()
        harden()
    return {"bytes": traffic.total, "seconds": time.thread_time() - began}


def requests(graph: str, hidden: list[int], count: int, budget: float) -> Result:
    """In turn: a new node of degree 5, an old node, and up to eight new nodes of other degrees."""
    model, params, prepared, data, forward = _trained(graph, hidden, budget)
    params, _ = jf.fit_filler(model, params, prepared, local=True)
    params, _ = jf.fit_backfill(model, params, prepared)
    predictor, features = jf.Predictor(model, params, prepared), data.graph.nodes
    rng, seconds, events = np.random.default_rng(0), [], []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for request in range(count):
        nodes, degree = [(1, 5), (0, 0), (rng.integers(1, 9), rng.integers(0, 8))][request % 3]
        old, began = predictor.num_nodes, time.perf_counter()
        edges = np.c_[old + np.arange(nodes).repeat(degree), rng.integers(0, old, nodes * degree)]
        ids = predictor.add(features[rng.integers(0, len(features), nodes)], edges)
        predictor.predict(ids if nodes else [rng.integers(old)])
        seconds.append(time.perf_counter() - began)
    return {
        "forward": forward,
        "request": float(np.median(seconds[::3])),
        "compilations": sum(name.endswith("backend_compile_duration") for name in events),
    }


def _trained(
    graph: str, hidden: list[int], budget: float
) -> tuple[Model, Params, jf.Graph, Dataset, float]:
    """With the seconds of a forward pass."""
    model, prepared, data = load(graph, "gcn", hidden)
    key = jax.random.key(0)
    params, _ = jf.train(model, prepared, data.labels, data.split, key=key, max_epochs=8)
    (forward,) = median_seconds(
        lambda: predict(model, params, prepared).block_until_ready(), budget=budget
    )
    return model, params, prepared, data, forward
