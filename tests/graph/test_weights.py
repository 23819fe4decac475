"""Edge weights through the layers, shifts, blocks, sampling and the fit."""

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import corrections_of, predict
from jax_filler.training import Supervised
from tests import toy
from tests.training.test_batching import assert_whole_graph_gradient

KEY = jax.random.key(0)
PLAIN = toy.random_graph(directed=True)
WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, len(PLAIN.senders)).astype(np.float32)
GRAPH = jf.prepare(PLAIN._replace(edges=WEIGHTS), weights=True)
GCN = toy.FIVE["gcn"]


@pytest.mark.parametrize("name", ["gcn", "sage", "sgc", "gin"])
@pytest.mark.parametrize("rate", [0, 0.5])
def test_weighted_layers_equal_pygs_on_a_directed_graph(name, rate):
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.nn")
    options = {"mlp_depth": 1, "train_epsilon": False} if name == "gin" else {}
    hidden = (3,) if name == "sgc" else ()
    model = jf.models.ARCHITECTURES[name](hidden, 3, **options)
    params, graph = toy.random_params(model), jf.drop_edges(GRAPH, rate, key=KEY)
    own = jax.tree.map(torch.tensor, params["params"]["layer_0"])
    if name in ("gcn", "sgc"):
        conv = nn.GCNConv(6, 3, bias=False) if name == "gcn" else nn.SGConv(6, 3, K=2, bias=False)
        conv.lin.weight.data = own["kernel"].T
        params = jax.tree.map(lambda leaf: leaf * (leaf.ndim > 1), params)
    else:
        conv = nn.GraphConv(6, 3, aggr="mean" if name == "sage" else "add")
        kernel, bias = (own[key + "_0" * (name == "gin")] for key in ("kernel", "bias"))
        conv.lin_rel.weight.data, conv.lin_rel.bias.data = kernel.T, bias
        conv.lin_root.weight.data = own.get("self_kernel", kernel).T
    left = graph.to_graphs_tuple()
    arrays = left.nodes, np.int64([left.senders, left.receivers]), left.edges
    expected = conv(*(torch.tensor(np.array(array)) for array in arrays)).detach().numpy()
    toy.assert_close(predict(model, params, graph), expected)


def test_blocks_a_trace_and_an_array_give_the_same():
    params = toy.random_params(GCN)
    expected = predict(GCN, params, GRAPH)
    assert np.abs(expected - predict(GCN, params, PLAIN)).max() > 0.01
    toy.assert_close(predict(jf.in_blocks(GCN, GRAPH, max_slots=20), params, GRAPH), expected)
    traced = jax.jit(lambda graph, weights: GCN.apply(params, jf.prepare(graph, weights=weights)))
    toy.assert_close(traced(PLAIN, WEIGHTS), expected)
    assert np.isnan(traced(PLAIN, -WEIGHTS)).any()


def test_a_sample_of_everything_gives_the_whole_gradient():
    plain = toy.problem().graph.to_graphs_tuple()
    graph = jf.prepare(plain, weights=np.random.default_rng(0).uniform(0.1, 3, len(plain.senders)))
    assert_whole_graph_gradient(Supervised(GCN), toy.random_params(GCN)["params"], graph)


def test_a_whole_weight_fits_as_that_many_edges_do():
    times = np.ceil(WEIGHTS).astype(int)
    repeated = toy.graph_of(
        np.repeat(PLAIN.senders, times), np.repeat(PLAIN.receivers, times), PLAIN.nodes
    )
    fits = (
        jf.fit_filler(GCN, toy.random_params(GCN), graph, local=True)[0]
        for graph in (jf.prepare(PLAIN, weights=times), repeated)
    )
    toy.assert_close(
        *([own["kernel"] for own in corrections_of(fit, "filler").values()] for fit in fits), 1e-3
    )


def test_added_edges_get_the_mean_weight():
    grown = jf.add_edges(GRAPH, 0.5, key=KEY)
    assert grown.weight_sum.sum() == pytest.approx(1.5 * WEIGHTS.sum(), rel=1e-5)
    assert not GRAPH.without_edges().weight_sum.any()


def test_whether_edges_are_weights_is_settled_before_training_and_then_kept(tmp_path):
    prepared, *rest = toy.problem()
    plain = prepared.to_graphs_tuple()
    numbered = plain._replace(edges=np.linspace(1, 2, len(plain.senders)))
    with pytest.raises(jf.InputError, match="Say whether those are weights"):
        jf.train(GCN, numbered, *rest, key=KEY)
    with pytest.raises(jf.InputError, match="GAT cannot use edge weights"):
        toy.FIVE["gat"].init(KEY, GRAPH)
    ones = jf.prepare(plain._replace(edges=np.ones(len(plain.senders))))
    for settled in (ones, jf.prepare(numbered, weights=False)):
        jax.eval_shape(GCN.init, KEY, settled)

    weighted = jf.prepare(numbered, weights=True)
    jf.save(tmp_path / "model", jf.train(GCN, weighted, *rest, key=KEY, max_epochs=1)[0], model=GCN)
    params = jf.load(tmp_path / "model").params
    assert np.isfinite(GCN.apply(params, weighted)).all()
    with pytest.raises(jf.InputError, match="trained with edge weights"):
        jax.jit(GCN.apply)(params, numbered)


def test_a_self_loops_weight_counts_as_in_pygs_gcn():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.nn")
    # The last node has no other edges into it, and its loop weighs nothing.
    ends = np.c_[np.stack([PLAIN.senders, PLAIN.receivers]), [[2, 5, 19, 19], [2, 5, 19, 0]]]
    weights = np.r_[WEIGHTS, 4, 0.25, 0, 1].astype(np.float32)
    model, conv = jf.models.GCN((), 3, counts_loops=True), nn.GCNConv(6, 3)
    params = toy.random_params(model)
    layer = jax.tree.map(torch.tensor, params["params"]["layer_0"])
    conv.lin.weight.data, conv.bias.data = layer["kernel"].T, layer["bias"]
    expected = conv(*map(torch.tensor, (PLAIN.nodes, ends, weights))).detach().numpy()

    graph = jf.prepare(toy.graph_of(*ends, PLAIN.nodes), weights=weights)
    toy.assert_close(model.apply(params, graph), expected)
    toy.assert_close(jf.in_blocks(model, graph, max_slots=20).apply(params, graph), expected)
    predictor = jf.Predictor(model, params, GRAPH)
    predictor.add(edges=ends.T[-4:], weights=weights[-4:])
    toy.assert_close(predictor.predict(np.arange(20)), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.r_[1, -1, WEIGHTS[2:]], r"weights\[1\] is -1"),
        (np.r_[np.nan, WEIGHTS[1:]], r"weights\[0\] is nan"),
        (np.r_[1e300, WEIGHTS[1:]], "is inf in float32"),
        (WEIGHTS[1:], "each of the 60 edges"),
        (True, "graph.edges must hold a weight"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(jf.InputError, match=message):
        jf.prepare(PLAIN, weights=weights)
