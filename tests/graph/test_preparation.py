import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.ops import SparseMatrix
from tests import toy

PATH = toy.path()


def with_feature(value):
    nodes = PATH.nodes.astype(np.float64)
    nodes[2, 5] = value
    return PATH._replace(nodes=nodes)


@pytest.mark.parametrize("bad", [7, 3, -1, 2**32 + 1])
@pytest.mark.parametrize("side", ["senders", "receivers"])
def test_a_bad_id_is_named_before_any_cast(side, bad):
    graph = toy.graph_of([0, 1], [1, 2], toy.features(3))._replace(**{side: np.array([0, bad])})
    with pytest.raises(jf.InputError, match=rf"{side}\[1\] is {bad}, but the graph has 3 nodes"):
        jf.prepare(graph)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (with_feature(np.nan), "Feature 5 of node 2 is nan"),
        (with_feature(1e300), "Feature 5 of node 2 is inf"),
        (PATH._replace(nodes=np.zeros(4)), "must be an array"),
        (PATH._replace(nodes={"x": PATH.nodes}), "must be an array"),
        (PATH._replace(senders=PATH.senders[:3]), "must both have the shape"),
        (PATH._replace(senders=PATH.senders + 0.5), "integer node ids"),
        (PATH._replace(n_node=np.array([5])), "n_node must list"),
        (PATH._replace(n_edge=np.array([2, 2])), "same number of graphs"),
        (PATH.nodes, "Expected a jraph.GraphsTuple"),
    ],
)
def test_a_bad_graph_gets_a_clear_error(graph, message):
    with pytest.raises(jf.InputError, match=message):
        jf.prepare(graph)


def test_a_prepared_graph_is_returned_as_it_is():
    graph = jf.prepare(PATH)
    assert jf.prepare(graph) is graph
    with pytest.raises(jf.InputError, match="prepared already"):
        jf.prepare(graph, sparse_features=True)


def test_degrees_count_incoming_edges_as_given():
    graph = jf.prepare(toy.graph_of([0, 1], [1, 2], toy.features(3)))
    assert graph.degree.tolist() == [0, 1, 1]


def test_self_loops_are_ignored_and_repeated_edges_count():
    graph = jf.prepare(toy.graph_of([0, 1, 1, 2, 0, 0], [1, 0, 2, 1, 0, 1], toy.features(4)))
    matrix = jax.jit(lambda g: g.propagate(g.link_weights(loop=1.0), jnp.eye(4)))(graph)
    assert graph.degree.tolist() == [1, 3, 1, 0]
    assert matrix.tolist() == [[1, 1, 0, 0], [2, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("sizes", "shift"), [((8, 64, 3), 0), ((8, 4, 2), 0), ((8, 4, 3), 1), ((8, 64, 2), 1)]
)
def test_jraphs_padding_is_recognised_even_if_the_features_were_shifted(sizes, shift):
    padded = jraph.pad_with_graphs(PATH, *sizes)
    graph = jf.prepare(padded._replace(nodes=padded.nodes + shift))
    assert graph.node_mask.tolist() == [True] * 4 + [False] * 4
    assert graph.degree.tolist() == [1, 2, 1, 0, 0, 0, 0, 0]
    assert np.asarray(graph.mean_degree)[:4].tolist() == [1] * 4
    assert np.all(jf.prepare(padded, padded=False).node_mask)


def test_a_real_graph_is_padding_only_if_it_is_declared_so():
    blank, alone = PATH._replace(nodes=0 * PATH.nodes), toy.graph_of([0], [0], np.ones((1, 6)))
    for last in (blank, alone):
        batch = jraph.batch_np([PATH, last])
        assert np.all(jf.prepare(batch).node_mask)
        assert np.sum(jf.prepare(batch, padded=True).node_mask) == 4
    with pytest.raises(jf.InputError, match="no padding graph"):
        jf.prepare(PATH, padded=True)


@pytest.mark.parametrize("width", [24, 20_000])
def test_padded_batches_of_one_shape_are_prepared_to_one_shape(width):
    shapes, rng = set(), np.random.default_rng(0)
    for size in (10, 33, 60):
        nodes = np.float32(rng.random((size, width)) < 3 / width)
        ring = toy.ring(size)._replace(nodes=nodes, edges=np.ones(2 * size))
        batch = jraph.pad_with_graphs(ring, 64, 120)
        graph = jf.prepare(batch)
        assert isinstance(graph.nodes, SparseMatrix) == (width > 24)
        np.testing.assert_array_equal(graph.to_graphs_tuple().nodes, batch.nodes)
        shapes.add((jax.tree.structure(graph), *map(np.shape, jax.tree.leaves(graph))))
    assert len(shapes) == 1


def test_each_graph_of_a_batch_has_its_own_mean_degree():
    graph = jf.prepare(jraph.batch_np([PATH, toy.ring(4)]))
    assert graph.mean_degree.tolist() == [1] * 4 + [2] * 4


def test_a_traced_tuple_is_prepared_like_a_concrete_one():
    padded = jraph.pad_with_graphs(toy.random_graph(directed=True), 24, 64)
    traced = jax.jit(jf.prepare)(padded)
    concrete = jf.prepare(padded, padded=True, sparse_features=False)
    toy.assert_same(traced, concrete)


def test_features_are_stored_sparse_only_where_they_are_sparse():
    ring = toy.ring(20)
    sparse = jf.prepare(ring._replace(nodes=np.eye(20))).nodes
    assert isinstance(sparse, SparseMatrix)
    np.testing.assert_array_equal(jax.jit(SparseMatrix.todense)(sparse), np.eye(20))
    assert isinstance(jf.prepare(ring).nodes, jax.Array)


def test_the_tuple_comes_back_with_its_order_loops_and_data():
    first = toy.graph_of([2, 0, 1, 1], [1, 0, 0, 0], toy.features(3))
    parts = [part._replace(edges=np.arange(4.0), globals=np.ones(1)) for part in (first, PATH)]
    batch = jraph.batch_np(parts)
    toy.assert_same(jf.prepare(batch).to_graphs_tuple(), batch)

    loops_only = jf.prepare(batch).without_edges().to_graphs_tuple()
    assert (loops_only.senders.tolist(), loops_only.edges.tolist()) == ([0], [1.0])
    assert loops_only.n_edge.tolist() == [1, 0]


@pytest.mark.parametrize("sparse", [False, True])
def test_hidden_nodes_lose_their_features_edges_and_weight(sparse):
    plain, hidden = toy.random_graph(), np.arange(20) % 4 == 0
    graph = jax.jit(jf.Graph.without_nodes)(jf.prepare(plain, sparse_features=sparse), hidden)
    expected = toy.adjacency(plain) * np.outer(~hidden, ~hidden)
    np.testing.assert_array_equal(toy.adjacency(graph), expected)
    np.testing.assert_array_equal(graph.degree, expected.sum(axis=1))
    np.testing.assert_array_equal(graph.node_mask, ~hidden)
    np.testing.assert_array_equal(graph.to_graphs_tuple().nodes, plain.nodes * ~hidden[:, None])
    toy.assert_close(graph.mean_degree, expected.sum() / 15)


@pytest.mark.parametrize("end", ["senders", "receivers"])
@pytest.mark.parametrize("name", [*toy.FIVE, "mlp"])
def test_an_id_out_of_range_gives_nan_under_a_trace(name, end):
    model = toy.FIVE.get(name) or jf.models.MLP((8,), toy.CLASSES)
    params, graph = toy.random_params(model), toy.path()
    apply = jax.jit(lambda graph: model.apply(params, jf.prepare(graph, backend="csr")))
    assert np.isfinite(apply(graph)).all()
    for wrong in (4, -1, 200_000_000, -(2**31)):
        ids = np.r_[wrong, getattr(graph, end)[1:]]
        assert np.isnan(apply(graph._replace(**{end: ids}))).all()


def test_ids_that_are_no_integers_are_refused_under_a_trace():
    with pytest.raises(jf.InputError, match="must hold integer node ids"):
        jax.jit(jf.prepare)(toy.path()._replace(senders=np.float32([0.5, 1, 1, 2])))
