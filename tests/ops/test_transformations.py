"""JAX's transformations of the primitives, against the same transformations of dense formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from jax_filler import ops
from jax_filler.errors import InputError

N, NNZ = 7, 20


def layer(index, weights, x):
    """Uses every operation, so that one comparison covers them all."""
    alpha = ops.attention(index, weights, x[:, :, 0], x[:, :, 1], negative_slope=0.1)
    out = ops.spmm(index, alpha, x)
    out += ops.spmm(index, ops.sddmm(index, x, out), x, transpose=True)
    return jnp.sum(jnp.sin(out + ops.spmm(index, weights, x[:, 0])[:, None]))


def dense_layer(index, weights, x):
    counts = jnp.zeros((N, N)).at[index.rows, index.cols].add(1)
    matrix = jnp.zeros((N, N)).at[index.rows, index.cols].add(weights)
    logits = jax.nn.leaky_relu(x[:, None, :, 0] + x[None, :, :, 1], 0.1)
    shares = jax.lax.stop_gradient(matrix)[:, :, None] * jnp.exp(logits)
    totals = shares.sum(1, keepdims=True)
    out = jnp.einsum("ijh,jhf->ihf", shares / jnp.where(totals > 0, totals, 1), x)
    out += jnp.einsum("ij,ihg,jhg,ihf->jhf", counts, x, out, x)
    return jnp.sum(jnp.sin(out + (matrix @ x[:, 0])[:, None]))


@pytest.fixture
def index(random_index):
    return random_index(0, (N, N), NNZ)


@pytest.fixture
def batch(normal):
    return np.abs(normal(2, NNZ)), normal(2, N, 2, 3) / 2


def assert_same(transform, *args):
    actual, expected = (jax.jit(transform(function))(*args) for function in (layer, dense_layer))
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-4)


def with_gradients(function):
    return jax.value_and_grad(function, (1, 2))


@pytest.mark.parametrize("axes", [(None, 0), (1, None), (0, 2)])
def test_vmap_of_grad(index, batch, axes):
    args = [a[0] if k is None else np.moveaxis(a, 0, k) for a, k in zip(batch, axes, strict=True)]
    assert_same(lambda f: jax.vmap(with_gradients(f), (None, *axes)), index, *args)


def test_grad_of_nested_vmaps(index, batch):
    def transform(f):
        nested = jax.vmap(jax.vmap(f, (None, 0, None)), (None, None, 0))
        return with_gradients(lambda *args: jnp.sum(nested(*args) * np.float32([[1, 2], [3, 4]])))

    assert_same(transform, index, *batch)


def test_vmap_over_indices(index, random_index, batch):
    indices = jax.tree.map(lambda *leaves: np.stack(leaves), index, random_index(1, (N, N), NNZ))
    weights, x = batch
    assert_same(lambda f: jax.vmap(with_gradients(f), (0, 0, None)), indices, weights, x[0])


def test_forward_mode_over_a_gradient(index, batch):
    def transform(f):
        return lambda index, weights, x: jax.jvp(
            lambda *args: with_gradients(f)(index, *args), (weights[0], x[0]), (weights[1], x[1])
        )

    assert_same(transform, index, *batch)


def test_transposing_a_gradient(index, batch):
    weights, x = batch[0][0], batch[1][0]

    def alpha(scores):
        return ops.attention(index, weights, scores, scores)

    @jax.jit
    def both(scores, direction):
        out, pull_back = jax.vjp(alpha, scores)
        (twice,) = jax.linear_transpose(pull_back, out)((direction,))
        return twice, jax.jvp(alpha, (scores,), (direction,))[1]

    twice, forward = both(x[:, :, 0], x[:, :, 1])
    assert np.abs(forward).max() > 0.01
    np.testing.assert_allclose(twice, forward, atol=1e-6)


@pytest.mark.parametrize(("check_vma", "name"), [(True, "auto"), (False, "auto"), (True, "csr")])
def test_shard_map_sums_the_gradient_of_replicated_features(random_index, batch, check_vma, name):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices()[:2])
    indices = [random_index(seed, (N, N), NNZ, name) for seed in range(2)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *indices)
    weights, x = batch[0], batch[1][0]
    split, whole = PartitionSpec("d"), PartitionSpec()

    @jax.shard_map(mesh=mesh, in_specs=(split, split, whole), out_specs=split, check_vma=check_vma)
    def sharded(index, weights, x):
        return layer(jax.tree.map(lambda leaf: leaf[0], index), weights[0], x)[None]

    loss, (d_weights, d_x) = jax.jit(with_gradients(lambda *args: sharded(*args).sum()))(
        stacked, weights, x
    )
    parts = [dense_gradients(index, w, x) for index, w in zip(indices, weights, strict=True)]
    np.testing.assert_allclose(loss, sum(part[0] for part in parts), 1e-4, 1e-4)
    np.testing.assert_allclose(d_weights, [part[1][0] for part in parts], 1e-4, 1e-4)
    np.testing.assert_allclose(d_x, sum(part[1][1] for part in parts), 1e-4, 1e-4)


dense_gradients = jax.jit(with_gradients(dense_layer))


def test_seeds_in_a_loop_share_one_csr_product(index, batch, reference):
    def descend(index, values, x):
        step = jax.grad(lambda x: jnp.sum(ops.spmm(index, values, x) ** 2) / 2)
        return jax.lax.while_loop(
            lambda state: state[0] < 3, lambda s: (s[0] + 1, s[1] - 0.01 * step(s[1])), (0, x)
        )[1]

    values, x = batch[0][0], batch[1][:, :, 0]
    compiled = jax.jit(jax.vmap(descend, (None, None, 0))).lower(index, values, x).compile()
    assert compiled.as_text().count("custom_call_target") == 2
    assert " scatter(" not in compiled.as_text()

    matrix = reference(index).spmm(values[:, None], np.eye(N)[:, None])[:, 0]
    expected = np.linalg.matrix_power(np.eye(N) - 0.01 * matrix.T @ matrix, 3) @ x
    np.testing.assert_allclose(compiled(index, values, x), expected, atol=1e-5)


def test_xla_shares_identical_products(index, batch):
    def twice(index, values, x):
        return jnp.sin(ops.spmm(index, values, x)) + jnp.cos(ops.spmm(index, values, x))

    compiled = jax.jit(twice).lower(index, batch[0][0], batch[1][0, :, 0]).compile()
    assert compiled.as_text().count("custom_call_target") == 1


def test_without_jit(index):
    with jax.disable_jit():
        degrees = ops.row_sum(index, np.ones(NNZ, bool))
    np.testing.assert_array_equal(degrees, np.diff(index.indptr))


def test_wrong_shapes_are_named(index):
    values, x = np.ones(NNZ), np.ones((N, 3))
    for wrong, right in itertools.permutations([x[1:], x]):
        with pytest.raises(InputError, match=r"\(6, 3\)"):
            ops.sddmm(index, wrong, right)
        with pytest.raises(InputError, match=r"\(6, 3\)"):
            ops.attention(index, values, wrong, right)
    with pytest.raises(InputError, match=r"values \[20\] with x \[7, F\].*\(19,\)"):
        ops.spmm(index, values[1:], x)
    with pytest.raises(InputError, match=r"\(7, 1, 3\)"):
        ops.spmm(index, values, x[:, None])
