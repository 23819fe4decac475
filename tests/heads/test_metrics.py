"""Metrics beside scikit-learn, on the host and compiled. Outputs are rounded, to give ties."""

import functools

import jax
import numpy as np
import pytest
import scipy.stats
from sklearn import metrics as sklearn

from jax_filler.heads import head_named

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS, SEEDS = 40, range(12)


@functools.cache
def compiled(head):
    return jax.jit(head.score)


def assert_scores(head, outputs, targets, mask, expected):
    assert head.score(outputs, targets, mask) == pytest.approx(expected, abs=1e-9)
    assert compiled(head)(outputs, targets, mask) == pytest.approx(expected, abs=1e-5)


def draw(seed, width):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(ROWS, width)).round(seed % 3), rng.random(ROWS) < 0.7


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("accuracy", "accuracy_score"),
        ("balanced-accuracy", "balanced_accuracy_score"),
        ("macro-f1", "f1_score"),
    ],
)
def test_of_classes(metric, reference):
    for seed in SEEDS:
        rng, logits, mask = draw(seed, 6)
        logits[:, seed % 6] -= 9  # a class that is never predicted, and one that never occurs
        labels = np.where(mask, rng.integers(5, size=ROWS), -1)
        options = {"average": "macro"} if metric == "macro-f1" else {}
        expected = getattr(sklearn, reference)(labels[mask], logits[mask].argmax(1), **options)
        assert_scores(head_named("multiclass", metric), logits, labels, mask, expected)


RANKINGS = [("roc-auc", "roc_auc_score"), ("average-precision", "average_precision_score")]


@pytest.mark.parametrize(("metric", "reference"), RANKINGS)
@pytest.mark.parametrize("width", [1, 2])
def test_of_two_classes(metric, reference, width):
    for seed in SEEDS:
        rng, logits, mask = draw(seed, width)
        logits, labels = np.round(4 * logits) / 4, np.int32(rng.random(ROWS) < 0.3)
        scores = logits[:, -1] - (width - 1) * logits[:, 0]
        expected = getattr(sklearn, reference)(labels[mask], scores[mask])
        assert_scores(head_named("binary", metric), logits, labels, mask, expected)


@pytest.mark.parametrize(("metric", "reference"), [*RANKINGS, ("macro-f1", "f1_score")])
def test_of_several_labels_with_gaps(metric, reference):
    for seed in SEEDS:
        rng, logits, mask = draw(seed, 4)
        labels = np.where(rng.random((ROWS, 4)) < 0.1, np.nan, rng.random((ROWS, 4)) < 0.3)
        known, score = mask[:, None] & ~np.isnan(labels), getattr(sklearn, reference)
        if metric == "macro-f1":
            columns = zip(labels.T, logits.T, known.T, strict=True)
            expected = np.mean([score(y[rows], z[rows] > 0) for y, z, rows in columns])
        else:
            expected = score(labels[known], logits[known])
        assert_scores(head_named("multilabel", metric), logits, labels, mask, expected)


@pytest.mark.parametrize(
    ("metric", "reference"),
    [("r2", "r2_score"), ("rmse", "root_mean_squared_error"), ("mae", "mean_absolute_error")],
)
def test_of_values_with_gaps(metric, reference):
    for seed in SEEDS:
        rng, outputs, mask = draw(seed, 3)
        values = np.where(rng.random((ROWS, 3)) < 0.1, np.nan, outputs + rng.normal(size=(ROWS, 3)))
        columns = zip(values.T, outputs.T, (mask[:, None] & ~np.isnan(values)).T, strict=True)
        expected = np.mean(
            [getattr(sklearn, reference)(y[rows], z[rows]) for y, z, rows in columns]
        )
        assert_scores(head_named("regression", metric), outputs, values, mask, expected)


@pytest.mark.parametrize("metric", ["roc-auc", "average-precision", "mrr", "hits@3"])
def test_of_links(metric):
    for seed in SEEDS:
        _, logits, mask = draw(seed, 9)
        places = scipy.stats.rankdata(-logits[mask], axis=1)[:, 0]
        pairs = np.tile([1, 0], mask.sum()), logits[mask, :2].ravel()
        expected = {
            "roc-auc": sklearn.roc_auc_score(*pairs),
            "average-precision": sklearn.average_precision_score(*pairs),
            "mrr": np.mean(1 / places),
            "hits@3": np.mean(places <= 3),
        }
        assert_scores(
            head_named("link", metric), logits, np.zeros((ROWS, 10)), mask, expected[metric]
        )


def test_a_ranking_of_one_class_is_nan_and_not_a_number_that_looks_fine():
    ones = np.ones((5, 1)), np.ones(5, int), np.ones(5, bool)
    assert np.isnan(head_named("binary", "roc-auc").score(*ones))
