"""The draws are seeded. Each bound is five standard errors wide, or a p-value of 1e-4."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jax_filler.graph import features
from jax_filler.ops import SparseMatrix, bits

KEY = jax.random.key(0)
SIZE = 2**16


@jax.jit
def draws(key):
    return bits.position_bits(key, jnp.arange(SIZE))


def assert_independent(first, second):
    """The top three bits of both fill their 64 cells evenly."""
    cells = np.ravel(np.asarray(first) >> 29) * 8 + np.ravel(np.asarray(second) >> 29)
    assert stats.chisquare(np.bincount(cells, minlength=64)).pvalue > 1e-4


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_dropout_zeroes_its_share_and_rescales_the_rest(rate):
    values = np.asarray(jax.jit(bits.dropout, static_argnums=2)(KEY, np.ones((256, 256)), rate))
    assert abs(np.mean(values == 0) - rate) < 5 * np.sqrt(rate * (1 - rate) / SIZE)
    np.testing.assert_allclose(values[values != 0], 1 / (1 - rate), rtol=1e-6)
    for axis in (0, 1):
        counts = (values == 0).sum(axis=axis)
        assert 0.55 < counts.var() / (256 * rate * (1 - rate)) < 1.45


def test_all_survive_at_rate_zero_and_none_at_rate_one():
    extremes, survives = np.uint32([0, 2**32 - 1]), jax.jit(bits.survives)
    assert survives(extremes, 0.0).tolist() == [True, True]
    assert survives(extremes, 1.0).tolist() == [False, False]


@pytest.mark.parametrize("lag", [1, 2, 7, 64, 512, 1433, 2**15])
def test_positions_are_independent(lag):
    for seed in range(4):
        values = np.asarray(draws(jax.random.key(seed)))
        first = np.flatnonzero(np.arange(SIZE - lag) // lag % 2 == 0)
        assert_independent(values[first], values[first + lag])


def test_neighbouring_keys_are_independent():
    values = [draws(jax.random.key(seed)) for seed in range(9)]
    for seed in range(8):
        assert_independent(values[seed], values[seed + 1])


def test_a_position_is_uniform_over_keys_and_independent_of_the_next():
    def pair(seed):
        return bits.position_bits(jax.random.key(seed), jnp.arange(2))

    assert_independent(*np.asarray(jax.jit(jax.vmap(pair))(np.arange(SIZE))).T)


def test_named_keys_are_independent_of_each_other_and_of_their_parent():
    @jax.jit
    def family(key):
        first, second = (bits.named_key(key, f"layer_{i} input") for i in range(2))
        nested = bits.named_key(first, "layer_1 input"), bits.named_key(second, "layer_0 input")
        return [draws(each) for each in (key, first, second, *nested)]

    values = family(KEY)
    for position, first in enumerate(values):
        for second in values[:position]:
            assert_independent(first, second)
    np.testing.assert_array_equal(family(jax.random.PRNGKey(0)), values)


def test_edges_are_independent_and_both_directions_agree():
    low, high = np.arange(256)[:, None], 256 + np.arange(256)
    pair_bits = jax.jit(bits.pair_bits)
    values = np.asarray(pair_bits(KEY, low, high))
    np.testing.assert_array_equal(pair_bits(KEY, high, low), values)
    assert_independent(values[::2], values[1::2])
    assert_independent(values[:, ::2], values[:, 1::2])
    assert_independent(values, pair_bits(jax.random.key(1), low, high))


def test_sparse_and_dense_features_lose_the_same_entries():
    matrix = np.float32(np.random.default_rng(0).random((40, 30)) < 0.3)
    drop = jax.jit(lambda h: features.dense(features.dropout(KEY, h, 0.5)))
    dropped = np.asarray(drop(matrix))
    np.testing.assert_array_equal(drop(SparseMatrix.from_dense(matrix)), dropped)
    assert 0 < np.count_nonzero(dropped) < np.count_nonzero(matrix)
