import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import corrections_of, predict
from jax_filler.linalg.ridge import ridge_for
from jax_filler.models import SAGE, SGC
from tests import dense_reference, toy
from tests.methods.test_filler import GRAPH, NO_EDGES, A, X, aggregate, kernels

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", toy.FIVE)
def test_equals_a_float64_version(name):
    model = toy.FIVE[name]
    params = toy.random_params(model)
    expected, intact, isolated = [], X, X
    for layer, ridge in enumerate([0.3, 0.0]):
        goal = aggregate(model, params, layer, intact, A)
        alone = aggregate(model, params, layer, isolated, NO_EDGES)
        gram = isolated.T @ isolated
        damped = gram + ridge * np.linalg.eigvalsh(gram).mean() * np.eye(len(gram))
        expected.append(np.linalg.pinv(damped, rcond=1e-10) @ isolated.T @ (goal - alone))
        intact, isolated = goal, alone + isolated @ expected[-1]
        if not isinstance(model, SGC):
            intact, isolated = np.maximum(intact, 0), np.maximum(isolated, 0)

    hardened, report = jf.fit_filler(model, params, GRAPH, local=True, ridge=0.3)
    toy.assert_close(kernels(hardened), expected, 1e-3)
    assert all(layer.remaining_gap < 1 for layer in report.layers.values())
    sparser = jf.drop_edges(GRAPH, 0.5, key=KEY)
    logits = dense_reference.forward(model, hardened, toy.adjacency(sparser), X)
    toy.assert_close(predict(model, hardened, sparser), logits)


def test_the_ridge_is_strong_for_noise_and_absent_for_an_exact_map():
    rng = np.random.default_rng(0)
    h, noise = rng.normal(size=(2, 300, 60)).astype(np.float32)
    choose, rows = jax.jit(ridge_for), jf.prepare(toy.ring(300))
    assert choose(h, rows, noise) >= 3
    assert choose(h, rows, h @ noise[:60]) == 0


@pytest.fixture(scope="module")
def trained():
    """SAGE on the demo graph, without a fifth of its nodes."""
    data = jf.datasets.load("demo")
    stage = jf.stage("new-nodes", data.graph, data.split.test, key=KEY)
    model = SAGE((16,), data.num_classes)
    params, _ = jf.train(
        model, stage.training_graph, data.labels, data.split, key=KEY, max_epochs=60
    )
    return data, stage, model, params


def test_it_helps_cut_off_nodes_where_the_papers_version_cannot(trained):
    data, stage, model, params = trained
    paper, _ = jf.fit_filler(model, params, stage.training_graph)
    local, report = jf.fit_filler(
        model, params, stage.training_graph, local=True, expect="new-nodes"
    )
    predictors = {
        "paper": lambda graph: predict(model, paper, graph),
        "local": lambda graph: predict(model, local, graph),
    }
    table = jf.evaluate(
        predictors, data.graph, data.labels, data.split, key=KEY, scenario=stage, prepared=True
    )
    assert report.layers["layer_0"].ridge > 0
    assert table.loc[1.0, "local"] > table.loc[1.0, "paper"] + 0.04


@pytest.mark.parametrize("expect", ["removal", "new-nodes"])
def test_tuning_scales_the_fit_by_the_best_allowed_strength(trained, expect):
    data, stage, model, params = trained
    graph, options = stage.training_graph, {"expect": expect, "ridge": 0.3}
    unread = np.where(data.split.validation, data.labels, -1)
    tuned, report = jf.tune_filler(model, params, graph, unread, data.split, key=KEY, **options)
    table = report.accuracy
    allowed = [row[1:].mean() for row in table.values() if row[0] >= table[0][0] - 0.00501]
    assert report.strength > 0
    assert table[report.strength][0] >= table[0][0] - 0.00501
    assert table[report.strength][1:].mean() == max(allowed)
    full, _ = jf.fit_filler(model, params, graph, local=True, **options)
    toy.assert_close(kernels(tuned), [report.strength * kernel for kernel in kernels(full)])


def test_tuning_changes_nothing_where_every_strength_costs_too_much(trained):
    data, stage, model, params = trained
    graph = stage.training_graph
    agreeing = np.asarray(predict(model, params, graph)).argmax(axis=1)  # the base is perfect
    tuned, report = jf.tune_filler(
        model, params, graph, agreeing, data.split, key=KEY, strengths=[5.0], max_loss_points=0
    )
    assert report.strength == 0
    assert not corrections_of(tuned, "filler")
    toy.assert_same(tuned, params)
