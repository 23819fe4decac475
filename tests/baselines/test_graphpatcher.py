import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.baselines import fit_graphpatcher
from jax_filler.baselines.graphpatcher import model as patcher
from jax_filler.baselines.graphpatcher.anchors import Activations, Anchors
from jax_filler.baselines.graphpatcher.ego import Capacity, EgoGraphs
from jax_filler.core import predict
from jax_filler.models import GCN, MLP, SAGE, SGC
from tests import dense_reference as dense
from tests import toy

KEY = jax.random.key(0)
MODELS = {**toy.FIVE, "sgc": SGC((8,), toy.CLASSES, separate_linear=True)}
SMALL = {"width": 16, "rates": (0.9, 0.5), "draws": 2, "batch_size": 16, "max_patches": 2}


def patched_output(model, params, a, x, anchor, patches, deleted=()):
    """One anchor's output, on a graph written out in full.

    The patches point at a copy of the anchor. Nodes outside its neighbourhood keep their degree.
    """
    size, neighbours, whole_degree = len(a), a[anchor] > 0, a.sum(axis=1)
    a = np.pad(a, (0, 1 + len(patches)))
    a[list(deleted)] = a[:, list(deleted)] = 0
    a[size], a[size, size + 1 :] = a[anchor], 1
    degree = a.sum(axis=1)
    outer = np.flatnonzero(~neighbours & (np.arange(size) != anchor))
    degree[outer] = whole_degree[outer]
    x = np.vstack([x, x[anchor], *patches])
    return dense.forward(model, params, a, x, degree=degree)[size]


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_on_egos(model, capacity, params, graph, anchors, patches):
    egos = EgoGraphs.around(graph, anchors, capacity)
    kept = egos.survivors(0.5, KEY)
    activations = egos.activations(Activations.of_whole(graph, model.layers(params)), kept)
    return Anchors(activations, egos.anchors, room=3).output(list(patches)), egos, kept


def deleted_from(egos, kept, position):
    """A neighbour with a repeated edge has several copies, of which the first counts."""
    used = np.diff(egos.block.index.indptr) > 0
    mine = used & (np.asarray(egos.owner) == position)
    nodes, first = np.unique(np.asarray(egos.nodes)[mine], return_index=True)
    return nodes[~np.asarray(kept)[mine][first]]


@pytest.fixture(scope="module")
def untidy():
    """Directed, with a self loop, a repeated edge and dropped edges."""
    plain = toy.random_graph(edges=90, directed=True)
    senders = np.r_[plain.senders, 0, plain.senders[:9]]
    receivers = np.r_[plain.receivers, 0, plain.receivers[:9]]
    graph = jf.prepare(toy.graph_of(senders, receivers, plain.nodes), sparse_features=True)
    return jf.drop_edges(graph, 0.2, key=KEY), plain.nodes


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_of_corrupted_and_patched_ego_graphs_equals_each_written_out(name, untidy):
    (graph, x), model, anchors = untidy, MODELS[name], np.array([3, 0, 19, 7, 3, 12])
    params, patches = toy.random_params(model), toy.features(12, seed=1).reshape(2, 6, 6)
    capacity = Capacity.for_batches(graph, len(anchors))
    logits, egos, kept = run_on_egos(model, capacity, params, graph, anchors, patches)

    deleted = [deleted_from(egos, kept, position) for position in range(len(anchors))]
    assert egos.complete.all()
    assert sum(map(len, deleted)) >= 5
    a = toy.adjacency(graph)
    expected = [
        patched_output(model, params, a, x, anchor, patches[:, position], deleted[position])
        for position, anchor in enumerate(anchors)
    ]
    toy.assert_close(logits, np.array(expected))


def test_ego_graphs_that_do_not_fit_are_marked_and_leave_the_others_alone():
    model, graph, anchors = MODELS["gcn"], jf.prepare(toy.ring(10)), np.array([0, 4, 8])
    params, patches = toy.random_params(model), toy.features(3)[None]
    # Each ego graph has 3 core nodes and 9 slots.
    logits, egos, kept = run_on_egos(model, Capacity(8, 20), params, graph, anchors, patches)
    assert egos.complete.tolist() == [True, True, False]
    assert np.isfinite(logits).all()
    a, x = toy.adjacency(graph), np.asarray(graph.nodes)
    expected = patched_output(model, params, a, x, 4, patches[:, 1], deleted_from(egos, kept, 1))
    toy.assert_close(logits[1], expected)


def test_the_patched_model_generates_each_patch_from_the_earlier_ones(untidy, monkeypatch):
    monkeypatch.setattr(patcher, "_CHUNK", 8)
    (graph, x), frozen = untidy, SAGE((8, 8), toy.CLASSES)
    model = patcher.PatchedModel(frozen, width=5, max_patches=2)
    generator = toy.randomised(jax.eval_shape(model.init_generator, KEY, graph))
    params = {"frozen": toy.random_params(frozen), "generator": generator}
    encoder, a = GCN((5,), 5, normalisation="mean"), toy.adjacency(graph)

    def expected(anchor, count):
        patches = []
        for _ in range(count):
            h = patched_output(encoder, {"params": generator["encoder"]}, a, x, anchor, patches)
            first, second, third = generator["decoder"]
            h = np.r_[np.maximum(h, 0), x[anchor]]
            h = h @ np.vstack([first["kernel"], first["feature_kernel"]]) + first["bias"]
            h = np.maximum(h, 0) @ second["kernel"] + second["bias"]
            patches.append(np.maximum(h, 0) @ third["kernel"] + third["bias"])
        return patched_output(frozen, params["frozen"], a, x, anchor, patches)

    for count in (1, 2):
        logits = predict(model, {**params, "patches": np.float32(count)}, graph)
        toy.assert_close(logits, np.array([expected(node, count) for node in range(len(x))]))


@pytest.mark.slow
def test_fitting_lowers_the_loss_and_keeps_the_best_patch_count_of_each_seed():
    model, (graph, labels, split) = MODELS["gcn"], toy.problem()
    params = toy.stacked([toy.random_params(model, seed) for seed in (0, 1)])
    splits = split._replace(validation=np.stack([split.validation, split.test & (labels > 0)]))
    options = {"key": jax.random.split(KEY), "learning_rate": 0.01, "max_epochs": 8, **SMALL}
    patched, fitted, history = fit_graphpatcher(model, params, graph, labels, splits, **options)

    assert {patched} == {patcher.PatchedModel(model, 16, 2)}
    toy.assert_same(fitted["frozen"]["params"], params["params"])
    assert {leaf.dtype for leaf in jax.tree.leaves(fitted)} == {np.dtype("float32")}
    assert (history["loss"][:, -2:].mean(axis=1) < 0.8 * history["loss"][:, 0]).all()
    for seed, nodes in enumerate(splits.validation):
        logits = np.asarray(predict(patched, toy.seed_of(fitted, seed), graph))
        best = history.best_epoch[seed] - 1
        loss = dense.cross_entropy(logits, labels)[nodes].mean()
        toy.assert_close(history["validation_loss"][seed, best], loss)


@dataclasses.dataclass(frozen=True)
class WithoutLayers:
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rates": (0.3, 0.9)}, "rates must fall"),
        ({"rates": (1.5, 0.5)}, "rates must be between 0 and 1"),
        ({"draws": 0}, "draws must be above 0"),
        ({"width": 2**24}, "too large for GraphPatcher"),
        ({"model": WithoutLayers()}, "needs a built-in one"),
        ({"model": MLP((8,), toy.CLASSES)}, "No layer of MLP reads the graph"),
        ({"graph": toy.graph_of([], [], toy.features(60))}, "no edges"),
    ],
)
def test_what_is_out_of_reach_gets_a_clear_error(change, message):
    model = MODELS["gcn"]
    arguments = {"model": model, "params": toy.random_params(model), **toy.problem()._asdict()}
    with pytest.raises(jf.InputError, match=message):
        fit_graphpatcher(**arguments | change, key=KEY)


def test_corrected_params_are_refused():
    model, problem = MODELS["gcn"], toy.problem()
    params = jf.with_zero_buffer(model, toy.random_params(model), problem.graph)
    with pytest.raises(jf.InputError, match="without_correction"):
        fit_graphpatcher(model, params, *problem, key=KEY)
