import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import corrections, predict
from tests import toy

GRAPH = toy.random_graph(nodes=120, edges=240)


def corrected(model, params, graph):
    """With every kind of correction. FILLER's is the paper's, which reads the mean degree."""
    params = jf.with_zero_buffer(model, jf.with_zero_filler(model, params, graph), graph)
    sites = jax.tree.map(abs, toy.randomised(params["corrections"]))
    return jf.fit_backfill(
        model, {**params, "corrections": sites}, graph, ridge=1.0, task="multiclass"
    )[0]


def with_a_repeat(graph):
    """Repeated edges then count. Its last two edges are a self loop, twice."""
    return toy.graph_of(np.r_[graph.senders, 0, 0], np.r_[graph.receivers, 0, 0], graph.nodes)


def grow(predictor, graph, weights, rng, count=3):
    """Adds the same to both, with a loop, a repeated edge and an isolated node."""
    first, nodes = predictor.num_nodes, toy.features(count, predictor.num_nodes)
    edges = np.c_[rng.integers(first, first + count - 1, 7), rng.integers(0, first, 7)]
    edges[:2] = (first, first), edges[2]
    new = None if weights is None else np.float32(rng.random(7))
    assert list(predictor.add(nodes, edges, weights=new)) == list(range(first, first + count))
    if not predictor.directed:
        edges, new = np.r_[edges, edges[1:, ::-1]], None if new is None else np.r_[new, new[1:]]
    ends = np.c_[[graph.senders, graph.receivers], edges.T]
    return toy.graph_of(*ends, np.r_[graph.nodes, nodes]), None if new is None else np.r_[
        weights, new
    ]


@pytest.mark.parametrize(
    ("name", "sparse", "directed", "weighted"),
    [
        ("gcn", True, False, True),
        ("sage", False, True, True),
        ("sgc", False, True, False),
        ("gat", True, True, False),
        ("gin", False, False, False),
    ],
)
def test_neighbourhoods_give_the_whole_graphs_result(name, sparse, directed, weighted):
    rng, model = np.random.default_rng(0), toy.FIVE[name]
    graph = with_a_repeat(toy.random_graph(nodes=120, edges=238, directed=directed))
    weights = np.float32(rng.random(240)) if weighted else None
    prepared = jf.prepare(graph, sparse_features=sparse, weights=weights)
    params = corrected(model, toy.random_params(model), prepared)
    predictor = jf.Predictor(model, params, prepared)
    assert predictor.directed == directed
    for _ in range(2):
        graph, weights = grow(predictor, graph, weights, rng)
    whole = np.asarray(predict(model, params, jf.prepare(graph, weights=weights)))
    for ids in ([123, 125, 4, 123, 119], [[120], [7]], []):
        toy.assert_close(predictor.predict(ids), whole[np.array(ids, int)])


def test_a_long_stream_compiles_a_few_times():
    rng, model, graph = (
        np.random.default_rng(0),
        toy.FIVE["gcn"],
        with_a_repeat(toy.random_graph(nodes=600, edges=2400)),
    )
    predictor = jf.Predictor(model, toy.random_params(model), graph)
    before = corrections._predict._cache_size()
    for _ in range(110):  # enough for the edges to be sorted anew
        graph, _ = grow(predictor, graph, None, rng)
        predictor.predict(rng.integers(0, predictor.num_nodes, rng.integers(1, 20)))
    assert corrections._predict._cache_size() - before <= 6
    whole = predict(model, toy.random_params(model), graph)
    toy.assert_close(predictor.predict(np.arange(len(whole))), np.asarray(whole))


def users_model(pools=False):
    def apply(weights, graph):
        h = graph.nodes @ weights

        def spread(h):
            sent = jax.ops.segment_sum(1.0 + 0 * graph.senders, graph.senders, h.shape[0])
            messages = (h / (1 + sent[:, None]))[graph.senders] * graph.edges
            return jax.ops.segment_sum(messages, graph.receivers, h.shape[0])

        h = jf.adapters.site("twice", lambda h: h + spread(spread(h)))(h)
        return h + h.max(axis=0) if pools else h

    graph = toy.random_graph(nodes=120, edges=240, directed=True)
    graph = graph._replace(edges=np.float32(np.random.default_rng(0).random((240, 2, 1))[:, 0]))
    return *jf.adapters.from_apply(apply, toy.features(6, width=3), graph), graph


def test_a_users_model_is_followed_as_far_as_it_looks():
    model, params, graph = users_model()
    params = corrected(model, params, graph)
    predictor, new = jf.Predictor(model, params, graph), np.float32([[0.5], [2]])
    with pytest.raises(jf.InputError, match="edge_data"):
        predictor.add(toy.features(1), [[3, 120], [120, 5]])
    predictor.add(toy.features(1), [[3, 120], [120, 5]], edge_data=new)
    ends = np.r_[graph.senders, 3, 120], np.r_[graph.receivers, 120, 5]
    grown = toy.graph_of(*ends, np.r_[graph.nodes, toy.features(1)])
    whole = np.asarray(model.apply(params, grown._replace(edges=np.r_[graph.edges, new])))
    for node in (120, 5, 17):
        toy.assert_close(predictor.predict(node), whole[node])


def test_a_model_that_pools_over_the_graph_is_refused():
    with pytest.raises(jf.InputError, match="pooling"):
        jf.Predictor(*users_model(pools=True))


def test_bad_input_leaves_the_predictor_as_it_was():
    model, row = toy.FIVE["gcn"], np.ones((1, 6))
    predictor = jf.Predictor(
        model, toy.random_params(model), jf.prepare(GRAPH).without_nodes(np.arange(120) == 9)
    )
    before = predictor.predict([0, 1])
    for message, arguments in [
        (r"shape \[count, 6\]", {"nodes": np.ones((1, 5))}),
        ("Feature 0 of new node 0 is nan", {"nodes": row * np.nan}),
        ("is inf in float32", {"nodes": row * 1e300}),
        ("array of numbers", {"nodes": [["a"] * 6]}),
        ("unknown node 121", {"nodes": row, "edges": [[120, 0], [121, 0]]}),
        ("unknown node -1", {"edges": [[0, -1]]}),
        ("unknown node 9", {"edges": [[0, 9]]}),
        ("integer node ids", {"edges": [[0.5, 1]]}),
        (r"\[count, 2\]", {"edges": [0, 1]}),
        ("no weights", {"nodes": row, "edges": [[120, 0]], "weights": [1]}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            predictor.add(**arguments)
    with pytest.raises(jf.InputError, match=f"unknown node {2**32}"):
        predictor.predict([2**32])
    assert predictor.num_nodes == 120
    toy.assert_same(predictor.predict([0, 1]), before)


@pytest.mark.parametrize("name", [*toy.FIVE, "own"])
def test_a_hardened_model_is_exported_for_any_number_of_nodes_and_edges(name):
    if name == "own":
        model, params, graph = users_model()
    else:
        model, params, graph = toy.FIVE[name], toy.random_params(toy.FIVE[name]), GRAPH
    params = corrected(model, params, graph)

    def as_tuple(nodes, senders, receivers):
        counts = jnp.array([[nodes.shape[0]], [senders.shape[0]]])
        edges = jnp.ones((senders.shape[0], 1)) if name == "own" else None
        return jraph.GraphsTuple(nodes, edges, receivers, senders, None, *counts)

    n, e = jax.export.symbolic_shape("n, e")
    shapes = [jax.ShapeDtypeStruct(*own) for own in (((n, 6), "f"), ((e,), "i"), ((e,), "i"))]
    exported = jax.export.export(jax.jit(lambda *own: model.apply(params, as_tuple(*own))))(*shapes)
    for other in (toy.path(), toy.random_graph(1)):
        arrays = other.nodes, np.int32(other.senders), np.int32(other.receivers)
        toy.assert_close(exported.call(*arrays), predict(model, params, as_tuple(*arrays)))


def test_an_edge_that_comes_again_changes_nothing_unless_the_graph_has_repeats():
    model, ring, ids = toy.FIVE["gin"], toy.ring(), np.arange(4)
    params, once = toy.random_params(model), np.array([(0, 2), (2, 0)])

    def ring_with(pairs):
        return toy.graph_of(*np.c_[np.stack([ring.senders, ring.receivers]), pairs.T], ring.nodes)

    simple = jf.Predictor(model, params, ring)
    simple.add(edges=[(0, 1), (0, 2), (0, 2)])
    simple.add(edges=[(2, 0)])
    toy.assert_close(simple.predict(ids), model.apply(params, ring_with(once))[:4])
    repeating = jf.Predictor(model, params, ring_with(np.tile(once, (2, 1))))
    repeating.add(edges=[(0, 2)])
    thrice = ring_with(np.tile(once, (3, 1)))
    toy.assert_close(repeating.predict(ids), model.apply(params, thrice)[:4])

    weighted = jf.Predictor(model, params, jf.prepare(ring, weights=np.full(100, 0.1)))
    weighted.add(edges=[(0, 1)], weights=[0.1])
    with pytest.raises(jf.InputError, match=r"edge \[0, 1\] is there already"):
        weighted.add(ring.nodes[:1], edges=[(0, 1)], weights=[2])
    assert weighted.num_nodes == 50
