"""The baselines that train a whole model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_filler as jf
from jax_filler import baselines
from jax_filler.baselines.dropping import drop_rows
from jax_filler.baselines.messages import with_message_dropout
from jax_filler.graph.features import dense as densify
from jax_filler.models import GCN, MLP
from jax_filler.ops import SparseMatrix, bits
from tests import dense_reference as dense
from tests import toy

KEY = jax.random.key(0)
STANDING_STILL = {"optimizer": optax.set_to_zero(), "max_epochs": 8}
DROPPING = {
    "gin": baselines.train_dropedge,
    "sage": baselines.train_dropnode,
    "gat": baselines.train_dropmessage,
}


@pytest.fixture(scope="module")
def partly_hidden():
    graph, labels, split = toy.problem()
    visible = np.arange(60) % 7 > 0
    graph = jax.jit(jf.Graph.without_nodes)(graph, ~visible)
    return toy.Problem(graph, labels, split), visible


@pytest.mark.parametrize("name", DROPPING)
def test_dropping_learns_and_validates_on_the_intact_graph(name):
    model, (graph, labels, split) = toy.FIVE[name], toy.problem()
    params, history = DROPPING[name](
        model, graph, labels, split, key=KEY, rate=0.3, learning_rate=0.05, max_epochs=40
    )
    logits = dense.forward(model, params, toy.adjacency(graph), graph.nodes)
    assert np.mean((logits.argmax(axis=1) == labels)[split.test]) > 0.6  # chance is a third
    loss = dense.cross_entropy(logits, labels)[split.validation].mean()
    toy.assert_close(history["validation_loss"][history.best_epoch - 1], loss)


@pytest.mark.parametrize("train", DROPPING.values())
def test_every_step_of_every_seed_draws_anew(train):
    """The model has no dropout and does not move, so only the baseline can change the loss."""
    model = dataclasses.replace(toy.FIVE["sgc"], hidden=())
    _, history = train(model, *toy.problem(), key=jax.random.split(KEY), **STANDING_STILL)
    assert len(np.unique(history["loss"])) == history["loss"].size == 16


def test_dropnode_drops_the_same_whole_rows_of_dense_and_sparse_features():
    x = toy.features(400, width=20)
    drop = jax.jit(lambda h: densify(drop_rows(KEY, h, 0.2)))
    dropped = np.asarray(drop(x))
    kept = dropped.any(axis=1)
    assert 0.7 < kept.mean() < 0.9
    toy.assert_close(dropped, x * kept[:, None] / 0.8)
    toy.assert_same(drop(SparseMatrix.from_dense(x)), dropped)


@pytest.mark.parametrize("heads", [(), (2,)])
def test_dropped_messages_and_their_gradients_equal_an_explicit_sum(heads):
    graph, rng = jf.prepare(toy.random_graph(directed=True)), np.random.default_rng(0)
    rows, cols = np.asarray(graph.index.rows), np.asarray(graph.index.cols)
    weights = np.float32(rng.normal(size=(len(rows), *heads)))
    values, cotangent = np.float32(rng.normal(size=(2, 20, *heads, 5)))

    @jax.jit
    def run(graph):
        result, pull_back = jax.vjp(
            with_message_dropout(graph, 0.4, KEY).propagate, weights, values
        )
        mask = bits.dropout(KEY, jnp.ones((len(rows), *heads, 5)), 0.4)
        return result, pull_back(jnp.asarray(cotangent)), mask

    result, (d_weights, d_values), mask = jax.device_get(run(graph))
    expected, expected_d_values = np.zeros((2, *values.shape))
    np.add.at(expected, rows, weights[..., None] * mask * values[cols])
    np.add.at(expected_d_values, cols, weights[..., None] * mask * cotangent[rows])
    toy.assert_close(result, expected)
    toy.assert_close(d_values, expected_d_values)
    toy.assert_close(d_weights, (mask * values[cols] * cotangent[rows]).sum(axis=-1))


def test_tuneup_trains_on_true_and_predicted_labels_without_the_dropped_edges(partly_hidden):
    ((graph, labels, split), visible), model = partly_hidden, GCN((8,), 3, dropout=0.0)
    params, a = toy.random_params(model), toy.adjacency(graph)
    tuned, history = baselines.train_tuneup(
        model, params, graph, labels, split, key=KEY, rate=1.0, max_epochs=1
    )
    predicted = dense.forward(model, params, a, graph.nodes).argmax(axis=1)
    targets = np.where(split.train, labels, predicted)
    counted = visible & (split.train | a.any(axis=1))

    def loss(params):
        logits = dense.forward(model, params, 0 * a, graph.nodes)
        return dense.cross_entropy(logits, targets)[counted].mean()

    toy.assert_close(history["loss"][0], loss(params))
    assert loss(tuned) < loss(params)


def test_glnn_minimises_the_divergence_from_the_teacher_on_all_visible_nodes(partly_hidden):
    ((graph, labels, split), visible), teacher = partly_hidden, toy.FIVE["sage"]
    params, student, a = (
        toy.random_params(teacher),
        MLP((16,), 3, dropout=0.0),
        toy.adjacency(graph),
    )
    fitted, history = baselines.train_glnn(
        teacher, params, graph, labels, split, student=student, key=KEY, max_epochs=60, patience=60
    )
    target = dense.forward(teacher, params, a, graph.nodes)
    divergence = dense.kl(target, dense.forward(student, fitted, a, graph.nodes))[visible].mean()
    # The loss of an epoch is that of the weights that the epoch before it left.
    toy.assert_close(history["loss"][history.best_epoch], divergence)
    assert history["loss"][-1] < 0.5 * history["loss"][0]


@pytest.mark.parametrize("train", DROPPING.values())
def test_a_rate_outside_zero_to_one_is_refused(train):
    with pytest.raises(jf.InputError, match="rate must be"):
        train(toy.FIVE["gcn"], *toy.problem(), key=KEY, rate=1.5)


def test_a_bad_rate_or_student_is_refused():
    model = toy.FIVE["gcn"]
    arguments = model, toy.random_params(model), *toy.problem()
    with pytest.raises(jf.InputError, match="rate must be"):
        baselines.train_tuneup(*arguments, key=KEY, rate=-0.1)
    with pytest.raises(jf.InputError, match="student must be"):
        baselines.train_glnn(*arguments, student=model, key=KEY)
    with pytest.raises(jf.InputError, match="student has 5 classes, but the model has 3"):
        baselines.train_glnn(*arguments, student=MLP((8,), 5), key=KEY)
