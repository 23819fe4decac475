"""Every back end and every repair against float64, on the device at hand.

Each function returns `errors`: for each thing checked, its error and the most that is allowed.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jax_filler as jf
from benchmarks.speed.float64 import Network
from benchmarks.speed.inputs import Size, generate
from benchmarks.speed.ours import Result
from jax_filler import ops
from jax_filler.core import Params, predict
from jax_filler.methods.registry import repairs
from jax_filler.ops.backends import default_platform, runnable_backend, this_platform

_NODES, _ENTRIES, _HEADS, _SLOPE = 500, 6000, 2, 0.2
# The kernels load four columns at once where they can.
_OPERANDS = ("float32", 7), ("float32", 64), ("bfloat16", 7), ("bfloat16", 64)
# Attention takes exponentials, which on a TPU v5e are off by up to 116 units in the last place.
_LIMITS = {"float32": 1e-4, "bfloat16": 1e-2}
# Few features under wide layers make the fits ill-conditioned.
_GRAPH, _HIDDEN = Size(2_000, 20_000, 10, 4, 1.0), (128, 128)
_REMOVED = (0.0, 0.5, 1.0)


def backends() -> Result:
    """The product and attention, with all their gradients, on hubs and empty rows."""
    rng = np.random.default_rng(0)
    rows, cols = (_NODES * rng.random((2, _ENTRIES)) ** 4).astype(np.int32)
    rows, errors = np.sort(rows), {}  # so that the index keeps the entries' order
    values, weights = rng.random((2, _ENTRIES, _HEADS), np.float32)
    products = [
        (values, *rng.standard_normal((2, _NODES, _HEADS, width)).astype(jnp.dtype(dtype)))
        for dtype, width in _OPERANDS
    ]
    attention = weights[:, 0], *rng.standard_normal((2, _NODES, _HEADS), np.float32), values
    expected = [_product_in_float64(rows, cols, *operands) for operands in products]
    expected.append(_attention_in_float64(rows, cols, *attention))
    for backend in this_platform().backends:
        if backend.absence():
            continue
        index, _ = ops.SparseIndex.from_coordinates(
            rows, cols, (_NODES, _NODES), backend=backend.name
        )
        if runnable_backend(default_platform(), index, _HEADS) != backend:
            raise RuntimeError(f"The back end {backend.name!r} is installed, but would not run.")
        found = jax.device_get(_on_device(index, products, attention))
        for dtype, limit in _LIMITS.items():
            each = [
                _error(*pair)
                for results, wanted in zip(found, expected, strict=True)
                for pair in zip(results, wanted, strict=True)
                if results[0].dtype.name == dtype
            ]
            errors[f"`{backend.name}` in {dtype}"] = float(np.max(each)), limit
    return {"errors": errors}


def methods() -> Result:
    """The probabilities of each repaired GCN, under float64 arithmetic and after a float64 fit."""
    data, key = generate(_GRAPH), jax.random.key(0)
    graph, model = jf.prepare(data.graph), jf.models.GCN(_HIDDEN, data.num_classes)
    base, _ = jf.train(model, graph, data.labels, data.split, key=key, max_epochs=30)
    job = jf.Job(model, base, graph, "multiclass", key, labels=data.labels, split=data.split)
    fits = {
        name: method.fit(job, **{"max_epochs": 30} if method.trains else {})
        for name, method in repairs().items()
    }
    params = {"base": base} | {name: fitted.params for name, fitted in fits.items()}
    params["harden"], _ = jf.harden(model, base, graph, data.labels, data.split)
    network = Network(base, data.graph)
    exact = {
        "filler": network.with_filler(),
        "filler-local": network.with_filler(local=True),
        "backfill": network.with_backfill(params["backfill"], fits["backfill"].report.ridge),
    }
    shifted = [jf.drop_edges(graph, rate, key=key) for rate in _REMOVED]
    rounding = 20 * _error_of_a_product()

    def error(ours: Params, reference: Params, limit: float) -> tuple[float, float]:
        found = [np.asarray(predict(model, ours, each)) for each in shifted]
        wanted = [Network(reference, each.to_graphs_tuple()).logits() for each in shifted]
        pairs = zip(softmax(found, axis=2), softmax(wanted, axis=2), strict=True)
        return float(np.max([_error(*pair) for pair in pairs])), limit + rounding

    return {
        "errors": {f"outputs of `{name}`": error(each, each, 1e-4) for name, each in params.items()}
        | {f"fit of `{name}`": error(params[name], each, 1e-2) for name, each in exact.items()}
    }


@jax.jit
def _on_device(
    index: ops.SparseIndex, products: Sequence[Sequence[jax.Array]], attention: Sequence[jax.Array]
) -> list[tuple[jax.Array, ...]]:
    results = []
    for values, x, cotangent in products:
        out, pull_back = jax.vjp(lambda *operands: ops.spmm(index, *operands), values, x)
        results.append((out, *pull_back(cotangent)))
    weights, *scores, cotangent = attention
    out, pull_back = jax.vjp(
        lambda *scores: ops.attention(index, weights, *scores, negative_slope=_SLOPE), *scores
    )
    return [*results, (out, *pull_back(cotangent))]


def _product_in_float64(
    rows: np.ndarray, cols: np.ndarray, *operands: np.ndarray
) -> tuple[np.ndarray, ...]:
    values, x, cotangent = (operand.astype(np.float64) for operand in operands)
    return (
        _summed(rows, values[..., None] * x[cols]),
        (cotangent[rows] * x[cols]).sum(axis=2),
        _summed(cols, values[..., None] * cotangent[rows]),
    )


def _attention_in_float64(
    rows: np.ndarray, cols: np.ndarray, *operands: np.ndarray
) -> tuple[np.ndarray, ...]:
    weights, row_scores, col_scores, cotangent = (each.astype(np.float64) for each in operands)
    scores = row_scores[rows] + col_scores[cols]
    slopes = np.where(scores > 0, 1, _SLOPE)
    shares = weights[:, None] * np.exp(slopes * scores)
    shares /= _summed(rows, shares)[rows]
    gradient = slopes * shares * (cotangent - _summed(rows, shares * cotangent)[rows])
    return shares, _summed(rows, gradient), _summed(cols, gradient)


def _summed(nodes: np.ndarray, terms: np.ndarray) -> np.ndarray:
    sums = np.zeros((_NODES, *terms.shape[1:]))
    np.add.at(sums, nodes, terms)
    return sums


def _error_of_a_product() -> float:
    """About 1e-7 on a CPU or a T4, 3e-4 in TF32, and 2e-3 on a TPU."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    return _error(jnp.matmul(a, b), a.astype(np.float64) @ b)


def _error(found: jax.typing.ArrayLike, wanted: np.ndarray) -> float:
    """The root of the mean square, as a share of the reference's."""
    return float(np.linalg.norm(np.asarray(found, np.float64) - wanted) / np.linalg.norm(wanted))
