import numpy as np
import pandas as pd
import pytest

from jax_filler.datasets import from_tables
from jax_filler.errors import InputError

EDGES = pd.DataFrame({"source": [0], "target": [1]})
RNG = np.random.default_rng(0)
CLASSES, VALUES = RNG.integers(3, size=60), RNG.normal(size=60)


def load_with(label, unlabelled=None, categories=(), task=None, **columns):
    nodes = pd.DataFrame({"id": range(len(label)), "label": label, "f": 0.5, **columns})
    return from_tables(nodes, EDGES, unlabelled=unlabelled, categories=categories, task=task)


@pytest.mark.parametrize(
    ("cells", "unlabelled", "labels", "class_names"),
    [
        (["10", "9", "'9", ""], None, [1, 0, 0, -1], ("9", "10")),
        (["1.0", "0.0", "1", "None", "-"], None, [1, 0, 1, -1, -1], ("0", "1")),
        (["0", "1", "NA", "NULL", "\\N"], None, [0, 1, -1, -1, -1], ("0", "1")),
        (["a", "b", "Unknown", "n/a", "?"], None, [0, 1, -1, -1, -1], ("a", "b")),
        (["mild", "none", "-"], None, [1, 2, 0], ("-", "mild", "none")),
        (["tea", "tea", "TEA", "milk"], None, [1, 1, 1, 0], ("milk", "tea")),
        ([-1, 0, 1], None, [0, 1, 2], ("-1", "0", "1")),
        ([1, -1], None, [1, 0], ("-1", "1")),
        ([-1, 0, 1, 2], None, [-1, 0, 1, 2], ("0", "1", "2")),
        ([-1, 0, 1, 2], "", [0, 1, 2, 3], ("-1", "0", "1", "2")),
        ([-1.0, 0, 1], [-1], [-1, 0, 1], ("0", "1")),
        (["EU", "NA", ""], "", [0, 1, -1], ("EU", "NA")),
        (["a", "b", "Pending"], "pending", [0, 1, -1], ("a", "b")),
    ],
)
def test_classes(cells, unlabelled, labels, class_names):
    data = load_with(cells * 4, unlabelled)
    assert (data.labels.tolist(), data.class_names) == (labels * 4, class_names)
    assert data.task == ("binary" if len(class_names) == 2 else "multiclass")


def test_the_letters_of_an_alphabet_keep_their_case():
    assert load_with([*"abcdefghijklABCDEFGHIJKL"] * 3).num_classes == 24


@pytest.mark.parametrize(("gap", "unlabelled"), [("unknown", None), ("NA", None), (-999, "-999")])
def test_values_with_a_word_for_gaps(gap, unlabelled):
    data = load_with([gap, *VALUES[1:]], unlabelled)
    assert data.task == "regression"
    np.testing.assert_allclose(data.labels[:, 0], [np.nan, *VALUES[1:]], 1e-6)


@pytest.mark.parametrize("label", [np.arange(60) // 2 * 7, CLASSES / 2])
def test_numbers_that_may_be_classes_or_values_need_a_task(label):
    with pytest.raises(InputError, match=r"'label'.*--task"):
        load_with(label)
    assert load_with(label, task="regression").labels.shape == (60, 1)
    assert load_with(label, task="multiclass").num_classes == len(set(label))


@pytest.mark.parametrize(
    ("label", "copy"),
    [
        (CLASSES, np.array(["cat", "dog", "eel"])[CLASSES]),
        (CLASSES, np.array([30, 10, 20])[CLASSES]),
        (CLASSES, pd.Series(CLASSES).map("kind {}".format).mask(VALUES > 1)),
        (pd.Series(CLASSES).mask(VALUES > 1), CLASSES),
        (CLASSES > 0, np.where(CLASSES > 0, "no", "yes")),
        (VALUES, 100 * VALUES + 3),
    ],
)
def test_a_column_that_renames_the_label_is_no_feature(label, copy):
    data = load_with(label, copy=copy)
    assert data.feature_names == ("f",)
    assert any("renames the label" in note and "'copy'" in note for note in data.notes)


@pytest.mark.parametrize(
    ("label", "feature"),
    [
        (CLASSES, np.r_[(CLASSES[0] + 1) % 3, CLASSES[1:]]),
        (CLASSES, CLASSES > 0),
        (CLASSES, CLASSES + VALUES / 100),
        (VALUES, np.exp(VALUES)),
        ([0, 1] * 4, [0, 1] * 4),
    ],
    ids=["one exception", "coarser", "noisy", "curved", "few rows"],
)
def test_a_column_that_only_tells_much_stays(label, feature):
    assert load_with(label, good=feature).feature_names == ("f", "good")


def test_a_copy_can_be_asked_for():
    assert load_with(CLASSES, categories="copy", copy=CLASSES).graph.nodes.shape == (60, 4)
