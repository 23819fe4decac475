import jax
import numpy as np
import pytest

from jax_filler import ops
from jax_filler.errors import InputError


@pytest.mark.parametrize("threshold", [0.5, np.inf])
def test_a_sparse_matrix_acts_as_its_dense_twin(normal, threshold):
    dense = normal(9, 6) * (normal(9, 6) > threshold)
    right, left = normal(6, 3), normal(9)
    matrix = ops.SparseMatrix.from_dense(dense)
    assert (matrix.shape, matrix.dtype, matrix.ndim) == (dense.shape, dense.dtype, 2)
    assert matrix.index.nnz == np.count_nonzero(dense)

    @jax.jit
    def use(m):
        return m @ right, m.transposed_matmul(left), m.with_values(2 * m.values).todense()

    for got, want in zip(use(matrix), (dense @ right, dense.T @ left, 2 * dense), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_wrong_shapes_are_named():
    with pytest.raises(InputError, match="two dimensions"):
        ops.SparseMatrix.from_dense(np.ones(3))
    with pytest.raises(InputError, match="3 entries"):
        ops.SparseMatrix.from_dense(np.eye(3)).with_values(np.ones(4))
