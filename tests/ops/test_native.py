"""The C++ kernels themselves, on each instruction set that this processor has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_filler import ops
from jax_filler.ops import library
from jax_filler.ops.backends.native import Native
from jax_filler.ops.pattern import Transposed

# (heads, width): every vector size, tile count and overlap, for one head and for groups of them.
SHAPES = [
    *((1, width) for width in (1, 2, 3, 4, 7, 8, 15, 16, 23, 29, 40, 47, 53, 64, 65, 100, 256)),
    *((8, 8), (8, 1), (5, 3), (4, 7), (9, 16), (6, 13), (4, 31), (3, 40)),
]


@pytest.fixture(params=[4, 8, 16])
def native(request):
    if library.load().lanes < request.param:
        pytest.skip(f"no native kernels for vectors of {request.param} floats here")
    return Native(lanes=request.param)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (jnp.bfloat16, 2**-8)])
def test_products_of_every_width(native, random_index, reference, normal, dtype, rtol):
    index = random_index(0, (41, 29), 2101)  # Its hubs outgrow a block.
    cases = [
        (
            normal(index.nnz, heads) * (normal(index.nnz, heads) > -0.5),
            normal(41, heads, width).astype(dtype),
            normal(29, heads, width).astype(dtype),
        )
        for heads, width in SHAPES
    ]

    def compute(index, values, a, b):
        forward = native.spmm(index, values, b, transpose=False)
        return forward, native.spmm(index, values, a, transpose=True), native.sddmm(index, a, b)

    results = jax.jit(lambda index, cases: [compute(index, *case) for case in cases])(index, cases)
    dense = reference(index)
    for (values, a, b), actual in zip(cases, results, strict=True):
        expected = dense.spmm(values, b), dense.spmm(values, a, True), dense.sddmm(a, b)
        for got, want in zip(actual, expected, strict=True):
            np.testing.assert_allclose(np.asarray(got, np.float64), want, rtol, 3e-4)


@pytest.mark.parametrize("heads", [1, 31])
def test_attention_on_every_vector_size(native, random_index, reference, normal, heads):
    index = random_index(1)
    weights = np.maximum(normal(index.nnz), 0)
    scores, d_alpha = (5 * normal(13, heads), 5 * normal(9, heads)), normal(index.nnz, heads)

    alpha = native.attention(index, weights[:, None], *scores, slope=0.2)
    d_scores = native.attention_cotangent(index, alpha, *scores, d_alpha, slope=0.2)

    dense = reference(index)
    np.testing.assert_allclose(alpha, dense.attention(weights, *scores), 1e-5, 1e-30)
    expected = dense.attention_gradient(weights, *scores, d_alpha)
    for got, want in zip(d_scores, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def everything(backend, index, values, a, b):
    scores = a[:, :, 0], b[:, :, 0]
    alpha = backend.attention(index, jnp.abs(values), *scores, slope=0.2)
    return (
        backend.spmm(index, values, b, transpose=False),
        backend.spmm(index, values, a, transpose=True),
        backend.sddmm(index, a, b),
        alpha,
        *backend.attention_cotangent(index, alpha, *scores, values, slope=0.2),
    )


def test_work_shared_among_threads(native, random_index, reference, normal):
    index = random_index(2, (300, 200), 30_000)
    values, a, b = normal(index.nnz, 2), normal(300, 2, 40), normal(200, 2, 40)
    run = jax.jit(everything, static_argnums=0)
    results = run(native, index, values, a, b)

    dense = reference(index)
    np.testing.assert_allclose(results[0], dense.spmm(values, b), 1e-4, 2e-3)
    np.testing.assert_allclose(results[1], dense.spmm(values, a, True), 1e-4, 2e-3)
    np.testing.assert_allclose(results[2], dense.sddmm(a, b), 1e-4, 1e-4)
    alpha = dense.attention(np.abs(values[:, 1]), a[:, 1:, 0], b[:, 1:, 0])
    np.testing.assert_allclose(results[3][:, 1:], alpha, 1e-4)
    for first, again in zip(results, run(native, index, values, a, b), strict=True):
        np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(("heads", "width"), [(1, 70), (5, 3)])
def test_a_corrupt_index_reads_nothing_else(native, stored, heads, width):
    rng = np.random.default_rng(3)
    nnz, shape = 20_000, (50, 40)

    def junk(size):
        wild = rng.integers(-(2**31), 2**31, size)
        return np.where(rng.random(size) < 0.2, wild, rng.integers(0, nnz, size)).astype(np.int32)

    transposed = Transposed(junk(41), junk(nnz), junk(nnz)) if stored else None
    index = ops.SparseIndex(junk(51), junk(nnz), junk(nnz), shape, transposed=transposed)
    ones = (np.ones(s, np.float32) for s in ((nnz, heads), *((n, heads, width) for n in shape)))
    products = jax.block_until_ready(jax.jit(everything, static_argnums=0)(native, index, *ones))

    # Sums of the ones that were passed in, and of nothing else.
    for product in products[:2]:
        assert np.isin(product, np.arange(nnz + 1)).all()


def test_operands_that_do_not_fit_are_refused(native, random_index, normal):
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        native.spmm(random_index(0), normal(7, 1), normal(9, 1, 4), transpose=False).item(0)


def test_nan_is_not_hidden(native, normal):
    index, _ = ops.SparseIndex.from_coordinates([0, 0, 1], [0, 1, 1], (2, 2))
    values = np.array([[np.nan], [1], [1]], np.float32)
    out = native.spmm(index, values, normal(2, 1, 9).astype(jnp.bfloat16), transpose=False)
    alpha = native.attention(index, np.ones_like(values), normal(2, 1), values[:2], slope=0.2)
    np.testing.assert_array_equal(jnp.isnan(out).all((1, 2)), [True, False])
    np.testing.assert_array_equal(jnp.isnan(alpha[:, 0]), [True, True, False])
