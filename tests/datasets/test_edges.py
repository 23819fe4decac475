import numpy as np
import pytest

from jax_filler.datasets import matrices
from jax_filler.datasets.edges import simplify, symmetrise


@pytest.mark.parametrize("seed", range(20))
def test_equals_a_dense_adjacency(seed, monkeypatch):
    monkeypatch.setattr(matrices, "BLOCK_VALUES", 7)
    rng = np.random.default_rng(seed)
    num_nodes = rng.integers(1, 15)
    sources, targets = rng.integers(num_nodes, size=(2, seed * 5))
    adjacency = np.zeros((num_nodes, num_nodes), bool)
    adjacency[sources, targets] = adjacency[targets, sources] = True
    np.fill_diagonal(adjacency, False)

    senders, receivers, _ = symmetrise(sources, targets)

    np.testing.assert_array_equal([receivers, senders], np.nonzero(adjacency))
    assert senders.dtype == receivers.dtype == np.int32


def test_counts_what_it_changed():
    *_, notes = symmetrise(np.array([0, 0, 0, 1, 1, 2]), np.array([0, 1, 1, 0, 2, 3]))
    assert notes == [
        "Dropped 1 self loop.",
        "Dropped 1 repeated edge.",
        "Symmetrised the graph: added the reverse of 2 edges.",
    ]


def test_the_largest_ids_survive_packing():
    top = 2**31 - 1
    senders, receivers, _ = symmetrise(np.array([top], np.int32), np.array([top - 1], np.int32))
    assert (senders.tolist(), receivers.tolist()) == ([top, top - 1], [top - 1, top])


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_weights_and_directions_equal_a_dense_matrixs(seed, directed):
    rng = np.random.default_rng(seed)
    (sources, targets), weights = (
        rng.integers(7, size=(2, 30)),
        np.float32(rng.integers(4, size=30)),
    )
    matrix = np.zeros((7, 7))
    np.maximum.at(matrix, (targets, sources), weights * (sources != targets))
    matrix = matrix if directed else np.maximum(matrix, matrix.T)
    senders, receivers, kept, _ = simplify(sources, targets, weights, directed)
    np.testing.assert_array_equal([receivers, senders], np.nonzero(matrix))
    np.testing.assert_array_equal(kept, matrix[receivers, senders])
