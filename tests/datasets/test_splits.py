import numpy as np
import pytest

from jax_filler.datasets import per_class_split, stratified_split
from jax_filler.datasets.splits import complete_split
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

LABELS = np.random.default_rng(0).permutation(np.repeat([-1, 0, 1, 3], [40, 100, 200, 300]))


def per_class(mask):
    return [int(np.sum(mask & (label == LABELS))) for label in (-1, 0, 1, 3)]


def test_twenty_and_thirty_per_class_then_the_rest():
    counts = [per_class(mask) for mask in per_class_split(LABELS, 0)]
    assert counts == [[0, 20, 20, 20], [0, 30, 30, 30], [0, 50, 150, 250]]


def test_fixed_numbers_of_validation_and_test_nodes():
    split = per_class_split(LABELS, 0, validation=50, test=100)
    assert per_class(split.train) == [0, 20, 20, 20]
    assert (split.validation.sum(), split.test.sum()) == (50, 100)
    assert np.all(np.sum(split, axis=0) <= (LABELS >= 0))


def test_stratified_shares():
    counts = [per_class(mask) for mask in stratified_split(LABELS, 0, validation=0.2)]
    assert counts == [[0, 10, 20, 30], [0, 20, 40, 60], [0, 70, 140, 210]]


@pytest.mark.parametrize("draw", [per_class_split, stratified_split])
def test_the_seed_decides(draw):
    assert np.array_equal(draw(LABELS, 1), draw(LABELS, 1))
    assert not np.array_equal(draw(LABELS, 1), draw(LABELS, 2))


@pytest.mark.parametrize("seed", range(20))
def test_tiny_classes_are_partitioned_and_all_trained_on(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(-1, 6), [2, 3, *rng.integers(1, 6, size=5)])
    train, validation = rng.uniform(0.01, 0.49, size=2)
    split = stratified_split(labels, seed, train=train, validation=validation)
    np.testing.assert_array_equal(np.sum(split, axis=0), labels >= 0)
    assert set(labels[split.train]) == set(range(6))
    assert all(0 in labels[mask] for mask in split)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: per_class_split(LABELS, 0, train_per_class=80), "Class 0 has 100 nodes"),
        (lambda: per_class_split(LABELS, 0, validation=500, test=1000), "leaves 540 labelled"),
        (lambda: per_class_split(LABELS, 0, validation=5, validation_per_class=5), "not both"),
        (lambda: per_class_split(LABELS, 0, test=0), "test must be above 0"),
        (lambda: stratified_split(LABELS, 0, train=0.9), "less than 1"),
        (lambda: stratified_split(LABELS, -1), "seed must be 0 or more"),
        (lambda: stratified_split(LABELS * 0.5, 0), "one integer per node"),
        (lambda: stratified_split(np.array([0, 1, 2, -1]), 0), "3 labelled nodes in 3 classes"),
    ],
)
def test_impossible_requests(draw, message):
    with pytest.raises(InputError, match=message):
        draw()


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ([0, 0, 0, -1, -1, -1], (300, 34, 266)),
        ([2, 2, 2, -1, -1, -1], (150, 150, 300)),
        ([0, 0, 2, 2, -1, -1], (200, 200, 200)),
        ([0, 0, 0, 0, 2, 2], (356, 44, 200)),
        ([0, 0, 0, 0, 0, 0], (480, 60, 60)),
        ([0, 1, 2, -1, -1, -1], (100, 100, 100)),
    ],
)
def test_a_partial_split_is_completed_without_touching_its_test_nodes(given, sizes):
    labels, part = np.arange(600) % 2, np.repeat(given, 100)
    split, _ = complete_split(Split(part == 0, part == 1, part == 2), labels)
    assert tuple(mask.sum() for mask in split) == sizes
    assert np.sum(split, axis=0).max() == 1
    assert split.test[part == 2].all()
