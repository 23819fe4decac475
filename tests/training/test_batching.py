import dataclasses

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.graph.sampling import Neighbours
from jax_filler.methods.buffer.fit import _Buffer
from jax_filler.models import GAT, GCN, MLP, SAGE, SGC
from jax_filler.training import Supervised, make_training_data
from jax_filler.training.batching import Batched
from jax_filler.training.placement import Placement
from jax_filler.training.supervised import ModelObjective
from tests import toy

KEY = jax.random.key(0)
GRAPH, LABELS, SPLIT = toy.problem()
EVERYTHING = jf.NeighborSampling((100, 100), batch_size=100)


def planned(objective, sampling, graph=GRAPH, params=None, devices=None):
    task = make_training_data(graph, LABELS, SPLIT, (), params)._replace(
        neighbours=Neighbours.of(graph)
    )
    placement = Placement.of(task.graph, devices, 1, has_batches=True)
    batched = Batched.of(objective, sampling, task, KEY, placement)
    return batched, task


def one_batch(batched, mask):
    nodes = np.random.default_rng(0).permutation(np.flatnonzero(mask))[: batched.batch_size]
    return np.int32(np.pad(nodes, (0, batched.batch_size - len(nodes)), constant_values=-1))


def assert_whole_graph_gradient(objective, weights, graph, params=None):
    batched, task = planned(objective, EVERYTHING, graph, params)
    batch = one_batch(batched, task.train if params is None else graph.node_mask)
    whole = jax.jit(jax.value_and_grad(objective.loss, has_aux=True))(weights, task, KEY)
    assert min(np.abs(leaf).max() for leaf in jax.tree.leaves(whole)) > 1e-4
    toy.assert_close(jax.jit(batched.batch_gradient)(weights, task, batch, KEY), whole, 1e-5)


@pytest.mark.parametrize(
    ("model", "sparse"),
    [
        (GAT((8,), 3, heads=2, input_dropout=0.3), True),
        (SGC((8,), 3, normalisation="mean", separate_linear=True), False),
    ],
    ids=["gat", "sgc"],
)
def test_a_fanout_above_every_degree_gives_the_whole_gradient_dropout_included(model, sparse):
    graph = jf.prepare(GRAPH.to_graphs_tuple(), sparse_features=sparse)
    assert_whole_graph_gradient(Supervised(model), toy.random_params(model)["params"], graph)


def test_so_does_the_buffer_with_its_dropedge_on_a_graph_with_hidden_nodes():
    model = GCN((8,), 3)
    graph, params = GRAPH.without_nodes(np.arange(60) % 7 == 0), toy.random_params(model)
    objective = _Buffer(model, edge_rate=0.5, dropout=0.5, balance=0.5)
    task = make_training_data(graph, LABELS, SPLIT, (), params)
    weights = toy.randomised(jax.eval_shape(objective.init, task, KEY))
    assert_whole_graph_gradient(objective, weights, graph, params)


def test_an_epoch_deals_each_training_node_once_and_evenly():
    batched, task = planned(Supervised(GCN((8,), 3)), jf.NeighborSampling((2, 2), batch_size=5))
    deal = jax.jit(batched.batches)
    batches = np.asarray(deal(task, KEY))
    assert sorted(batches[batches >= 0]) == list(np.flatnonzero(SPLIT.train))
    assert list((batches >= 0).sum(axis=1)) == [5, 5, 4, 4]
    assert (batches[:, :4] >= 0).all()
    assert (batches != deal(task, jax.random.key(1))).any()


@pytest.mark.slow
def test_four_devices_give_one_devices_gradient_whether_or_not_a_batch_fits_the_snug_shape():
    model, sampling = SAGE((8,), 3), jf.NeighborSampling((3, 2), batch_size=9)
    weights = toy.random_params(model)["params"]
    one, task = planned(Supervised(model), sampling)
    four, _ = planned(Supervised(model), sampling, devices=jax.devices())
    four = dataclasses.replace(four, snug=dataclasses.replace(four.sampler, room=(5, 12)))
    alone, shared = jax.jit(one.batch_gradient), jax.jit(four.batch_gradient)
    task = task._replace(train=np.ones(60, bool), labels=np.int32(LABELS))
    # Three nodes on each of three devices. Those from 50 on are isolated, and so take no room.
    fitting, overflowing = [0, 50, 51, 1, 52, 53, 2, 54, 55], [0, 50, 51, *range(1, 7)]
    for nodes in (fitting, overflowing):
        expected = alone(weights, task, np.int32(nodes), KEY)
        toy.assert_close(shared(weights, task, np.int32([*nodes, -1, -1, -1]), KEY), expected, 1e-5)


def test_a_large_sparse_graph_gets_a_snug_shape():
    ring = jf.prepare(toy.ring(40_000))
    nodes = np.arange(40_000)
    split = jf.Split(nodes < 2048, nodes >= 2048, nodes >= 2048)
    task = make_training_data(ring, nodes % 3, split, ())._replace(neighbours=Neighbours.of(ring))
    sampling, placement = jf.NeighborSampling((5, 5), 2048), Placement(None, None)
    batched = Batched.of(Supervised(GCN((8,), 3)), sampling, task, KEY, placement)
    assert batched.sampler.room == (2048 * 3, 2048 * 9)
    assert all(2052 <= room < 2400 for room in batched.snug.room)


@pytest.mark.slow
def test_the_default_fanout_suits_any_depth():
    default = jf.NeighborSampling()
    assert default.fanout == (15, 10, 5)
    assert [default.by_hop([True] * depth) for depth in (2, 4)] == [(15, 10), (15, 10, 5, 5)]
    _, history = jf.train(GCN((8,), 3), *toy.problem(), key=KEY, batching=default, max_epochs=2)
    assert history.epochs == 2


def test_layers_that_read_no_graph_draw_nothing():
    assert jf.NeighborSampling((15, 10)).by_hop([False, True, True]) == (15, 10, 0)
    batched, _ = planned(Supervised(MLP((8,), 3)), jf.NeighborSampling())
    assert batched.sampler.fanout == (0, 0)


@pytest.mark.parametrize(
    "bad", [{"fanout": 5}, {"fanout": (5, 0)}, {"fanout": (5, -1)}, {"batch_size": 2.5}], ids=str
)
def test_bad_settings_are_named(bad):
    with pytest.raises(jf.InputError, match=next(iter(bad))):
        jf.NeighborSampling(**bad)


def test_what_cannot_train_on_batches_says_why():
    model = GCN((8,), 3)

    class Foreign:
        init, forward, apply = model.init, model.forward, model.apply

    with pytest.raises(jf.InputError, match=r"2 layers.*3 numbers"):
        jf.train(model, *toy.problem(), key=KEY, batching=jf.NeighborSampling((15, 10, 5)))
    with pytest.raises(jf.InputError, match="Foreign is not"):
        jf.train(Foreign(), *toy.problem(), key=KEY, batching=EVERYTHING)
    with pytest.raises(jf.InputError, match="must be a NeighborSampling"):
        jf.train(model, *toy.problem(), key=KEY, batching="neighbor")
    with pytest.raises(jf.InputError, match="needs the whole graph"):
        ModelObjective(model).fit(None, *toy.problem(), KEY, {"batching": EVERYTHING})
