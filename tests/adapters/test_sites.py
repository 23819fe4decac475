"""What a site sees and computes, in models of other shapes than a plain stack."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler import adapters
from jax_filler.adapters.padding import padded_tuple
from jax_filler.core import Corrector, uncorrected

rng = np.random.default_rng(2)


def draw(*shape):
    return rng.normal(size=shape).astype(np.float32)


def with_filler(params, kernels):
    fillers = {"kernel": None, "exponent": np.float32(0)}  # a scale of 1
    sites = {name: {"filler": fillers | {"kernel": kernel}} for name, kernel in kernels.items()}
    return {**params, "corrections": sites}


def fresh(module, graph):
    """Random variables, without the cost of compiling `init`."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), graph)
    return jax.tree.map(lambda leaf: 0.5 * draw(*leaf.shape), shapes)


def aggregated_again(model, params, graph, other):
    """The last site's input in a pass on `graph`, and its result on `other`."""
    seen = []

    def hook(site):
        seen.append((site.h, site.aggregate(other, site.h)))
        return uncorrected(site)

    model.forward(params, graph, hook)
    return seen[-1]


@pytest.mark.parametrize("rate", [0.0, 0.5, 1.0])
def test_layers_see_what_jraph_would_pad(graph, rate):
    pair = jraph.batch_np([graph._replace(globals=draw(1, 2)) for _ in range(2)])
    dropped = jf.drop_edges(pair, rate, key=jax.random.key(0))
    plain, found = dropped.to_graphs_tuple(), jax.jit(padded_tuple)(dropped)
    expected = jraph.pad_with_graphs(plain, n_node=33, n_edge=89, n_graph=3)
    for field in ("senders", "receivers", "n_node", "n_edge"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field))
    np.testing.assert_array_equal(found.edges[: len(plain.edges)], plain.edges)
    np.testing.assert_array_equal(found.globals[:2], plain.globals)


def test_declared_padding_and_a_graph_without_edges(graph, weighted_mean):
    def conv(weights, graph, h):
        return (h + weighted_mean(h, graph.senders, graph.receivers, graph.edges)) @ weights

    weights, padded = draw(5, 3), jf.prepare(jraph.pad_with_graphs(graph, 20, 64), padded=True)
    model, params = adapters.from_layers({"conv": conv}, weights, padded)
    empty = graph._replace(
        senders=graph.senders[:0],
        receivers=graph.receivers[:0],
        edges=graph.edges[:0],
        n_edge=np.int32([0]),
    )
    np.testing.assert_allclose(model.apply(params, empty), graph.nodes @ weights, atol=1e-5)


def test_jraph_closures_with_sparse_features(graph, sparser):
    weights = {"w1": draw(5, 4), "w2": draw(4, 3), "query": draw(6, 1)}

    def layers(weights):
        convolution = jraph.GraphConvolution(lambda h: h @ weights["w1"], add_self_edges=True)
        attention = jraph.GAT(
            lambda h: h @ weights["w2"],
            lambda sent, received, _: jnp.hstack([sent, received]) @ weights["query"],
            lambda z: z,
        )
        return convolution, attention

    @jax.jit
    def apply(weights, graph):
        convolution, attention = layers(weights)
        return adapters.site("gat", attention)(adapters.site("gcn", convolution)(graph))

    @jax.jit
    def hand_wired(kernels, graph):
        for layer, name in zip(layers(weights), ("gcn", "gat"), strict=True):
            graph = graph._replace(nodes=layer(graph).nodes + graph.nodes @ kernels[name])
        return jnp.sin(graph.nodes).sum()

    stored_sparse = jf.prepare(graph, sparse_features=True)
    model, params = adapters.from_apply(apply, weights, stored_sparse)
    assert model.sites[0].reads_features

    def loss(kernels, graph):
        return jnp.sin(model.apply(with_filler(params, kernels), graph)).sum()

    kernels = {"gcn": draw(5, 4), "gat": draw(4, 3)}
    traced = jax.jit(jax.value_and_grad(loss)).trace(kernels, stored_sparse)
    assert "f32[16,5]" not in str(traced.jaxpr)  # the features are never made dense
    found = traced.lower().compile()(kernels, stored_sparse.with_links(sparser.links))
    expected = jax.value_and_grad(hand_wired)(kernels, sparser.to_graphs_tuple())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), found, expected)


def test_graph_network_with_edge_states_and_globals(graph, sparser):
    weights = {
        "edge": [draw(13, 2) / 3, draw(10, 2) / 3],
        "node": [draw(11, 3) / 3, draw(9, 3) / 3],
        "global": [draw(7, 2) / 9, draw(7, 2) / 9],
    }

    def layer(weights, number):
        def update(part):
            return jraph.concatenated_args(lambda x: jnp.tanh(x @ weights[part][number]))

        return jraph.GraphNetwork(update("edge"), update("node"), update("global"))

    layers = {f"block{i}": lambda w, graph, h, i=i: layer(w, i)(graph) for i in range(2)}
    whole = jf.prepare(graph._replace(globals=draw(1, 2)))
    fewer = whole.with_links(sparser.links)
    model, params = adapters.from_layers(layers, weights, whole)

    h, found = jax.jit(aggregated_again, static_argnums=0)(model, params, whole, fewer)
    by_hand = jax.jit(lambda graph: layer(weights, 1)(layer(weights, 0)(graph)._replace(nodes=h)))
    np.testing.assert_allclose(found, by_hand(fewer.to_graphs_tuple()).nodes, atol=1e-5)


def test_what_the_model_derives_from_the_edges_follows_the_graph(graph):
    """The adjacency is built outside the site, whose arguments hold several node arrays."""

    def adjacency(graph, xp):
        one_hot = xp.eye(len(graph.nodes))
        matrix = one_hot[graph.receivers].T @ one_hot[graph.senders] + one_hot
        return matrix / matrix.sum(axis=1, keepdims=True)

    def apply(weights, graph):
        hop = adapters.site("hop", lambda matrix, start, h: 0.9 * matrix @ h + 0.1 * start)
        matrix, start = adjacency(graph, jnp), graph.nodes @ weights
        return hop(matrix, start, hop(matrix, start, start))

    weights = draw(5, 3)
    model, params = adapters.from_apply(apply, weights, graph)
    assert [site.name for site in model.sites] == ["hop", "hop#2"]
    noisy = jf.add_edges(graph, 0.5, key=jax.random.key(0))
    h, found = jax.jit(aggregated_again, static_argnums=0)(model, params, jf.prepare(graph), noisy)
    start = graph.nodes @ weights
    np.testing.assert_allclose(h, 0.9 * adjacency(graph, np) @ start + 0.1 * start, atol=1e-5)
    expected = 0.9 * adjacency(noisy.to_graphs_tuple(), np) @ h + 0.1 * start
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_linen_remat_scan_and_inheritance(graph, sparser, weighted_mean):
    class Base(nn.Module):
        def __call__(self, h, graph):
            return weighted_mean(h, graph.senders, graph.receivers, graph.edges)

    class Conv(Base):
        @nn.compact
        def __call__(self, h, graph):
            return nn.Dense(3, use_bias=False)(super().__call__(h, graph))

    class Step(Conv):
        def __call__(self, h, graph):
            return super().__call__(h, graph), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, graph):
            h = nn.remat(Conv)(name="first")(graph.nodes, graph)
            steps = nn.scan(
                Step,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=2,
            )
            return steps(name="rest")(h, graph)[0]

    variables = fresh(Net(), graph)
    model, params = adapters.from_linen(Net(), variables, graph, sites=["first", "rest"])
    kernels = {"first": draw(5, 3), "rest": draw(3, 3), "rest#2": draw(3, 3)}
    assert [site.name for site in model.sites] == list(kernels)

    plain, h = sparser.to_graphs_tuple(), graph.nodes
    matrix = np.zeros((16, 16))
    np.add.at(matrix, (plain.receivers, plain.senders), np.asarray(plain.edges)[:, 0])
    matrix /= 1 + np.bincount(plain.receivers, minlength=16)[:, None]
    first, rest = (variables["params"][name]["Dense_0"]["kernel"] for name in ("first", "rest"))
    for weight, kernel in zip((first, *rest), kernels.values(), strict=True):
        h = matrix @ h @ weight + h @ kernel
    np.testing.assert_allclose(model.apply(with_filler(params, kernels), sparser), h, atol=1e-4)


def test_padding_node_stays_out_of_gradients_and_of_updates(graph):
    """Each division here gives NaN on a node of zeros, or on one without a loop."""
    nodes = np.arange(16, dtype=np.int32)
    looped = graph._replace(
        nodes=draw(16, 5),
        edges=None,
        senders=np.append(graph.senders, nodes),
        receivers=np.append(graph.receivers, nodes),
        n_edge=graph.n_edge + 16,
    )

    def heads(weights, graph, h):
        unit = h / jnp.linalg.norm(h, axis=1, keepdims=True)
        total = jraph.segment_sum(unit[graph.senders], graph.receivers, len(h))
        count = jraph.segment_sum(jnp.ones(len(graph.senders)), graph.receivers, len(h))
        return (total / count[:, None] @ weights).reshape(-1, 2, 3)

    layers = {"heads": (heads, lambda _, z, h: (z - z.mean(axis=0)).sum(axis=1))}
    model, params = adapters.from_layers(layers, draw(5, 6), looped)
    assert model.sites[0].width == 6

    def loss(params, graph):
        return jnp.sin(model.forward(params, jf.prepare(graph), Corrector(params))).sum()

    # A plain tuple under the trace, as in a user's own jitted step.
    gradient = jax.jit(jax.grad(loss))(params, looped)["params"]["original"]
    assert np.isfinite(gradient).all()
    assert np.abs(gradient).max() > 0
