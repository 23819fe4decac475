"""Attached models under `shard_map`, and under an accelerator's rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jax_filler as jf
from benchmarks.like_device import rounded
from jax_filler.adapters import from_apply, site
from tests import toy

WEIGHTS = toy.randomised({"first": np.zeros((5, 8)), "second": np.zeros((8, 3))})


def network(precision=None, dtype=jnp.float32):
    def conv(kernel, graph, h):
        h = jnp.matmul(h.astype(dtype), kernel.astype(dtype), precision=precision)
        degree = jax.ops.segment_sum(jnp.ones(len(graph.senders), dtype), graph.receivers, len(h))
        h = h / (1 + degree[:, None])
        return h + jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))

    def apply(weights, graph):
        h = jax.nn.relu(site("first", conv)(weights["first"], graph, graph.nodes))
        return site("second", conv)(weights["second"], graph, h)

    return apply


@pytest.mark.parametrize("divided", ["graphs", pytest.param("corrections", marks=pytest.mark.slow)])
def test_logits_and_gradients_under_shard_map_equal_one_devices(graph, divided):
    graph = jf.prepare(graph, sparse_features=True)
    model, base = from_apply(network(), WEIGHTS, graph)
    zero = jf.with_zero_buffer(model, base, graph)["corrections"]
    if divided == "graphs":
        shared = {**base, "corrections": toy.randomised(zero)}
        parts = toy.stacked([graph, jf.drop_edges(graph, 0.5, key=jax.random.key(0))])
    else:
        shared, parts = base, toy.stacked([toy.randomised(zero, seed) for seed in range(2)])

    def apply(shared, parts):
        def one(part):
            is_graph = divided == "graphs"
            params = shared if is_graph else {**shared, "corrections": part}
            return model.apply(params, part if is_graph else graph)

        return jax.vmap(one)(parts)

    mesh, split = Mesh(np.array(jax.devices("cpu")[:2]), ("d",)), PartitionSpec("d")
    spread = jax.shard_map(apply, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda p, f=f: jnp.sin(f(p, parts)).sum()))(shared)
        for f in (spread, apply)
    )
    toy.assert_close(found, expected)


@pytest.mark.parametrize("rounding", [pytest.param("tf32", marks=pytest.mark.slow), "bfloat16"])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "default"}, {"dtype": jnp.bfloat16}], ids=str
)
def test_a_sound_model_is_attached_and_served_under_rounding(rounding, options):
    ring = toy.ring(300)._replace(nodes=toy.features(300, width=5))
    graph, ids = jf.prepare(ring, sparse_features=True), np.arange(5)
    expected = jax.jit(network())(WEIGHTS, ring)[:5]
    with rounded(rounding):
        model, params = from_apply(network(**options), WEIGHTS, graph)
        served = jf.Predictor(model, params, graph).predict(ids)
    np.testing.assert_allclose(served, expected, atol=0.02 * np.abs(expected).max())


def test_a_faulty_model_is_still_refused_under_rounding(graph):
    def apply(weights, graph):
        return network()(weights, graph._replace(nodes=graph.nodes - 0.2 * graph.nodes.mean(0)))

    with rounded("bfloat16"), pytest.raises(jf.InputError, match="differ from the model's"):
        from_apply(apply, WEIGHTS, graph)
