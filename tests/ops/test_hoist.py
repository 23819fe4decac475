import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_filler as jf
from jax_filler.ops.hoist import hoist_invariants
from tests import toy

GRAPH = toy.random_graph()
KERNEL, STATE = toy.features(6, seed=1), {"h": toy.features(20, seed=2), "steps": np.int32(0)}


def body(graph, kernel, state):
    fixed = graph.propagate(graph.link_weights(), graph.nodes) @ kernel
    h = jax.nn.relu(state["h"] @ kernel + fixed) * jnp.ones((20, 6))
    return {"h": jnp.tanh(h), "steps": state["steps"] + 1}, (fixed, 2.0)


def looped(hoist, graph, kernel):
    step = functools.partial(body, graph, kernel)
    step = hoist_invariants(step, STATE) if hoist else step
    return lax.scan(lambda state, _: step(state), STATE, length=3)


def primitives_in_loop(hoist):
    traced = jax.make_jaxpr(functools.partial(looped, hoist))(jf.prepare(GRAPH), KERNEL)
    (loop,) = (equation for equation in traced.eqns if equation.primitive.name == "scan")
    return [equation.primitive.name for equation in loop.params["jaxpr"].eqns]


def test_results_and_gradients_equal_the_plain_bodys_also_under_vmap():
    def run(hoist, graph, kernels):
        def loss(kernel):
            results = looped(hoist, graph, kernel)
            return results[0]["h"].sum(), results

        return jax.vmap(jax.grad(loss, has_aux=True))(kernels)

    arguments = jf.prepare(GRAPH), np.stack([KERNEL, -KERNEL])
    toy.assert_close(*(jax.jit(run, static_argnums=0)(h, *arguments) for h in (True, False)))


def test_fixed_products_leave_the_loop_and_broadcasts_stay():
    plain, hoisted = primitives_in_loop(False), primitives_in_loop(True)
    assert (plain.count("dot_general"), plain.count("sparse_spmm")) == (2, 1)
    assert (hoisted.count("dot_general"), hoisted.count("sparse_spmm")) == (1, 0)
    assert "broadcast_in_dim" in hoisted


def test_equal_fixed_products_become_one_and_unequal_ones_do_not():
    def run(x, kernel):
        def step(total):
            return [total + (x * factor) @ kernel for factor in (2.0, 2.0, 3.0)]

        return hoist_invariants(step, x)(x)

    x = STATE["h"]
    names = [equation.primitive.name for equation in jax.make_jaxpr(run)(x, KERNEL).eqns]
    assert names.count("dot_general") == 2
    for got, factor in zip(jax.jit(run)(x, KERNEL), (2, 2, 3), strict=True):
        np.testing.assert_allclose(got, x + factor * x @ KERNEL, atol=1e-4)


def test_effects_still_happen_in_every_pass():
    calls = []

    @jax.jit
    def run(fixed):
        def step(total):
            jax.debug.callback(lambda value: calls.append(float(value)), fixed * 2)
            return total + fixed

        rest = hoist_invariants(step, fixed)
        return lax.fori_loop(0, 3, lambda _, total: rest(total), fixed)

    assert run(np.float32(1)) == 4
    jax.effects_barrier()
    assert calls == [2, 2, 2]
