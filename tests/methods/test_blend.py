"""The blend's equations, its convex fit and its bounds, each against an independent reference."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from scipy.special import expit, log_softmax, logit, logsumexp, softmax
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss

import jax_filler as jf
from jax_filler.core import Corrector, predict
from jax_filler.heads import head_named
from jax_filler.heads.probabilities import reliabilities
from jax_filler.methods.harden.bounds import Bounds
from jax_filler.methods.harden.convex import Design, Loss, minimise
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Entries
from jax_filler.methods.harden.scores import Comparison
from tests import toy


def random_blend(task, width, features):
    """With two students on sparse features, which read both hops."""
    rng = np.random.default_rng(0)
    arrays = {
        "scales": np.ones(features),
        "rarity": 1 + rng.random(features),
        "kernel": 0.1 * rng.normal(size=(features, 2 * width)),
        "bias": np.full(2 * width, 0.4),
        "weights": rng.normal(size=(4, 6)),
        "class_bias": rng.normal(size=width),
        "centre": rng.normal(size=width),
        "edgeless_share": 0.75,
        "linked_share": 0.5,
        "is_calibrated": 1,
        task: 1,
    }
    return {name: np.float32(array) for name, array in arrays.items()}


def in_float64(task, arrays, graph, outputs):
    a, x = np.float64(toy.adjacency(graph)), np.float64(graph.features_of(np.arange(len(outputs))))
    degree = a.sum(axis=1, keepdims=True)
    words = np.sign(x) * np.sqrt(abs(x)) * arrays["rarity"]
    students = words / np.linalg.norm(words, axis=1, keepdims=True) @ arrays["kernel"]
    taught, distilled = np.split(students + arrays["bias"], 2, axis=1)
    near = np.where(degree > 0, a @ taught / np.maximum(degree, 1), taught)
    far = np.where(degree > 0, a @ near / np.maximum(degree, 1), taught)
    few, estimates, contradiction = 3 / (3 + degree), [taught, distilled, near, far], 0 * degree
    if task == "multiclass":
        mixture = (1 - few) * softmax(outputs, 1) + few * distilled / distilled.sum(
            1, keepdims=True
        )
        margins = [(z - z.max(axis=1, keepdims=True)) / 4 for z in (outputs, np.log(mixture))]
        sources, contradiction = margins + estimates, (taught * (taught - near)).sum(1)[:, None]
    else:
        link, unlink = (expit, logit) if task == "multilabel" else (np.asarray, np.asarray)
        mixture = (1 - few) * link(outputs) + few * distilled
        sources = [
            outputs - arrays["centre"],
            *(unlink(p) - outputs for p in (mixture, *estimates)),
        ]
    gates = np.c_[few, 1 - few, degree == 0, contradiction]
    change = np.einsum("ng,gs,snc->nc", gates, arrays["weights"], sources) + arrays["class_bias"]
    blended = outputs + np.where(degree > 0, 0.5, 0.75) * change
    if task != "multiclass":
        return blended
    return log_softmax(blended, axis=1) + logsumexp(outputs, axis=1, keepdims=True)


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_the_blend_equals_its_equations_in_float64(task):
    graph = jf.prepare(toy.random_graph())
    graph = jf.drop_edges(graph, 1.0, key=jax.random.key(0), touching=np.arange(20) < 3)
    arrays, outputs = random_blend(task, 3, graph.nodes.shape[1]), toy.features(20, width=3)
    params = jf.with_correction({}, "blend", {"output": arrays})
    expected = in_float64(task, arrays, graph, np.float64(outputs))
    # The students' probabilities are bent away from zero, which the reference leaves out.
    np.testing.assert_allclose(Corrector(params).finish(graph, outputs), expected, atol=0.02)


def test_it_reads_two_hops_and_goes_with_what_it_was_fitted_on():
    model, nodes = jf.models.SAGE((4,), 3), toy.features(8)
    ends = np.c_[np.r_[0:7, 1:8], np.r_[1:8, 0:7]].T
    path = toy.graph_of(*ends, nodes)
    params = jf.with_zero_filler(model, toy.random_params(model), path)
    params = jf.with_correction(
        params, "blend", {"output": random_blend("multiclass", 3, nodes.shape[1])}
    )
    changed = path._replace(nodes=np.r_[-nodes[:1], nodes[1:]])
    moved = abs(predict(model, params, changed) - predict(model, params, path)).max(axis=1)
    assert list(moved > 0) == [True] * 3 + [False] * 5
    with pytest.raises(jf.InputError, match="leave out the corrections"):
        model.layers(params)
    assert "corrections" not in jf.without_correction(params, "filler")
    assert jf.corrections_of(jf.without_correction(params, "buffer"), "blend")
    assert not jf.corrections_of(jf.with_zero_filler(model, params, path), "blend")


@pytest.mark.parametrize("hidden", [(), (4,), (4, 4)])
def test_a_predictor_gives_what_the_whole_graph_does_at_any_depth(hidden):
    model, graph = jf.models.GCN(hidden, 3), toy.random_graph(nodes=60, edges=70)
    arrays = random_blend("multiclass", 3, graph.nodes.shape[1])
    arrays["weights"] = arrays["weights"][:, : 5 + bool(hidden)]  # as `harden` limits its hops
    params = jf.with_correction(toy.random_params(model), "blend", {"output": arrays})
    served = jf.Predictor(model, params, graph).predict([3, 40, 17])
    toy.assert_close(served, np.asarray(predict(model, params, graph))[[3, 40, 17]])


def test_it_has_finite_gradients_on_edgeless_nodes_and_exports_for_any_size():
    model, graph = jf.models.SAGE((4,), 3), toy.random_graph(nodes=60, edges=30)
    arrays = random_blend("multiclass", 3, graph.nodes.shape[1])
    params = jf.with_correction(toy.random_params(model), "blend", {"output": arrays})
    slopes = jax.grad(lambda params: model.apply(params, graph).var())(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    assert np.any(slopes["params"]["layer_0"]["kernel"])
    assert not np.any(slopes["corrections"]["output"]["blend"]["weights"])

    @jax.jit
    def serve(nodes, senders, receivers):
        counts = jnp.array([[nodes.shape[0]], [senders.shape[0]]])
        return model.apply(
            params, jraph.GraphsTuple(nodes, None, receivers, senders, None, *counts)
        )

    n, e = jax.export.symbolic_shape("n, e")
    ids, nodes = jax.ShapeDtypeStruct((e,), "int32"), jax.ShapeDtypeStruct((n, 6), "float32")
    exported = jax.export.export(serve)(nodes, ids, ids)
    ends = np.int32([graph.senders, graph.receivers])
    toy.assert_close(exported.call(graph.nodes, *ends), predict(model, params, graph))


@pytest.mark.parametrize("form", ["softmax", "sigmoid", "squares"])
@pytest.mark.parametrize("on", [jax.device_get, jax.device_put])
def test_the_convex_fit_equals_scikit_learns(form, on):
    rng, count = np.random.default_rng(0), 600
    sources, gates = np.float32(rng.normal(size=(count, 3, 1))), np.float32(rng.random((count, 2)))
    terms, counts = (
        (gates[:, :, None] * sources[:, None, :, 0]).reshape(count, 6),
        rng.random(count),
    )
    values = terms @ rng.normal(size=6) + rng.logistic(size=count)
    if form == "squares":
        wanted, reference = values[:, None], Ridge(1 / 4, fit_intercept=False)
    else:
        wanted, reference = (values > 0)[:, None], LogisticRegression(C=4, fit_intercept=False)
    reference.fit(terms, wanted[:, 0], sample_weight=counts)
    if form == "softmax":
        sources, wanted = np.concatenate([0 * sources, sources], axis=2), np.c_[~wanted, wanted]
    design = Design(0 * sources[:, 0], sources, gates, np.zeros(count, "f"))
    (found,) = minimise(on(design), on(Loss(form, np.float32(wanted))), [counts], spread=2)
    np.testing.assert_allclose(found.weights.ravel(), reference.coef_.ravel(), atol=0.02)


def test_the_convex_fit_finds_a_bias_and_ignores_unknown_and_uncounted_entries():
    rng, count = np.random.default_rng(0), 20_000
    sources, bias = np.float32(rng.normal(size=(count, 1, 2))), np.array([-1.0, 0.5])
    wanted = np.float32(rng.random((count, 2)) < expit(2 * sources[:, 0] + bias))
    wanted[::3, 0], sources[-1] = np.nan, np.nan
    ones, counts = np.ones((count, 1), "f"), np.arange(count) < count - 1
    design = Design(np.zeros((count, 2), "f"), sources, ones, ones[:, 0])
    (found,) = minimise(design, Loss("sigmoid", wanted), [counts], spread=7)
    np.testing.assert_allclose(np.r_[found.weights[0], found.bias], [2, *bias], atol=0.08)


def rehearsed(task, targets, levels=(0.0, 1.0)):
    head, nodes = head_named(task), np.arange(len(targets))
    rows, levels = np.tile(nodes, len(levels)), np.repeat(levels, len(nodes))
    entries = Entries(rows, np.full(len(rows), "removal"), levels, 0 * rows, 0 * rows)
    return Reference(head, nodes, nodes, targets, head, targets, True, targets), entries


def test_the_bounds_see_what_a_ranking_metric_does_not():
    labels = np.int32(np.arange(2000) < 100)
    margin = np.where(labels, np.linspace(0.01, 6, 2000)[np.arange(2000) * 20 % 2000], -1.0)
    base = np.float32(np.tile(margin, 2)[:, None])
    bounds = Bounds(*rehearsed("binary", labels), base, 0.5)
    assert bounds.breach(base) is None
    assert bounds.breach(base / 2) == ("the log loss", None)
    assert bounds.breach(base - 1) == ("the recall of class 1", 1)
    assert bounds.breach(base - 0.1) is None  # two positives of 100
    assert bounds.breach(np.r_[base[:2000], -base[2000:]]) == ("the score", None)


def test_a_regression_must_follow_the_base_model_outside_the_training_range():
    x = np.random.default_rng(0).normal(size=(100, 1))
    bounds = Bounds(*rehearsed("regression", x, (0.0, OUT_OF_RANGE)), np.r_[x, 10 * x], 0.5)
    assert bounds.breach(np.r_[x + 0.01, 10.1 * x]) is None
    assert "outside the training range" in bounds.breach(np.r_[x, np.clip(10 * x, -3, 3)]).bound


def test_the_range_is_that_of_two_binomial_samples():
    hits = np.tile(np.arange(200) < 100, 2)
    logits = np.float32(np.c_[hits, ~hits])
    comparison = Comparison(*rehearsed("multiclass", np.zeros(200, int)), logits, logits)
    estimate = comparison.by_shift()["removal"][1.0]
    assert estimate.margin == pytest.approx(1.96 * (2 * 0.25 / 200) ** 0.5, rel=0.35)
    assert estimate.gain_margin == 0


def test_the_measures_of_calibration_equal_scikit_learns():
    rng = np.random.default_rng(0)
    logits = np.float32(2 * rng.normal(size=(20_000, 4)))
    labels = (logits / 2 + rng.gumbel(size=logits.shape)).argmax(axis=1)
    everyone, shares = np.ones((1, len(labels)), bool), softmax(logits, axis=1)
    (found,) = reliabilities(head_named("multiclass"), logits, labels, everyone)
    confidence = shares.max(axis=1)
    right, claimed = calibration_curve(shares.argmax(axis=1) == labels, confidence, n_bins=15)
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    assert found.log_loss == pytest.approx(log_loss(labels, shares), rel=1e-5)
    expected = np.average(abs(right - claimed), weights=sizes[sizes > 0])
    assert found.calibration_error == pytest.approx(expected, rel=1e-3)
