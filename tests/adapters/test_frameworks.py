"""One model, written as the users of each framework write it, against a hand-wired dense one.

h = relu(batch_norm(conv1(x)));  h = h + relu(conv2(h));  logits = h @ head
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from jax_filler import adapters
from jax_filler.core import as_arrays

rng = np.random.default_rng(1)
SHAPES = {"w1": (5, 4), "b1": (4,), "w2": (4, 4), "b2": (4,), "head": (4, 3), "mean": (4,)}
W = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
W["var"] = rng.uniform(0.5, 2, 4).astype(np.float32)


def hand_wired(graph, corrections, xp=np):
    """The logits, and each layer's input and aggregation. `graph` is a plain tuple."""
    adjacency = np.zeros((16, 16))
    np.add.at(adjacency, (graph.receivers, graph.senders), np.asarray(graph.edges)[:, 0])
    adjacency /= 1 + np.bincount(graph.receivers, minlength=16)[:, None]
    degree = np.bincount(graph.receivers[graph.senders != graph.receivers], minlength=16)
    inputs, aggregations = [], []

    def conv(number, h):
        inputs.append(h)
        aggregations.append(xp.asarray(adjacency) @ h @ W[f"w{number}"])
        z = aggregations[-1] + W[f"b{number}"]
        if corrections:
            filler, buffer = (corrections[number - 1][kind] for kind in ("filler", "buffer"))
            term = sum(x @ buffer[f"kernel_{i}"] for i, x in enumerate(inputs)) + buffer["bias"]
            z = z + h @ filler["kernel"] / (1 + degree.mean()) + term / (1 + degree)[:, None]
        return z

    h = xp.maximum((conv(1, np.asarray(graph.nodes)) - W["mean"]) / np.sqrt(W["var"] + 1e-5), 0)
    return (h + xp.maximum(conv(2, h), 0)) @ W["head"], inputs, aggregations


class Attached(NamedTuple):
    model: Any
    params: Any
    own_apply: Any  # from the weights in the user's form


def linen(graph, mean):
    class Conv(nn.Module):
        @nn.compact
        def __call__(self, graph):
            h = mean(graph.nodes, graph.senders, graph.receivers, graph.edges)
            return graph._replace(nodes=nn.Dense(4)(h))

    class Net(nn.Module):
        @nn.compact
        def __call__(self, graph, train=False):
            z = Conv(name="conv1")(graph).nodes
            h = nn.relu(nn.BatchNorm(True, use_bias=False, use_scale=False)(z))
            h = nn.Dropout(0.5, deterministic=not train)(h)
            h = h + nn.relu(Conv(name="conv2")(graph._replace(nodes=h)).nodes)
            return nn.Dense(3, use_bias=False)(h)

    variables = {
        "params": {
            "conv1": {"Dense_0": {"kernel": W["w1"], "bias": W["b1"]}},
            "conv2": {"Dense_0": {"kernel": W["w2"], "bias": W["b2"]}},
            "Dense_0": {"kernel": W["head"]},
        },
        "batch_stats": {"BatchNorm_0": {"mean": W["mean"], "var": W["var"]}},
    }
    apply = jax.jit(Net().apply)
    apply(variables, graph)

    def train_apply(variables, graph, key):
        return Net().apply(variables, graph, train=True, rngs={"dropout": key})

    sites = ["conv1", "conv2"]
    attached = adapters.from_linen(apply, variables, graph, sites=sites, train_apply=train_apply)
    return Attached(*attached, apply)


def nnx(graph, mean):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it breaks on some jax releases

    class Conv(nnx.Module):
        def __init__(self, width, rngs):
            self.linear = nnx.Linear(width, 4, rngs=rngs)

        def __call__(self, x, senders, receivers, edge_weight):
            return self.linear(mean(x, senders, receivers, edge_weight))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.convs = nnx.List([Conv(5, rngs), Conv(4, rngs)])
            self.norm = nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.head = nnx.Linear(4, 3, use_bias=False, rngs=rngs)

        def __call__(self, graph):
            edges = graph.senders, graph.receivers, graph.edges
            h = self.dropout(nnx.relu(self.norm(self.convs[0](graph.nodes, *edges))))
            return self.head(h + nnx.relu(self.convs[1](h, *edges)))

    net = Net(nnx.Rngs(0))
    for number, conv in enumerate(net.convs, 1):
        conv.linear.kernel[...], conv.linear.bias[...] = W[f"w{number}"], W[f"b{number}"]
    net.head.kernel[...], net.norm.mean[...], net.norm.var[...] = W["head"], W["mean"], W["var"]
    apply = nnx.jit(lambda net, graph: net(graph))
    with pytest.raises(jf.InputError, match="input of site 'convs/1' is still random"):
        adapters.from_nnx(net, graph, sites=Conv)
    net.eval()
    apply(net, graph)
    attached = adapters.from_nnx(net, graph, sites=Conv, apply=apply)
    assert type(net.convs[0]) is Conv
    return Attached(*attached, apply)


def equinox(graph, mean):
    eqx = pytest.importorskip("equinox")

    class Conv(eqx.Module):
        linear: eqx.nn.Linear

        def __call__(self, x, graph):
            return jax.vmap(self.linear)(mean(x, graph.senders, graph.receivers, graph.edges))

    class Net(eqx.Module):
        convs: list
        statistics: eqx.nn.StateIndex
        dropout: eqx.nn.Dropout
        head: jax.Array
        activation: Any

        def __init__(self):
            self.convs = [Conv(linear(1)), Conv(linear(2))]
            self.statistics = eqx.nn.StateIndex((W["mean"], W["var"]))
            self.dropout, self.head, self.activation = eqx.nn.Dropout(0.5), W["head"], jax.nn.relu

        def __call__(self, graph, state, key=None):
            centre, variance = state.get(self.statistics)
            z = (self.convs[0](graph.nodes, graph) - centre) / jnp.sqrt(variance + 1e-5)
            h = self.dropout(self.activation(z), key=key)
            return (h + self.activation(self.convs[1](h, graph))) @ self.head, state

    def linear(number):
        weights = W[f"w{number}"].T, W[f"b{number}"]
        fresh = eqx.nn.Linear(len(weights[0].T), 4, key=jax.random.key(0))
        return eqx.tree_at(lambda layer: (layer.weight, layer.bias), fresh, weights)

    net, state = eqx.nn.make_with_state(Net)()
    with pytest.raises(jf.InputError, match="still random"):
        adapters.from_equinox(net, graph, sites=Conv, state=state)
    net = eqx.nn.inference_mode(net)
    apply = eqx.filter_jit(lambda net, state, graph: net(graph, state))
    apply(net, state, graph)
    sites = ["convs.0", "convs/1"]
    attached = adapters.from_equinox(net, graph, sites=sites, state=state, apply=apply)
    return Attached(*attached, lambda own, graph: apply(*own, graph)[0])


def haiku(graph, mean):
    hk = pytest.importorskip("haiku")

    class Conv(hk.Module):
        def __call__(self, graph, h):
            return hk.Linear(4)(mean(h, graph.senders, graph.receivers, graph.edges))

    def net(graph):
        z = Conv()(graph, graph.nodes)
        h = jax.nn.relu(hk.BatchNorm(False, False, 0.9)(z, is_training=False))
        return hk.Linear(3, with_bias=False)(h + jax.nn.relu(Conv()(graph, h)))

    params = {
        "conv/linear": {"w": W["w1"], "b": W["b1"]},
        "conv_1/linear": {"w": W["w2"], "b": W["b2"]},
        "linear": {"w": W["head"]},
    }
    state = {f"batch_norm/~/{name}_ema": {"average": W[name][None]} for name in ("mean", "var")}
    apply = jax.jit(hk.without_apply_rng(hk.transform_with_state(net)).apply)
    apply(params, state, graph)
    attached = adapters.from_haiku(apply, params, graph, sites=["conv", "conv_1"], state=state)
    return Attached(*attached, lambda own, graph: apply(*own, graph)[0])


def functions(graph, mean):
    def conv(number, params, graph, h):
        h = mean(h, graph.senders, graph.receivers, graph.edges)
        return h @ params[f"w{number}"] + params[f"b{number}"]

    def normalise(params, z, h):
        return jax.nn.relu((z - W["mean"]) / jnp.sqrt(W["var"] + 1e-5))

    def skip_and_head(params, z, h):
        return (h + jax.nn.relu(z)) @ params["head"]

    def apply(params, graph):
        h = normalise(params, conv(1, params, graph, graph.nodes), graph.nodes)
        return skip_and_head(params, conv(2, params, graph, h), h)

    layers = {
        "first": (functools.partial(conv, 1), normalise),
        "second": (functools.partial(conv, 2), skip_and_head),
    }
    return Attached(*adapters.from_layers(layers, W, graph), jax.jit(apply))


@pytest.fixture(scope="module")
def build(graph, weighted_mean):
    return functools.cache(lambda framework: framework(graph, weighted_mean))


@pytest.fixture(params=[linen, nnx, equinox, haiku, functions])
def attached(request, build):
    return build(request.param)


@pytest.fixture(scope="module")
def corrections():
    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32)

    return [
        {
            "filler": {"kernel": draw(widths[-1], 4), "exponent": np.float32(1)},
            "buffer": {
                "bias": draw(4),
                **{f"kernel_{i}": draw(w, 4) for i, w in enumerate(widths)},
            },
        }
        for widths in ((5,), (5, 4))
    ]


def hardened(attached, corrections):
    names = [site.name for site in attached.model.sites]
    params = attached.params
    for kind in ("buffer", "filler"):
        by_site = {name: kinds[kind] for name, kinds in zip(names, corrections, strict=True)}
        params = jf.with_correction(params, kind, by_site)
    return params


@pytest.fixture(scope="module")
def expected_gradients(sparser, corrections):
    plain = sparser.to_graphs_tuple()
    return jax.jit(jax.grad(lambda c: jnp.sin(hand_wired(plain, c, jnp)[0]).sum()))(corrections)


def test_hardened_logits_and_gradients_equal_the_hand_wired(
    attached, sparser, corrections, expected_gradients
):
    def loss(params, graph):
        logits = attached.model.apply(params, graph)
        return jnp.sin(logits).sum(), logits

    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(hardened(attached, corrections), sparser)
    expected = hand_wired(sparser.to_graphs_tuple(), corrections)[0]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    for site, kinds in zip(attached.model.sites, expected_gradients, strict=True):
        for kind, arrays in kinds.items():
            for name in arrays.keys() - {"exponent"}:
                gradient = grads["corrections"][site.name][kind][name]
                np.testing.assert_allclose(gradient, arrays[name], atol=1e-3, rtol=1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


def test_lists_its_sites(attached):
    shapes = [site[1:] for site in attached.model.sites]
    assert shapes == [((5,), 4, True), ((5, 4), 4, False)]
    assert f"{attached.model.sites[0].name}: 5 -> 4" in repr(attached.model)
    assert attached.model.num_classes == 3


def test_own_model_is_untouched_and_refuses_hardened_params(attached, graph, corrections):
    params = hardened(attached, corrections)
    own = attached.own_apply(attached.model.original(params), graph)
    np.testing.assert_allclose(own, hand_wired(graph, None)[0], atol=1e-4)
    with pytest.raises(Exception):  # noqa: B017, PT011 (each framework fails in its own way)
        attached.own_apply(params, graph)
    with pytest.raises(jf.InputError, match="params that the adapter returned"):
        attached.model.apply(attached.model.original(params), graph)


def test_params_are_saved_without_a_template(attached, corrections, tmp_path):
    params = hardened(attached, corrections)
    jf.save(tmp_path / "own.safetensors", params)
    loaded = jf.load(tmp_path / "own.safetensors").params
    jax.tree.map(np.testing.assert_array_equal, as_arrays(loaded), as_arrays(params))


def test_filler_equals_least_squares_by_hand(attached, graph):
    params, _ = jf.fit_filler(attached.model, attached.params, graph, iterations=1, step_size=1.0)
    _, inputs, intact = hand_wired(graph, None)
    # The given self loop stays when all edges go.
    own_weight = np.zeros((16, 1))
    for node in np.unique(graph.senders[loops := graph.senders == graph.receivers]):
        weights = graph.edges[loops & (graph.senders == node)]
        own_weight[node] = weights.sum() / (1 + len(weights))
    for site, h, z, name in zip(attached.model.sites, inputs, intact, ("w1", "w2"), strict=True):
        expected = np.linalg.lstsq(h, z - own_weight * h @ W[name], rcond=None)[0]
        kernel = params["corrections"][site.name]["filler"]["kernel"]
        np.testing.assert_allclose(kernel, expected, atol=1e-3)


@pytest.fixture(scope="module")
def task(graph):
    part = np.arange(16) % 2
    return graph, np.arange(16) % 3, jf.Split(part == 0, part == 1, part == 2)


@pytest.mark.slow
def test_buffer_trains_and_leaves_the_base_alone(build, task):
    model, params, _ = build(nnx)
    fitted, _ = jf.fit_buffer(model, params, *task, key=jax.random.key(0), max_epochs=5)
    jax.tree.map(np.testing.assert_array_equal, {name: fitted[name] for name in params}, params)
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(fitted["corrections"]))


@pytest.mark.slow
def test_training_goes_on_for_each_seed_without_touching_running_statistics(build, task):
    model, params, _ = build(linen)
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), params)
    keys = jax.random.split(jax.random.key(0))
    trained, _ = jf.train(model, *task, key=keys, params=stacked, max_epochs=3)
    jax.tree.map(np.testing.assert_array_equal, trained["state"], stacked["state"])
    first, second = trained["params"]["original"]["conv1"]["Dense_0"]["kernel"]
    assert np.abs(first - W["w1"]).max() > 1e-3
    assert np.abs(first - second).max() > 1e-3  # only dropout tells the seeds apart


def test_correction_for_another_site_is_refused(build, graph, corrections):
    with pytest.raises(jf.InputError, match=r"correction for 'first', but .* conv1, conv2"):
        build(linen).model.apply(
            {**build(linen).params, "corrections": {"first": corrections[0]}}, graph
        )
