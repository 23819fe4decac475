import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.methods.harden import repeat
from jax_filler.methods.registry import METHODS
from jax_filler.models import MLP, SAGE
from tests import toy

KEY, COUNT = jax.random.key(0), 400
NODES = np.arange(COUNT)
LABELS, SPLIT = NODES % 3, jf.Split(NODES < 90, (NODES >= 90) & (NODES < 240), NODES >= 240)
MODEL = SAGE((8,), 3, dropout=0.0)


@functools.cache
def problem():
    """A model that leans on its neighbours: without them it gives class 0 to nearly all."""
    rng = np.random.default_rng(0)
    high, low = np.nonzero(
        np.tril(rng.random((COUNT, COUNT)) < 0.04 * (LABELS[:, None] == LABELS), -1)
    )
    nodes = np.float32(0.3 * rng.normal(size=(COUNT, 6)) + np.eye(3, 6)[LABELS])
    layers = jax.tree.map(np.zeros_like, toy.random_params(MODEL))["params"]
    layers["layer_0"]["kernel"] += np.eye(6, 8)
    layers["layer_1"]["self_kernel"] += 6 * np.eye(8, 3)
    layers["layer_1"]["kernel"] += 0.1 * np.eye(8, 3)
    layers["layer_1"]["bias"][0] = 0.5
    return {"params": layers}, jf.prepare(toy.graph_of(np.r_[high, low], np.r_[low, high], nodes))


@functools.cache
def hardened():
    return jf.harden(MODEL, *problem(), LABELS, SPLIT)


def test_it_repairs_and_its_estimate_holds_on_other_nodes():
    (params, report), (_, graph) = hardened(), problem()
    assert report.chosen
    assert report.by_level[1.0].before < 0.4
    for level, estimate in report.by_level.items():
        shifted = jf.drop_edges(graph, level, key=KEY, touching=NODES >= 320)
        right = predict(MODEL, params, shifted).argmax(1) == LABELS
        assert estimate.size == 150
        assert abs(right[320:].mean() - estimate.after) <= max(estimate.margin, 0.04)
    assert report.by_level[1.0].after > 0.9
    assert "0" in report.by_degree
    assert "Chose" in repr(report)
    assert max(map(len, str(report).splitlines())) <= 80


def test_trial_fits_never_see_the_nodes_that_they_are_scored_on_nor_test_labels(monkeypatch):
    seen, repair = [], METHODS["backfill"]

    def spy(job, **settled):
        seen.append(np.asarray(job.graph.node_mask))
        return repair.fit(job, **settled)

    monkeypatch.setitem(METHODS, "backfill", dataclasses.replace(repair, fit=spy))
    params, _ = jf.harden(MODEL, *problem(), np.where(SPLIT.validation, LABELS, -1), SPLIT)
    hidden = [~mask for mask in seen if not mask.all()]
    assert (np.sum(hidden, axis=0) == SPLIT.validation).all()
    assert np.sum(hidden, axis=1).max() <= COUNT / 5
    toy.assert_same(params, hardened()[0])


def test_it_says_when_nothing_helps_and_changes_no_class():
    params, graph = problem()
    labels = np.asarray(predict(MODEL, params, graph.without_edges())).argmax(axis=1)
    labels = np.where(NODES % 2, labels, 1 + NODES % 4 // 2)
    same, report = jf.harden(MODEL, params, graph, labels, SPLIT, max_loss_points=0)
    toy.assert_same(same["params"], params["params"])
    assert jf.describe_corrections(same) == "output: calibration"
    toy.assert_same(*(predict(MODEL, p, graph).argmax(axis=1) for p in (same, params)))
    assert str(report).startswith("Nothing helps")


def test_what_it_chose_can_be_fitted_again_without_labels():
    (params, report), (base, graph) = hardened(), problem()
    toy.assert_close(repeat(report, jf.Job(MODEL, base, graph, report.task, KEY)), params)


def test_the_reports_log_loss_is_that_of_the_params_that_it_returns():
    base, graph = problem()
    params, report = jf.harden(MODEL, base, graph, LABELS, SPLIT, expect="removal")
    for weights, found in zip((base, params), report.reliability[1.0], strict=True):
        logits = np.float64(predict(MODEL, weights, graph.without_edges()))[SPLIT.validation]
        expected = log_loss(LABELS[SPLIT.validation], softmax(logits, axis=1))
        assert found.log_loss == pytest.approx(expected, rel=1e-3)


def test_without_labels_it_says_so():
    _, report = jf.harden(MODEL, *problem(), task="multiclass")
    assert report.chosen
    assert report.by_level[0.0].before > 0.9
    assert "No labels were given" in str(report)


def test_the_result_is_local_and_so_is_a_pinned_filler():
    params, graph = problem()
    plain, clique = graph.to_graphs_tuple(), np.argwhere(~np.eye(60, dtype=bool)).T + COUNT
    ends = np.c_[[plain.senders, plain.receivers], clique]
    grown = jf.prepare(toy.graph_of(*ends, np.r_[plain.nodes, np.ones((60, 6), "f")]))

    def change(params):
        return abs(predict(MODEL, params, grown)[:COUNT] - predict(MODEL, params, graph)).max()

    papers, _ = jf.fit_filler(MODEL, params, graph, iterations=1)
    pinned = jf.pin_mean_degree(papers, graph)
    toy.assert_close(predict(MODEL, pinned, graph), predict(MODEL, papers, graph))
    local, report = jf.harden(MODEL, params, graph, LABELS, SPLIT, methods=["filler-local"])
    assert report.chosen
    assert max(change(local), change(pinned)) < 1e-5 < 0.01 < change(papers)
    with pytest.raises(jf.InputError, match="pinned"):
        jf.filler_step(MODEL, pinned, graph)


def test_seeds_that_choose_differently_stack():
    (params, graph), keys = problem(), jax.random.split(KEY)
    dead = jax.tree.map(np.zeros_like, params)
    both, reports = jf.harden(MODEL, toy.stacked([params, dead]), graph, LABELS, SPLIT, key=keys)
    assert [bool(report.chosen) for report in reports] == [True, False]
    assert not predict(MODEL, toy.seed_of(both, 1), graph).any()


def test_the_buffer_on_request_and_a_model_without_sites():
    options = {"methods": ["buffer"], "buffer_options": {"max_epochs": 30, "learning_rate": 0.1}}
    params, report = jf.harden(MODEL, *problem(), LABELS, SPLIT, **options)
    assert report.chosen == {"buffer": 1.0}
    assert jf.corrections_of(params, "buffer")
    mlp = MLP((8,), 3)
    _, report = jf.harden(mlp, toy.random_params(mlp), problem()[1], LABELS, SPLIT)
    assert "filler-local could not be tried" in report.notes[0]


@pytest.mark.parametrize("task", ["binary", "multilabel", "regression", "link"])
def test_every_task_with_labels_and_without(task, tmp_path):
    graph, metric = problem()[1], "rmse" if task == "regression" else None
    labels, split, width = {
        "binary": (LABELS == 0, SPLIT, 1),
        "multilabel": (np.c_[LABELS != 0, LABELS != 1], SPLIT, 2),
        "regression": (1e4 * LABELS + 0.5, SPLIT, 1),
        "link": (*jf.datasets.link_split(graph, 0, validation=0.15), 4),
    }[task]
    model, options = SAGE((8,), width, dropout=0.0), {"max_epochs": 15, "learning_rate": 0.05}
    base, _ = jf.train(model, graph, labels, split, key=KEY, task=task, **options)
    params, report = jf.harden(
        model, base, graph, labels, split, metric=metric, methods=["backfill"]
    )
    edgeless = report.by_level[1.0]
    assert report.task == task
    assert report.metric.sign * (edgeless.after - edgeless.before) >= 0
    jf.save(tmp_path / "model", params, model=model)
    loaded = jf.load(tmp_path / "model").params
    toy.assert_same(predict(model, loaded, graph), predict(model, params, graph))
    _, report = jf.harden(model, loaded, graph, methods=["backfill"], expect="removal")
    assert (report.task, report.by_level[0.0].before) == (task, 1.0)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("needs 30 labelled validation nodes", {"split": SPLIT._replace(validation=NODES < 29)}),
        ("pass a split", {"split": None}),
        ("needs labels", {"labels": None, "methods": ["buffer"]}),
        ("needs labels", {"labels": None, "metric": "accuracy"}),
        ("Did you mean 'backfill'", {"methods": ["backfil"]}),
        ("must list", {"methods": "backfill"}),
        ("Unknown expectation", {"expect": ["noise", "drift"]}),
    ],
)
def test_refusals(message, options):
    with pytest.raises(jf.InputError, match=message):
        jf.harden(MODEL, *problem(), **{"labels": LABELS, "split": SPLIT} | options)
