"""Our side of the sweep: every feature through one interface, at its first call and at later ones.

Each function runs in a fresh process, so a first call includes all the compilation that it needs.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_filler as jf
from benchmarks.speed.ours import Result, load
from benchmarks.speed.timing import median_seconds, seconds_of

HIDDEN, EPOCHS = [64], 200


@dataclasses.dataclass
class Stopwatch:
    """Times calls, and keeps the seconds of each one's first run and the median of later ones."""

    budget: float
    times: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)

    def __call__(self, name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Times `function(*args, **options)`, and returns its result."""
        results: list[Any] = []

        def run() -> None:
            results[:] = [jax.block_until_ready(function(*args, **options))]

        first, later = seconds_of(run), seconds_of(run)
        if later < self.budget / 4:
            (later,) = median_seconds(run, budget=self.budget / 4)
        self.times[name] = first, later
        return results[0]


def in_python(graph: str, budget: float) -> Result:
    model, prepared, data = load(graph, "sage", HIDDEN)
    timed, key, apply = Stopwatch(budget), jax.random.key(0), jax.jit(model.apply)
    labelled = prepared, data.labels, data.split
    timed("prepare", jf.prepare, data.graph)
    all_epochs = {"key": key, "max_epochs": EPOCHS, "patience": EPOCHS}
    params, _ = timed("train", jf.train, model, *labelled, **all_epochs)
    hardened, _ = timed("harden", jf.harden, model, params, *labelled)
    outputs = timed("apply", apply, params, prepared)
    timed("apply, hardened", apply, hardened, prepared)
    timed("apply, on a tuple", apply, params, jax.device_put(data.graph))
    timed("harden for noise", jf.harden, model, params, *labelled, expect="noise")
    for fit in (jf.fit_filler, jf.fit_backfill, jf.fit_screen):
        timed(fit.__name__, fit, model, params, prepared)
    timed("fit_buffer, 10 epochs", jf.fit_buffer, model, params, *labelled, key=key, max_epochs=10)
    predict = functools.partial(apply, hardened)
    timed("evaluate", jf.evaluate, predict, *labelled, key=key, prepared=True)
    timed("drop_edges", jf.drop_edges, prepared, 0.5, key=key)
    timed("add_edges", jf.add_edges, prepared, 0.5, key=key)
    timed("recommend, for one node", jf.recommend, outputs, prepared, [0])
    timed("drift", jf.drift, hardened, prepared)
    with tempfile.TemporaryDirectory() as folder:
        timed("save", jf.save, path := Path(folder, "model.safetensors"), hardened, model=model)
        timed("load", jf.load, path)
    predictor = timed("Predictor", jf.Predictor, model, hardened, prepared)
    timed("Predictor, a new node", _request, predictor, data.graph.nodes[:1])
    return {"times": timed.times}


def _request(predictor: jf.Predictor, row: np.ndarray) -> np.ndarray:
    new = predictor.num_nodes
    return predictor.predict(predictor.add(row, [(new, new * k % 997) for k in range(1, 6)]))


def in_pytorch(graph: str, budget: float) -> Result:
    import torch
    from torch_geometric.data import Data
    from torch_geometric.nn import GraphSAGE

    from jax_filler import pytorch

    with np.load(graph) as arrays:
        data = Data(**{name: torch.tensor(array) for name, array in arrays.items()})
    data.y, data.edge_index = data.y.long(), data.edge_index.long()
    torch.manual_seed(0)
    module = GraphSAGE(data.num_features, *HIDDEN, 2, int(data.y.max()) + 1).eval()
    timed = Stopwatch(budget)
    hardened, _ = timed("harden", pytorch.harden, module, data)
    timed("fit_filler", pytorch.fit_filler, module, data)
    with torch.no_grad():
        timed("forward", module, data.x, data.edge_index)
        timed("forward, hardened", hardened, data.x, data.edge_index)
    return {"times": timed.times}


def for_one_user(users: int, items: int, edges: int, width: int, budget: float) -> Result:
    """The seconds of `recommend`, and of the product of one user's embedding with all items'."""
    rng = np.random.default_rng(0)
    one, other = rng.integers(users, size=edges), users + rng.integers(items, size=edges)
    nodes = np.zeros((users + items, 1), np.float32)
    graph = jf.datasets.dataset.single_graph(nodes, np.r_[one, other], np.r_[other, one])
    prepared = jf.prepare(graph, is_item=np.arange(users + items) >= users)
    table = rng.standard_normal((users + items, width), np.float32)
    calls = (lambda: jf.recommend(table, prepared, [7]), lambda: table[users:] @ table[7])
    return dict(zip(("recommend", "product"), median_seconds(*calls, budget=budget), strict=True))


def on_a_tuple(graph: str, budget: float) -> Result:
    """The seconds of `jit(model.apply)` on a `GraphsTuple`, and of the same model by hand."""
    import jraph

    model, prepared, data = load(graph, "sage", HIDDEN)
    params, raw = model.init(jax.random.key(0), prepared), jax.device_put(data.graph)

    def by_hand(params: Any, graph: jraph.GraphsTuple) -> jax.Array:
        h = graph.nodes
        for position, layer in enumerate(params["params"].values()):
            h = jax.nn.relu(h) if position else h
            means = jraph.segment_mean(
                (h @ layer["kernel"])[graph.senders], graph.receivers, len(h)
            )
            h = means + h @ layer["self_kernel"] + layer["bias"]
        return h

    programs = [jax.jit(function) for function in (model.apply, by_hand)]
    ours, theirs = (np.asarray(program(params, raw)) for program in programs)
    calls = (lambda run=run: run(params, raw).block_until_ready() for run in programs)
    found = dict(zip(("ours", "by hand"), median_seconds(*calls, budget=budget), strict=True))
    return found | {"difference": float(abs(ours - theirs).max() / abs(theirs).max())}
