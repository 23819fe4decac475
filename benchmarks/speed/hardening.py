"""`backfill`, `harden` and the predictor, beside a forward pass of the same model."""

import time

import jax
import numpy as np

import jax_filler as jf
from benchmarks.speed.ours import Result, load
from benchmarks.speed.timing import median_seconds
from benchmarks.speed.worker import peak_bytes
from jax_filler.core import corrections, predict


def fits_and_requests(graph: str, hidden: list[int], requests: int, budget: float) -> Result:
    """The fits' times are those of a first call, with compilation."""
    model, prepared, data = load(graph, "gcn", hidden)
    key = jax.random.key(0)
    params, _ = jf.train(model, prepared, data.labels, data.split, key=key, max_epochs=8)
    (forward,) = median_seconds(
        lambda: predict(model, params, prepared).block_until_ready(), budget=budget
    )
    marks = [time.perf_counter()]
    filled = jax.block_until_ready(jf.fit_backfill(model, params, prepared)[0])
    marks.append(time.perf_counter())
    _, report = jf.harden(model, params, prepared, data.labels, data.split)
    marks.append(time.perf_counter())
    found = dict(zip(("backfill", "harden"), np.diff(marks).tolist(), strict=True))
    found |= {"forward": forward, "chosen": report.chosen, "fit_bytes": peak_bytes()}
    both, _ = jf.fit_filler(model, filled, prepared, local=True)
    return found | _stream(jf.Predictor(model, both, prepared), data.graph.nodes, requests)


def _stream(predictor: jf.Predictor, features: np.ndarray, requests: int) -> Result:
    """In turn: a new node of degree 5, an old node, and up to eight new nodes of other degrees."""
    rng, seconds = np.random.default_rng(0), []
    compiled = corrections._predict._cache_size()
    for request in range(requests):
        count, degree = [(1, 5), (0, 0), (rng.integers(1, 9), rng.integers(0, 8))][request % 3]
        old, began = predictor.num_nodes, time.perf_counter()
        edges = np.c_[old + np.arange(count).repeat(degree), rng.integers(0, old, count * degree)]
        ids = predictor.add(features[rng.integers(0, len(features), count)], edges)
        predictor.predict(ids if count else [rng.integers(old)])
        seconds.append(time.perf_counter() - began)
    return {
        "request": float(np.median(seconds[::3])),
        "compilations": corrections._predict._cache_size() - compiled,
    }
