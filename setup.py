"""Builds the optional CPU kernels. If that fails, the package installs without them."""

import importlib.util
import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("jax_filler/ops/csrc")


class BuildKernels(build_ext):
    def copy_file(self, infile: str, outfile: str, *args: object, **kwargs: object) -> object:
        # Writing into a library that a running process has loaded would crash that process.
        staged = f"{outfile}.new"
        _, copied = super().copy_file(infile, staged, *args, **kwargs)
        os.replace(staged, outfile)
        return outfile, copied


def kernels() -> list[Extension]:
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or sys.platform == "win32":
        return []
    extension = Extension(
        "jax_filler.ops._kernels",
        sources=[(SOURCES / "handlers.cc").as_posix()],
        depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
        language="c++",
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"),
            *("-isystem", str(Path(jaxlib.submodule_search_locations[0], "include"))),
        ],
        # Loaded with ctypes and free of Python's API, so one file serves every Python.
        py_limited_api=True,
        optional=True,
    )
    return [extension]


setup(
    ext_modules=kernels(),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
