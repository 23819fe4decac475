import numpy as np
import pytest

from jax_filler.datasets import FeatureTransform, largest_component, load, matrices
from jax_filler.datasets.protocol import needs_scaling
from jax_filler.errors import InputError


@pytest.fixture
def features(monkeypatch):
    monkeypatch.setattr(matrices, "BLOCK_VALUES", 40)
    features = np.random.default_rng(0).poisson(1, size=(50, 6)).astype(np.float32)
    features[7] = 0
    return features


def test_binarise_and_row_normalise(features):
    before = features.copy()
    np.testing.assert_array_equal(FeatureTransform("binarise")(features), np.minimum(before, 1))
    expected = before / np.maximum(before.sum(axis=1, keepdims=True), 1)
    np.testing.assert_allclose(FeatureTransform("row-normalise")(features), expected, rtol=1e-6)
    np.testing.assert_array_equal(FeatureTransform.fit("none", features)(features), before)


def test_standardise_sees_only_the_given_rows(features):
    features[:, 1] += 1e6
    features[:, 2] = 0.1
    rows = np.arange(50) % 3 == 1
    seen = features[rows].astype(np.float64)
    features[~rows] *= 5

    transform = FeatureTransform.fit("standardise", features, rows)

    np.testing.assert_allclose(transform.mean, seen.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(transform.std, np.where(np.arange(6) == 2, 1, seen.std(0)), 1e-6)
    result = transform(features)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result[rows].std(axis=0), [1, 1, 0, 1, 1, 1], atol=1e-5)
    assert transform == FeatureTransform("standardise", transform.mean.copy(), transform.std)
    assert transform != FeatureTransform.fit("standardise", features)


def test_misuse(features):
    with pytest.raises(InputError, match="Did you mean 'binarise'"):
        FeatureTransform.fit("binarize", features)
    with pytest.raises(InputError, match="boolean mask"):
        FeatureTransform.fit("standardise", features, np.arange(50))
    with pytest.raises(InputError, match="fitted on 6 features, but the graph has 5"):
        FeatureTransform.fit("standardise", features)(features[:, :5])


def test_largest_component_renumbers_everything(tmp_path, arrays):
    kept = [1, 3, 4, 6, 7, 9, 10]
    arrays["edge_index"] = np.array([[0, *kept[:-1]], [2, *kept[1:]]])
    part = np.arange(12) // 4
    np.savez(
        tmp_path / "g.npz", **arrays, train_mask=part == 0, val_mask=part == 1, test_mask=part == 2
    )

    component = largest_component(load(tmp_path / "g.npz"))

    assert component.node_ids == tuple(map(str, kept))
    np.testing.assert_array_equal(component.graph.nodes, arrays["x"][kept])
    np.testing.assert_array_equal(component.labels, arrays["y"][kept])
    np.testing.assert_array_equal(np.argmax(component.split, axis=0), part[kept])
    assert component.graph.senders.tolist() == [1, 0, 2, 1, 3, 2, 4, 3, 5, 4, 6, 5]
    assert (component.graph.n_node, component.graph.n_edge) == (7, 12)
    assert "Kept the largest component: 7 of 12 nodes." in component.notes
    assert largest_component(component) is component


def test_largest_component_of_cora_is_shchurs(real_data):
    component = largest_component(load("cora", data_dir=real_data("ind.cora.allx")))
    assert (component.graph.n_node, component.graph.n_edge) == (2485, 2 * 5069)


@pytest.mark.parametrize(("factor", "expected"), [(1, False), (0, False), (-1e4, True)])
def test_arrays_of_very_different_sizes_need_scaling(tmp_path, arrays, factor, expected):
    np.savez(tmp_path / "g.npz", **arrays | {"x": arrays["x"] * [1, 1, 1, factor]})
    assert needs_scaling(load(tmp_path / "g.npz")) == expected
