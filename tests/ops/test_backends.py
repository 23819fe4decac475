"""Every back end against dense float64 NumPy, and the rule that picks one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_filler import ops
from jax_filler.ops.backends import PLATFORMS, Bucketed, Platform, Segment

NAMED = [name for name in ops.BACKENDS if name not in ("auto", "cuda")]
# shape, entries, heads, width
CASES = [((13, 9), 61, 1, 7), ((6, 11), 23, 3, 5), ((4, 3), 0, 2, 3)]


@pytest.fixture(params=NAMED)
def backend(request):
    if request.param == "native" and not ops.native_available():
        pytest.skip("the native kernels are not built, or are turned off")
    return request.param


def assert_close(actual, expected, atol=2e-5):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, 1e-5, atol)


def check_products(index, dense, normal, heads, width):
    values = normal(index.nnz, heads)
    a, b = (normal(size, heads, width) for size in index.shape)

    @jax.jit
    def compute(index, values, a, b):
        out, pull_back = jax.vjp(lambda values, x: ops.spmm(index, values, x), values, b)
        return out, pull_back(a)

    expected = dense.spmm(values, b), dense.sddmm(a, b), dense.spmm(values, a, transpose=True)
    assert_close(compute(index, values, a, b), expected)


def check_attention(index, dense, normal, heads):
    weights, d_alpha = np.maximum(normal(index.nnz), 0), normal(index.nnz, heads)
    scores = [2 * normal(size, heads) for size in index.shape]

    @jax.jit
    def compute(index, weights, scores, d_alpha):
        alpha, pull_back = jax.vjp(lambda *s: ops.attention(index, weights, *s), *scores)
        return alpha, pull_back(d_alpha)

    expected = (
        dense.attention(weights, *scores),
        dense.attention_gradient(weights, *scores, d_alpha),
    )
    assert_close(compute(index, weights, scores, d_alpha), expected)


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_values_and_gradients(backend, seed, random_index, reference, normal):
    shape, nnz, heads, width = CASES[seed]
    index = random_index(seed, shape, nnz, backend)
    check_products(index, reference(index), normal, heads, width)
    check_attention(index, reference(index), normal, heads)


@pytest.mark.parametrize("kind", [Segment, Bucketed])
@pytest.mark.parametrize("form", [(50,), (None,), (3000, 128)], ids=["CPU", "GPU", "TPU"])
def test_chunks_as_on_each_platform(kind, form, monkeypatch, random_index, reference, normal):
    monkeypatch.setitem(PLATFORMS, "cpu", Platform((kind(*form),), is_accelerator=False))
    index = random_index(4, (30, 25), 97, kind.name)
    check_products(index, reference(index), normal, 2, 3)
    check_attention(index, reference(index), normal, 2)


@pytest.mark.parametrize("seed", range(5))
def test_tiles_of_rows_of_any_length(seed, monkeypatch, reference, normal):
    monkeypatch.setattr("jax_filler.ops.buckets._MERGES_AT_ONCE", 3)
    rng = np.random.default_rng(seed)
    rows = np.repeat(
        np.arange(90), rng.choice([0, 1, 2, 9, 400], 90, p=[0.3, 0.4, 0.2, 0.07, 0.03])
    )
    cols = rng.integers(0, 7, len(rows))
    index, _ = ops.SparseIndex.from_coordinates(rows, cols, (90, 7), backend="bucketed")
    values, x = normal(index.nnz, 1), normal(7, 1, 2)
    assert_close(ops.spmm(index, values, x), reference(index).spmm(values, x), 1e-4)


@pytest.mark.parametrize("name", ["native", "csr", "segment", "dense"])
def test_padding_does_no_harm(name, reference, normal):
    index = ops.SparseIndex.from_csr([0, 2, 2, 5], [1, 3, 0, 1, 1, 2, 99, -7], (3, 4))
    index = ops.SparseIndex(index.indptr, index.rows, index.cols, index.shape, name)
    check_products(index, reference(index), normal, 1, 5)
    check_attention(index, reference(index), normal, 2)


def test_masked_entries_get_no_attention(backend):
    # Row 0 has a masked logit of 1e4, row 1 is wholly masked, and row 2 is empty.
    index, _ = ops.SparseIndex.from_coordinates([0, 0, 0, 1], [0, 1, 2, 2], (3, 3), backend=backend)
    weights, col_scores = np.float32([1, 3, 0, 0]), np.float32([[1], [1], [1e4]])

    def first(scores):
        alpha = ops.attention(index, weights, np.zeros((3, 1), np.float32), scores)
        return alpha[0, 0], alpha

    gradient, alpha = jax.jit(jax.grad(first, has_aux=True))(col_scores)
    np.testing.assert_array_equal(alpha[:, 0], [0.25, 0.75, 0, 0])
    np.testing.assert_allclose(gradient[:, 0], [3 / 16, -3 / 16, 0], 1e-6)


def test_a_star_is_summed_in_float32(backend):
    leaves = np.arange(1000)
    index, _ = ops.SparseIndex.from_coordinates(0 * leaves, leaves, (1, 1000), backend=backend)
    ones = np.ones((1000, 3), jnp.bfloat16)
    out, degree = jax.jit(lambda i, x: (ops.spmm(i, x[:, 0], x), ops.row_sum(i, x[:, 0])))(
        index, ones
    )
    assert (out.dtype, degree.dtype) == (jnp.bfloat16, jnp.float32)
    assert out.tolist() == [[1000] * 3]
    assert degree.tolist() == [1000]


def test_float64(random_index, reference, normal):
    with jax.enable_x64():
        index = random_index(5)
        weights = 1 + np.float64(normal(60)) ** 2
        scores = [np.float64(normal(size, 2)) / 3 for size in index.shape]
        x = np.float64(normal(9, 2, 3)) / 3
        out = ops.spmm(index, ops.attention(index, weights, *scores), x)
    dense = reference(index)
    np.testing.assert_allclose(out, dense.spmm(dense.attention(weights, *scores), x), 0, 1e-13)


def gat_gradient(index, weights, x):
    def loss(x):
        alpha = ops.attention(index, weights, x[:, :, 0], x[:, :, 1])
        return jnp.sum(ops.spmm(index, alpha, x) ** 2)

    return jax.grad(loss)(x)


@pytest.mark.parametrize("name", ["auto", "csr", "segment", "bucketed"])
def test_no_entries_by_features_array(name):
    n, nnz, width = 500, 40_000, 256
    ids = np.arange(nnz) % n
    index, _ = ops.SparseIndex.from_coordinates(ids, ids[::-1], (n, n), backend=name)
    operands = np.ones(nnz, np.float32), np.ones((n, 1, width), np.float32)
    compiled = jax.jit(gat_gradient).lower(index, *operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < nnz * width * 4 / 8


@pytest.mark.parametrize("name", ops.BACKENDS)
def test_export_for_accelerators(name, random_index, normal):
    leaves, tree = jax.tree.flatten(random_index(6, (200, 200), 100, name))
    flat = jax.jit(lambda leaves, *rest: gat_gradient(jax.tree.unflatten(tree, leaves), *rest))
    export = jax.export.export(flat, platforms=["tpu", "cuda"])
    program = export(leaves, normal(100), normal(200, 2, 4)).mlir_module()

    used = set(re.findall(r"stablehlo\.(\w+)", program))
    assert "custom_call" not in used
    assert ("scatter" in used) == (name != "bucketed")
    assert ("dot_general" in used) == (name == "dense")


def test_the_tiled_program_is_as_large_for_any_degrees(normal):
    def operations(rows):
        index, _ = ops.SparseIndex.from_coordinates(
            rows, rows[::-1], (500, 500), backend="bucketed"
        )
        traced = jax.jit(gat_gradient).trace(index, normal(4000), normal(500, 2, 4))
        return sorted(
            re.findall(
                r"stablehlo\.(gather|while)", traced.lower(lowering_platforms=("tpu",)).as_text()
            )
        )

    assert operations(np.arange(4000) % 100) == operations(
        np.int32(500 * np.linspace(0, 0.99, 4000) ** 6)
    )


def test_timing_the_back_ends(random_index):
    seconds = ops.time_backends(random_index(0, (5, 4), 6), 3)
    assert set(seconds) == {name for name in NAMED if name != "native" or ops.native_available()}
    assert 0 < next(iter(seconds.values())) == min(seconds.values())
