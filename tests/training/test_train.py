import functools

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.models import GCN
from tests import dense_reference as dense
from tests import toy

MODEL, KEYS = toy.FIVE["gcn"], jax.random.split(jax.random.key(0), 3)
NODES = np.arange(60)


def train(**changes):
    """Every call has the same schedule, and so shares one compilation."""
    arguments = {"model": MODEL, **toy.problem()._asdict(), "key": KEYS[0]}
    return jf.train(
        **arguments | {"learning_rate": 0.05, "max_epochs": 60, "patience": 8} | changes
    )


def split_with(**masks):
    return toy.problem().split._replace(**masks)


@functools.cache
def splits():
    """One for each seed."""
    parts = [[np.roll(mask, 3 * seed) for mask in toy.problem().split] for seed in range(3)]
    return jf.Split(*np.stack(parts, axis=1))


def test_the_returned_params_are_those_of_the_best_epoch_and_classify_unseen_nodes():
    (params, history), (graph, labels, split) = train(), toy.problem()
    logits = dense.forward(MODEL, params, toy.adjacency(graph), graph.nodes)
    correct, best = logits.argmax(axis=1) == labels, history.best_epoch - 1
    assert best == history["validation_accuracy"].argmax()
    toy.assert_close(history["validation_accuracy"][best], correct[split.validation].mean())
    loss = dense.cross_entropy(logits, labels)[split.validation].mean()
    toy.assert_close(history["validation_loss"][best], loss)
    assert correct[split.test].mean() > 0.7


def test_the_labels_of_test_nodes_are_never_read():
    _, labels, split = toy.problem()
    toy.assert_same(train(labels=np.where(split.test, 99, labels)), train())


def test_hidden_nodes_play_no_part():
    (graph, labels, _), hidden = toy.problem(), NODES % 5 == 0
    hide = jax.jit(jf.Graph.without_nodes)
    plain = graph.to_graphs_tuple()
    other = jf.prepare(plain._replace(nodes=np.asarray(plain.nodes) + 9 * hidden[:, None]))
    toy.assert_same(
        train(graph=hide(other, hidden), labels=np.where(hidden, -1, labels)),
        train(graph=hide(graph, hidden)),
    )


@pytest.mark.parametrize("parallel_seeds", [1, 2])
def test_seeds_equal_single_runs_and_each_stops_on_its_own(parallel_seeds):
    params, history = train(key=KEYS, split=splits(), parallel_seeds=parallel_seeds)
    assert len(set(history.epochs)) > 1
    for seed, epochs in enumerate(history.epochs):
        single, alone = train(key=KEYS[seed], split=toy.seed_of(splits(), seed))
        toy.assert_close(toy.seed_of(params, seed), single)
        assert (epochs, history.best_epoch[seed]) == (alone.epochs, alone.best_epoch)
        toy.assert_close(history["loss"][seed, :epochs], alone["loss"])
        assert np.isnan(history["loss"][seed, epochs:]).all()


def test_a_seed_does_not_depend_on_its_neighbour():
    first, _ = train(key=KEYS[:2], parallel_seeds=2)
    second, _ = train(key=KEYS[::2], parallel_seeds=2)
    toy.assert_same(toy.seed_of(first, 0), toy.seed_of(second, 0))


def test_a_diverging_loss_is_an_error():
    graph = toy.problem().graph.to_graphs_tuple()
    with pytest.raises(jf.FitError, match=r"stopped being finite at epoch \d+"):
        train(graph=graph._replace(nodes=np.sign(graph.nodes) * np.float32(3e38)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"split": split_with(train=NODES < 0)}, "split.train is empty"),
        ({"split": split_with(validation=NODES < 0)}, "split.validation is empty"),
        ({"split": split_with(train=np.stack([NODES < 9, NODES < 0])), "key": KEYS[:2]}, "empty"),
        ({"split": split_with(train=NODES)}, "boolean mask"),
        ({"split": splits()}, r"shape \(60,\)"),
        ({"labels": np.where(NODES < 18, -1, NODES % 3)}, "only nodes without a label"),
        ({"labels": np.where(NODES < 18, NODES % 3, 1)}, "validation has nodes of one class only"),
        ({"learningrate": 0.1}, "Unknown option 'learningrate'. Did you mean 'learning_rate'"),
        ({"labels": NODES / 2, "task": "multiclass"}, "integer class"),
        ({"labels": np.where(NODES == 4, 2**32 + 1, 0)}, "4294967297"),
        ({"model": GCN((8,), 2)}, "the model has 2 classes"),
        ({"key": KEYS.reshape(1, 3)}, "one key or a list"),
        ({"key": 0}, r"jax\.random\.key"),
        ({"key": KEYS, "params": toy.random_params(MODEL)}, "leading axis of 3 seeds"),
        ({"learning_rate": 0}, "learning_rate must be above 0"),
        ({"max_epochs": 0}, "max_epochs must be above 0"),
        ({"track_robustness": 2}, "track_robustness must be between 0 and 1"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, message):
    with pytest.raises(jf.InputError, match=message):
        train(**changes)


def test_a_misspelt_option_is_not_swallowed():
    with pytest.raises(TypeError, match="epochs"):
        train(epochs=3)


def test_without_patience_every_epoch_runs_and_the_last_weights_are_kept():
    graph, labels, split = toy.problem()
    model, misleading = toy.FIVE["sgc"], np.where(split.validation, (labels + 1) % 3, labels)
    options = {"key": jax.random.key(0), "max_epochs": 30, "patience": None}
    params, history = jf.train(model, graph, misleading, split, **options)
    assert history.epochs == history.best_epoch == 30
    assert history["validation_accuracy"][-1] < history["validation_accuracy"].max()
    toy.assert_same(params, jf.train(model, graph, labels, split, **options)[0])
