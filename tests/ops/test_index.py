import jax
import numpy as np
import pytest

from jax_filler import ops
from jax_filler.errors import InputError


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("nnz", [0, 200])
def test_coordinates_are_sorted_stably(traced, nnz):
    rng = np.random.default_rng(0)
    rows, cols = 2 * rng.integers(0, 6, nnz), rng.integers(1, 7, nnz)

    def build(rows, cols):
        return ops.SparseIndex.from_coordinates(rows, cols, (12, 8))

    index, order = (jax.jit(build) if traced else build)(rows, cols)

    np.testing.assert_array_equal(order, np.argsort(rows, kind="stable"))
    np.testing.assert_array_equal([index.rows, index.cols], [rows[order], cols[order]])
    np.testing.assert_array_equal(index.indptr, np.searchsorted(rows[order], range(13)))
    by_col = np.argsort(cols[order], kind="stable")
    np.testing.assert_array_equal(index.transposed[1:], [rows[order][by_col], by_col])
    np.testing.assert_array_equal(index.transposed.indptr, np.searchsorted(np.sort(cols), range(9)))
    for leaf in jax.tree.leaves((index, order)):
        assert isinstance(leaf, jax.Array)
        assert leaf.dtype == np.int32


@pytest.mark.parametrize(
    ("rows", "cols", "message"),
    [
        ([7], [0], "row id 7"),
        ([0], [-1], "column id -1"),
        ([2**32 + 1], [0], "row id 4294967297"),
        ([0.5], [0], "integers"),
        ([0, 1], [0], "2 row ids but 1 column ids"),
    ],
)
def test_bad_coordinates_are_named(rows, cols, message):
    with pytest.raises(InputError, match=message):
        ops.SparseIndex.from_coordinates(rows, cols, (3, 3))


def test_an_unknown_back_end_is_named():
    with pytest.raises(InputError, match="Did you mean 'bucketed'"):
        ops.SparseIndex.from_coordinates([0], [0], (1, 1), backend="buckets")


def test_rows_are_recovered_from_csr_under_a_trace():
    build = jax.jit(lambda indptr, cols: ops.SparseIndex.from_csr(indptr, cols, (5, 4)))
    assert build(np.array([0, 0, 2, 2, 3, 3]), np.zeros(5, int)).rows.tolist() == [1, 1, 3, 4, 4]
    with pytest.raises(InputError, match="5 rows need indptr"):
        build(np.zeros(5, int), np.zeros(5, int))


def test_buckets_less_than_double_the_entries(random_index):
    index = random_index(0, (300, 200), 5000, "bucketed")
    for layout in index.buckets:
        entries = np.ravel(layout.entries)
        assert len(entries) < 2 * index.nnz
        np.testing.assert_array_equal(np.sort(entries[entries < index.nnz]), range(index.nnz))
