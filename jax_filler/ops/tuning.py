"""Times the back ends on the user's own device and graph, which is how `auto` picks one."""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.errors import check_positive
from jax_filler.ops import backends
from jax_filler.ops.backends import Segment, checking
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.product import spmm

_MAX_RUNS = 25
_SECONDS_EACH = 1.0
_TYPICAL_WIDTH = 64
# Below this, a product takes as long as its launch. Above the other, a trial costs much memory.
_FEWEST_TIMED, _MOST_TIMED = 1 << 12, 1 << 24
_MOST_DENSE_CELLS = 1 << 24
# The platform's first choice repeats bit for bit, so noise in the timing must not unseat it.
_CLEAR_LEAD = 1.25


def time_backends(index: SparseIndex, width: int) -> dict[str, float]:
    """Times a product of the given width plus its gradient for `x`, on JAX's default device.

    Each back end that can run there is compiled, then run for about a second at most.

    Returns:
      The median seconds for each back end, fastest first. Pass a name on as `backend=`.
    """
    check_positive("width", width)
    count = int(index.indptr[-1])
    rows, cols = np.asarray(index.rows)[:count], np.asarray(index.cols)[:count]
    index, _ = SparseIndex.from_coordinates(rows, cols, index.shape, backend="segment")
    return dict(sorted(_timed(_candidates(index), index, width).items(), key=lambda item: item[1]))


def settle(index: SparseIndex) -> str:
    """What `"auto"` means for a concrete index. Indices of about one size share the answer."""
    if not backends.this_platform().is_accelerator:
        return "auto"
    candidates = _candidates(index)
    names = [backend.name for backend in candidates]
    # Hosts must run the same program, which timings of their own would not ensure.
    if not _FEWEST_TIMED <= index.nnz <= _MOST_TIMED or jax.process_count() > 1:
        return names[0]

    def fastest() -> str:
        seconds = checking.outside_traces(lambda: _timed(candidates, index, _TYPICAL_WIDTH))
        weighted = {
            name: s * (1 if name == names[0] else _CLEAR_LEAD) for name, s in seconds.items()
        }
        return min(weighted, key=weighted.__getitem__, default="segment")

    device = jax.local_devices()[0]
    question = (*(size.bit_length() for size in (*index.shape, index.nnz)), *names)
    if (device, question) not in _settled:
        answer = checking.remembered(device, question, fastest)
        _settled[device, question] = answer if answer in names else names[0]
    return _settled[device, question]


_settled: dict[tuple[Any, ...], str] = {}


def _candidates(index: SparseIndex) -> list[Segment]:
    platform = backends.default_platform()
    return [
        backend
        for backend in backends.PLATFORMS[platform].backends
        if checking.problem(backend, platform) is None
        and (backend.name != "dense" or index.shape[0] * index.shape[1] <= _MOST_DENSE_CELLS)
    ]


def _timed(candidates: Sequence[Segment], index: SparseIndex, width: int) -> dict[str, float]:
    operands = [jnp.ones(index.nnz, jnp.float32)]
    operands += [jnp.ones((size, width), jnp.float32) for size in index.shape]
    seconds = {}
    for backend in candidates:
        try:
            seconds[backend.name] = _median_seconds(index.with_backend(backend.name), *operands)
        except Exception as error:  # above all, too little memory
            checking.warn_of_failure(backend, jax.local_devices()[0], error)
    return seconds


@jax.jit
def _product_and_gradient(
    index: SparseIndex, values: jax.Array, d_out: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    out, pull_back = jax.vjp(functools.partial(spmm, index, values), x)
    return out, pull_back(d_out)[0]


def _median_seconds(index: SparseIndex, *operands: jax.Array) -> float:
    jax.block_until_ready(_product_and_gradient(index, *operands))
    runs: list[float] = []
    while len(runs) < _MAX_RUNS and sum(runs) < _SECONDS_EACH:
        start = time.perf_counter()
        jax.block_until_ready(_product_and_gradient(index, *operands))
        runs.append(time.perf_counter() - start)
    return statistics.median(runs)
