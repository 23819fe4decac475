"""Times the back ends on the user's own device and graph."""

import dataclasses
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.errors import check_positive
from jax_filler.ops.backends import fits_dense
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.library import native_available
from jax_filler.ops.product import spmm

_MAX_RUNS = 25
_SECONDS_EACH = 1.0


def time_backends(index: SparseIndex, width: int) -> dict[str, float]:
    """Times a product of the given width plus its gradient for `x`, on JAX's default device.

    Each back end that can run there is compiled, then run for about a second at most.

    Returns:
      The median seconds for each back end, fastest first. Pass a name on as `backend=`.
    """
    check_positive("width", width)
    count = int(index.indptr[-1])
    rows, cols = np.asarray(index.rows)[:count], np.asarray(index.cols)[:count]
    bucketed, _ = SparseIndex.from_coordinates(rows, cols, index.shape, backend="bucketed")
    operands = [jnp.ones(count, jnp.float32)]
    operands += [jnp.ones((size, width), jnp.float32) for size in index.shape]

    on_cpu = jax.default_backend() == "cpu"
    can_run = {
        "native": on_cpu and native_available(),
        "csr": on_cpu,
        "segment": True,
        "bucketed": True,
        "dense": fits_dense(index),
    }
    seconds = {
        name: _median_seconds(dataclasses.replace(bucketed, backend=name), *operands)
        for name in can_run
        if can_run[name]
    }
    return dict(sorted(seconds.items(), key=lambda item: item[1]))


@jax.jit
def _product_and_gradient(
    index: SparseIndex, values: jax.Array, d_out: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    out, pull_back = jax.vjp(lambda x: spmm(index, values, x), x)
    return out, pull_back(d_out)[0]


def _median_seconds(index: SparseIndex, *operands: jax.Array) -> float:
    jax.block_until_ready(_product_and_gradient(index, *operands))
    runs: list[float] = []
    while len(runs) < _MAX_RUNS and sum(runs) < _SECONDS_EACH:
        start = time.perf_counter()
        jax.block_until_ready(_product_and_gradient(index, *operands))
        runs.append(time.perf_counter() - start)
    return statistics.median(runs)
