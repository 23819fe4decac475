"""The pure step beside the fit, and what both make of their input."""

import functools

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.linalg import iterative, solvers
from tests import toy
from tests.methods.test_filler import GRAPH, KEY, MODEL, PARAMS, kernels


@pytest.mark.parametrize(("local", "ridge"), [(False, 0.0), (True, 1.0)])
def test_steps_in_a_users_loop_equal_the_fit(local, ridge):
    fitted, _ = jf.fit_filler(MODEL, PARAMS, GRAPH, local=local, ridge=ridge, iterations=3)

    @jax.jit
    def looped(params, graph):
        start = jf.with_zero_filler(MODEL, params, graph, local=local)
        step = functools.partial(jf.filler_step, MODEL, graph=graph, ridge=ridge)
        return jax.lax.fori_loop(0, 3, lambda _, params: step(params), start)

    toy.assert_close(looped(PARAMS, GRAPH)["corrections"], fitted["corrections"])


def test_a_step_does_not_mix_the_two_versions():
    local = jf.with_zero_filler(MODEL, PARAMS, GRAPH, local=True)
    with pytest.raises(jf.InputError, match="the other version's"):
        jf.filler_step(MODEL, local, GRAPH, local=False)
    with pytest.raises(jf.InputError, match="always fits on the graph without edges"):
        jf.filler_step(MODEL, local, GRAPH, perturbed=[GRAPH])


def test_the_gradient_through_each_solver_is_the_same():
    @functools.partial(jax.jit, static_argnums=1)
    @jax.grad
    def gradient(params, solver):
        hardened = jf.filler_step(MODEL, params, GRAPH, solver=solver, local=True, step_size=0.5)
        return MODEL.apply(hardened, GRAPH.without_edges()).var()

    by_svd = gradient(PARAMS, "svd")
    assert np.abs(by_svd["params"]["layer_0"]["kernel"]).max() > 0.01
    toy.assert_close(gradient(PARAMS, "iterative"), by_svd, 5e-3)


def test_a_factor_of_other_features_is_refused():
    plain = GRAPH.to_graphs_tuple()
    x = np.asarray(plain.nodes)
    for other in (plain._replace(nodes=x[::-1]), GRAPH.without_nodes(np.arange(40) < 3)):
        factor = jf.factorise_features(other)
        with pytest.raises(jf.InputError, match="these very nodes and features"):
            jf.fit_filler(MODEL, PARAMS, GRAPH, factor=factor)
    assert np.isnan(kernels(jf.filler_step(MODEL, PARAMS, GRAPH, factor=factor))[0]).all()
    with pytest.raises(jf.InputError, match="these very nodes and features"):
        jf.fit_filler(MODEL, PARAMS, GRAPH, factor=jf.factorise_features(toy.path()))
    # Other edges, and another form of the same features, are no reason.
    same = jf.factorise_features(jf.prepare(plain, sparse_features=True).without_edges())
    toy.assert_close(*(jf.fit_filler(MODEL, PARAMS, GRAPH, factor=f)[0] for f in (same, None)))


@pytest.mark.parametrize("solver", ["svd", "iterative"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_columns_unit_does_not_matter(solver, sparse):
    def logits(unit, **options):
        units = np.float32([1, 1, unit, 1, 1, 1])
        plain = GRAPH.to_graphs_tuple()
        graph = jf.prepare(plain._replace(nodes=plain.nodes * units), sparse_features=sparse)
        params = jax.tree.map(np.copy, PARAMS)
        for name in ("kernel", "self_kernel"):
            params["params"]["layer_0"][name] /= units[:, None]
        fitted, _ = jf.fit_filler(MODEL, params, graph, local=True, solver=solver, **options)
        return predict(MODEL, fitted, graph.without_edges())

    for unit in (1e9, 1e-9):
        toy.assert_close(logits(unit), logits(1), 5e-3)
    # The ridge knows a column by its size, so an odd one is taken for one of the median size.
    toy.assert_close(logits(1e9, ridge=0.3), logits(1e3, ridge=0.3), 5e-3)
    toy.assert_close(logits(1e9, ridge=0.3), logits(1, ridge=0.3), 0.1)


def test_auto_turns_to_the_svd_where_iterating_does_not_converge(monkeypatch):
    def first_layer(**options):
        jax.clear_caches()
        graph = jf.prepare(GRAPH.to_graphs_tuple(), sparse_features=True)
        report = jf.fit_filler(MODEL, PARAMS, graph, key=KEY, **options)[1]
        layer = report.layers["layer_0"]
        return layer.solver, layer.converged, "not converged" in str(report)

    monkeypatch.setattr(solvers, "_WIDE", 4)
    assert first_layer() == ("iterative", True, False)
    monkeypatch.setattr(iterative, "MAX_STEPS", 1)
    assert first_layer(solver="iterative") == ("iterative", False, True)
    assert first_layer() == ("svd", True, False)
    jax.clear_caches()
