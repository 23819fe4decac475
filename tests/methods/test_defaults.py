"""What default settings give on uneven classes, far features, many classes and under optimizers."""

import tracemalloc

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, recall_score, roc_auc_score

import jax_filler as jf
from jax_filler.core import as_arrays, predict
from jax_filler.models import GCN, SAGE
from tests import toy

KEY = jax.random.key(0)


def random_graph(rng, features):
    ends = rng.integers(len(features), size=(2, 2 * len(features)))
    return jf.prepare(toy.graph_of(*np.c_[ends, ends[::-1]], np.float32(features)))


def random_split(rng, count):
    draws = rng.random(count)
    return jf.Split(draws < 0.4, (draws >= 0.4) & (draws < 0.7), draws >= 0.7)


@pytest.mark.parametrize("classes", [2, 3])
def test_rare_classes_are_learnt_and_the_task_is_remembered(classes):
    rng = np.random.default_rng(0)
    labels = rng.choice(classes, 6000, p=[1 - 0.02 * (classes - 1), *[0.02] * (classes - 1)])
    signal = np.repeat(np.eye(3)[labels, 1:], 4, axis=1)
    graph, split = random_graph(rng, rng.normal(size=(6000, 8)) + signal), random_split(rng, 6000)
    model = SAGE((16,), classes)
    params, history = jf.train(model, graph, labels, split, key=KEY, max_epochs=150)
    shares = softmax(np.float64(predict(model, params, graph)), axis=1)[split.test]
    assert roc_auc_score(labels[split.test] == 1, shares[:, 1]) > 0.8
    _, report = jf.harden(model, params, graph, labels, split, methods=[])
    assert (history.task, report.task) == ("binary" if classes == 2 else "multiclass",) * 2
    assert report.metric.name == "roc-auc"


def test_a_repair_keeps_a_rare_classs_recall_and_the_log_loss():
    rng, count = np.random.default_rng(0), 8000
    labels = np.int32(rng.random(count) < 0.03)
    senders = np.repeat(np.arange(count), 2)
    receivers, is_alike = rng.integers(count, size=2 * count), rng.random(2 * count) < 0.5
    for label in (0, 1):
        edges = is_alike & (labels[senders] == label)
        receivers[edges] = rng.choice(np.flatnonzero(labels == label), edges.sum())
    features = np.float32(rng.normal(size=(count, 16)) + 1.2 * np.outer(labels, np.arange(16) < 4))
    graph = jf.prepare(toy.graph_of(np.r_[senders, receivers], np.r_[receivers, senders], features))
    model, split = GCN((32,), 2), random_split(rng, count)
    base, _ = jf.train(model, graph, labels, split, key=KEY, max_epochs=200)
    hardened, _ = jf.harden(model, base, graph, labels, split)
    truth = labels[split.test]
    before, after = (
        softmax(np.float64(predict(model, params, graph)), axis=1)[split.test, 1]
        for params in (base, hardened)
    )
    assert recall_score(truth, after > 0.5) > recall_score(truth, before > 0.5) - 0.06 > 0.3
    assert log_loss(truth, after) < 1.02 * log_loss(truth, before)


def test_a_repaired_regression_is_no_worse_far_outside_the_training_range():
    rng = np.random.default_rng(0)
    features, noise = rng.normal(size=(2000, 6)), rng.normal(size=2000) / 2
    split, model = random_split(rng, 2000), SAGE((32,), 1)

    def shifted(deviations):
        moved = features + deviations * np.outer(split.test, np.eye(6)[0])
        return random_graph(np.random.default_rng(1), moved), moved[:, :2] @ [3, 2] + noise

    base, _ = jf.train(model, *shifted(0), split, key=KEY, max_epochs=200)
    hardened, _ = jf.harden(model, base, *shifted(0), split)
    backfilled, _ = jf.fit_backfill(model, base, shifted(0)[0])
    for graph, targets in map(shifted, (3, 10, 100)):
        errors = [
            np.linalg.norm((predict(model, params, graph)[:, 0] - targets)[split.test])
            for params in (base, hardened, backfilled)
        ]
        assert max(errors) < 1.2 * errors[0]


def test_memory_stays_within_a_dozen_tables_of_outputs():
    rng, count, classes = np.random.default_rng(0), 5000, 200
    labels, part = np.arange(count) % classes, np.arange(count) // 1000
    graph, model = random_graph(rng, rng.normal(size=(classes, 6))[labels]), SAGE((8,), classes)
    given = model, toy.random_params(model), graph, labels, jf.Split(part < 3, part == 3, part == 4)
    jf.harden(*given)  # tracing and imports are not what is measured
    tracemalloc.start()
    try:
        jf.harden(*given)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * (4 * count * classes)


def test_fine_tuning_with_weight_decay_leaves_every_setting_alone():
    (graph, labels, split), model = toy.problem(), SAGE((8,), 1)
    params, _ = jf.train(model, graph, 1e3 * labels + 0.5, split, key=KEY, max_epochs=2)
    params = jf.pin_mean_degree(jf.fit_filler(model, params, graph, local=True)[0], graph)
    params, _ = jf.fit_backfill(model, params, graph)
    optimizer = optax.adamw(0.1, weight_decay=1.0)

    @jax.jit
    def step(params):
        slopes = jax.grad(lambda params: model.apply(params, graph).var())(params)
        updates, _ = optimizer.update(slopes, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    def scalars(params):
        leaves = jax.tree.leaves(as_arrays(params["corrections"]))
        return [leaf for leaf in leaves if not np.ndim(leaf)], as_arrays(params["units"])

    tuned = step(params)
    assert len(scalars(params)[0]) == 8
    toy.assert_close(scalars(tuned), scalars(params), 3e-7)  # float32's rounding
    kernels = [jf.corrections_of(p, "filler")["layer_0"]["kernel"] for p in (params, tuned)]
    assert not np.allclose(*kernels)


@pytest.mark.parametrize(
    ("call", "pure"),
    [
        (lambda m, p, g, y, s: jf.train(m, g, y, s, key=KEY), "model.apply"),
        (lambda m, p, g, y, s: jf.fit_buffer(m, p, g, y, s, key=KEY), "buffer_loss"),
        (lambda m, p, g, y, s: jf.fit_filler(m, p, g), "filler_step"),
        (lambda m, p, g, y, s: jf.tune_filler(m, p, g, y, s, key=KEY), "filler_step"),
        (lambda m, p, g, y, s: jf.fit_backfill(m, p, g), "model.apply"),
        (lambda m, p, g, y, s: jf.harden(m, p, g, y, s), "model.apply"),
    ],
)
def test_under_a_transformation_one_error_names_the_pure_function(call, pure):
    model, (graph, labels, split) = toy.FIVE["gcn"], toy.problem()
    params = toy.random_params(model)
    with pytest.raises(jf.InputError, match=f"the pure `{pure}`"):
        jax.jit(lambda: call(model, params, graph, labels, split))()
    with pytest.raises(jf.InputError, match=f"the pure `{pure}`"):
        jax.vmap(lambda g: call(model, params, g, labels, split))(toy.stacked([graph]))
