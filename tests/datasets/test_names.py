from dataclasses import replace

import numpy as np
import pytest

from jax_filler.datasets import load, match_features, unused_features
from jax_filler.errors import InputError


@pytest.fixture
def dataset(tmp_path, arrays):
    np.savez(tmp_path / "g.npz", **arrays, feature_names=["Word Count", "apple", "Apple", "new"])
    return load(tmp_path / "g.npz")


def test_columns_are_matched_by_name(dataset, arrays):
    wanted = ["APPLE", "word_count", "apple"]
    np.testing.assert_array_equal(match_features(dataset, wanted), arrays["x"][:, [2, 0, 1]])
    assert unused_features(dataset, wanted) == ("new",)


def test_without_names_columns_go_by_position(dataset, arrays):
    unnamed = replace(dataset, feature_names=None)
    np.testing.assert_array_equal(match_features(dataset, None), arrays["x"])
    np.testing.assert_array_equal(match_features(unnamed, list("abcd")), arrays["x"])
    with pytest.raises(InputError, match="needs 3 features, but g has 4"):
        match_features(unnamed, list("abc"))


def test_missing_and_ambiguous_names(dataset):
    with pytest.raises(InputError, match=r"lacks 1 feature column .* 'old'.* other .* 'new'"):
        match_features(dataset, ["old", "apple"])
    with pytest.raises(InputError, match="'APPLE' could be any of 'Apple', 'apple'"):
        match_features(dataset, ["APPLE"])
