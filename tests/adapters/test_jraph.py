"""Models as jraph's users write them: its own layers, padded batches, seeds and random streams."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from jraph import GraphConvolution

import jax_filler as jf
from jax_filler import adapters
from tests import toy

KEY = jax.random.key(0)
BATCH = jraph.pad_with_graphs(jraph.batch_np([toy.path(), toy.ring(6)]), 12, 20, 4)
WEIGHTS = toy.randomised({"in": np.zeros((6, 4)), "node": np.zeros((8, 3))})
HOP = GraphConvolution(lambda h: h, add_self_edges=True)  # made before any adapter is called


def with_filler(params, kernels):
    sites = {name: {"kernel": k, "exponent": np.float32(0)} for name, k in kernels.items()}
    return jf.with_correction(params, "filler", sites)


def interaction(weights):
    return jraph.InteractionNetwork(
        lambda edges, sent, received: sent,
        lambda nodes, messages: jnp.hstack([nodes, messages]) @ weights["node"],
    )


def test_jraphs_layers_are_sites_without_an_edit():
    attention = jraph.GAT(lambda h: h, lambda sent, received, _: sent[:, :1] * received[:, :1])

    def apply(weights, graph, wrap=lambda name, layer: layer):
        convolution = GraphConvolution(lambda h: h @ weights["in"])
        graph = wrap("GraphConvolution", convolution)(graph)
        graph = graph._replace(nodes=graph.nodes + wrap("GraphConvolution#2", HOP)(graph).nodes)
        return wrap("InteractionNetwork", interaction(weights))(wrap("GAT", attention)(graph))

    sites, tracer = [GraphConvolution, jraph.GAT, jraph.InteractionNetwork], sys.gettrace()
    model, params = adapters.from_apply(jax.jit(apply), WEIGHTS, BATCH, sites=sites)
    assert sys.gettrace() is tracer
    assert model.sites[0].reads_features
    kernels = toy.randomised({s.name: np.zeros((s.input_widths[-1], s.width)) for s in model.sites})

    def corrected(name, layer):
        return lambda graph: graph._replace(nodes=layer(graph).nodes + graph.nodes @ kernels[name])

    expected = jax.jit(lambda graph: apply(WEIGHTS, graph, corrected).nodes)(BATCH)
    toy.assert_close(model.apply(with_filler(params, kernels), BATCH)[:10], expected[:10])
    with pytest.raises(jf.InputError, match="'GAT' never fires"):
        adapters.from_apply(lambda w, graph: HOP(graph), WEIGHTS, BATCH, sites=jraph.GAT)


def classify(weights, graph):
    """Its one layer pools its own new nodes, and a readout that passes no messages follows."""
    graph = jraph.GraphNetwork(
        lambda edges, sent, received, _: sent,
        lambda nodes, sent, received, _: (nodes + received) @ weights["in"],
        lambda nodes, edges, _: nodes,
    )(graph)
    graph = jraph.GraphNetwork(None, None, lambda n, e, pooled: pooled @ weights["node"][:4])(graph)
    return graph._replace(globals=graph.globals * jraph.get_graph_padding_mask(graph)[:, None])


def test_a_model_for_whole_graphs_gives_a_row_for_each_and_sees_the_correction():
    with pytest.raises(jf.InputError, match=r"returns the `\.globals`"):
        adapters.from_apply(classify, WEIGHTS, BATCH)
    model, params = adapters.from_apply(
        lambda *given: classify(*given).globals, WEIGHTS, BATCH, sites=jraph.GraphNetwork
    )
    assert model.predicts_graphs
    kernel = toy.randomised(np.zeros((6, 4)), seed=1)
    thinned = jf.drop_edges(BATCH, 0.5, key=KEY)
    h = (BATCH.nodes + toy.adjacency(thinned) @ BATCH.nodes) @ WEIGHTS["in"] + BATCH.nodes @ kernel
    pooled = np.stack([h[:4].sum(axis=0), h[4:10].sum(axis=0), np.zeros(4), np.zeros(4)])
    logits = model.apply(with_filler(params, {"GraphNetwork": kernel}), thinned)
    toy.assert_close(logits, pooled @ WEIGHTS["node"][:4])


class Net(nn.Module):
    noise: float = 0.0

    @nn.compact
    def __call__(self, graph):
        logits = GraphConvolution(nn.Dense(3))(graph).nodes
        if self.noise:
            logits += self.noise * jax.random.normal(self.make_rng("noise"), (3,))
        return logits


SEEDS = toy.stacked(
    [toy.randomised(jax.eval_shape(Net().init, KEY, BATCH), seed) for seed in range(2)]
)
FIRST = toy.seed_of(SEEDS, 0)


def test_weights_may_be_stacked_or_traced():
    expected = jax.jit(jax.vmap(Net().apply, (0, None)))(SEEDS, BATCH)
    model, params = adapters.from_linen(Net(), SEEDS, BATCH, sites=GraphConvolution)
    toy.assert_same(model.original(params), SEEDS)
    toy.assert_close(jax.vmap(model.apply, (0, None))(params, BATCH), expected)

    def attached(variables, graph):
        model, params = adapters.from_linen(Net(), variables, graph, sites=GraphConvolution)
        return model.apply(params, graph)

    toy.assert_close(jax.jit(jax.vmap(attached, (0, None)))(SEEDS, BATCH), expected)
    gradients = [
        jax.jit(jax.grad(lambda variables, run=run: run(variables, BATCH).sum()))(FIRST)
        for run in (attached, Net().apply)
    ]
    toy.assert_close(*gradients)


def test_a_fault_in_traced_weights_is_raised_when_the_program_runs():
    def centred(weights, graph):
        h = graph.nodes @ weights["in"]
        return h - h.mean(axis=0)

    attach = jax.jit(lambda weights: adapters.from_apply(centred, weights, BATCH)[1])
    with pytest.raises(Exception, match="differ from the model's own"):
        jax.block_until_ready(attach(WEIGHTS))


def test_a_stack_of_equinox_modules_shares_its_integer_arrays():
    eqx = pytest.importorskip("equinox")

    class Columns(eqx.Module):
        kernel: jax.Array
        chosen: jax.Array

        def __call__(self, graph):
            return (graph.nodes @ self.kernel)[:, self.chosen]

    kernels = np.stack([WEIGHTS["in"], -WEIGHTS["in"]])
    model, params = adapters.from_equinox(Columns(kernels, np.array([[2, 0], [2, 0]])), BATCH)
    expected = (BATCH.nodes @ kernels)[..., [2, 0]]
    toy.assert_close(jax.vmap(model.apply, (0, None))(params, BATCH), expected)
    with pytest.raises(jf.InputError, match="differ in 'chosen'"):
        adapters.from_equinox(Columns(kernels, np.array([[2, 0], [1, 0]])), BATCH)


def test_a_stack_of_nnx_modules_with_dropout_streams_and_a_jraph_layer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Dropping(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(6, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, graph):
            return self.dropout(GraphConvolution(self.linear)(graph).nodes)

    nets = nnx.jit(nnx.vmap(lambda key: Dropping(nnx.Rngs(key))))(jax.random.split(KEY))
    nets.eval()
    model, params = adapters.from_nnx(nets, BATCH, sites=GraphConvolution)
    expected = nnx.jit(nnx.vmap(lambda net: net(BATCH)))(nets)
    toy.assert_close(jax.vmap(model.apply, (0, None))(params, BATCH), expected)


def test_a_models_own_rngs_are_passed_on():
    net, given, other = Net(noise=1.0), {"noise": KEY}, {"noise": jax.random.key(1)}
    with pytest.raises(jf.InputError, match="pass its `rngs`"):
        adapters.from_linen(net, FIRST, BATCH)
    model, params = adapters.from_linen(net, FIRST, BATCH, sites=GraphConvolution, rngs=given)
    own = jax.jit(lambda rngs: net.apply(FIRST, BATCH, rngs=rngs))
    toy.assert_close(model.apply(params, BATCH), own(given))
    toy.assert_close(model.apply(params, BATCH, rngs=other), own(other))
    assert np.abs(model.apply(params, BATCH, key=KEY) - own(given)).max() > 0.01


@pytest.mark.parametrize("framework", ["haiku", "equinox", "flax.nnx"])
def test_each_framework_gets_the_key_in_its_own_way(framework):
    library = pytest.importorskip(framework, exc_type=ImportError)

    def noisy(graph, key):
        return graph.nodes + jax.random.normal(key, (6,))

    if framework == "haiku":
        net = library.transform(lambda graph: noisy(graph, library.next_rng_key()))
        model, params = adapters.from_haiku(net, {}, BATCH, rngs=KEY)
        expected = net.apply({}, KEY, BATCH)
    elif framework == "equinox":
        net = type("Net", (library.Module,), {"__call__": lambda _, g, *, key: noisy(g, key)})()
        model, params = adapters.from_equinox(net, BATCH, rngs=KEY)
        expected = net(BATCH, key=KEY)
    else:
        net = type("Net", (library.Module,), {"__call__": lambda _, g, *, rngs: noisy(g, rngs())})()
        model, params = adapters.from_nnx(net, BATCH, rngs=KEY)
        expected = net(BATCH, rngs=library.Rngs(KEY))
    toy.assert_close(model.apply(params, BATCH)[:10], expected[:10])
