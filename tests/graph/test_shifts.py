import jax
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.graph import thin_edges
from jax_filler.graph.wrong_edges import with_room
from tests import toy

KEY = jax.random.key(0)
RING = toy.ring(50)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_share_goes_in_both_directions_and_higher_rates_take_more(seed):
    before = toy.adjacency(RING)
    for rate in (0, 0.1, 0.5, 0.74, 1):
        graph = jf.drop_edges(RING, rate, key=jax.random.key(seed))
        after = toy.adjacency(graph)
        assert after.sum() == 100 - round(100 * rate)
        np.testing.assert_array_equal(after, after.T)
        np.testing.assert_array_equal(graph.degree, after.sum(axis=1))
        toy.assert_close(graph.mean_degree, after.sum() / 50)
        assert (after <= before).all()
        before = after


def test_the_key_decides_which_edges_go_and_their_order_does_not():
    def kept(graph, key):
        return toy.adjacency(jf.drop_edges(graph, 0.5, key=key))

    backwards = RING._replace(senders=RING.senders[::-1], receivers=RING.receivers[::-1])
    np.testing.assert_array_equal(kept(backwards, KEY), kept(RING, KEY))
    np.testing.assert_array_equal(kept(RING, jax.random.PRNGKey(0)), kept(RING, KEY))
    assert (kept(RING, jax.random.key(1)) != kept(RING, KEY)).any()


def test_a_directed_graph_loses_its_share():
    one_way = toy.graph_of(RING.senders[:50], RING.receivers[:50], RING.nodes)
    after = toy.adjacency(jf.drop_edges(one_way, 0.3, key=KEY))
    assert after.sum() == 35
    assert (after <= toy.adjacency(one_way)).all()


def test_only_edges_that_touch_the_given_nodes_count():
    touching = np.arange(50) < 9
    lost = toy.adjacency(RING) - toy.adjacency(jf.drop_edges(RING, 0.5, key=KEY, touching=touching))
    assert lost.sum() == 10
    assert not lost[9:, 9:].any()
    with pytest.raises(jf.InputError, match="boolean mask"):
        jf.drop_edges(RING, 0.5, key=KEY, touching=np.arange(9))


def test_padding_edges_are_no_part_of_the_share():
    padded = jf.prepare(jraph.pad_with_graphs(RING, 60, 300), padded=True)
    assert toy.adjacency(jf.drop_edges(padded, 0.5, key=KEY)).sum() == 50


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan")])
def test_a_rate_outside_zero_to_one_is_refused(rate):
    with pytest.raises(jf.InputError, match="between 0 and 1"):
        jf.drop_edges(RING, rate, key=KEY)


def test_thinning_drops_each_pair_on_its_own():
    graph, keys = jf.prepare(RING), jax.random.split(KEY, 2000)
    links = np.asarray(jax.jit(jax.vmap(lambda key: thin_edges(graph, 0.3, key).links))(keys))
    kept = links[:, np.asarray(graph.origin.slots)]
    np.testing.assert_array_equal(kept[:, :50], kept[:, 50:])
    np.testing.assert_allclose(kept.mean(axis=0), 0.7, atol=0.05)
    np.testing.assert_allclose(kept[:, :50].sum(axis=1).var(), 50 * 0.3 * 0.7, rtol=0.15)


def test_a_padded_tuple_loses_the_same_edges_to_its_padding_under_jit():
    parts = [g._replace(edges=10.0 * g.senders + g.receivers) for g in (toy.path(), toy.ring(6))]
    batch, keys = jraph.pad_with_graphs(jraph.batch_np(parts), 12, 20, 4), jax.random.split(KEY, 3)
    thinned = jax.device_get(jax.jit(jf.thin_edges)(batch, 0.5, keys))
    assert jax.tree.map(np.shape, toy.seed_of(thinned, 0)) == jax.tree.map(np.shape, batch)
    for seed, key in enumerate(keys):
        expected = jf.thin_edges(jf.prepare(batch), 0.5, key).to_graphs_tuple()
        found = toy.seed_of(thinned, seed)
        toy.assert_same(jraph.unpad_with_graphs(found), jraph.unpad_with_graphs(expected))
        assert (found.senders[found.n_edge[:2].sum() :] >= 10).all()
        assert found.n_edge.sum() == 20


def test_a_tuple_without_padding_is_refused_or_spoilt():
    batch = jraph.batch_np([toy.path(), toy.ring(6)])
    for graph in (RING, batch):
        with pytest.raises(jf.InputError, match="no padding graph"):
            jf.thin_edges(graph, 0.5, KEY)
    assert np.isnan(jax.jit(jf.thin_edges)(batch, 0.5, KEY).nodes).all()


def test_a_batch_of_keys_gives_a_graph_for_each():
    keys = jax.random.split(KEY, 2)
    both = jax.jit(lambda graph: jf.drop_edges(graph, 0.5, key=keys))(jf.prepare(RING))
    toy.assert_same(toy.seed_of(both, 1), jf.drop_edges(RING, 0.5, key=keys[1]))


def test_added_edges_are_new_undirected_and_last():
    ring = RING._replace(edges=np.ones((100, 2)))
    graph = jf.add_edges(ring, 0.5, key=KEY)
    after, plain = toy.adjacency(graph), graph.to_graphs_tuple()
    assert (after.sum(), after.max(), plain.n_edge.tolist()) == (150, 1, [150])
    np.testing.assert_array_equal(after, after.T)
    np.testing.assert_array_equal(graph.degree, after.sum(axis=1))
    np.testing.assert_array_equal(plain.senders[:100], RING.senders)
    np.testing.assert_array_equal(plain.edges[:, 0], np.arange(150) < 100)
    np.testing.assert_array_equal(plain.nodes, RING.nodes)
    np.testing.assert_array_equal(
        toy.adjacency(jf.add_edges(ring, 0, key=KEY)), toy.adjacency(ring)
    )


def test_no_edge_is_added_at_a_hidden_node():
    graph = jax.jit(jf.Graph.without_nodes)(jf.prepare(RING), np.arange(50) >= 26)
    after = toy.adjacency(jf.add_edges(graph, 2, key=KEY))
    assert after.sum() == after[:26, :26].sum() == 150


def test_edges_can_be_added_until_the_graph_is_full():
    assert toy.adjacency(jf.add_edges(toy.ring(5), 1, key=KEY)).sum() == 20
    with pytest.raises(jf.InputError, match="only 5 such pairs"):
        jf.add_edges(toy.ring(5), 2, key=KEY)
    with pytest.raises(jf.InputError, match="single graph"):
        jf.add_edges(jraph.batch_np([toy.path(), toy.ring(4)]), 1, key=KEY)


@pytest.mark.parametrize("seed", range(8))
def test_added_edges_keep_to_their_nodes_and_can_fill_all_that_is_allowed(seed):
    rng = np.random.default_rng(seed)
    (touching, is_item), classes = rng.random((2, 20)) < 0.4, rng.integers(3, size=20)
    unlike = is_item[:, None] != is_item if seed % 2 else ~np.eye(20, dtype=bool)
    given = np.triu(unlike & (rng.random((20, 20)) < 0.2))
    given |= given.T
    plain = toy.graph_of(*given.nonzero(), toy.features(20))
    graph = jf.drop_edges(jf.prepare(plain, is_item=is_item if seed % 2 else None), 0.3, key=KEY)
    allowed = unlike & ~given & (classes[:, None] != classes) & (touching[:, None] | touching)
    share, options = allowed.sum() / graph.links.sum(), {"touching": touching, "classes": classes}
    grown = jf.add_edges(graph, float(share), key=KEY, **options)
    np.testing.assert_array_equal(toy.adjacency(grown), toy.adjacency(graph) + allowed)
    with pytest.raises(jf.InputError, match=f"only {allowed.sum() // 2} such pairs"):
        jf.add_edges(graph, float(share) + 0.2, key=KEY, **options)


def test_concerted_edges_come_from_one_other_class_at_each_victim():
    graph, nodes = jf.prepare(toy.ring(400)), np.arange(400)
    classes, victims = np.minimum(nodes % 6, 4), nodes < 5
    noisy = with_room(graph, 1, jax.random.key(0), victims, classes, is_concerted=True)(20 / 400)
    added = toy.adjacency(noisy) - toy.adjacency(graph)
    assert (added == added.T).all()
    assert (added.sum(), added.max()) == (40, 1)
    for victim in range(5):
        (decoy,) = set(classes[5:][added[victim, 5:] > 0])
        assert decoy != classes[victim]
