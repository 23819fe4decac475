"""Compiles `kernels.cu` at run time, and launches its kernels for the CUDA back end.

The compiler is NVRTC, which JAX's CUDA builds install. It produces PTX, the portable assembly that
the GPU's driver turns into machine code.
"""

import ctypes
import ctypes.util
import functools
import importlib.util
import re
from pathlib import Path

import jax
from jax.typing import ArrayLike

from jax_filler import unstable

SOURCE = Path(__file__).with_name("kernels.cu")
BLOCK = 256
# This is a T4's architecture. The driver of any later card can compile the same PTX for itself.
_ARCHITECTURE = "compute_75"
# NVRTC writes its newest version of PTX, which an older driver refuses. The kernels need no more.
_PTX_VERSION = "7.0"


def launch(
    name: str, threads: int, result: jax.ShapeDtypeStruct, *operands: ArrayLike
) -> jax.Array:
    """Runs the kernel `name` on at least `threads` threads, and returns its output array."""
    return unstable.launch_ptx(name, ptx(name), -(-threads // BLOCK), BLOCK, result, *operands)


@functools.cache
def ptx(name: str) -> str:
    """Returns the PTX of the kernel `name` alone, since every launch holds a copy of its text."""
    header, *kernels = re.split(r"(?m)^(?=\.visible \.entry )", _compiled())
    (kernel,) = (text for text in kernels if text.startswith(f".visible .entry {name}("))
    return re.sub(r"(?m)^\.version .*", f".version {_PTX_VERSION}", header) + kernel


def find_nvrtc() -> str | None:
    """Returns NVRTC's library from pip's `nvidia` packages, or else the system's, or None."""
    packages = importlib.util.find_spec("nvidia")
    folders = (packages and packages.submodule_search_locations) or ()
    found = sorted(path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*"))
    return str(found[-1]) if found else ctypes.util.find_library("nvrtc")


@functools.cache
def _compiled() -> str:
    """Compiles `kernels.cu`, and returns the PTX of all its kernels."""
    if (path := find_nvrtc()) is None:
        raise RuntimeError("NVRTC is not installed; `pip install 'jax[cuda12]'` brings it")
    # NVRTC opens this by its name alone, which only finds a library that is loaded already.
    for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc, program = ctypes.CDLL(path), ctypes.c_void_p()

    def read(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), SOURCE.read_bytes(), b"kernels.cu", 0, None, None
    )
    try:
        options = (ctypes.c_char_p * 1)(f"-arch={_ARCHITECTURE}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise RuntimeError(f"NVRTC could not compile the kernels: {read('ProgramLog')}")
        return read("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
