"""Our side of the cases on least squares: wide features, and very many rows."""

import dataclasses
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_filler as jf
from benchmarks.speed.float64 import Network
from benchmarks.speed.ours import Result, load
from benchmarks.speed.timing import median_seconds
from jax_filler import linalg
from jax_filler.core import Model, Params, predict

_REMOVED = (0.0, 0.5, 0.75, 1.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pseudoinverse(linalg.Factor):
    """Made of a peer's SVD."""

    solver = "svd"

    inverse: jax.Array

    def attempt(self, targets: jax.Array, ridge: Any, guess: jax.Array | None) -> linalg.Solution:
        return linalg.Solution(self.inverse @ targets)


def wide_fit(graph: str, hidden: list[int], inverse: str | None) -> Result:
    """A first fit, so with its compilation, and how often it predicts what the SVD's fit does."""
    model, prepared, data = load(graph, "sage", hidden)
    key = jax.random.key(0)
    params, _ = jf.train(model, prepared, data.labels, data.split, key=key, max_epochs=100)
    began = time.perf_counter()
    fitted, _ = jf.fit_filler(model, params, prepared, solver="iterative")
    result = {"seconds": time.perf_counter() - began}
    if inverse is None:
        return result
    factor = dataclasses.replace(
        jf.factorise_features(prepared),
        inner=_Pseudoinverse(jnp.asarray(np.load(inverse))),
        scales=jnp.ones(prepared.nodes.shape[1]),
    )
    exact, _ = jf.fit_filler(model, params, prepared, factor=factor)
    return {**result, "agreement": _agreement(model, fitted, exact, prepared)}


def in_forward_passes(graph: str, hidden: list[int], budget: float) -> Result:
    """A GCN's fit beside its forward pass, and how often it predicts what a float64 fit does."""
    model, prepared, data = load(graph, "gcn", hidden)
    options = {"learning_rate": 0.003, "weight_decay": 0.0, "max_epochs": 20}
    params, _ = jf.train(model, prepared, data.labels, data.split, key=jax.random.key(0), **options)
    fits = []
    forward, fit = median_seconds(
        lambda: [predict(model, params, prepared).block_until_ready() for _ in range(5)],
        lambda: fits.append(jf.fit_filler(model, params, prepared)[0]),
        budget=budget,
    )
    exact = Network(params, data.graph).with_filler()
    return {
        "forward": forward / 5,
        "fit": fit,
        "agreement": _agreement(model, fits[0], exact, prepared),
    }


def _agreement(model: Model, first: Params, second: Params, graph: jf.Graph) -> float:
    """The lowest share of nodes with the same class, over the levels of removal."""
    shares = []
    for rate in _REMOVED:
        shifted = jf.drop_edges(graph, rate, key=jax.random.key(0))
        one, other = (predict(model, fit, shifted).argmax(axis=1) for fit in (first, second))
        shares.append(float(np.mean(np.asarray(one == other))))
    return min(shares)


def solution_errors(rows: list[int], width: int) -> Result:
    """The relative error of the SVD route on consistent systems of condition number 100."""
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.standard_normal((width, width)))
    mixing = (np.geomspace(1, 1e-2, width)[:, None] * rotation).astype(np.float32)
    truth = rng.standard_normal((width, 16))
    solve = jax.jit(lambda h, targets: linalg.factorise(h, "svd").solve(targets))
    errors = []
    for count in rows:
        h = rng.standard_normal((count, width), np.float32) @ mixing
        solution = np.asarray(solve(h, (h @ truth).astype(np.float32)))
        errors.append(float(np.linalg.norm(solution - truth) / np.linalg.norm(truth)))
    return {"errors": errors}
