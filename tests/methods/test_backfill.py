import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics.pairwise import cosine_similarity

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.core.kinds import feature_map as features
from jax_filler.heads import head_named, with_task
from jax_filler.methods.backfill import fit
from jax_filler.models import GCN
from tests import toy

MODEL = toy.FIVE["gcn"]
PARAMS = with_task(toy.random_params(MODEL), "multiclass")


def graph_with(density, count=80):
    rng, graph = np.random.default_rng(0), toy.random_graph(nodes=count, edges=2 * count)
    nodes = rng.normal(1, size=(count, 6)) * (rng.random((count, 6)) < density)
    return graph._replace(nodes=np.float32(nodes))


def arrays_of(params):
    return jax.device_get(jf.corrections_of(params, "backfill")["output"])


def reference_phi(x, seen, arrays):
    if "mean" not in arrays:
        rarity = np.sqrt(1 + np.log(seen.sum() / np.count_nonzero(x[seen], axis=0)))
        x = np.sign(x) * np.sqrt(abs(x)) * rarity
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)
    z = (x - x[seen].mean(0)) / x[seen].std(0)
    sharpness = -arrays["shift"]
    cosines = cosine_similarity(
        np.c_[z, np.full(len(z), (4 + 6 / 4) ** 0.5)], arrays["landmarks"].T
    )
    return np.c_[z / 20, np.exp(sharpness * (cosines - 1))]


@pytest.mark.parametrize("density", [0.15, 1.0])
def test_equals_scikit_learn_on_nodes_that_it_has_not_seen(density, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_ROWS", 32)
    given, seen = graph_with(density, 83), np.arange(83) % 7 > 0
    graph = jf.prepare(given)
    params, report = jf.fit_backfill(
        MODEL, toy.random_params(MODEL), graph.without_nodes(~seen), task="regression"
    )
    phi = reference_phi(np.float64(given.nodes), seen, arrays_of(params))
    targets = np.float64(predict(MODEL, PARAMS, graph.without_nodes(~seen)))

    def fitted(rows):
        alpha = report.ridge * phi[rows].var(0).mean() * rows.sum()
        read = phi if density < 1 else np.c_[20 * phi[:, :6], phi[:, 6:]]  # values keep their trend
        return Ridge(alpha).fit(read[rows], targets[rows]).predict(read)

    share = 3 / (3 + toy.adjacency(given).sum(1, keepdims=True))
    low, high = given.nodes[seen].min(0), given.nodes[seen].max(0)
    excess = 4 * (given.nodes - given.nodes.clip(low, high)) / (high - low)
    share = share / (1 + (excess**2).sum(1, keepdims=True))
    expected = (1 - share) * predict(MODEL, PARAMS, graph) + share * fitted(seen)
    toy.assert_close(predict(MODEL, params, graph), expected, 1e-3)
    if density < 1:
        held = seen & (np.arange(83) % 10 == 0)
        left = (fitted(seen & ~held) - targets)[held].var(0).sum() / targets[held].var(0).sum()
    else:
        ridges = np.array([10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001])
        alphas = ridges * phi[seen].var(0).mean() * seen.sum()
        searched = RidgeCV(alphas).fit(phi[seen], targets[seen])
        assert report.ridge == ridges[alphas == searched.alpha_]
        left = -searched.best_score_ / targets[seen].var(0).mean()
    assert report.explained == pytest.approx(1 - left, abs=1e-3)
    other = jf.prepare(given, sparse_features=density == 1)
    toy.assert_close(predict(MODEL, params, other), expected, 1e-3)


@pytest.mark.parametrize(
    ("task", "width"), [("multiclass", 3), ("binary", 2), ("binary", 1), ("multilabel", 3)]
)
def test_logits_stay_logits(task, width):
    rng, head = np.random.default_rng(0), head_named(task)
    outputs, others = np.float32(rng.normal(size=(2, 9, width)))
    share, predictions = np.linspace(0, 1, 9, dtype=np.float32)[:, None], head.link(others / 2)
    blended = np.asarray(head.blend(outputs, predictions, share))
    expected = (1 - share) * head.link(outputs) + share * predictions
    toy.assert_close(head.link(blended), expected, 2e-3)
    toy.assert_same(blended[0], outputs[0])
    assert np.isfinite(head.blend(100 * outputs, 1e3 * (predictions - 0.5), share)).all()


def test_a_student_beyond_zero_and_one_keeps_its_order_and_the_logits_their_level():
    shares = np.float32([[1.5, -0.1, -0.4], [-0.2, 1.3, -0.1]])
    outputs = np.float32(scipy.special.log_softmax(np.ones((2, 3)), axis=1))
    blended = head_named("multiclass").blend(outputs, shares, np.ones((2, 1), np.float32))
    assert (np.argsort(blended) == np.argsort(shares)).all()
    toy.assert_close(np.exp(blended).sum(1), np.ones(2))


def test_seeds_share_a_factor_and_a_second_fit_replaces_the_first():
    graph, others = jf.prepare(graph_with(1.0)), PARAMS | toy.random_params(MODEL, 1)
    keys, factor = jax.random.split(jax.random.key(0)), jf.factorise_backfill(graph)
    both, reports = jf.fit_backfill(MODEL, toy.stacked([PARAMS, others]), graph, key=keys)
    alone, report = jf.fit_backfill(MODEL, others, graph, factor=factor)
    toy.assert_close(toy.seed_of(both, 1), alone)
    assert reports[1] == report
    toy.assert_close(jf.fit_backfill(MODEL, alone, graph)[0], alone)
    assert jf.describe_corrections(alone) == "output: backfill with strength 3"


def test_the_features_units_do_not_matter():
    given, units = graph_with(1.0), np.float32([1e12, 1, 1e-9, 1, 1, 1])
    scaled = jax.tree.map(np.array, PARAMS)
    scaled["params"]["layer_0"]["kernel"] /= units[:, None]
    pairs = (PARAMS, given), (scaled, given._replace(nodes=given.nodes * units))
    toy.assert_close(*(predict(MODEL, jf.fit_backfill(MODEL, p, g)[0], g) for p, g in pairs), 2e-3)


def test_a_sample_of_many_nodes_teaches_nearly_as_well_as_all(monkeypatch):
    graph = jf.prepare(graph_with(1.0, 600)).without_edges()
    whole = predict(MODEL, jf.fit_backfill(MODEL, PARAMS, graph)[0], graph)
    monkeypatch.setattr(fit, "MOST_ROWS", 400)
    sampled = predict(MODEL, jf.fit_backfill(MODEL, PARAMS, graph)[0], graph)
    assert 0 < abs(jax.nn.softmax(sampled) - jax.nn.softmax(whole)).mean() < 0.02


@pytest.mark.parametrize("width", [1, 300])
def test_one_column_or_many_and_constant_ones(width):
    x = np.float32(np.random.default_rng(0).normal(size=(900, 1)) * np.ones(width))
    graph = toy.random_graph(nodes=900, edges=900)
    model, params = jf.adapters.from_outputs(np.sin(2 * x[:, 0]), task="regression")
    assert jf.fit_backfill(model, params, graph._replace(nodes=x))[1].explained > 0.9
    params, report = jf.fit_backfill(model, params, graph._replace(nodes=1 + 0 * x))
    assert report.explained == pytest.approx(0, abs=0.01)
    assert abs(arrays_of(params)["kernel"]).max() < 1e-3


def test_the_length_of_a_text_in_dense_counts_does_not_matter():
    rng, graph = np.random.default_rng(0), toy.random_graph(nodes=200, edges=0)
    words = np.float32(rng.poisson(0.4, (200, 300)))
    model, params = jf.adapters.from_outputs(words[:150, :20].mean(1), task="regression")
    params, _ = jf.fit_backfill(model, params, graph._replace(nodes=words))
    short, long = (model.apply(params, graph._replace(nodes=k * words))[150:] for k in (1, 5))
    assert np.corrcoef(short[:, 0], words[150:, :20].mean(1))[0, 1] > 0.3
    toy.assert_close(short, long)


def test_refusals():
    graph, single = graph_with(1.0), GCN((8,), 1)
    for message, model, given, options in [
        ("Pass task= as one of: binary, multilabel, regression", single, graph, {"task": None}),
        ("Pass task= as one of: multiclass, multilabel", MODEL, graph, {"task": None}),
        ("one output or two", MODEL, graph, {"task": "binary"}),
        ("20 nodes or more", MODEL, toy.path(), {}),
        ("strength must be", MODEL, graph, {"strength": -1}),
        ("ridge must be above 0", MODEL, graph, {"ridge": 0}),
        ("these very features", MODEL, graph, {"factor": jf.factorise_backfill(graph_with(0.9))}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            jf.fit_backfill(
                model, toy.random_params(model), given, **{"task": "multiclass"} | options
            )
    with pytest.raises(jf.FitError, match="not finite"):
        jf.fit_backfill(MODEL, jax.tree.map(lambda leaf: leaf * np.nan, PARAMS), graph)
    wider = dataclasses.replace(MODEL, num_classes=4)
    corrections = jf.fit_backfill(MODEL, PARAMS, graph)[0]["corrections"]
    with pytest.raises(jf.InputError, match="another model"):
        wider.apply({**toy.random_params(wider), "corrections": corrections}, graph)
