import dataclasses

import jax
import numpy as np
import pytest

import jax_filler as jf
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
def test_training_for_links():
    pairs, split = jf.datasets.link_split(PLAIN, 0)
    options = {"key": KEY, "max_epochs": 3, "task": "link"}
    on_both(lambda graph: course(jf.train(SAGE((), 4), graph, pairs, split, **options)))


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


@pytest.mark.parametrize(
    ("options", "is_sparse"),
    [
        ({"iterations": 2}, False),
        pytest.param({"local": True}, False, marks=slow),
        pytest.param({"local": True, "solver": "iterative"}, True, marks=slow),
        pytest.param({"perturbation": 0.5, "draws": 2, "iterations": 1}, True, marks=slow),
    ],
    ids=["paper", "local", "iterative", "perturbed"],
)
def test_filler(options, is_sparse):
    def fit(graph):
        params, report = jf.fit_filler(MODEL, PARAMS, graph, key=KEY, **options)
        assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(params["corrections"]))
        return params, [dataclasses.astuple(layer)[2:] for layer in report.layers.values()]

    on_both(fit, 1e-3, sparse_features=is_sparse)


def test_evaluation():
    def table(graph):
        def predict(shifted):
            return MODEL.apply(PARAMS, shifted) + np.eye(3)[LABELS]

        return jf.evaluate(predict, graph, LABELS, SPLIT, key=KEY, prepared=True).to_numpy()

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
