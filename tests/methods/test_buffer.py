import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import corrections_of, predict, with_correction
from jax_filler.graph import features, thin_edges
from jax_filler.heads import with_task
from jax_filler.methods.buffer import authors
from jax_filler.models import GCN
from jax_filler.ops.bits import named_key
from tests import dense_reference as dense
from tests import toy

MODEL, KEYS = toy.FIVE["gcn"], jax.random.split(jax.random.key(0))
KEY = KEYS[0]
OPTIONS = {"max_epochs": 25, "patience": 25, "learning_rate": 0.02}
BASE = with_task(toy.random_params(MODEL), "multiclass")


def with_random_buffer(model, graph, seed=0):
    params = toy.random_params(model)
    shapes = jax.eval_shape(functools.partial(jf.with_zero_buffer, model), params, graph)
    return {**params, "corrections": toy.randomised(shapes["corrections"], seed, scale=0.2)}


def fit(params, key=KEY, **changes):
    return jf.fit_buffer(MODEL, params, **toy.problem()._asdict() | OPTIONS | changes, key=key)


@pytest.fixture(scope="module")
def fitted():
    return fit(toy.random_params(MODEL))


@pytest.mark.parametrize("seed", range(10))
def test_the_buffer_is_edge_aware_and_stable(seed):
    """C1: fewer edges change its output. C2: they make it larger."""
    model, graph = GCN((), 3), jf.prepare(toy.random_graph(seed))
    params = with_random_buffer(model, graph, seed)

    def buffer_output(rate):
        thinned = jf.drop_edges(graph, rate, key=jax.random.key(seed))
        with_buffer = np.asarray(predict(model, params, thinned))
        return with_buffer - np.asarray(predict(model, jf.without_correction(params), thinned))

    outputs = [buffer_output(rate) for rate in (0, 0.1, 0.5, 1)]
    assert all(np.abs(output - outputs[0]).max() > 1e-3 for output in outputs[1:])
    assert (np.diff([np.linalg.norm(output) for output in outputs]) > 1e-4).all()


@pytest.mark.parametrize("model", toy.FIVE.values(), ids=toy.FIVE)
def test_an_untrained_buffer_changes_no_logit(model):
    graph, params = jf.prepare(toy.random_graph()), toy.random_params(model)
    buffered = jf.with_zero_buffer(model, params, graph)
    assert len(corrections_of(buffered, "buffer")) == 2
    toy.assert_same(predict(model, buffered, graph), predict(model, params, graph))


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_the_loss_and_its_gradient_equal_a_dense_version(name):
    model, plain, nodes = toy.FIVE[name], toy.random_graph(), np.arange(20)
    train, visible = nodes < 7, nodes < 18
    graph = jax.jit(jf.Graph.without_nodes)(jf.prepare(plain, sparse_features=True), ~visible)
    params = with_random_buffer(model, graph)
    settings = {"key": KEY, "edge_rate": 0.4, "dropout": 0.3, "balance": 0.7}

    @jax.jit
    def run(params, graph):
        def loss(corrections):
            full = {**params, "corrections": corrections}
            return jf.buffer_loss(model, full, graph, train, task="multiclass", **settings)

        # The random draws are all that the dense version shares with the package.
        keys = (named_key(named_key(KEY, name), "layer_1") for name in ("intact", "dropped"))
        masks = [features.dropout(key, jnp.ones((20, 8)), 0.3) for key in keys]
        thinned = thin_edges(graph, 0.4, named_key(KEY, "edges"))
        return jax.value_and_grad(loss, has_aux=True)(params["corrections"]), masks, thinned

    ((loss, terms), gradient), masks, thinned = run(params, graph)
    matrices, x = (toy.adjacency(graph), toy.adjacency(thinned)), plain.nodes * visible[:, None]
    frozen = dense.forward(model, toy.random_params(model), matrices[0], x)

    def dense_terms(corrections):
        intact, dropped = (
            dense.forward(
                model,
                {**params, "corrections": corrections},
                a,
                x,
                before_layer=lambda position, h, mask=mask: h * np.asarray(mask) if position else h,
            )
            for a, mask in zip(matrices, masks, strict=True)
        )
        return dense.kl(frozen, intact)[train].mean(), dense.kl(intact, dropped)[visible].mean()

    bias, robustness = dense_terms(params["corrections"])
    toy.assert_close(terms, {"bias": bias, "robustness": robustness})
    toy.assert_close(loss, bias + 0.7 * robustness)

    leaves, structure = jax.tree.flatten(jax.tree.map(np.float64, params["corrections"]))
    for leaf, derivatives in zip(leaves, jax.tree.leaves(gradient), strict=True):
        expected = np.zeros(leaf.shape)
        for entry in np.ndindex(leaf.shape):
            for step in (1e-6, -1e-6):
                leaf[entry] += step
                expected[entry] += np.dot(dense_terms(structure.unflatten(leaves)), (1, 0.7)) / step
                leaf[entry] -= step
        toy.assert_close(derivatives, expected / 2)


def test_base_weights_come_back_bit_for_bit(fitted):
    toy.assert_same(jf.without_correction(fitted[0]), BASE)


def test_fitting_lowers_the_robustness_term_and_stops_on_validation_loss(fitted):
    (params, history), (graph, labels, split) = fitted, toy.problem()
    toy.assert_close(history["loss"], history["bias"] + 0.5 * history["robustness"])
    assert history["robustness"][-5:].mean() < history["robustness"][:5].mean()
    assert history.best_epoch == history["validation_loss"].argmin() + 1
    logits = dense.forward(MODEL, params, toy.adjacency(graph), graph.nodes)
    loss = dense.cross_entropy(logits, labels)[split.validation].mean()
    toy.assert_close(history["validation_loss"].min(), loss)


def test_fitting_again_replaces_the_buffer(fitted):
    toy.assert_same(fit(fitted[0]), fitted)


def test_filler_and_the_buffer_stack_in_either_order(fitted):
    graph, (buffered, _) = toy.problem().graph, fitted
    filled, _ = jf.fit_filler(MODEL, BASE, graph)
    buffer_last, _ = fit(filled)
    filler_last, _ = jf.fit_filler(MODEL, buffered, graph)
    toy.assert_same(jf.without_correction(buffer_last, "buffer"), filled)
    toy.assert_same(jf.without_correction(filler_last, "filler"), buffered)

    # The later fit sees the earlier correction as a part of the model.
    for kind, both, alone in (("buffer", buffer_last, buffered), ("filler", filler_last, filled)):
        unaware = with_correction(both, kind, corrections_of(alone, kind))
        logits = np.asarray(predict(MODEL, both, graph))
        toy.assert_close(logits, dense.forward(MODEL, both, toy.adjacency(graph), graph.nodes))
        assert np.abs(logits - predict(MODEL, unaware, graph)).max() > 1e-3


def test_vmapped_seeds_equal_single_runs():
    bases = [toy.random_params(MODEL, seed) for seed in range(2)]
    together = fit(toy.stacked(bases), KEYS, parallel_seeds=2)
    for seed, base in enumerate(bases):
        toy.assert_close(toy.seed_of(together, seed), fit(base, KEYS[seed]), 1e-3)


def test_joint_training_learns_the_model_and_the_buffer():
    graph, labels, split = toy.problem()
    params, history = jf.train_with_buffer(
        MODEL, graph, labels, split, key=KEY, track_robustness=0.5, **OPTIONS
    )
    logits = dense.forward(MODEL, params, toy.adjacency(graph), graph.nodes)
    assert np.mean((logits.argmax(axis=1) == labels)[split.test]) > 0.7
    assert all(np.any(leaf) for leaf in jax.tree.leaves(params))
    assert len(corrections_of(params, "buffer")) == 2

    thinned = jax.jit(thin_edges)(graph, 0.5, jax.random.key(0))
    shifted = dense.forward(MODEL, params, toy.adjacency(thinned), graph.nodes)
    tracked = history["validation_robustness"][history.best_epoch - 1]
    toy.assert_close(tracked, dense.kl(logits, shifted)[split.validation].mean())


def test_a_diverging_loss_is_an_error():
    huge = jax.tree.map(lambda leaf: leaf * np.float32(1e30), toy.random_params(MODEL))
    with pytest.raises(jf.FitError, match="stopped being finite"):
        fit(huge)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_rate": 1.5}, "edge_rate must be between 0 and 1"),
        ({"dropout": 1.0}, "dropout must be at least 0 and below 1"),
        ({"balance": -1.0}, "balance must be 0 or more"),
    ],
)
def test_a_bad_setting_is_named_by_the_fit_and_by_the_pure_loss(changes, message):
    graph, _, split = toy.problem()
    params = with_random_buffer(MODEL, graph)
    with pytest.raises(jf.InputError, match=message):
        fit(params, **changes)
    with pytest.raises(jf.InputError, match=message):
        jf.buffer_loss(MODEL, params, graph, split.train, key=KEY, **changes)


def test_an_empty_split_is_an_error():
    split = toy.problem().split._replace(validation=np.zeros(60, bool))
    with pytest.raises(jf.InputError, match=r"split\.validation is empty"):
        fit(toy.random_params(MODEL), split=split)


def test_the_authors_drop_each_direction_alone_and_double_the_loops_that_stay():
    graph = jf.prepare(toy.ring(2000))
    thinned = authors.thin_each_slot(graph, 0.3, jax.random.key(0))
    weights, loops = np.asarray(thinned.link_weights(loop=1.0)), np.asarray(graph.loops)
    assert set(weights[loops]) == {1, 2}
    assert weights[loops].mean() == pytest.approx(1.7, abs=0.03)
    matrix = toy.adjacency(thinned)
    assert (matrix * matrix.T).sum() / 4000 == pytest.approx(0.7**2, abs=0.03)
    toy.assert_same(thinned.degree + 1, np.bincount(graph.index.rows, weights))


def test_the_authors_recipe_trains_layer_norm_and_no_other_weight():
    model = jf.models.GAT((8,), toy.CLASSES, heads=2, layer_norm=True)
    base, options = toy.random_params(model), {"key": jax.random.key(0), "max_epochs": 3}
    params, _ = jf.fit_buffer(model, base, *toy.problem(), recipe="authors", **options)
    assert not np.allclose(
        *(authors.layer_norms(own)["layer_0"]["scale"] for own in (base, params))
    )
    restored = authors.with_layer_norms(params, authors.layer_norms(base))
    toy.assert_same(jf.without_correction(restored), with_task(base, "multiclass"))
