"""Each fault that the check on attaching must name."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from jax_filler import adapters
from jax_filler.adapters import site

WEIGHTS = np.random.default_rng(3).normal(size=(5, 3)).astype(np.float32)


def total(graph, h):
    return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))


def degree(graph):
    return total(graph, jnp.ones((len(graph.nodes), 1)))


def noise(h):
    return np.random.default_rng().normal(size=h.shape)


FAULTY_LAYERS = {
    "ignores the edges": [
        lambda graph, h: 2 * h,
        lambda graph, h: h + 0 * total(graph, h),
        lambda graph, h: h.at[np.arange(5)].add(h[np.arange(1, 6)]),
    ],
    "fails when the number of nodes or edges changes": [lambda graph, h: np.eye(16) @ h],
    "is still random": [
        lambda graph, h: total(graph, h * jax.random.bernoulli(jax.random.PRNGKey(0), 0.5, (3,))),
        lambda graph, h: total(graph, h + noise(h)),
    ],
    "is not finite on a node without edges": [lambda graph, h: total(graph, h) / degree(graph)[2]],
    "reads no node states": [lambda graph, h: degree(graph) * jnp.ones(3)],
}


@pytest.mark.parametrize(
    ("message", "layer"), [(m, layer) for m, layers in FAULTY_LAYERS.items() for layer in layers]
)
def test_faulty_site_is_named(graph, message, layer):
    def apply(weights, graph):
        return site("bad", layer)(graph, graph.nodes @ weights)

    with pytest.raises(jf.InputError, match=f"Site 'bad' {message}"):
        adapters.from_apply(apply, WEIGHTS, graph)


conv = site("conv", total)
FAULTY_MODELS = {
    "'conv' lies inside site 'outer'": site("outer", conv),
    "do not depend on site 'conv'": lambda graph, h: (h, conv(graph, h)),
    r"gives \[1, 3\] for 2 graphs": lambda graph, h: conv(graph, h).sum(axis=0, keepdims=True),
    r"gives \[5, 3\] for 16 nodes": lambda graph, h: conv(graph, h)[:5],
    "The model must return floats": lambda graph, h: conv(graph, h).argmax(axis=1),
    "own logits on this graph are not finite": lambda graph, h: conv(graph, h) / degree(graph),
    "gives probabilities": lambda graph, h: jax.nn.softmax(conv(graph, h)),
    "on this graph differ": lambda graph, h: conv(graph, h - h.mean(axis=0)),
    "with half of its edges differ": lambda graph, h: (
        conv(graph, h) * jnp.where(len(graph.senders) > 40, 1, 2)
    ),
}


@pytest.mark.parametrize(("message", "model"), FAULTY_MODELS.items())
def test_faulty_model(graph, message, model):
    with pytest.raises(jf.InputError, match=message):
        adapters.from_apply(lambda w, graph: model(graph, graph.nodes @ w), WEIGHTS, graph)


def test_fault_in_the_users_own_call_comes_out_as_it_is(graph):
    with pytest.raises(KeyError, match="missing"):
        adapters.from_apply(lambda params, graph: params["missing"], {"w": WEIGHTS}, graph)


class Conv(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, graph, h):
        return total(graph, nn.Dropout(self.rate, deterministic=False)(h))


class Net(nn.Module):
    rate: float = 0.0

    def setup(self):
        self.dense, self.conv, self.spare = nn.Dense(3, use_bias=False), Conv(self.rate), Conv()

    def __call__(self, graph):
        return self.conv(graph, self.dense(graph.nodes))


@pytest.mark.parametrize(
    ("module", "sites", "message"),
    [
        (Net(), ["conv", "conf"], "'conf' never fires.* It has: dense, conv"),
        (Net(), ["spare"], "'spare' never fires"),
        (Net(), [nn.LayerNorm], "'LayerNorm' never fires"),
        (Net(), ["dense", "conv"], "'dense' ignores the edges"),
        (Net(0.5), ["conv"], "Site 'conv' is still random"),
        (Net(), [Conv()], "by path or by class"),
    ],
)
def test_linen_sites(graph, module, sites, message):
    with pytest.raises(jf.InputError, match=message):
        adapters.from_linen(module, {"params": {"dense": {"kernel": WEIGHTS}}}, graph, sites=sites)


def test_site_under_a_traced_branch_never_fires(graph):
    def apply(variables, graph):
        def run():
            return Net().apply(variables, graph)

        return jax.lax.cond(graph.nodes.sum() > 0, run, run)

    with pytest.raises(jf.InputError, match=r"'conv' never fires.*`cond`"):
        adapters.from_linen(apply, {"params": {"dense": {"kernel": WEIGHTS}}}, graph, sites="conv")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: adapters.from_linen(Net(), {"dense": {}}, graph), "all collections"),
        (lambda graph: adapters.from_layers([total], WEIGHTS, graph), "must be a dict"),
        (lambda graph: adapters.from_layers({"a": (total,)}, WEIGHTS, graph), "Layer 'a'"),
        (lambda graph: site(total, "conv"), "a name and a function"),
    ],
)
def test_wrong_arguments(graph, call, message):
    with pytest.raises(jf.InputError, match=message):
        call(graph)


def test_a_linen_module_is_not_taken_for_nnx(graph):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    with pytest.raises(jf.InputError, match=r"nnx\.Module"):
        adapters.from_nnx(Net(), graph)
