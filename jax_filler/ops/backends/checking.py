"""The self-test of the package's own C++ and CUDA kernels.

No such kernel is used before it has agreed with float64 NumPy on a small matrix, on the kind of
device that will run it. After a failure there is one warning, and the next back end takes over.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.ops.backends import trials
from jax_filler.ops.backends.segment import Segment
from jax_filler.ops.pattern import Pattern

Array = Any  # a NumPy array, passed where the back ends' signatures name a JAX array

_NODES, _ENTRIES, _PADDING, _HEADS = 70, 900, 9, 3
_SLOPE = 0.2
_IS_REAL = (np.arange(_ENTRIES) < _ENTRIES - _PADDING)[:, None]
_DTYPES = np.dtype(np.float32), np.dtype(jnp.bfloat16)
# The error allowed, as a share of the largest result, beyond one rounding to the result's dtype.
_TOLERANCE = 1e-4


def problem(backend: Segment, platform: str | None) -> str | None:
    """Returns why the back end cannot be used on this process's devices of a platform, or None."""
    return (backend.absence() or _failure(backend, platform)) if backend.is_ours else None


@functools.cache
def _failure(backend: Segment, platform: str | None) -> str | None:
    """Runs the self-test on one device of each kind, and returns what went wrong, or None."""
    if not (devices := trials.device_of_each_kind(platform)):
        return "cannot be checked without its device"
    # A driver can change unseen, so a GPU's kernels have no `build` and are always checked.
    build = backend.build()
    for device in devices:
        check = functools.partial(trials.outside_traces, functools.partial(_check, backend, device))
        try:
            if build is None or trials.remembered(device, build, check) is not True:
                check()
        except Exception as error:  # compilers, drivers and ctypes share no narrower base
            trials.warn_of_failure(backend, device, error)
            return "failed its check"
    return None


def _check(backend: Segment, device: jax.Device) -> bool:
    """Raises unless every operation is right on a small case with hubs, empty rows and padding."""
    rng = np.random.default_rng(0)
    rows, cols = (_NODES * rng.random((2, _ENTRIES)) ** 4).astype(np.int32) // 2 * 2
    rows = np.sort(rows)
    indptr = np.searchsorted(rows[:-_PADDING], np.arange(_NODES + 1)).astype(np.int32)
    index = Pattern(indptr, rows, cols, (_NODES, _NODES))  # type: ignore[arg-type]
    values = np.maximum(rng.standard_normal((_ENTRIES, _HEADS), np.float32), 0)
    scores = rng.standard_normal((2, _NODES, _HEADS), np.float32)
    tables = [
        tuple(rng.standard_normal((2, _NODES, _HEADS, width)).astype(dtype))
        for dtype in _DTYPES
        for width in {*backend.product_widths, *backend.dot_widths}
    ]
    operands: Any = index, values, values[:, :1], values[:_HEADS], tuple(scores), tables
    found = jax.device_get(_on_device(backend, *jax.device_put(operands, device)))
    expected = _operations(_Exact(), backend, *operands)
    for name, result in found.items():
        wanted = expected[name]
        rounding = float(jnp.finfo(result.dtype).eps) * abs(wanted)
        error = (abs(result.astype(float) - wanted) - rounding).max() / abs(wanted).max()
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"its {name} is off by {error:.1e}")
    return True


@jax.jit(static_argnums=0)
def _on_device(backend: Segment, *operands: object) -> dict[str, jax.Array]:
    return _operations(backend, backend, *operands)  # type: ignore[arg-type]


def _operations(
    by: "Segment | _Exact",
    checked: Segment,
    index: Pattern,
    values: jax.Array,
    shared_values: jax.Array,
    kernel: jax.Array,
    scores: tuple[jax.Array, jax.Array],
    tables: list[tuple[jax.Array, jax.Array]],
) -> dict[str, jax.Array]:
    """Runs on `by` each operation that takes a separate branch in the kernels of `checked`.

    The results are keyed by phrases that an error message can quote.
    """
    results = {}
    for a, b in tables:
        operand = f"of {a.dtype}{list(a.shape)}"
        if a.shape[2] in checked.product_widths:
            results[f"product {operand}"] = by.spmm(index, values, b, transpose=False)
            results[f"transposed product {operand}"] = by.spmm(index, values, a, transpose=True)
        if a.shape[2] in checked.dot_widths:
            results[f"dot product {operand}"] = by.sddmm(index, a, b)
    results["dot product of an array with itself"] = by.sddmm(index, tables[0][0], tables[0][0])
    results["attention"] = by.attention(index, shared_values, *scores, slope=_SLOPE)
    alpha = results["attention by head"] = by.attention(index, values, *scores, slope=_SLOPE)
    by_row, by_column = by.attention_cotangent(index, alpha, *scores, values, slope=_SLOPE)
    results["attention's gradient by row"] = by_row
    results["attention's gradient by column"] = by_column
    for transpose, right in ((False, kernel), (True, values)):
        product = by.tall_product(values, right, transpose=transpose, precision="highest")
        results["transposed " * transpose + "dense product"] = by.stored(product)
    return results


class _Exact:
    """The back ends' operations in float64 NumPy, as a reference that no device has rounded."""

    def spmm(self, index: Pattern, values: Array, x: Array, *, transpose: bool) -> Array:
        into, sources = (index.cols, index.rows) if transpose else (index.rows, index.cols)
        return _sums(into, values[:, :, None] * x.astype(float)[sources])

    def sddmm(self, index: Pattern, a: Array, b: Array) -> Array:
        return _IS_REAL * (a.astype(float)[index.rows] * b.astype(float)[index.cols]).sum(axis=2)

    def attention(
        self, index: Pattern, weights: Array, by_row: Array, by_col: Array, *, slope: float
    ) -> Array:
        scores = by_row.astype(float)[index.rows] + by_col[index.cols]
        shares = _IS_REAL * weights * np.exp(np.maximum(scores, slope * scores))
        return shares / np.maximum(_sums(index.rows, shares), 1e-300)[index.rows]

    def attention_cotangent(
        self, index: Pattern, alpha: Array, by_row: Array, by_col: Array, d: Array, *, slope: float
    ) -> tuple[Array, Array]:
        d_logits = alpha * (d - _sums(index.rows, alpha * d)[index.rows])
        d_scores = d_logits * np.where(by_row[index.rows] + by_col[index.cols] > 0, 1, slope)
        return _sums(index.rows, d_scores), _sums(index.cols, d_scores)

    def tall_product(self, x: Array, y: Array, *, transpose: bool, precision: str) -> Array:
        return (x.T if transpose else x).astype(float) @ y

    def stored(self, array: Array) -> Array:
        return array


def _sums(ids: Array, terms: Array) -> Array:
    """Sums the `terms` of the entries that share an id, leaving out the padding."""
    sums = np.zeros((_NODES, *terms.shape[1:]))
    np.add.at(sums, ids[:-_PADDING], terms[:-_PADDING])
    return sums
