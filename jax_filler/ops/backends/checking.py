"""No kernel of this package is used before it has agreed with plain XLA on the device at hand."""

import concurrent.futures
import contextlib
import functools
import hashlib
import json
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

from jax_filler.files import cache_folder, replacing
from jax_filler.ops.backends.segment import Segment
from jax_filler.ops.index import SparseIndex
from jax_filler.version import __version__

Result = TypeVar("Result")

_NODES, _ENTRIES, _PADDING = 70, 900, 9
# (heads, width, dtype): with and without vector loads, in both precisions.
_OPERANDS = (3, 5, "float32"), (2, 40, "float32"), (2, 3, "bfloat16"), (1, 8, "bfloat16")
_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def problem(backend: Segment, platform: str | None) -> str | None:
    """Why the back end cannot be used on this process's devices of that platform, or None."""
    return (backend.absence() or _failure(backend, platform)) if backend.is_ours else None


def device_of(platform: str | None) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def outside_traces(function: Callable[[], Result]) -> Result:
    """Runs it for real while a program is traced or lowered: JAX's contexts are thread-local."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def remembered(device: Any, question: Any, answer: Callable[[], Any]) -> Any:
    """`answer()`, kept in the cache folder for this kind of device and these versions."""
    versions = device.client.platform_version, jaxlib.version.__version__, __version__
    name = hashlib.sha256(repr((device.device_kind, versions, question)).encode()).hexdigest()[:24]
    # Without a usable cache, the answer is found again.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        return json.loads((cache_folder() / "devices" / name).read_text("utf-8"))
    found = answer()
    with (
        contextlib.suppress(OSError, RuntimeError),
        replacing(cache_folder() / "devices" / name) as path,
    ):
        path.write_text(json.dumps(found), "utf-8")
    return found


def warn_of_failure(backend: Segment, device: Any, error: Exception) -> None:
    cause = textwrap.shorten(str(error) or type(error).__name__, 300)
    warnings.warn(
        f"The {backend.name!r} back end failed on {device.device_kind} ({cause}). Another takes "
        "its place; results are the same, but may take longer.",
        RuntimeWarning,
        stacklevel=2,
    )


@functools.cache
def _failure(backend: Segment, platform: str | None) -> str | None:
    if (device := device_of(platform)) is None:
        return "cannot be checked without its device"

    def check() -> bool:
        return outside_traces(lambda: _check(backend, device))

    try:
        # A driver can change unseen, so a GPU's kernels are checked in every process.
        build = backend.build()
        if build is None or remembered(device, build, check) is not True:
            check()
    except Exception as error:  # compilers, drivers and ctypes share no narrower base
        warn_of_failure(backend, device, error)
        return "failed its check"
    return None


def _check(backend: Segment, device: Any) -> bool:
    """Raises unless every operation agrees on a small case with hubs, empty rows and padding."""
    rng = np.random.default_rng(0)
    rows, cols = (_NODES * rng.random((2, _ENTRIES)) ** 4).astype(np.int32) // 2 * 2
    rows = np.sort(rows)
    indptr = np.searchsorted(rows[:-_PADDING], np.arange(_NODES + 1)).astype(np.int32)
    index = SparseIndex(indptr, rows, cols, (_NODES, _NODES))  # type: ignore[arg-type]
    operands = [
        (
            np.maximum(rng.standard_normal((_ENTRIES, heads), np.float32), 0),
            *rng.standard_normal((2, _NODES, heads, width)).astype(jnp.dtype(dtype)),
        )
        for heads, width, dtype in _OPERANDS
    ]
    placed = jax.device_put((index, operands), device)
    found, expected = (jax.device_get(_operations(own, *placed)) for own in (backend, Segment()))
    for name, result in found.items():
        wanted = np.asarray(expected[name], np.float32)
        error = np.abs(np.asarray(result, np.float32) - wanted).max() / np.abs(wanted).max()
        if not error <= _TOLERANCES[result.dtype.name]:
            raise ArithmeticError(f"its {name} is off by {error:.1e}")
    return True


@functools.partial(jax.jit, static_argnums=0)
def _operations(backend: Segment, index: SparseIndex, operands: Any) -> dict[str, jax.Array]:
    results = {}
    for values, a, b in operands:
        results[f"product of {a.dtype}{list(a.shape)}"] = backend.spmm(
            index, values, b, transpose=False
        )
        results[f"dot product of {a.dtype}{list(a.shape)}"] = backend.sddmm(index, a, b)
    values, a, b = operands[0]
    results["transposed product"] = backend.spmm(index, values, a, transpose=True)
    results["dot product of an array with itself"] = backend.sddmm(index, a, a)
    scores = a[:, :, 0], b[:, :, 0]
    alpha = results["attention"] = backend.attention(index, values[:, :1], *scores, slope=0.2)
    gradient = backend.attention_cotangent(index, alpha, *scores, values, slope=0.2)
    results["attention's gradient"] = jnp.stack(gradient)
    for transpose, right in ((False, values[:3]), (True, values)):
        product = backend.tall_product(values, right, transpose=transpose, precision="highest")
        results["transposed " * transpose + "dense product"] = backend.stored(product)
    return results
