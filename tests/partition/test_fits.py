import dataclasses

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.graph.periods import LaterNodes
from jax_filler.models import GCN, SAGE
from tests import toy
from tests.partition.cases import KEY, LABELS, NODES, PLAIN, SPLIT, graphs, on_both

MODEL = GCN((8,), toy.CLASSES, input_dropout=0.2)
PARAMS = {**toy.random_params(MODEL), "task": {"multiclass": {}}}
slow = pytest.mark.slow


def course(result):
    params, history = result
    return params, history.metrics


def test_training_with_dropout_and_dropedge():
    train = jf.baselines.train_dropedge
    on_both(lambda graph: course(train(MODEL, graph, LABELS, SPLIT, key=KEY, max_epochs=5)))


@slow
@pytest.mark.parametrize(
    ("labels", "width", "options"),
    [
        (LABELS == 1, 1, {"class_weights": "balanced"}),
        (LABELS, 3, {"metric": lambda truth, shares: shares[np.arange(len(truth)), truth].mean()}),
        (np.c_[LABELS > 0, LABELS < 2], 2, {"task": "multilabel", "metric": "macro-f1"}),
        (np.where(np.arange(NODES) % 11, LABELS + 0.5, np.nan), 1, {"task": "regression"}),
    ],
    ids=["binary", "own metric", "multilabel", "regression"],
)
def test_training_for_each_task(labels, width, options):
    model, options = SAGE((), width), options | {"key": KEY, "max_epochs": 3}
    on_both(lambda graph: course(jf.train(model, graph, labels, SPLIT, **options)))


@slow
@pytest.mark.parametrize("has_items", [False, True])
def test_training_for_links(has_items):
    is_item = np.arange(NODES) % 3 == 0
    kept = (is_item[PLAIN.senders] != is_item[PLAIN.receivers]) | (not has_items)
    plain = toy.graph_of(PLAIN.senders[kept], PLAIN.receivers[kept], PLAIN.nodes)
    whole = jf.prepare(plain, is_item=is_item if has_items else None)
    problem, options = jf.datasets.link_split(plain, 0), {"key": KEY, "max_epochs": 3}
    expected, found = (
        course(jf.train(SAGE((), 4), graph, *problem, task="link", **options))
        for graph in (whole, jf.partition(whole, jax.devices()))
    )
    toy.assert_close(found, expected)


@slow
def test_seeds_with_graphs_of_their_own():
    keys = jax.random.split(KEY, 2)

    def train(graph):
        own = [jf.drop_edges(graph, 0.5, key=key) for key in keys]
        return course(jf.train(SAGE((), 3), own, LABELS, SPLIT, key=keys, max_epochs=3))

    on_both(train)


@slow
@pytest.mark.parametrize("recipe", [None, "authors"])
def test_the_buffer(recipe):
    options = {"key": KEY, "max_epochs": 3, "recipe": recipe}
    on_both(lambda graph: course(jf.fit_buffer(MODEL, PARAMS, graph, LABELS, SPLIT, **options)))


@slow
@pytest.mark.parametrize(
    ("options", "is_sparse"),
    [
        ({"iterations": 2}, False),
        ({"local": True, "expect": "new-nodes"}, False),
        ({"local": True, "expect": "new-nodes", "solver": "iterative"}, True),
        ({"perturbation": 0.5, "draws": 2, "iterations": 1}, True),
    ],
    ids=["paper", "local", "iterative", "perturbed"],
)
def test_filler(options, is_sparse):
    def fit(graph):
        params, report = jf.fit_filler(MODEL, PARAMS, graph, key=KEY, **options)
        fillers = jf.corrections_of(params, "filler").values()
        assert all(len(arrays["kernel"].devices()) == 1 for arrays in fillers)
        return params, [dataclasses.astuple(layer)[2:] for layer in report.layers.values()]

    on_both(fit, 1e-3, sparse_features=is_sparse)


@slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_backfill(is_sparse):
    wide = np.float32(np.random.default_rng(0).random((NODES, 40)) < 0.1)
    whole = jf.prepare(PLAIN._replace(nodes=wide) if is_sparse else PLAIN)
    params = {**PARAMS, **MODEL.init(KEY, whole)}

    def fit(graph):
        fitted, report = jf.fit_backfill(MODEL, params, graph.without_nodes(SPLIT.test))
        return MODEL.apply(fitted, graph.without_edges()), report.ridge, report.explained

    toy.assert_close(fit(jf.partition(whole, jax.devices())), fit(whole), 1e-3)


@slow
@pytest.mark.parametrize("expect", ["new-nodes", "noise"])
def test_harden(expect):
    trained, _ = jf.train(MODEL, graphs()[0], LABELS, SPLIT, key=KEY, max_epochs=30)

    def harden(graph):
        params, report = jf.harden(MODEL, trained, graph, LABELS, SPLIT, expect=expect)
        assert len(report.candidates) > 1
        return report.chosen, report.candidates, MODEL.apply(params, graph.without_edges())

    on_both(harden, 1e-3)


@slow
def test_the_screen_suspects_the_same_edges():
    nodes = np.eye(toy.CLASSES, 6, dtype=np.float32)[LABELS] + PLAIN.nodes / 10
    whole = jf.prepare(PLAIN._replace(nodes=nodes))

    def suspects(graph):
        params, _ = jf.fit_screen(MODEL, PARAMS, graph, backfill=0)
        noisy = jf.add_edges(graph, 1, key=KEY)
        found = jf.suspect_edges(params, noisy)
        assert found.is_dropped.any()
        return found, MODEL.apply(params, noisy)

    toy.assert_close(suspects(jf.partition(whole, jax.devices())), suspects(whole))


def test_a_fit_sees_only_the_past():
    whole = jf.prepare(PLAIN._replace(globals=LaterNodes.of(SPLIT.test, directed=False)))
    parts = jf.partition(whole, jax.devices())
    toy.assert_close(
        parts.without_nodes(SPLIT.train).mean_degree, whole.without_nodes(SPLIT.train).mean_degree
    )
    found, expected = (jf.graph.past_only(graph)[0] for graph in (parts, whole))
    assert (found.mesh.size, found.num_nodes) == (4, np.count_nonzero(~SPLIT.test))
    toy.assert_same((toy.adjacency(found), found.nodes), (toy.adjacency(expected), expected.nodes))


@slow
def test_evaluation():
    def table(graph):
        def predict(shifted):
            return MODEL.apply(PARAMS, shifted) + np.eye(3)[LABELS]

        return jf.evaluate(predict, graph, LABELS, SPLIT, key=KEY).to_numpy()

    assert np.ptp(on_both(table)) > 0


@slow
def test_a_checkpoint_resumes_on_other_numbers_of_devices(tmp_path):
    def train(graph, **options):
        return course(jf.train(MODEL, graph, LABELS, SPLIT, key=KEY, max_epochs=6, **options))

    seen, checkpoint = [], jf.Checkpoints(tmp_path, every_seconds=0)

    def interrupt(progress):
        seen.append(progress.epoch)
        raise KeyboardInterrupt

    whole, in_four = graphs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax_filler.training.chunks.next_chunk", lambda seconds: 1)
        for graph in (in_four, whole):
            with pytest.raises(KeyboardInterrupt):
                train(graph, checkpoint=checkpoint, progress=interrupt)
    assert seen == [1, 2]
    with pytest.raises(jf.InputError, match="list of edges"):
        train(jf.drop_edges(in_four, 0.01, key=KEY), checkpoint=checkpoint)
    with pytest.raises(jf.InputError, match="table of features"):
        train(in_four.with_features(PLAIN.nodes[::-1]), checkpoint=checkpoint)
    resumed = train(jf.partition(whole, jax.devices()[:2]), checkpoint=checkpoint)
    toy.assert_close(resumed, train(whole))


def test_what_needs_the_whole_graph_says_so():
    problem = MODEL, graphs()[1], LABELS, SPLIT
    with pytest.raises(jf.InputError, match="without batching"):
        jf.train(*problem, key=KEY, batching=jf.NeighborSampling())
    with pytest.raises(jf.InputError, match="its own devices"):
        jf.train(*problem, key=KEY, devices=jax.devices()[:2])
    with pytest.raises(jf.InputError, match="whole graph"):
        jf.baselines.train_dropmessage(*problem, key=KEY)
