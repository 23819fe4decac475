"""Loads the optional C++ kernels, and makes sure that this jaxlib accepts them."""

import concurrent.futures
import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

_HANDLERS = (
    *("spmm", "sddmm", "attention", "attention_gradient", "row_sums", "transpose"),
    *("tall_product", "transposed_product", "store"),
)


class Library(NamedTuple):
    """The outcome of loading: floats in the processor's widest vector, or 0 and the reason."""

    lanes: int
    problem: str = ""


def native_available() -> bool:
    """Whether the native CPU kernels are built, turned on and accepted by this jaxlib."""
    return load().lanes > 0


def can_lower(ctx: Any) -> bool:
    """Whether a program may call the kernels. An exported one may be loaded where they are not."""
    return not ctx.module_context.lowering_parameters.for_export and native_available()


def load() -> Library:
    """Loads the kernels on the first call, unless `JAX_FILLER_NATIVE` is 0."""
    if os.environ.get("JAX_FILLER_NATIVE") == "0":
        return Library(0, "turned off")
    return _load_from(Path(__file__).parent)


def kernel(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """The custom call `name`, whose results have the given shapes and dtypes."""
    return jax.ffi.ffi_call(_symbol(name), results, input_output_aliases=aliases)


def _symbol(name: str) -> str:
    return f"jax_filler_{name}_v1"


@functools.cache
def _load_from(folder: Path) -> Library:
    path = min(folder.glob("_kernels*.so"), default=None)
    if path is None:
        return Library(0, "not built")
    try:
        library = ctypes.CDLL(str(path))
        lanes = getattr(library, _symbol("lanes"))()
        handlers = {name: getattr(library, name) for name in map(_symbol, _HANDLERS)}
    except (OSError, AttributeError):
        return Library(0, "not loadable")
    try:
        # JAX's traces and contexts are thread-local, so a new thread is outside the caller's.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            works = thread.submit(_register_and_probe, handlers, lanes).result()
    except (RuntimeError, ValueError):
        works = False
    return Library(lanes) if works else Library(0, "rejected by this jaxlib")


def _register_and_probe(handlers: dict[str, Any], lanes: int) -> bool:
    # With the back end already started, a refusal is raised here and cannot break its start.
    cpu = jax.local_devices(backend="cpu")[0]
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")

    # A handler that is too new can register and fail only when called.
    indptr, cols, no_order = (np.array(ids, np.int32) for ids in ([0, 1], [0], []))
    values, x = np.full((1, 1), 2, np.float32), np.full((1, 1, 1), 3, np.float32)
    product = kernel("spmm", jax.ShapeDtypeStruct(x.shape, x.dtype))
    with jax.default_device(cpu):
        return product(indptr, cols, no_order, values, x, lanes=np.int32(lanes)).item() == 6
