"""The CUDA kernels' own source, run as loops on the CPU, against dense float64 NumPy."""

import itertools
import re
import subprocess
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from benchmarks.like_device import rounded
from jax_filler import ops
from jax_filler.ops import cuda
from jax_filler.ops.backends import Cuda, Segment, checking
from jax_filler.ops.pattern import Transposed
from tests import toy
from tests.ops.test_native import everything

# (heads, width): with and without vector loads, and every size of a dot product's group.
SHAPES = [(1, 1), (1, 3), (1, 7), (3, 8), (2, 23), (8, 32), (1, 40), (1, 260)]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (jnp.bfloat16, 2**-8)])
@pytest.mark.parametrize(("heads", "width"), SHAPES)
def test_products(cuda_on_cpu, random_index, reference, normal, dtype, rtol, heads, width):
    index = random_index(width, (41, 29), 900 + width)  # Its hubs span many chunks.
    values = normal(index.nnz, heads) * (normal(index.nnz, heads) > -0.5)
    a, b = (normal(size, heads, width).astype(dtype) for size in index.shape)
    dense = reference(index)
    for got, want in [
        (cuda_on_cpu.spmm(index, values, b, transpose=False), dense.spmm(values, b)),
        (cuda_on_cpu.spmm(index, values, a, transpose=True), dense.spmm(values, a, True)),
        (cuda_on_cpu.sddmm(index, a, b), dense.sddmm(a, b)),
    ]:
        np.testing.assert_allclose(np.asarray(got, np.float64), want, rtol, 3e-4)


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_end_anywhere_in_a_chunk(cuda_on_cpu, reference, normal, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 0, 1, 31, 32, 33, 63, 64, 65, 96], 12)
    indptr = np.r_[0, np.cumsum(lengths)]
    cols = np.r_[rng.integers(0, 5, indptr[-1]), np.full(1200 - indptr[-1], -9)]  # with padding
    index = ops.SparseIndex.from_csr(indptr, cols, (12, 5))
    values, a, b = normal(1200, 1), normal(12, 1, 2), normal(5, 1, 2)
    dense = reference(index)
    expected = dense.spmm(values, b), dense.spmm(values, a, True), dense.sddmm(a, b)
    toy.assert_close(run_everything(cuda_on_cpu, index, values, a, b)[:3], expected)


run_everything = jax.jit(everything, static_argnums=0)


@pytest.mark.parametrize(("heads", "scale"), [(1, 2), (5, 2), (2, 300)])
def test_attention(cuda_on_cpu, random_index, reference, normal, heads, scale):
    index = random_index(1, nnz=200)
    weights = np.maximum(normal(index.nnz), 0) * (np.asarray(index.rows) != int(index.rows[0]))
    scores = scale * normal(13, heads), scale * normal(9, heads)
    d_alpha, dense = normal(index.nnz, heads), reference(index)
    for given in (weights[:, None], np.tile(weights[:, None], heads)):
        alpha = cuda_on_cpu.attention(index, given, *scores, slope=0.2)
        np.testing.assert_allclose(alpha, dense.attention(weights, *scores), 1e-4, 1e-30)
    d_scores = cuda_on_cpu.attention_cotangent(index, alpha, *scores, d_alpha, slope=0.2)
    toy.assert_close(list(d_scores), dense.attention_gradient(weights, *scores, d_alpha))


def test_a_corrupt_index_reads_nothing_else(cuda_on_cpu):
    rng, nnz = np.random.default_rng(3), 2000

    def junk(size):
        return rng.integers(-(2**31), 2**31, size).astype(np.int32)

    def starts(rows):
        return np.r_[-5, np.sort(rng.integers(0, nnz, rows - 1)), 2**30].astype(np.int32)

    transposed = Transposed(starts(40), junk(nnz), junk(nnz))
    index = ops.SparseIndex(starts(50), junk(nnz), junk(nnz), (50, 40), transposed=transposed)
    ones = (np.ones(shape, np.float32) for shape in ((nnz, 2), (50, 2, 4), (40, 2, 4)))
    forward, backward, dots, *_ = run_everything(cuda_on_cpu, index, *ones)
    assert forward.sum() == backward.sum() == dots.sum() == nnz * 8


def test_vmapped_seeds_of_gat_train_as_on_plain_xla(cuda_on_cpu, as_accelerator):
    def trained(*backends):
        as_accelerator(*backends)
        graph, *rest = toy.problem()
        keys = jax.random.split(jax.random.key(0))
        return ops.describe_backend(), jf.train(
            toy.FIVE["gat"], graph, *rest, key=keys, max_epochs=3
        )

    (name, on_kernels), (_, plain) = trained(cuda_on_cpu, Segment()), trained(Segment())
    assert name == "CUDA kernels"
    toy.assert_close(on_kernels, plain, 1e-3)


@pytest.mark.skipif(cuda.find_nvrtc() is None, reason="needs NVRTC")
def test_every_kernel_compiles_without_atomics_and_assembles_for_a_t4_and_an_h100(tmp_path):
    names = re.findall(r"\.entry (\w+)", cuda._compiled())
    assert len(names) == 16
    assembler = next(Path(cuda.find_nvrtc()).parents[2].glob("*/bin/ptxas"), None)
    for name in names:
        assert not re.search(r"\b(atom|red)\.|\.local", cuda.ptx(name))
        (tmp_path / "kernel.ptx").write_text(cuda.ptx(name))
        for card in ("sm_75", "sm_90") if assembler else ():
            subprocess.run([assembler, "-arch", card, "kernel.ptx"], cwd=tmp_path, check=True)


def test_the_self_test_takes_every_branch_that_any_width_reaches(monkeypatch, random_index):
    branches = set()

    def note(name, threads, result, sizes, *operands):
        *_, chunk, variant, _ = sizes
        branches.add((name, chunk) if name.startswith("dots") else (name, variant))
        return jnp.zeros(result.shape, result.dtype)

    def use(index):
        backend, scores = Cuda(), (jnp.ones((13, 2)), jnp.ones((9, 2)))
        for dtype, width in itertools.product(("float32", "bfloat16"), (*range(1, 70), 256, 257)):
            a, b = (jnp.ones((size, 2, width), dtype) for size in index.shape)
            backend.spmm(index, jnp.ones((60, 2)), b, transpose=False)
            backend.spmm(index, jnp.ones((60, 2)), a, transpose=True)
            backend.sddmm(index, a, b)
        for heads in (1, 2):
            alpha = backend.attention(index, jnp.ones((60, heads)), *scores, slope=0.2)
            backend.attention_cotangent(index, alpha, *scores, alpha, slope=0.2)

    monkeypatch.setattr(cuda, "launch", note)
    jax.eval_shape(use, random_index(0))
    reached, branches = branches, set()
    checking._on_device.clear_cache()
    with pytest.raises(ArithmeticError):  # zeros are wrong
        checking._check(Cuda(), jax.devices()[0])
    checking._on_device.clear_cache()
    assert reached == branches


@pytest.mark.parametrize("rounding", ["tf32", "bfloat16"])
def test_the_self_test_passes_sound_kernels_under_rounding(cuda_on_cpu, rounding):
    with rounded(rounding):
        assert checking._check(cuda_on_cpu, jax.devices()[0])


def test_each_kind_of_device_is_checked(as_accelerator, monkeypatch):
    as_accelerator(Cuda(), Segment())
    cards = [types.SimpleNamespace(device_kind=kind) for kind in ("A100", "A100", "T4")]
    checked = []

    def check(backend, device):
        checked.append(device)
        if device.device_kind == "A100" and len(checked) == 2:
            raise ArithmeticError

    monkeypatch.setattr(jax, "local_devices", lambda backend: cards)
    monkeypatch.setattr(checking, "_check", check)
    with pytest.warns(RuntimeWarning, match="failed on A100"):
        assert checking.problem(Cuda(), "cpu") == "failed its check"
    assert [device.device_kind for device in checked] == ["T4", "A100"]
