import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

import jax_filler as jf
from jax_filler.core import Corrector
from jax_filler.heads import head_named
from jax_filler.heads.probabilities import reliability
from jax_filler.methods.calibration import calibrated, fit_calibration, no_calibration
from tests import toy

ROWS = 20_000


def distorted(task, width):
    """Labels drawn from true logits, and logits made flat and biased by the student's share."""
    rng, bias = np.random.default_rng(0), np.linspace(1, -1, width)
    true, degree = 2 * rng.normal(size=(ROWS, width)), np.float32(rng.integers(6, size=ROWS))
    if task == "multiclass":
        labels = (true + rng.gumbel(size=true.shape)).argmax(axis=1)
    else:
        labels = np.float32(rng.random(true.shape) < expit(true))
        labels = labels[:, 0].astype(int) if task == "binary" else labels
    share = (3 / (3 + degree))[:, None]
    return true, np.float32((true - share * bias) / np.exp(-0.3 + 1.2 * share)), labels, degree


@pytest.mark.parametrize(("task", "width"), [("multiclass", 4), ("binary", 1), ("multilabel", 3)])
def test_it_finds_the_true_probabilities(task, width):
    head, (true, logits, labels, degree) = head_named(task), distorted(task, width)
    options = {"half_degree": 3, "nodes": ROWS, "has_bias": True, "spares_linked_nodes": False}
    arrays = fit_calibration(head, logits, labels, degree, **options)
    np.testing.assert_allclose(arrays["log_scale"], [-0.3, 1.2], atol=0.1)
    assert abs(head.link(calibrated(arrays, logits, degree)) - head.link(true)).mean() < 0.01


def test_a_temperature_changes_no_class_and_can_spare_linked_nodes():
    _, logits, labels, degree = distorted("multiclass", 4)
    options = {"half_degree": 3, "nodes": ROWS, "has_bias": False, "spares_linked_nodes": True}
    arrays = fit_calibration(head_named("multiclass"), logits, labels, degree, **options)
    assert arrays["log_scale"][1] > 0.3
    assert (calibrated(arrays, logits, degree).argmax(axis=1) == logits.argmax(axis=1)).all()
    toy.assert_close(calibrated(arrays, logits, degree + 1e6), logits)


def test_log_probabilities_stay_so_and_it_goes_with_what_it_was_fitted_on():
    graph, model = jf.prepare(toy.random_graph()), toy.FIVE["gcn"]
    arrays = no_calibration(head_named("multiclass"), 3) | {"log_scale": np.float32([0.5, 1])}
    params = jf.with_zero_filler(model, toy.random_params(model), graph)
    params = jf.with_correction(params, "calibration", {"output": arrays})
    logs = np.float32(log_softmax(toy.features(20, width=3), axis=1))
    alone = {"corrections": {"output": params["corrections"]["output"]}}
    scale = np.exp(0.5 + 1 / (1 + toy.adjacency(graph).sum(axis=1, keepdims=True)))
    toy.assert_close(Corrector(alone).finish(graph, logs), log_softmax(scale * logs, axis=1))
    assert "corrections" not in jf.without_correction(params, "filler")
    assert jf.corrections_of(jf.without_correction(params, "buffer"), "calibration")
    assert not jf.corrections_of(jf.with_zero_filler(model, params, graph), "calibration")


def test_the_measures_equal_scikit_learns():
    _, logits, labels, _ = distorted("multiclass", 4)
    found, shares = reliability(head_named("multiclass"), logits, labels), softmax(logits, axis=1)
    confidence = shares.max(axis=1)
    right, claimed = calibration_curve(shares.argmax(axis=1) == labels, confidence, n_bins=15)
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    assert found.log_loss == pytest.approx(log_loss(labels, shares), rel=1e-5)
    expected = np.average(abs(right - claimed), weights=sizes[sizes > 0])
    assert found.calibration_error == pytest.approx(expected, rel=1e-3)
