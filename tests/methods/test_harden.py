import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.graph.periods import with_times
from jax_filler.methods.harden import repeat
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
    assert repr(report).startswith("Blended the model with two students")
    assert max(map(len, str(report).splitlines())) <= 80


def test_no_test_label_reaches_the_params_and_no_validation_label_a_student():
    rng, (params, _) = np.random.default_rng(0), hardened()

    def with_others(mask):
        return jf.harden(
            MODEL, *problem(), np.where(mask, rng.integers(3, size=COUNT), LABELS), SPLIT
        )

    def student(params):
        return jf.corrections_of(params, "blend")["output"]["kernel"]

    toy.assert_same(with_others(SPLIT.test)[0], params)
    toy.assert_same(student(with_others(SPLIT.validation & (NODES % 10 == 0))[0]), student(params))
    assert abs(student(with_others(SPLIT.train)[0]) - student(params)).max() > 0.01


@pytest.mark.usefixtures("private_methods")
def test_a_registered_method_is_a_source_and_never_sees_the_nodes_that_it_is_scored_on():
    seen = []

    def fit(job):
        seen.append(np.asarray(job.graph.node_mask))
        return jf.Fitted(jf.fit_filler(job.model, job.params, job.graph, local=True)[0])

    jf.register_method(jf.Method("mine", fit, "filler", strengths=(0.4, 0.8), is_default=False))
    params, report = jf.harden(MODEL, *problem(), LABELS, SPLIT, methods=["mine"])
    hidden = [~mask for mask in seen if not mask.all()]
    assert (np.sum(hidden, axis=0) == SPLIT.validation).all()
    assert np.sum(hidden, axis=1).max() <= COUNT / 5
    assert report.chosen == {"mine": 0.8}
    assert jf.corrections_of(params, "filler")
    assert report.by_level[1.0].after > 0.8


def test_the_report_does_not_flatter_weights_that_were_fitted_to_noise():
    """Twenty weights and a bias, fitted on the very 30 nodes that they score, would reach 60%."""
    split, scores = SPLIT._replace(validation=(NODES >= 90) & (NODES < 120)), []
    for seed in range(8):
        labels = np.random.default_rng(seed).permutation(LABELS)
        _, report = jf.harden(MODEL, *problem(), labels, split, max_loss_points=1e6)
        scores += [estimate.after for estimate in report.by_level.values()]
    assert np.mean(scores) < 0.44


def test_it_says_when_nothing_helps_and_when_the_model_is_no_better_than_a_constant():
    params, graph = problem()
    labels = np.where(NODES % 20, 0, 1)
    biased = jax.tree.map(np.zeros_like, params)
    biased["params"]["layer_1"]["bias"][0] = 2
    same, report = jf.harden(MODEL, biased, graph, labels, SPLIT, metric="accuracy")
    toy.assert_same(same["params"], biased["params"])
    assert jf.describe_corrections(same) == "output: blend that calibrates the model"
    assert not predict(MODEL, same, graph).argmax(axis=1).any()
    assert str(report).startswith("Nothing helps")
    assert "no better than a constant" in report.notes[0]


def test_a_calibration_alone_changes_no_class_and_keeps_earlier_students():
    base, graph = problem()
    params, report = jf.harden(MODEL, base, graph, LABELS, SPLIT, methods=[], expect="removal")
    toy.assert_same(*(predict(MODEL, p, graph).argmax(axis=1) for p in (params, base)))
    before, after = report.reliability[0.0]
    assert after.log_loss < 0.9 * before.log_loss
    again, _ = jf.harden(MODEL, hardened()[0], graph, LABELS, SPLIT, methods=[])
    toy.assert_same(again, hardened()[0])


def test_a_calibration_does_not_turn_round_a_model_that_is_wrong_without_edges():
    base, graph = problem()
    misled = jax.tree.map(np.copy, base)
    misled["params"]["layer_0"]["self_kernel"] += np.eye(6, 8, 3)
    misled["params"]["layer_1"]["self_kernel"] -= 2 * np.eye(8, 3, -3)
    params, _ = jf.harden(MODEL, misled, graph, LABELS, SPLIT, methods=[], expect="removal")
    before, after = (np.asarray(predict(MODEL, p, graph.without_edges())) for p in (misled, params))
    assert (before.argmax(axis=1) == LABELS).mean() < 0.1
    toy.assert_same(after.argmax(axis=1), before.argmax(axis=1))
    assert np.ptp(after, axis=1).mean() < 0.1 * np.ptp(before, axis=1).mean()


def test_a_bound_holds_the_blend_back_and_the_report_says_which_and_at_what_price():
    """The model has been tilted towards class 2, at the others' cost."""
    params, graph = problem()
    tilted = jax.tree.map(np.copy, params)
    tilted["params"]["layer_1"]["bias"][2] = 4.0
    labels = np.where((LABELS == 1) & (NODES % 4 == 0), 2, LABELS)

    def recall(params):
        classes = np.asarray(predict(MODEL, params, graph)).argmax(axis=1)
        return (classes == 2)[SPLIT.validation & (labels == 2)].mean()

    tilted["params"]["layer_1"]["self_kernel"][1, 2] = 6
    options = {"expect": "removal"}
    kept, report = jf.harden(MODEL, tilted, graph, labels, SPLIT, **options)
    free, lifted = jf.harden(MODEL, tilted, graph, labels, SPLIT, max_loss_points=50, **options)
    assert report.held_back[:2] == ("the recall of class 2", 2)
    assert "max_loss_points" in str(report)
    assert lifted.held_back is None
    assert recall(free) < recall(kept)
    gain = lifted.candidates["the blend"] - report.candidates["the blend"]
    assert report.held_back.gain == pytest.approx(100 * gain.mean())
    assert report.by_level[1.0].after > report.by_level[1.0].before


def test_what_it_fitted_can_be_fitted_again_without_validation_nodes():
    (params, report), (base, graph) = hardened(), problem()
    split = SPLIT._replace(validation=NODES < 0)
    job = jf.Job(MODEL, base, graph, report.task, KEY, labels=LABELS, split=split)
    toy.assert_close(repeat(report, job), params)


def test_a_class_bias_shrinks_by_what_a_model_learns_from_the_new_labels():
    (params, report), (base, graph) = hardened(), problem()
    bias = np.asarray(jf.corrections_of(params, "blend")["output"]["class_bias"])
    split = SPLIT._replace(train=SPLIT.train | (bias.argmax() == LABELS), validation=NODES < 0)
    again = repeat(report, jf.Job(MODEL, base, graph, report.task, KEY, labels=LABELS, split=split))
    assert bias.max() > 0
    assert jf.corrections_of(again, "blend")["output"]["class_bias"][bias.argmax()] == 0


def test_the_reports_log_loss_is_that_of_the_params_that_it_returns():
    base, graph = problem()
    params, report = jf.harden(MODEL, base, graph, LABELS, SPLIT, expect="removal")
    for weights, found, slack in zip(
        (base, params), report.reliability[1.0], (0, 0.02), strict=True
    ):
        logits = np.float64(predict(MODEL, weights, graph.without_edges()))[SPLIT.validation]
        expected = log_loss(LABELS[SPLIT.validation], softmax(logits, axis=1))
        assert found.log_loss == pytest.approx(expected, rel=1e-3, abs=slack)


def test_with_times_validation_nodes_are_scored_as_they_arrived():
    params, graph = problem()
    times = np.where(SPLIT.validation, 1 + NODES // 10, 0)
    _, report = jf.harden(MODEL, params, with_times(graph, times), LABELS, SPLIT)
    plain = graph.to_graphs_tuple()
    is_forwards = times[plain.senders] <= times[plain.receivers]
    past = toy.graph_of(plain.senders[is_forwards], plain.receivers[is_forwards], plain.nodes)
    right = (predict(MODEL, params, past).argmax(axis=1) == LABELS)[SPLIT.validation]
    assert report.as_arrived
    assert report.by_level[0.0].before == pytest.approx(right.mean())
    assert str(report).split("\n\n")[1].splitlines()[1].startswith("as they arrived")
    assert not jf.harden(MODEL, params, with_times(graph, -times), LABELS, SPLIT)[1].as_arrived


def test_nodes_that_really_have_no_edge_get_a_row_of_their_own():
    params, graph = problem()
    is_alone = NODES % 5 == 0
    graph = jf.drop_edges(graph, 1.0, key=KEY, touching=is_alone)
    _, report = jf.harden(MODEL, params, graph, LABELS, SPLIT)
    edgeless = SPLIT.validation & (np.asarray(graph.degree) == 0)
    right = (predict(MODEL, params, graph).argmax(axis=1) == LABELS)[edgeless]
    assert report.by_degree["edgeless"][:2] == (edgeless.sum(), pytest.approx(right.mean()))
    assert report.by_degree["0"].size == SPLIT.validation.sum() - edgeless.sum()


def test_a_node_whose_neighbours_contradict_it_falls_back_on_its_features():
    base, graph = problem()
    params, report = jf.harden(
        MODEL, base, graph, LABELS, SPLIT, expect="noise", methods=["backfill"]
    )
    targets = NODES >= 380
    attacked = jf.add_edges(graph, 0.15, key=KEY, touching=targets, classes=LABELS)

    def accuracy(params, graph, nodes):
        return (predict(MODEL, params, graph).argmax(axis=1) == LABELS)[nodes].mean()

    assert list(report.by_shift["aimed"]) == [0, 2, 5]
    assert accuracy(base, attacked, targets) < 0.7
    assert accuracy(params, attacked, targets) >= 0.9
    assert accuracy(params, graph.without_edges(), SPLIT.test) > 0.9  # which it never rehearsed


def test_a_month_later_it_compares_the_bare_the_deployed_and_the_refreshed_model():
    (base, graph), (deployed, first) = problem(), hardened()
    labels = (LABELS + 1) % 3
    refreshed, report = jf.harden(MODEL, deployed, graph, labels, SPLIT, expect="removal")
    toy.assert_same(refreshed, jf.harden(MODEL, base, graph, labels, SPLIT, expect="removal")[0])
    right = predict(MODEL, deployed, graph.without_edges()).argmax(axis=1) == labels
    row = report.deployed["removal"][1.0]
    assert row.before == pytest.approx(right[SPLIT.validation].mean())
    assert row.after == report.by_level[1.0].after > 0.8
    assert "refreshed" in str(report)
    assert first.deployed is None
    retrained = {**deployed, "params": toy.random_params(MODEL)["params"]}
    assert jf.harden(MODEL, retrained, graph, LABELS, SPLIT)[1].deployed is None


def test_any_function_from_a_graph_to_outputs_can_be_hardened():
    def apply(kernel, graph):
        h = graph.nodes @ kernel
        return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))

    graph = problem()[1]
    model, base = jf.adapters.from_apply(apply, np.eye(6, 3, dtype="float32"), graph)
    params, _ = jf.harden(model, base, graph, LABELS, SPLIT)
    assert (model.apply(params, graph.without_edges()).argmax(axis=1) == LABELS).mean() > 0.9
    with pytest.raises(jf.InputError, match="wrap each in"):
        jf.fit_filler(model, base, graph)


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


def test_seeds_that_apply_different_methods_stack():
    (params, graph), keys = problem(), jax.random.split(KEY)
    seeds, methods = [params, jax.tree.map(np.zeros_like, params)], ["filler-local"]
    options = {"labels": LABELS, "split": SPLIT, "methods": methods}
    both, reports = jf.harden(MODEL, toy.stacked(seeds), graph, key=keys, **options)
    assert [bool(report.chosen) for report in reports] == [True, False]
    for seed, (base, key) in enumerate(zip(seeds, keys, strict=True)):
        alone, _ = jf.harden(MODEL, base, graph, key=key, **options)
        toy.assert_close(*(predict(MODEL, p, graph) for p in (toy.seed_of(both, seed), alone)))


def test_the_buffer_on_request_and_a_model_without_sites():
    options = {"methods": ["buffer"], "buffer_options": {"max_epochs": 30, "learning_rate": 0.1}}
    params, report = jf.harden(MODEL, *problem(), LABELS, SPLIT, **options)
    assert report.chosen == {"buffer": 1.0}
    assert jf.corrections_of(params, "buffer")
    mlp = MLP((8,), 3)
    methods = ["backfill", "filler-local"]
    _, report = jf.harden(mlp, toy.random_params(mlp), problem()[1], LABELS, SPLIT, methods=methods)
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
    assert (report.task, list(report.chosen)) == (task, ["backfill"])
    assert report.metric.sign * (edgeless.after - edgeless.before) > 0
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
