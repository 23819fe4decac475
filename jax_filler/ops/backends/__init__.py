"""The back ends of each platform, in order of preference (docs/reference/kernels.md).

A back end is one implementation of the package's primitives. This module lists them, and picks the
one that runs when a program is lowered. `Segment` defines the methods that all of them have.
"""

import math
from typing import NamedTuple

import jax

from jax_filler.ops.backends import checking, trials
from jax_filler.ops.backends.bucketed import Bucketed
from jax_filler.ops.backends.csr import Csr
from jax_filler.ops.backends.cuda import Cuda
from jax_filler.ops.backends.dense import Dense
from jax_filler.ops.backends.native import Native
from jax_filler.ops.backends.segment import Segment
from jax_filler.ops.pattern import Pattern


class Platform(NamedTuple):
    """What the package does differently on one kind of device.

    Attributes:
        backends: The back ends that it can use, in order of preference.
        is_accelerator: Whether `"auto"` times the back ends, and training runs several seeds under
            `vmap`. On a CPU the first back end is always the fastest, and a batch of seeds takes no
            less time for each seed.
        loop_stride: How many steps a loop should take between two tests of its condition. On a GPU
            each test makes the host wait for the device.
        widest_svd: The most columns for which `solver="auto"` takes the SVD. Above 256, a TPU's
            `eigh` is a program of thousands of operations, which can compile for minutes.
    """

    backends: tuple[Segment, ...]
    is_accelerator: bool = True
    loop_stride: int = 1
    widest_svd: float = math.inf


# A CPU wants its scratch in the cache; an accelerator wants few, large kernels.
_CACHE, _LARGE, _TPU_LANES = 1 << 16, 1 << 26, 128
_GPU = (Segment(), Bucketed(_LARGE), Dense())

PLATFORMS: dict[str | None, Platform] = {
    "cpu": Platform(
        tuple(kind(_CACHE) for kind in (Native, Csr, Segment, Bucketed, Dense)),
        is_accelerator=False,
    ),
    "cuda": Platform((Cuda(), *_GPU), loop_stride=8),
    "rocm": Platform(_GPU, loop_stride=8),
    "tpu": Platform(
        tuple(kind(_LARGE, _TPU_LANES) for kind in (Bucketed, Segment, Dense)), widest_svd=256
    ),
    None: Platform((Segment(_LARGE), Bucketed(_LARGE), Dense())),
}


def default_platform() -> str | None:
    """Returns the key in `PLATFORMS` of JAX's default device, which is None for an unknown kind."""
    name = jax.default_backend()
    if name == "gpu":
        name = "cuda" if trials.device_of_each_kind("cuda") else "rocm"
    return name if name in PLATFORMS else None


def this_platform() -> Platform:
    return PLATFORMS[default_platform()]


def runnable_backend(
    platform: str | None,
    index: Pattern | None = None,
    heads: int = 1,
    *,
    portable: bool = False,
) -> Segment:
    """Returns the back end that `index` names or, if it cannot run, the platform's first that can.

    The named one may not run because a program can be lowered for another platform than its index
    was made on, or for export. With `portable`, only back ends without custom calls are considered.
    """
    named = "auto" if index is None else index.backend
    return next(
        backend
        for backend in sorted(PLATFORMS[platform].backends, key=lambda other: other.name != named)
        if (backend.is_portable or not portable)
        and (index is None or backend.suits(index, heads))
        and checking.problem(backend, platform) is None
    )


def describe_backend(index: Pattern | None = None) -> str:
    """Returns a short phrase for the back end that runs `index` on JAX's default device.

    Without an index, it describes the platform's first back end that can run, as for a large graph.

    Example:
        >>> index, _ = jf.ops.SparseIndex.from_coordinates([0], [0], (1, 1), backend="segment")
        >>> jf.ops.describe_backend(index)
        'sorted segment sums'
    """
    platform = default_platform()
    backend, first = runnable_backend(platform, index), PLATFORMS[platform].backends[0]
    if backend == runnable_backend(platform) and (problem := checking.problem(first, platform)):
        return f"{backend.description} ({first.name} kernel {problem})"
    return backend.description


def native_available() -> bool:
    """Whether the native CPU kernels are built, turned on, and give the right results here.

    Example:
        >>> on_cpu = "native" if jf.ops.native_available() else "csr"
    """
    return isinstance(runnable_backend("cpu"), Native)
