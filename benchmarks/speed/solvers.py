"""Our side of the cases on least squares: wide features, and very many rows."""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_filler as jf
from benchmarks.speed.ours import Result, load
from jax_filler import linalg
from jax_filler.core import predict

_REMOVED = (0.0, 0.5, 0.75, 1.0)


class _Pseudoinverse(NamedTuple):
    """A `Factor` made of a peer's SVD."""

    inverse: jax.Array

    @property
    def solver(self) -> str:
        return "svd"

    @property
    def rank(self) -> None:
        return None

    def solve(
        self, targets: jax.Array, ridge: float | jax.Array = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        return jnp.matmul(self.inverse, targets, precision="highest")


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
    exact, _ = jf.fit_filler(
        model, params, prepared, factor=_Pseudoinverse(jnp.asarray(np.load(inverse)))
    )
    shares = []
    for rate in _REMOVED:
        shifted = jf.drop_edges(prepared, rate, key=key)
        first, second = (predict(model, own, shifted).argmax(axis=1) for own in (fitted, exact))
        shares.append(float((first == second).mean()))
    return {**result, "agreement": min(shares)}


def solution_errors(rows: list[int], width: int) -> Result:
    """The relative error of the SVD route on consistent systems of condition number 1,000."""
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.standard_normal((width, width)))
    mixing = (np.geomspace(1, 1e-3, width)[:, None] * rotation).astype(np.float32)
    truth = rng.standard_normal((width, 16))
    solve = jax.jit(lambda h, targets: linalg.factorise(h, "svd").solve(targets))
    errors = []
    for count in rows:
        h = rng.standard_normal((count, width), np.float32) @ mixing
        solution = np.asarray(solve(h, (h @ truth).astype(np.float32)))
        errors.append(float(np.linalg.norm(solution - truth) / np.linalg.norm(truth)))
    return {"errors": errors}
