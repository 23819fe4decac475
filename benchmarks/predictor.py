"""A predictor on the arxiv graph, before and after a long stream of changes.

    python -m benchmarks.predictor

Each round of five updates removes a node and adds it under a new id, removes an edge and adds it
again, and changes a node's features. So the graph keeps its shape, and requests stay comparable.
They are timed in turn on the worn predictor and on a fresh one.
"""

import argparse
import sys
import time
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jax_filler as jf
from jax_filler.core import predict

REQUESTS = 300


class Stream:
    """The ids and the features that the graph's nodes have by now."""

    def __init__(self, graph: Any) -> None:
        self.features, self.rng = np.array(graph.nodes), np.random.default_rng(0)
        self.ids = np.array([f"paper {row}" for row in range(len(self.features))], object)
        self.pairs = np.column_stack([graph.senders, graph.receivers])
        self.neighbours = scipy.sparse.csr_array((np.ones(len(self.pairs)), self.pairs.T))

    def run(self, predictor: jf.Predictor, rounds: int) -> None:
        starts, others = self.neighbours.indptr, self.neighbours.indices
        for step in range(rounds):
            node, changed, like = self.rng.integers(0, len(self.ids), 3)
            predictor.remove([self.ids[node]])
            self.ids[node] = name = f"new {step}"
            edges = [(name, other) for other in self.ids[others[starts[node] : starts[node + 1]]]]
            predictor.add(self.features[[node]], edges, ids=[name])
            edge = self.ids[self.pairs[self.rng.integers(0, len(self.pairs), 1)]]
            predictor.remove(edges=edge)
            predictor.add(edges=edge)
            self.features[changed] = self.features[like]
            predictor.update(self.features[[changed]], ids=self.ids[[changed]])


def request_seconds(stream: Stream, predictors: dict[jf.Predictor, np.ndarray]) -> np.ndarray:
    """For each, with its ids: the median time to add a node of degree 5 and score it."""
    seconds = np.zeros((REQUESTS, len(predictors)))
    for request, rows in enumerate(stream.rng.integers(0, len(stream.ids), (REQUESTS, 5))):
        for column, (predictor, ids) in enumerate(predictors.items()):
            began = time.perf_counter()
            edges = [("asked", other) for other in ids[rows]]
            predictor.predict(predictor.add(stream.features[rows[:1]], edges, ids=["asked"]))
            seconds[request, column] = time.perf_counter() - began
            predictor.remove(["asked"])
    return np.median(seconds, axis=0)


def bytes_held(held: Any, seen: set[int]) -> int:
    """Of all that can be reached from it on the host, with each array's spare room."""
    if id(held) in seen or isinstance(held, type):
        return 0
    seen.add(id(held))
    if isinstance(held, np.ndarray):
        parts = [held.base, *(held.tolist() if held.dtype == object else ())]
    elif isinstance(held, dict):
        parts = [*held, *held.values()]
    else:
        parts = held if isinstance(held, list | tuple) else getattr(held, "__dict__", {}).values()
    return sys.getsizeof(held) + sum(bytes_held(part, seen) for part in parts)


def measure(data: jf.datasets.Dataset, updates: int) -> list[str]:
    graph, model = jf.prepare(data.graph), jf.models.GCN((256, 256), data.num_classes)
    params = jf.with_zero_filler(model, model.init(jax.random.key(0), graph), graph)
    params, _ = jf.fit_backfill(model, params, graph, ridge=1.0, task="multiclass")
    # At full strength even where the features tell little, so that every edge is graded.
    screen = jf.corrections_of(jf.fit_screen(model, params, graph)[0], "screen")["graph"]
    params = jf.with_correction(params, "screen", {"graph": {**screen, "strength": np.float32(1)}})
    stream = Stream(data.graph)
    fresh, worn = (jf.Predictor(model, params, graph, ids=stream.ids) for _ in range(2))
    first_ids, sizes = stream.ids.copy(), [bytes_held(worn._live, set())]
    began = time.perf_counter()
    stream.run(worn, updates // 5)
    update = (time.perf_counter() - began) / updates
    sizes.append(bytes_held(worn._live, set()))
    before, after = request_seconds(stream, {fresh: first_ids, worn: stream.ids})
    whole = predict(model, params, data.graph._replace(nodes=stream.features))
    error = abs(worn.predict(stream.ids[::5000]) - np.asarray(whole)[::5000]).max()
    worn.remove(stream.ids[::2])
    sizes.append(bytes_held(worn._live, set()))
    return [
        *(f"{1000 * seconds:.2f}" for seconds in (before, after)),
        f"{after / before:.2f}",
        f"{1000 * update:.2f}",
        f"{error:.0e}",
        *(f"{size / 1e6:.0f}" for size in sizes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100_000)
    options = parser.parse_args()
    data = jf.datasets.load("arxiv")
    names = [
        "A request before the updates, ms",
        f"A request after {options.updates:,} updates, ms",
        "Their ratio (target: at most 1.5)",
        "An update, ms on average",
        "Largest difference from the whole graph's logits afterwards",
        "MB held before the updates",
        "MB held after them",
        "MB held once every second node is removed",
    ]
    figures = measure(data, options.updates)
    title = "GCN, 3 x 256, with FILLER, backfill and a screen, on arxiv"
    title += " (stand-in features)" * data.stand_in
    rows = [(title, "Measured"), ("---", "--:")]
    table = "\n".join(
        f"| {' | '.join(row)} |" for row in [*rows, *zip(names, figures, strict=True)]
    )
    print(table)


if __name__ == "__main__":
    main()
