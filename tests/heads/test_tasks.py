"""Every task from training to evaluation, and the input that each refuses."""

import functools
import warnings

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.heads import head_named, infer_task
from jax_filler.models import GCN
from tests import toy

KEY = jax.random.key(0)
GRAPH, CLASSES, SPLIT = toy.problem()
NOISE = np.random.default_rng(0).normal(size=(60, 2))
OPTIONS = {"learning_rate": 0.05, "max_epochs": 30}
PAIRS, PAIR_SPLIT = jf.datasets.link_split(GRAPH, 0, validation=0.15, test=0.15)
GAPS = np.where(np.random.default_rng(1).random((60, 2)) < 0.15, np.nan, 0)
# labels, split, outputs, and the task where it cannot be inferred
TASKS = {
    "binary": (CLASSES == 0, SPLIT, 1, None),
    "multilabel": (np.c_[CLASSES != 0, CLASSES != 1] + GAPS, SPLIT, 2, None),
    "regression": (
        [5e5, -2] + [1e4, 0.01] * (CLASSES[:, None] + 0.1 * NOISE) + GAPS,
        SPLIT,
        2,
        None,
    ),
    "link": (PAIRS, PAIR_SPLIT, 4, "link"),
}
each_task = pytest.mark.parametrize("name", TASKS)
pytestmark = pytest.mark.filterwarnings("ignore:The predictor")


def train(name, **changes):
    labels, split, width, task = TASKS[name]
    given = {
        "model": GCN((8,), width, dropout=0.1, normalisation="mean"),
        "graph": GRAPH,
        "labels": labels,
        "split": split,
    }
    return jf.train(**given | {"key": KEY, "task": task} | OPTIONS | changes)


@functools.cache
def trained(name):
    return GCN((8,), TASKS[name][2], dropout=0.1, normalisation="mean"), *train(name)


@each_task
def test_it_learns_and_keeps_its_best_epoch(name):
    (labels, split, _, task), (model, params, history) = TASKS[name], trained(name)
    metric = head_named(name).metric
    assert history.task == name
    assert history[metric.key][history.best_epoch - 1] == history[metric.key].max()
    apply = functools.partial(predict, model, params)
    table = jf.evaluate(apply, GRAPH, labels, split, key=KEY, levels=[0], task=task)
    assert list(table) == [metric.name]
    assert table.iloc[0, 0] > table.attrs["constant"] + 0.15


@each_task
def test_vmapped_seeds_with_splits_of_their_own_equal_those_in_turn(name):
    split = TASKS[name][1]
    splits = toy.stacked([split, jf.Split(split.train, split.test, split.validation)])
    runs = [
        train(name, key=jax.random.split(KEY), split=splits, parallel_seeds=count, max_epochs=4)
        for count in (1, 2)
    ]
    toy.assert_close(*runs, 1e-3)


@each_task
def test_both_repairs_and_tuning_run_and_a_file_keeps_them(name, tmp_path):
    (labels, split, _, task), (model, params, _) = TASKS[name], trained(name)
    problem = GRAPH, labels, split
    tuned, report = jf.tune_filler(model, params, *problem, key=KEY, task=task, expect="new-nodes")
    assert report.metric == head_named(name).metric
    assert report.accuracy[report.strength][1:].mean() >= report.accuracy[0][1:].mean()
    both, history = jf.fit_buffer(model, tuned, *problem, key=KEY, task=task, max_epochs=80)
    assert history["robustness"][-20:].mean() < history["robustness"][:20].mean()
    jf.save(tmp_path / "model", both, model=model, task=history.task)
    saved = jf.load(tmp_path / "model")
    assert saved.task == name
    toy.assert_same(predict(saved.model, saved.params, GRAPH), predict(model, both, GRAPH))


def test_values_come_back_in_their_units_whatever_those_are():
    labels, (model, params, _) = TASKS["regression"][0], trained("regression")
    small, _ = train("regression", labels=(labels - [5e5, -2]) / [1e4, 0.01])
    values = (np.float64(predict(model, params, GRAPH)) - [5e5, -2]) / [1e4, 0.01]
    toy.assert_close(values, predict(model, small, GRAPH), 0.02)
    toy.assert_same(jf.without_correction(params), params)


@pytest.mark.parametrize("name", ["multilabel", "regression"])
def test_sampled_batches_learn_too(name):
    _, history = train(name, batching=jf.NeighborSampling((3, 3), 9), max_epochs=8)
    assert history["validation_loss"][-1] < 0.8 * history["validation_loss"][0]


def test_held_out_links_reach_no_weight_and_no_prediction():
    held_out, seen = PAIRS[~PAIR_SPLIT.train], []
    without = GRAPH.without_links(held_out).to_graphs_tuple()
    assert len(without.senders) == 2 * PAIR_SPLIT.train.sum()
    moved = np.where(
        PAIR_SPLIT.test[:, None],
        np.c_[np.arange(len(PAIRS)) % 50, 50 + np.arange(len(PAIRS)) // 50],
        PAIRS,
    )
    toy.assert_close(train("link", graph=without, labels=moved)[0], trained("link")[1], 1e-3)

    def features(graph):
        seen.append(toy.adjacency(graph))
        return graph.nodes

    jf.evaluate(features, GRAPH, PAIRS, PAIR_SPLIT, key=KEY, task="link", levels=[0])
    toy.assert_same(seen[0], toy.adjacency(without))


def test_rivals_are_present_nodes_that_are_not_linked():
    graph, everything = GRAPH.without_nodes(np.arange(60) >= 55), np.ones(len(PAIRS), bool)
    targets = head_named("link", "mrr").targets(PAIRS, everything, graph)
    assert targets.shape == (len(PAIRS), 102)
    assert targets.max() == 54
    assert not (toy.adjacency(GRAPH) + np.eye(60))[targets[:, :1], targets[:, 2:]].any()


def test_an_error_is_minimised_by_name_and_as_a_function():
    def my_error(values, predicted):
        return np.nanmean(abs(values - predicted), axis=0).mean()

    (named, by_name), (own, by_function) = (
        train("regression", metric=m) for m in ("mae", my_error)
    )
    assert by_name.best_epoch == by_name["validation_mae"].argmin() + 1 > 5
    toy.assert_close(by_function["validation_my_error"], by_name["validation_mae"])
    toy.assert_close(own, named)
    _, report = jf.tune_filler(
        trained("regression")[0],
        named,
        GRAPH,
        *TASKS["regression"][:2],
        key=KEY,
        metric="mae",
        max_loss_points=100,
    )
    assert report.strength == min(report.accuracy, key=lambda own: report.accuracy[own][1:].mean())


def test_the_buffer_stops_on_its_loss_unless_a_metric_is_named():
    model, params, _ = trained("binary")
    fit = functools.partial(
        jf.fit_buffer, model, params, GRAPH, CLASSES == 0, SPLIT, key=KEY, max_epochs=9
    )
    (_, plain), (_, named) = fit(), fit(metric="roc-auc")
    assert plain.best_epoch == plain["validation_loss"].argmin() + 1
    assert named.best_epoch == named["validation_roc_auc"].argmax() + 1


def test_class_weights_move_the_decisions():
    def flagged(weights):
        params, _ = train(
            "binary", class_weights=weights, metric="accuracy", max_epochs=1, learning_rate=1.0
        )
        return np.mean(predict(trained("binary")[0], params, GRAPH) > 0)

    assert flagged([1, 100]) > flagged([100, 1]) + 0.5


@pytest.mark.parametrize(
    ("labels", "width", "task"),
    [
        ([0, 2, -1], 3, "multiclass"),
        ([0, 1, -1], 3, "multiclass"),
        ([0, 1, -1], 2, "binary"),
        ([0.0, 1.0, np.nan], 1, "binary"),
        ([0.5, 1, np.nan], 1, "regression"),
        ([[1, 1], [0, -1]], 2, "multilabel"),
        ([3, 250, 17], 1, None),
        ([3.0, 2.0, 1.0], 4, None),
        ([[0, 1], [1, 0]], 2, None),
        ([[0, 5], [7, 2]], 2, None),
    ],
)
def test_the_task_is_inferred_only_beyond_doubt(labels, width, task):
    if task is not None:
        assert infer_task(labels, width) == task
    else:
        with pytest.raises(jf.InputError, match=r"task= \(or --task\)"):
            infer_task(labels, width)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("binary", {"metric": "r2"}, "'r2' does not fit the task 'binary'"),
        ("binary", {"metric": "auc-roc"}, "Unknown metric"),
        ("binary", {"labels": CLASSES, "task": "binary"}, "classes 0 and 1, but labels has 2"),
        ("binary", {"labels": np.where(CLASSES == 0, 1, -1)}, "-1 means unknown"),
        ("binary", {"labels": SPLIT.train & (CLASSES == 0)}, "one class only"),
        ("binary", {"model": GCN((), 3), "task": "binary"}, "one output or two"),
        ("binary", {"class_weights": [1, 2, 3]}, "3 class weights, but 2 classes"),
        ("binary", {"class_weights": [1, -2]}, "must be 0 or more"),
        ("binary", {"metric": lambda y, p: 1.0}, "has no direction"),
        ("binary", {"metric": lambda y: 1.0}, "fails on"),
        ("multilabel", {"model": GCN((), 3)}, "2 columns, but the model has 3 outputs"),
        ("multilabel", {"labels": NOISE, "task": "multilabel"}, "needs 0 or 1"),
        ("regression", {"labels": NOISE * [1, np.inf]}, "Target 1 of node 0 is -inf"),
        (
            "regression",
            {"labels": NOISE * [1, np.nan]},
            "No training node has a value for target 1",
        ),
        ("regression", {"labels": NOISE * [1, 0]}, "one value only for target 1"),
        ("regression", {"class_weights": "balanced"}, "no classes to weight"),
        ("link", {"labels": CLASSES}, r"shape \[pairs, 2\]"),
        ("link", {"labels": np.r_[PAIRS[:1, ::-1], PAIRS[:-1]]}, "lists a pair twice"),
        ("link", {"labels": PAIRS + 30}, "but there are 60 nodes"),
        ("link", {"metric": "hits@0"}, "from 1 to 100"),
        ("link", {"batching": jf.NeighborSampling()}, "needs the whole graph"),
    ],
)
def test_what_does_not_fit_is_named(name, changes, message):
    with pytest.raises(jf.InputError, match=message):
        train(name, **changes)


def evaluated(outputs, labels, **options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        table = jf.evaluate(lambda _: outputs, GRAPH, labels, SPLIT, key=KEY, levels=[0], **options)
    return table.iloc[0, 0], " ".join(str(warning.message) for warning in seen)


def test_one_logit_is_scored_as_two_classes():
    labels = CLASSES % 2
    logits = 3.0 * labels[:, None] - 1.5
    assert evaluated(logits, labels) == evaluated(logits, labels, metric="accuracy") == (1, "")
    assert evaluated(0.2 + 0.6 * labels[:, None], labels, metric="accuracy") == (1, "")
    with pytest.raises(jf.InputError, match="the class 2, but the model has 2 classes"):
        evaluated(np.c_[logits, logits], CLASSES)


def test_evaluate_says_when_a_score_flatters():
    rare = np.int32(np.arange(60) % 7 == 0)
    score, said = evaluated(np.zeros(60, int), rare)
    assert score == 0.5  # ROC-AUC, where accuracy would say 18 of 21
    assert "the same class" in said
    assert "no better than a constant" in evaluated(NOISE[:, 0], NOISE[:, 1])[1]
