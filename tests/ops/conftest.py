import ctypes
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_filler import ops
from jax_filler.ops import backends, choice, cuda
from jax_filler.ops.backends import Cuda, checking


class Reference:
    """The operations on an index, in dense float64 NumPy."""

    def __init__(self, index):
        self.shape, self.nnz = index.shape, index.nnz
        self.count = int(index.indptr[-1])
        self.rows = np.asarray(index.rows)[: self.count]
        self.cols = np.asarray(index.cols)[: self.count]

    def spmm(self, values, x, transpose=False):
        matrix = np.zeros((*self.shape, values.shape[1]))
        np.add.at(matrix, (self.rows, self.cols), values[: self.count])
        formula = "jih,jhf->ihf" if transpose else "ijh,jhf->ihf"
        return np.einsum(formula, matrix, np.asarray(x, np.float64))

    def sddmm(self, a, b):
        dots = np.einsum("ihf,jhf->ijh", np.asarray(a, np.float64), np.asarray(b, np.float64))
        out = np.zeros((self.nnz, a.shape[1]))
        out[: self.count] = dots[self.rows, self.cols]
        return out

    def attention(self, weights, row_scores, col_scores, slope=0.2):
        out = np.zeros((self.nnz, row_scores.shape[1]))
        for row in range(self.shape[0]):
            live = np.flatnonzero((self.rows == row) & (weights[: self.count] > 0))
            if len(live):
                scores = np.float64(row_scores[row]) + col_scores[self.cols[live]]
                logits = np.where(scores > 0, scores, slope * scores)
                shares = weights[live, None] * np.exp(logits - logits.max(0))
                out[live] = shares / shares.sum(0)
        return out

    def attention_gradient(self, weights, row_scores, col_scores, d_alpha):
        """By central differences. Heads do not interact, so they are nudged together."""
        scores = np.concatenate([row_scores, col_scores]).astype(np.float64)

        def loss(scores):
            return (self.attention(weights, *np.split(scores, [self.shape[0]])) * d_alpha).sum(0)

        nudges = 1e-7 * np.eye(len(scores))[:, :, None]
        gradient = np.array([loss(scores + nudge) - loss(scores - nudge) for nudge in nudges])
        return np.split(gradient / 2e-7, [self.shape[0]])


@pytest.fixture(scope="session")
def reference():
    return Reference


@pytest.fixture(scope="session")
def random_index():
    """Builds a pattern with a hub row, a hub column, empty rows and columns, and repeats."""

    def build(seed, shape=(13, 9), nnz=60, backend="auto"):
        rng = np.random.default_rng(seed)
        ids = []
        for size in shape:
            odds = rng.random(size) * (rng.random(size) < 0.7)
            odds[rng.integers(size)] += odds.sum() / 2 + 1e-3
            ids.append(rng.choice(size, nnz, p=odds / odds.sum()))
        return ops.SparseIndex.from_coordinates(*ids, shape, backend=backend)[0]

    return build


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    if not (compiler := shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("needs a C++ compiler")
    path, source = tmp_path_factory.mktemp("cuda") / "kernels.so", Path(__file__).parent
    flags = (
        "-std=c++17",
        "-O1",
        "-shared",
        "-fPIC",
        "-Wno-unknown-pragmas",
        f"-I{cuda.SOURCE.parent}",
    )
    subprocess.run([compiler, *flags, source / "cuda_on_cpu.cc", "-o", path], check=True)
    return ctypes.PyDLL(str(path))  # it keeps the GIL, which guards the loops' counters


@pytest.fixture
def cuda_on_cpu(cuda_library, monkeypatch):
    """Every launch runs the kernel's own source as loops, on memory that starts as NaN."""

    def launch(name, threads, result, *operands):
        def run(*arrays):
            size = int(np.prod(result.shape))
            out = np.full(size + 64, np.nan, result.dtype)
            arrays = [*map(np.array, arrays), out]
            pointers = (ctypes.c_void_p * 8)(*(array.ctypes.data for array in arrays))
            blocks = -(-threads // cuda.BLOCK)
            cuda_library.run(getattr(cuda_library, name), blocks, cuda.BLOCK, pointers)
            assert np.isnan(np.float32(out[size:])).all(), f"{name} wrote past its result"
            return out[:size].reshape(result.shape)

        return jax.pure_callback(run, result, *operands)

    monkeypatch.setattr(cuda, "launch", launch)
    return Cuda()


@pytest.fixture
def as_accelerator(monkeypatch, tmp_path):
    """Gives the CPU these back ends, and has `auto` treat it as a device that it has never seen."""

    def forget():
        checking._failure.cache_clear()
        choice._chosen.clear()
        jax.clear_caches()

    def install(*offered):
        monkeypatch.setitem(backends.PLATFORMS, "cpu", backends.Platform(offered))
        forget()

    monkeypatch.setenv("JAX_FILLER_CACHE", str(tmp_path))
    yield install
    forget()
