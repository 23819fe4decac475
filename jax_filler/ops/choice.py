"""Turns `backend="auto"` into the name of a back end, which no other module does.

On a CPU the answer is the first back end that can run. On an accelerator the candidates are timed
on the index itself, and the winner is remembered in memory and in the cache folder.
"""

import statistics
import time
from collections.abc import Sequence

import jax
import numpy as np

from jax_filler import unstable
from jax_filler.errors import check_choice, check_positive
from jax_filler.ops import backends
from jax_filler.ops.backends import Segment, checking, trials
from jax_filler.ops.pattern import Pattern

BACKENDS = ("auto", "native", "csr", "cuda", "segment", "bucketed", "dense")

_MAX_RUNS = 25
_SECONDS_EACH = 1.0
_TYPICAL_WIDTH = 64
# With fewer entries, a product's time is that of its launch. With more, a trial costs much memory.
_FEWEST_TIMED, _MOST_TIMED = 1 << 12, 1 << 24
_MOST_DENSE_CELLS = 1 << 24
# The platform's first choice repeats bit for bit, so noise in the timing must not unseat it.
_CLEAR_LEAD = 1.25

_chosen: dict[tuple[object, ...], str] = {}


def choose_backend(index: Pattern, name: str) -> str:
    """Returns `name`, or for `"auto"` the back end that this index should use.

    Indices whose shape and number of entries lie between the same powers of two share one timing.
    """
    check_choice("back end", name, BACKENDS)
    if name != "auto":
        return name
    candidates = _candidates(index)
    names = [backend.name for backend in candidates]
    if (
        not backends.this_platform().is_accelerator
        or unstable.is_traced(index.cols)
        or not _FEWEST_TIMED <= index.nnz <= _MOST_TIMED
        # Hosts must run the same program, which separate timings would not ensure.
        or jax.process_count() > 1
    ):
        return names[0]

    def fastest() -> str:
        seconds = trials.outside_traces(lambda: _timed(candidates, index, _TYPICAL_WIDTH))
        weighted = {
            name: s * (1 if name == names[0] else _CLEAR_LEAD) for name, s in seconds.items()
        }
        return min(weighted, key=weighted.__getitem__, default="segment")

    device = jax.local_devices()[0]
    question = (*(size.bit_length() for size in (*index.shape, index.nnz)), *names)
    if (device, question) not in _chosen:
        answer = trials.remembered(device, question, fastest)
        _chosen[device, question] = answer if answer in names else names[0]
    return _chosen[device, question]


def time_backends(index: Pattern, width: int) -> dict[str, float]:
    """Times a product `spmm(index, values, x)` plus its gradient for `x`, on JAX's default device.

    `x` has `width` columns. Each back end that can run there is compiled, then run for about a
    second at most.

    Returns:
      The median seconds for each back end, fastest first. Pass a name on as `backend=`.

    Example:
        >>> index, _ = jf.ops.SparseIndex.from_coordinates([0, 1], [1, 0], (2, 2))
        >>> "segment" in jf.ops.time_backends(index, width=4)
        True
    """
    check_positive("width", width)
    return dict(sorted(_timed(_candidates(index), index, width).items(), key=lambda item: item[1]))


def _candidates(index: Pattern) -> list[Segment]:
    """Returns the back ends that are worth trying on the default device, in order of preference."""
    platform, cells = backends.default_platform(), index.shape[0] * index.shape[1]
    is_small = not jax.export.is_symbolic_dim(cells) and cells <= _MOST_DENSE_CELLS
    return [
        backend
        for backend in backends.PLATFORMS[platform].backends
        if checking.problem(backend, platform) is None and (backend.name != "dense" or is_small)
    ]


def _timed(candidates: Sequence[Segment], index: Pattern, width: int) -> dict[str, float]:
    """Returns the median seconds of each candidate. One that fails is left out, with a warning."""
    shapes = (index.nnz, 1), *((size, 1, width) for size in index.shape)
    operands = jax.device_put([np.ones(shape, np.float32) for shape in shapes])
    seconds = {}
    for backend in candidates:
        try:
            laid_out = index.laid_out_for(backend.name)
            seconds[backend.name] = _median_seconds(backend, laid_out, *operands)
        except Exception as error:  # above all, too little memory
            trials.warn_of_failure(backend, jax.local_devices()[0], error)
    return seconds


@jax.jit(static_argnums=0)
def _product_and_gradient(
    backend: Segment, index: Pattern, values: jax.Array, d_out: jax.Array, x: jax.Array
) -> tuple[jax.Array, ...]:
    if 0 in (index.nnz, *index.shape):
        return ()
    out = backend.spmm(index, values, x, transpose=False)
    return out, backend.spmm(index, values, d_out, transpose=True)


def _median_seconds(backend: Segment, index: Pattern, *operands: jax.Array) -> float:
    jax.block_until_ready(_product_and_gradient(backend, index, *operands))
    runs: list[float] = []
    while len(runs) < _MAX_RUNS and sum(runs) < _SECONDS_EACH:
        start = time.perf_counter()
        jax.block_until_ready(_product_and_gradient(backend, index, *operands))
        runs.append(time.perf_counter() - start)
    return statistics.median(runs)
