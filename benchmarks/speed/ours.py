"""Our side of each case. `reference` is a file of weights and outputs for the peers to match."""

import contextlib
import functools
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_filler as jf
from benchmarks.speed.timing import median_seconds
from jax_filler import ops
from jax_filler.core import Params, predict
from jax_filler.datasets import Dataset
from jax_filler.datasets.dataset import single_graph
from jax_filler.ops import tall
from jax_filler.params.paths import named_leaves
from jax_filler.training import Progress

Result = dict[str, Any]

# Both the limit and the patience of a timed run, which its callback ends long before.
_ENDLESS = 20_000


def machine() -> Result:
    """The rates behind the floors: the better of two matrix products, and a sum of large arrays."""
    rows, square = jnp.ones((2**15, 256)), jnp.ones((2048, 2048))
    products = {
        2 * rows.size * 256: _ready(jax.jit(tall.matmul), rows, rows[:256]),
        2 * square.size * 2048: _ready(jax.jit(jnp.matmul), square, square),
    }
    seconds = median_seconds(*products.values(), budget=0.5)
    total, other = jnp.zeros(2**26), jnp.ones(2**26)
    add = jax.jit(jnp.add, donate_argnums=0)

    def stream() -> None:
        nonlocal total
        total = add(total, other).block_until_ready()

    return {
        "device": _processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind,
        "platform": jax.default_backend(),
        "sparse_product": ops.describe_backend(),
        "flops_per_second": max(flops / s for flops, s in zip(products, seconds, strict=True)),
        "bytes_per_second": 3 * other.nbytes / median_seconds(stream, budget=0.2)[0],
    }


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", described.read_text()) if described.exists() else []
    return names[0] if names else platform.processor()


def product(graph: str, width: int, reference: str, budget: float) -> Result:
    with np.load(graph) as arrays:
        (senders, receivers), nodes = arrays["edge_index"], len(arrays["y"])
    rng = np.random.default_rng(0)
    values, x = rng.random(len(senders), np.float32), rng.random((nodes, width), np.float32)
    index, order = ops.SparseIndex.from_coordinates(receivers, senders, (nodes, nodes))
    multiply = _ready(jax.jit(ops.spmm), index, *jax.device_put((values[order], x)))
    (seconds,) = median_seconds(multiply, budget=budget)
    np.savez(reference, values=values, x=x, output=multiply())
    return {"seconds": seconds}


def epoch(
    graph: str, architecture: str, hidden: list[int], reference: str, budget: float
) -> Result:
    model, prepared, data = load(graph, architecture, hidden)
    key = jax.random.key(0)
    _save(reference, model, jax.jit(model.init)(key, prepared), prepared)
    train = functools.partial(jf.train, model, prepared, data.labels, data.split, key=key)
    return {"seconds": _epoch_seconds(train, budget)}


def buffer_epoch(graph: str, width: int, dropout: float, reference: str, budget: float) -> Result:
    model, prepared, data = load(graph, "gcn", [width])
    arguments, key = (prepared, data.labels, data.split), jax.random.key(0)
    params = jax.jit(model.init)(key, prepared)
    rng = np.random.default_rng(0)
    buffered = jax.tree.map(
        lambda leaf: leaf + 0.01 * rng.standard_normal(leaf.shape, np.float32),
        jax.device_get(jf.with_zero_buffer(model, params, prepared)),
    )
    _save(reference, model, buffered, prepared)
    fit = functools.partial(jf.fit_buffer, model, params, *arguments, key=key, dropout=dropout)
    return {"seconds": _epoch_seconds(fit, budget)}


def filler_fit(graph: str, hidden: list[int], reference: str, budget: float) -> Result:
    """The reference holds the base weights, and the hardened logits without edges."""
    model, prepared, data = load(graph, "sage", hidden)
    key, epochs = jax.random.key(0), 100 if prepared.num_nodes < 10**5 else 20
    params, _ = jf.train(model, prepared, data.labels, data.split, key=key, max_epochs=epochs)
    fits: list[Params] = []
    (seconds,) = median_seconds(
        lambda: fits.append(jax.block_until_ready(jf.fit_filler(model, params, prepared)[0])),
        budget=budget,
    )
    _save(reference, model, fits[0], prepared.without_edges())
    return {"seconds": seconds}


def inference(graph: str, architectures: list[str], hidden: list[int], budget: float) -> Result:
    """For each architecture, the seconds without and with FILLER, timed in turn."""
    found, factor = {}, None
    for architecture in architectures:
        model, prepared, _ = load(graph, architecture, hidden)
        factor = factor or jf.factorise_features(prepared)
        params = jax.jit(model.init)(jax.random.key(0), prepared)
        hardened, _ = jf.fit_filler(model, params, prepared, factor=factor, iterations=1)
        calls = (_ready(jax.jit(model.apply), each, prepared) for each in (params, hardened))
        found[architecture] = median_seconds(*calls, budget=budget / 2)
    return found


def load(
    path: str, architecture: str, hidden: Sequence[int]
) -> tuple[jf.models.GNN, jf.Graph, Dataset]:
    graph, data = _read(path)
    model = jf.models.ARCHITECTURES[architecture](hidden=hidden, num_classes=data.num_classes)
    return model, graph, data


@functools.cache
def _read(path: str) -> tuple[jf.Graph, Dataset]:
    with np.load(path) as arrays:
        labels = arrays["y"]
        split = jf.Split(*(arrays[f"{name}_mask"] for name in ("train", "val", "test")))
        graph = single_graph(arrays["x"], *arrays["edge_index"])
    return jf.prepare(graph), Dataset(path, graph, labels, split, int(labels.max()) + 1)


def _epoch_seconds(train: Callable[..., object], budget: float) -> float:
    """The median over the chunks of a real run, between which it reports its progress."""
    marks: list[tuple[float, int]] = []

    def mark(progress: Progress) -> None:
        marks.append((time.perf_counter(), progress.epoch))
        if len(marks) > 1 and marks[-1][0] - marks[0][0] > budget:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        train(max_epochs=_ENDLESS, patience=_ENDLESS, progress=mark)
    seconds, epochs = np.diff(marks, axis=0).T  # leaves out the first chunk, which compiles
    return statistics.median(np.repeat(seconds / epochs, epochs.astype(int)))


def _save(reference: str, model: jf.models.GNN, params: Params, graph: jf.Graph) -> None:
    with jax.default_matmul_precision("highest"):
        np.savez(reference, output=predict(model, params, graph), **named_leaves(params))


def _ready(function: Callable[..., jax.Array], *arguments: Any) -> Callable[[], jax.Array]:
    return lambda: function(*arguments).block_until_ready()
