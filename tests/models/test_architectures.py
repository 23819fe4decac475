import dataclasses
from unittest import mock

import flax.linen as nn
import jax
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.models import GAT, GCN, GIN, MLP, SAGE, SGC
from jax_filler.models.base import ACTIVATIONS
from tests import dense_reference as dense
from tests import toy

KEY = jax.random.key(0)
each_of_five = pytest.mark.parametrize("model", toy.FIVE.values(), ids=toy.FIVE)

# Between them, these have every variant, depth and activation.
VARIANTS = {
    "gcn-mean": GCN((40, 4), 3, normalisation="mean", activation="elu"),
    "gcn-skip-norm": GCN((8,), 3, skip=True, layer_norm=True, activation="gelu"),
    "gcn-one-layer": GCN((), 3),
    "sage-self": SAGE((8, 5, 4), 3, include_self=True, activation="tanh"),
    "sgc-separate": SGC((8,), 3, separate_linear=True),
    "sgc-mean-skip": SGC((8, 8), 3, normalisation="mean", skip=True),
    "gat-heads": GAT((8,), 3, heads=4, output_heads=3, negative_slope=0.1, activation="silu"),
    "gin-linear": GIN((8,), 3, mlp_depth=1, epsilon=1.0, train_epsilon=False, activation="sigmoid"),
    "mlp": MLP((8, 4), 3, activation="leaky_relu"),
}


def expected_logits(model, graph):
    return dense.forward(model, toy.random_params(model), toy.adjacency(graph), graph.nodes)


def logits(model, graph):
    return np.asarray(predict(model, toy.random_params(model), graph))


@each_of_five
def test_logits_equal_the_dense_formulas(model):
    undirected, directed = toy.random_graph(), toy.random_graph(directed=True)
    senders, receivers = directed.senders.copy(), directed.receivers.copy()
    senders[:3], receivers[:3] = (0, 5, 5), (0, 6, 6)
    with_loop_and_repeat = directed._replace(senders=senders, receivers=receivers)
    for graph in (undirected, directed, with_loop_and_repeat):
        toy.assert_close(logits(model, graph), expected_logits(model, graph))

    thinned = jf.drop_edges(undirected, 0.5, key=KEY)
    toy.assert_close(logits(model, thinned), expected_logits(model, thinned.to_graphs_tuple()))


@pytest.mark.parametrize("model", VARIANTS.values(), ids=VARIANTS)
def test_variants_equal_the_dense_formulas(model):
    graph = toy.random_graph(directed=True)
    toy.assert_close(logits(model, graph), expected_logits(model, graph))


def test_the_variants_cover_every_activation():
    assert {model.activation for model in VARIANTS.values()} == set(ACTIVATIONS)


def test_an_activation_can_be_a_function():
    graph, named = toy.random_graph(), GCN((8,), 3, activation="tanh")
    model = dataclasses.replace(named, activation=jax.numpy.tanh)
    toy.assert_close(logits(model, graph), expected_logits(named, graph))


@each_of_five
def test_a_traced_padded_batch_gives_each_graph_its_own_logits(model):
    parts = toy.path(), toy.random_graph(directed=True)
    padded = jraph.pad_with_graphs(jraph.batch_np(parts), 32, 128, 4)
    result = np.asarray(jax.jit(model.apply)(toy.random_params(model), padded))
    toy.assert_close(result[:24], np.vstack([expected_logits(model, part) for part in parts]))
    assert np.isfinite(result).all()


@each_of_five
def test_a_graph_without_edges_gives_finite_gradients(model):
    graph = toy.graph_of([], [], toy.features(4))

    def loss(params, graph):
        return model.apply(params, graph, key=KEY).sum(), model.apply(params, graph)

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(
        toy.random_params(model), jf.prepare(graph)
    )
    toy.assert_close(result, expected_logits(model, graph))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_masked_edges_with_huge_scores_leave_attention_finite():
    model, plain = toy.FIVE["gat"], toy.path()
    plain = plain._replace(nodes=plain.nodes * np.float32([[1e4], [1], [1], [1]]))
    graph = jf.drop_edges(plain, 1.0, key=KEY)

    def loss(params, graph):
        result = model.apply(params, graph)
        return result[1:].sum(), result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(toy.random_params(model), graph)
    alone = toy.graph_of([], [], plain.nodes[1:])
    toy.assert_close(np.asarray(result)[1:], expected_logits(model, alone))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@each_of_five
def test_bfloat16_on_sparse_features_is_close_to_float32(model):
    graph = toy.random_graph()
    expected = expected_logits(model, graph)
    half = dataclasses.replace(model, dtype="bfloat16")
    result = logits(half, jf.prepare(graph, sparse_features=True))
    assert result.dtype == np.float32
    assert 1e-5 < np.abs(result - expected).max() / np.abs(expected).max() < 0.03


def test_bfloat16_sums_do_not_stop_at_256():
    star = toy.graph_of(np.arange(1, 1001), np.zeros(1000), np.ones((1001, 6), np.float32))
    model = SAGE((), 3, dtype="bfloat16")
    assert jf.prepare(star).degree[0] == 1000
    toy.assert_close(logits(model, star)[0], expected_logits(model, star)[0], 0.02)


def test_dropout_needs_a_key_and_is_the_same_for_sparse_features():
    model, plain = SAGE((8,), 3, input_dropout=0.5), toy.random_graph()
    apply, params = jax.jit(model.apply), toy.random_params(model)
    with_dense, with_sparse = (jf.prepare(plain, sparse_features=form) for form in (False, True))
    dropped = np.asarray(apply(params, with_dense, key=KEY))
    toy.assert_close(apply(params, with_sparse, key=KEY), dropped)
    assert np.abs(dropped - expected_logits(model, plain)).max() > 0.1
    assert np.abs(dropped - apply(params, with_dense, key=jax.random.key(1))).max() > 0.1


def test_four_removal_rates_are_traced_once():
    model, traces = toy.FIVE["gcn"], []

    @jax.jit
    def apply(params, graph):
        traces.append(graph)
        return model.apply(params, graph)

    graph = jf.prepare(toy.random_graph())
    graphs = [graph, *(jf.drop_edges(graph, rate, key=KEY) for rate in (0.25, 0.5, 0.75, 1))]
    results = {np.asarray(apply(toy.random_params(model), graph)).tobytes() for graph in graphs}
    assert (len(traces), len(results)) == (1, 5)


@each_of_five
def test_the_graph_is_no_constant_of_the_program(model):
    graph = jf.prepare(toy.ring(500), sparse_features=True)
    traced = jax.make_jaxpr(model.apply)(toy.random_params(model), graph)
    assert max(map(np.size, traced.consts), default=0) < 100


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 64}, "must list the hidden widths"),
        ({"hidden": (0,)}, "1 or more"),
        ({"hidden": (12,)}, "among its 8 heads"),
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"dropout": 1.0}, "dropout must be at least 0 and below 1"),
        ({"dtype": "float16"}, "Unknown dtype"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(jf.InputError, match=message):
        GAT(**{"hidden": (8,), "num_classes": 3, **settings})


@each_of_five
def test_another_number_of_features_is_named(model):
    with pytest.raises(jf.InputError, match="trained on 6 features per node, but this graph has 9"):
        logits(model, toy.path()._replace(nodes=toy.features(4, width=9)))


class ConcatLayer(jf.models.GraphLayer):
    def combine(self, graph, h, key):
        both = jax.numpy.hstack([graph.own(h), graph.propagate(graph.link_weights(), h)])
        return nn.Dense(self.features)(both)


class Concat(jf.models.GNN):
    def make_layer(self, is_last, **common):
        return ConcatLayer(**common)


def test_an_architecture_of_plain_flax_layers_runs_on_sparse_features_and_is_repaired():
    model, plain = Concat((), 3), toy.random_graph()
    graph, params = jf.prepare(plain, sparse_features=True), toy.random_params(model)
    weights = params["params"]["layer_0"]["Dense_0"]
    both = np.hstack([plain.nodes, toy.adjacency(plain) @ plain.nodes])
    toy.assert_close(model.apply(params, graph), both @ weights["kernel"] + weights["bias"])

    repaired, _ = jf.fit_filler(model, params, graph, iterations=1, step_size=1.0, measure=False)
    expected = np.linalg.lstsq(plain.nodes, both[:, 6:] @ weights["kernel"][6:], rcond=None)[0]
    toy.assert_close(jf.corrections_of(repaired, "filler")["layer_0"]["kernel"], expected, 1e-3)


def test_registering_refuses_a_taken_name_and_another_kind_of_module():
    with mock.patch.dict(jf.models.ARCHITECTURES):
        assert jf.register_model("concat", Concat) is jf.models.ARCHITECTURES["concat"]
        with pytest.raises(jf.InputError, match="'gcn' belongs to"):
            jf.register_model("gcn", Concat)
        with pytest.raises(jf.InputError, match="from_linen"):
            jf.register_model("dense", nn.Dense)
