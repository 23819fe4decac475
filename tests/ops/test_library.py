"""Loading the native kernels, and doing without them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_filler import ops
from jax_filler.ops import library
from jax_filler.ops.backends import Csr, native

needs_native = pytest.mark.skipif(
    "not ops.native_available()", reason="the native kernels are not built, or are turned off"
)


def test_the_switch_leaves_jaxlibs_kernel(monkeypatch):
    monkeypatch.setenv("JAX_FILLER_NATIVE", "0")
    assert not ops.native_available()
    assert ops.describe_backend() == "jaxlib's CSR kernel (native kernel turned off)"
    matrix = ops.SparseMatrix.from_dense(np.float32([[0, 2], [3, 4]]), backend="native")
    assert (matrix @ np.float32([1, 10])).tolist() == [20, 43]


def test_a_missing_or_damaged_library_is_no_error(tmp_path):
    assert library._load_from.__wrapped__(tmp_path) == library.Library(0, "not built")
    (tmp_path / "_kernels.so").write_text("not a library")
    assert library._load_from.__wrapped__(tmp_path) == library.Library(0, "not loadable")


@needs_native
def test_a_handler_that_fails_when_called_is_rejected(monkeypatch, as_accelerator):
    as_accelerator(native.Native(), Csr())
    monkeypatch.setattr(
        native, "kernel", lambda _, *rest, **more: library.kernel("unknown", *rest, **more)
    )
    with pytest.warns(RuntimeWarning, match="'native' back end failed"):
        assert not ops.native_available()


@needs_native
def test_the_first_use_may_be_under_a_trace():
    script = """
import jax
from jax_filler import ops
jax.config.update("jax_num_cpu_devices", 2)  # Refused if the import had started a back end.
with jax.disable_jit():
    print(jax.make_jaxpr(lambda: jax.numpy.zeros(int(ops.native_available())))().out_avals[0].shape)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(ops.__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == "(1,)"
