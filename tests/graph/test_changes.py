"""A change to a graph gives the same on the host, as one program, and under a trace."""

import contextlib

import jax
import jraph
import numpy as np

import jax_filler as jf
from jax_filler.graph import changes, thin_edges
from jax_filler.ops import bits
from tests import toy

KEY = jax.random.key(3)
BATCH = jraph.batch_np([toy.random_graph(1), toy.random_graph(2, directed=True)])
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(BATCH.senders))
SOME = np.arange(40) % 3 == 0


def prepared():
    return jf.prepare(BATCH, weights=WEIGHTS, sparse_features=True)


def changed(graph, key):
    return [
        *(jf.drop_edges(graph, rate, key=key) for rate in (0, 0.37, 1)),
        jf.drop_edges(graph, 0.5, key=key, touching=SOME),
        thin_edges(graph, 0.3, bits.named_key(key, "edges")),
        graph.without_nodes(SOME),
        graph.without_edges(),
    ]


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_the_three_ways_agree(monkeypatch):
    graph = prepared()
    on_host = changed(graph, KEY)
    toy.assert_close(jax.jit(changed)(graph, KEY), on_host, 1e-6)
    monkeypatch.setattr(changes, "_MOST_BYTES_ON_HOST", 0)
    large = changed(graph, KEY)
    toy.assert_close(large, on_host, 1e-6)
    assert on_host[1].nodes is large[1].nodes is graph.nodes  # methods know them by identity
    for result in (*on_host, *large):
        assert result.index.cols is graph.index.cols
        assert list(map(jax.typeof, jax.tree.leaves(result))) == list(
            map(jax.typeof, jax.tree.leaves(graph))
        )


def test_preparing_and_shifting_compile_nothing_and_a_model_one_program_each():
    model, keys = toy.FIVE["gat"], jax.random.split(KEY)
    jf.ops.describe_backend()  # the kernels' self-test, once for each process
    with compilations() as seen:
        changed(prepared(), bits.take_keys(keys, 1))
        ring = jf.prepare(toy.ring()).without_links([[0, 1]])
        noisy = [jf.add_edges(ring, share, key=KEY, room=1) for share in (0, 0.5, 1)]
        assert not seen
        params = model.init(KEY, noisy[0])
        for graph in noisy:
            model.apply(params, graph)
        assert len(seen) == 2


def test_with_room_a_higher_share_adds_the_same_edges_and_more():
    few, many = (toy.adjacency(jf.add_edges(toy.ring(), s, key=KEY, room=1)) for s in (0.2, 0.6))
    assert (few.sum(), many.sum(), many.max()) == (120, 160, 1)
    assert (few <= many).all()
    assert (few == few.T).all()


def test_a_replicated_graph_stays_so():
    graph = jf.replicate(prepared(), jax.devices("cpu"))
    for result in changed(graph, KEY):
        assert {leaf.sharding for leaf in jax.tree.leaves(result)} == {graph.links.sharding}
