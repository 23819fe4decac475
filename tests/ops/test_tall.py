"""The dense product of a tall matrix, against float64 NumPy."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jax_filler.ops import library, tall
from jax_filler.ops.backends import Native

# (rows, depth, width): every remainder of a tile's rows and of a panel's columns.
SHAPES = [
    *((513 + width, 5 + width % 9, width) for width in (1, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 40)),
    *((600, 1, 24), (2500, 70, 50)),
]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_both_kernels_on_every_vector_size(lanes, normal):
    if library.load().lanes < lanes:
        pytest.skip(f"no native kernels for vectors of {lanes} floats here")
    multiply = functools.partial(Native(lanes=lanes).tall_product, precision=None)
    cases = [(normal(n, k), normal(k, c), normal(n, c)) for n, k, c in SHAPES]

    def both(x, kernel, y):
        return multiply(x, kernel, transpose=False), multiply(x, y, transpose=True)

    results = jax.jit(lambda cases: [both(*case) for case in cases])(cases)
    for (x, kernel, y), (product, transposed) in zip(cases, results, strict=True):
        np.testing.assert_allclose(product, np.float64(x) @ kernel, atol=3e-5)
        np.testing.assert_allclose(transposed, np.float64(x).T @ y, atol=3e-4)


def test_derivatives_of_two_orders(normal):
    def squares(x, kernel):
        return (tall.matmul(x, kernel) ** 2).mean()

    operands = jnp.asarray(normal(600, 5)), jnp.asarray(normal(5, 3))
    check_grads(jax.jit(squares), operands, order=2, eps=1e-2, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("axes", [(None, 0), (1, None), (1, 0)])
def test_batches_of_gradients(normal, axes):
    x = normal(600, 5) if axes[0] is None else normal(600, 2, 5)
    kernel = normal(5, 3) if axes[1] is None else normal(2, 5, 3)

    def gradients(multiply):
        gradient = jax.grad(lambda *pair: jnp.sin(multiply(*pair)).sum(), (0, 1))
        return jax.jit(jax.vmap(gradient, axes))(x, kernel)

    for got, want in zip(gradients(tall.matmul), gradients(jnp.matmul), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)


def test_an_exported_program_needs_no_kernel(normal):
    x, kernel = normal(600, 5), normal(5, 3)
    exported = jax.export.export(jax.jit(tall.matmul), platforms=["cpu"])(x, kernel)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(x, kernel), np.float64(x) @ kernel, atol=1e-5)


def test_an_export_may_leave_the_rows_open(normal):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 5"), np.float32)
    x, kernel = normal(600, 5), normal(5, 3)
    exported = jax.export.export(jax.jit(tall.matmul))(rows, kernel)
    np.testing.assert_allclose(exported.call(x, kernel), np.float64(x) @ kernel, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "width"), [(40, 7), (600, 1), (700, 33), (900, 130), (1600, 769), (3200, 1555)]
)
def test_a_gram_matrix_is_whole_however_it_is_cut_into_strips(rows, width):
    x = np.random.default_rng(width).normal(size=(rows, width)).astype(np.float32)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(jax.jit(tall.gram)(x), exact.T @ exact, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_a_gram_matrix_survives_the_compilers_own_settings():
    """The other tests turn off the emitter that can crash on these widths, and on few others."""
    script = """
import jax, numpy as np
from jax_filler.ops import tall
for width in 850, 932, 1024:
    assert (jax.jit(tall.gram)(np.ones((2048, width), np.float32)) == 2048).all()
"""
    plain = os.environ | {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    subprocess.run([sys.executable, "-c", script], env=plain, check=True, timeout=300)
