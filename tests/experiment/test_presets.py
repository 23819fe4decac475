import dataclasses

import numpy as np
import pytest

import jax_filler as jf
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.settings import MODELS, PROTOCOLS, Settings
from jax_filler.cli.experiment.setup import Setup, build_model, set_up


@pytest.fixture(scope="module")
def demo():
    return jf.datasets.load("demo")


def settings_of(demo, name, **given):
    return resolve({"dataset": name, **given}, dataclasses.replace(demo, name=name))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_dataset_and_architecture_has_a_preset(demo, protocol):
    for name in jf.datasets.NAMES:
        for model in MODELS:
            settings = settings_of(demo, name, protocol=protocol, model=model)
            assert build_model(settings, 3, model).hidden == settings.hidden
            assert len(settings.fanout) == len(settings.hidden) + 1
            assert (settings.batching == "neighbor") == (name == "reddit")


def test_the_filler_papers_table_7(demo):
    small, large = settings_of(demo, "cs"), settings_of(demo, "arxiv")
    assert (small.hidden, small.learning_rate, small.weight_decay) == ((64,), 0.01, 0.001)
    assert (small.features, small.split, small.largest_component) == ("binarise", "per-class", True)
    assert (large.hidden, large.learning_rate, large.weight_decay) == ((256, 256), 0.003, 0)
    assert (large.max_epochs, large.patience, large.fanout) == (200, 50, (15, 10, 5))


def test_a_flag_beats_the_preset(demo):
    settings = settings_of(demo, "chameleon", protocol="buffer", balance=2.0, skip=False)
    assert (settings.balance, settings.skip) == (2.0, False)
    assert (settings.edge_rate, settings.layer_norm, settings.hidden) == (0.7, True, (256,))


def test_a_users_graph_keeps_its_small_components_unless_a_preset_says_otherwise(demo):
    file = dataclasses.replace(demo, name="cora")
    assert not resolve({"dataset": "mine/cora.npz"}, file).largest_component
    assert resolve({"dataset": "mine/cora.npz", "preset": "pubmed"}, file).largest_component


def test_stand_in_features_never_carry_the_datasets_name(demo):
    stand_in = dataclasses.replace(demo, name="arxiv", stand_in=True)
    assert Setup(Settings(), stand_in).name == "arxiv-stand-in"


def test_a_users_graph_gets_sage_most_of_its_labels_and_a_row_of_features_alone(demo):
    mine = dataclasses.replace(demo, name="mine", own_splits=())
    settings = resolve({"dataset": "mine.npz", "methods": ("backfill",)}, mine)
    assert (settings.protocol, settings.model) == ("deploy", "sage")
    assert settings.methods == ("backfill", "mlp")
    shares = [mask.mean() for mask in Setup(settings, mine).split(0)]
    assert shares == pytest.approx([0.6, 0.2, 0.2], abs=0.005)


def test_only_the_papers_protocols_keep_accuracy_for_uneven_classes(demo):
    labels = np.where(np.arange(2000) % 10 < 8, 0, demo.labels)
    mine = dataclasses.replace(demo, name="mine", labels=labels)
    metrics = {
        protocol: set_up({"dataset": "mine.npz", "protocol": protocol}, mine).head.metric.name
        for protocol in PROTOCOLS
    }
    assert metrics == {"deploy": "roc-auc", "filler": "accuracy", "buffer": "accuracy"}


def test_filler_reproduces_its_gain_on_cora(cora, command, tmp_path):
    flags = [
        "--dataset",
        "cora",
        "--model",
        "sage",
        "--seeds",
        1,
        "--levels",
        "0,1",
        "--devices",
        1,
    ]
    assert command(*flags, "--out", tmp_path)[0] == 0

    test = ResultFolder(tmp_path).finished()[0].test
    (intact, empty), (kept, filled) = test["base"]["all"], test["filler"]["all"]
    assert intact > 0.76  # published: 80.8 ± 2.0 and 57.9 ± 4.9; with FILLER 81.0 and 74.6 ± 2.1
    assert kept > intact - 0.01
    assert filled > max(empty + 0.08, 0.69)


def test_a_users_arrays_are_scaled_if_their_sizes_are_far_apart(demo):
    nodes = np.random.default_rng(0).normal(size=(2000, 2)).astype(np.float32)
    for scale, kind in ((1, "none"), (1e5, "standardise")):
        graph = demo.graph._replace(nodes=nodes * np.float32([1, scale]))
        mine = dataclasses.replace(demo, name="mine", graph=graph)
        assert resolve({"dataset": "mine.npz"}, mine).features == kind
