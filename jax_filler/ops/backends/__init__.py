"""The back ends of each platform, in order of preference (docs/reference/kernels.md)."""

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
        backends: in order of preference.
        is_accelerator: whether `auto` times them, and seeds are vmapped. On a CPU the first is
            always the fastest, and a batch of seeds is no faster for each.
        loop_stride: how many steps a loop should take between two looks at its condition. On a
            GPU each look makes the host wait for the device.
    """

    backends: tuple[Segment, ...]
    is_accelerator: bool = True
    loop_stride: int = 1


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
    "tpu": Platform(tuple(kind(_LARGE, _TPU_LANES) for kind in (Bucketed, Segment, Dense))),
    None: Platform((Segment(_LARGE), Bucketed(_LARGE), Dense())),
}


def default_platform() -> str | None:
    """The key in `PLATFORMS` of JAX's default device."""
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
    """The back end that `index` names, or where that cannot run, the platform's first that can.

    A program may be lowered for another platform than its index was made on, or for export.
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
    """A short phrase for what runs `index`, or a large graph, on JAX's default device.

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
