"""Compiles `kernels.cu` with the NVRTC that JAX's CUDA builds install, and launches its kernels."""

import ctypes
import ctypes.util
import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import jax

from jax_filler import unstable

SOURCE = Path(__file__).with_name("kernels.cu")
BLOCK = 256
# A T4's. The driver of any later card compiles this text for itself.
_ARCHITECTURE = "compute_75"
# NVRTC writes its newest version of PTX, which an older driver refuses. The kernels need no more.
_PTX_VERSION = "7.0"


def launch(name: str, threads: int, result: jax.ShapeDtypeStruct, *operands: Any) -> Any:
    return unstable.launch_ptx(name, ptx(name), -(-threads // BLOCK), BLOCK, result, *operands)


@functools.cache
def ptx(name: str) -> str:
    """One kernel alone, since every launch holds a copy of its text."""
    header, *kernels = re.split(r"(?m)^(?=\.visible \.entry )", _compiled())
    (kernel,) = (text for text in kernels if text.startswith(f".visible .entry {name}("))
    return re.sub(r"(?m)^\.version .*", f".version {_PTX_VERSION}", header) + kernel


def find_nvrtc() -> str | None:
    """The library from pip's `nvidia` packages, or else the system's."""
    packages = importlib.util.find_spec("nvidia")
    folders = (packages and packages.submodule_search_locations) or ()
    found = sorted(path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*"))
    return str(found[-1]) if found else ctypes.util.find_library("nvrtc")


@functools.cache
def _compiled() -> str:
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
