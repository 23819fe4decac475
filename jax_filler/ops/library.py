"""Loads the optional C++ kernels of `csrc/`, and registers them with XLA as custom calls.

The native back end calls them through `kernel`. If they cannot be loaded, `load` gives the reason,
and another back end runs.
"""

import ctypes
import functools
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

_HANDLERS = (
    *("spmm", "sddmm", "attention", "attention_gradient", "row_sums", "transpose"),
    *("tall_product", "transposed_product", "store"),
)


class Library(NamedTuple):
    """The outcome of loading the kernels.

    Attributes:
        lanes: The number of floats in the processor's widest vector, or 0 if loading failed.
        problem: Why loading failed. It is empty after a success.
        checksum: The CRC-32 of the shared library's file, which identifies the build.
    """

    lanes: int
    problem: str = ""
    checksum: int = 0


def load() -> Library:
    """Loads the kernels on the first call, unless `JAX_FILLER_NATIVE` is 0."""
    if os.environ.get("JAX_FILLER_NATIVE") == "0":
        return Library(0, "turned off")
    return _load_from(Path(__file__).parent)


def kernel(
    name: str,
    results: jax.ShapeDtypeStruct | jax.Array | Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """Returns a function that calls the C++ kernel `name`.

    `results` gives the shapes and dtypes of the outputs. `aliases` maps the position of an operand
    to that of the output which reuses its buffer.
    """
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
        # JAX's CPU client is started first, so that a refusal is raised here and not at its start.
        jax.local_devices(backend="cpu")
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    except (RuntimeError, ValueError):
        return Library(0, "rejected by this jaxlib")
    return Library(lanes, checksum=zlib.crc32(path.read_bytes()))
