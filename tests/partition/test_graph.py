from unittest import mock

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.graph.partitioning import cut, cutting
from jax_filler.models import GAT, GCN, SAGE
from tests import dense_reference, toy
from tests.partition.cases import KEY, NODES, PLAIN, graphs, on_both, plain


@pytest.mark.parametrize("seed", range(30))
def test_a_route_brings_each_part_its_halo_in_little_more_room(seed):
    rng = np.random.default_rng(seed)
    count, nodes = rng.integers(3, 20), 4000
    owners = rng.integers(count, size=nodes)
    places = cutting.ranks(owners)
    # Each part reads mostly from the next, which one hop would pad to `count` times its size.
    chances = [np.where(owners == (p + 1) % count, 0.7, 0.002 * seed) for p in range(count)]
    halos = [np.flatnonzero((rng.random(nodes) < c) & (owners != p)) for p, c in enumerate(chances)]
    route, held = cutting.plan_route(halos, owners, places), cutting.groups(owners, count)
    for table in route.hops:
        held = [np.concatenate([held[s][table[s, t]] for s in range(count)]) for t in range(count)]
    for part, halo in enumerate(halos):
        assert held[part][route.arrivals[part]].tolist() == halo.tolist()
    assert route.halo_rows <= 2.5 * max(map(len, halos))


@pytest.mark.parametrize("has_metis", [False, True])
def test_no_part_of_a_star_has_much_more_than_its_share(has_metis):
    if has_metis:
        pytest.importorskip("pymetis")
    leaves, hub = np.arange(1, 4000), np.zeros(3999, int)
    star = toy.graph_of(np.r_[leaves, hub], np.r_[hub, leaves], toy.features(4000))
    with mock.patch.object(cutting, "has_metis", return_value=has_metis):
        layout = cut(star, 8)
    assert layout.rows + layout.route.halo_rows < 1.1 * 4000 / 8
    assert layout.slots < 1.1 * 12_000 / 8


def test_metis_finds_communities_that_ranges_miss():
    pytest.importorskip("pymetis")
    graph, _ = plain(nodes=4000)
    with mock.patch.object(cutting, "has_metis", return_value=False):
        in_ranges = cut(graph, 4)
    assert 10 * cut(graph, 4).route.halo_rows < in_ranges.route.halo_rows


@pytest.mark.parametrize("sparse_features", [False, True])
def test_it_reads_as_the_whole_graph(sparse_features):
    whole, parts = graphs(sparse_features=sparse_features)
    assert parts.parts.index.hubs is not None
    for name in ("degree", "node_mask", "numbers", "links", "loops", "mean_degree"):
        toy.assert_same(getattr(parts, name), getattr(whole, name))
    toy.assert_same(parts.index, whole.index)
    toy.assert_same(toy.adjacency(parts), toy.adjacency(whole))
    toy.assert_same(parts.to_graphs_tuple(), PLAIN)
    for leaf in jax.tree.leaves(parts):
        assert not leaf.ndim or 4 * len(leaf.addressable_shards[0].data) == len(leaf)


SOME = np.arange(NODES) % 7 == 0
CHANGES = {
    "drop_edges": lambda graph: jf.drop_edges(graph, 0.4, key=KEY, touching=SOME),
    "without_nodes": lambda graph: graph.without_nodes(SOME).as_new(~SOME),
    "without_edges": lambda graph: graph.without_edges(),
    "without_links": lambda graph: graph.without_links(np.c_[PLAIN.senders, PLAIN.receivers][::3]),
    "add_edges": lambda graph: jf.add_edges(graph, 0.3, key=KEY),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gives_the_whole_graphs_result_in_parts(name):
    def changed(graph):
        graph = CHANGES[name](graph)
        if graph.is_divided:
            assert all(not x.ndim or not x.is_fully_replicated for x in jax.tree.leaves(graph))
        return toy.adjacency(graph), graph.degree, graph.mean_degree, graph.node_mask, graph.numbers

    on_both(changed, 1e-6)


@pytest.mark.parametrize("name", toy.FIVE)
def test_outputs_equal_the_dense_reference(name):
    model = toy.FIVE[name]
    params, parts = toy.random_params(model), graphs(sparse_features=name == "sage")[1]
    expected = dense_reference.forward(model, params, toy.adjacency(PLAIN), PLAIN.nodes)
    toy.assert_close(model.apply(params, parts), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "csr", "segment", "bucketed", "dense"])
def test_gradients_under_dropout_equal_one_devices_on_every_back_end(backend):
    model = GAT((8,), 3, heads=2, input_dropout=0.2)
    weights = np.random.default_rng(0).normal(size=(NODES, 3))

    def loss(params, graph):
        return (model.apply(params, jf.graph.thin_edges(graph, 0.3, KEY), key=KEY) * weights).sum()

    gradient = jax.jit(jax.value_and_grad(loss))
    params = toy.random_params(model)
    expected = gradient(params, graphs()[0])
    # In ranges, so that the halo takes one hop where METIS's takes two.
    owners = np.arange(NODES) % 4 if backend == "segment" else None
    parts = jf.partition(PLAIN, jax.devices(), owners=owners, backend=backend)
    assert (parts.parts.index.local.buckets is not None) == (backend == "bucketed")
    toy.assert_close(gradient(params, parts), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GCN, SAGE])
def test_weights_and_given_loops_count_as_on_one_device(kind):
    weights = np.random.default_rng(0).random(len(PLAIN.senders))
    model = kind((8,), 3, counts_loops=True)
    params = toy.random_params(model)
    found = model.apply(params, jf.partition(PLAIN, jax.devices()[:3], weights=weights))
    toy.assert_close(found, model.apply(params, jf.prepare(PLAIN, weights=weights)))


def test_one_device_gives_a_plain_graph():
    graph = jf.partition(graphs()[1], jax.devices()[1:2])
    assert type(graph) is jf.Graph
    assert graph.degree.devices() == {jax.devices()[1]}


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        (PLAIN, {"devices": None}, "devices must be a list"),
        (PLAIN, {"owners": np.arange(NODES)}, "from 0 to 3"),
        (PLAIN, {"backend": "fast"}, "back end"),
        (toy.ring(3), {}, "3 parts at most"),
        (toy.ring(6)._replace(n_node=np.array([3, 3]), n_edge=np.array([6, 6])), {}, "single"),
    ],
)
def test_bad_input_is_refused(graph, options, cause):
    with pytest.raises(jf.InputError, match=cause):
        jf.partition(graph, **{"devices": jax.devices()} | options)
