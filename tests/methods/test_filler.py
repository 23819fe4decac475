import dataclasses

import jax
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import corrections_of, predict
from jax_filler.core.kinds import Filler
from jax_filler.models import GCN, MLP, SAGE, SGC
from tests import dense_reference, toy

KEY = jax.random.key(0)
GRAPH = jf.prepare(toy.random_graph(nodes=40, edges=140))
A, X = toy.adjacency(GRAPH), np.asarray(GRAPH.nodes, np.float64)
NO_EDGES = np.zeros_like(A)


def kernels(params):
    return [np.asarray(arrays["kernel"]) for arrays in corrections_of(params, "filler").values()]


def aggregate(model, params, layer, h, a):
    """AGG of the paper's Appendix E, in float64."""
    weights = jax.tree.map(np.float64, params["params"].get(f"layer_{layer}", {}))
    z = dense_reference._aggregate(model, weights, a, a.sum(axis=1), h, last=layer == 1)
    return z + h @ weights["self_kernel"] if isinstance(model, SAGE) else z


def paper_filler(model, params, *, k=0.2, iterations=5, n=1, perturbed=(NO_EDGES,)):
    """Algorithms 1 and 2 of the paper, for two layers. Returns the weights and each gap's norm."""

    def scale(a):
        return (len(a) / (a + np.eye(len(a))).sum()) ** n

    weights, gaps = [0, 0], []
    for iteration in range(iterations + 1):
        h, steps, norms = X, [], []
        for layer in range(2):
            term = h @ weights[layer] if iteration else 0
            intact = aggregate(model, params, layer, h, A) + scale(A) * term
            shifted = [aggregate(model, params, layer, h, a) + scale(a) * term for a in perturbed]
            gap = intact - np.mean(shifted, axis=0)
            steps.append(np.linalg.pinv(h, rcond=1e-5) @ gap / scale(perturbed[0]))  # h_R
            norms.append(np.linalg.norm(gap))
            h = intact if isinstance(model, SGC) else np.maximum(intact, 0)
        gaps.append(norms)
        if iteration < iterations:
            weights = [w + k * step for w, step in zip(weights, steps, strict=True)]
    return weights, np.array(gaps)


@pytest.mark.parametrize("name", toy.FIVE)
def test_equals_the_paper_in_float64(name):
    model = toy.FIVE[name]
    params = toy.random_params(model)
    hardened, report = jf.fit_filler(model, params, GRAPH)
    expected, gaps = paper_filler(model, params)
    toy.assert_close(kernels(hardened), expected, 5e-4)
    toy.assert_close(
        [layer.gap for layer in report.layers.values()], list((gaps / gaps[0]).T), 5e-4
    )
    toy.assert_same(hardened["params"], params["params"])
    assert (report.layers["layer_0"].solver, report.layers["layer_0"].rank) == ("svd", 6)

    sparser = jf.drop_edges(GRAPH, 0.5, key=KEY)
    expected = dense_reference.forward(model, hardened, toy.adjacency(sparser), X)
    toy.assert_close(predict(model, hardened, sparser), expected)


MODEL = toy.FIVE["sage"]
PARAMS = toy.random_params(MODEL)


@pytest.mark.parametrize("n", [0, 2], ids=["ER-Basic", "squared"])
def test_exponent_step_size_and_iterations(n):
    hardened, _ = jf.fit_filler(MODEL, PARAMS, GRAPH, exponent=n, step_size=0.3, iterations=3)
    toy.assert_close(kernels(hardened), paper_filler(MODEL, PARAMS, n=n, k=0.3, iterations=3)[0])


def test_a_callers_perturbation_is_averaged_and_wrapped():
    halves = [jf.drop_edges(GRAPH, 0.5, key=jax.random.key(seed)) for seed in (1, 2)]
    drawn = iter(halves * 6)
    hardened, _ = jf.fit_filler(
        MODEL, PARAMS, GRAPH, perturbation=lambda graph, key: next(drawn), draws=2, key=KEY
    )
    expected, _ = paper_filler(MODEL, PARAMS, perturbed=[toy.adjacency(half) for half in halves])
    toy.assert_close(kernels(hardened), expected)


def test_a_rate_perturbs_by_dropping_edges():
    def drop(graph, key):
        return jf.drop_edges(graph, 0.5, key=key)

    by_rate, by_function = (
        jf.fit_filler(MODEL, PARAMS, GRAPH, perturbation=given, draws=2, key=KEY)[0]
        for given in (0.5, drop)
    )
    toy.assert_same(by_rate, by_function)


@pytest.mark.parametrize("solver", ["iterative", "gradient"])
def test_other_solvers_agree_with_the_svd(solver):
    expected, reference = jf.fit_filler(MODEL, PARAMS, GRAPH, ridge=0.1)
    hardened, report = jf.fit_filler(MODEL, PARAMS, GRAPH, ridge=0.1, solver=solver)
    assert {layer.solver for layer in report.layers.values()} == {solver}
    toy.assert_close(kernels(hardened)[0], kernels(expected)[0], 2e-3)
    # Rarely active units leave the second layer's weights loose, but not how well they fit.
    toy.assert_close(report.layers["layer_1"].gap, reference.layers["layer_1"].gap, 0.01)


def test_the_pure_step_iterates_to_the_same_weights_and_composes():
    step = jax.jit(lambda params, size: jf.filler_step(MODEL, params, GRAPH, step_size=size))
    params = step(step(PARAMS, 0.2), 0.2)
    fitted, _ = jf.fit_filler(MODEL, PARAMS, GRAPH, iterations=2)
    toy.assert_close(params["corrections"], fitted["corrections"])
    assert jax.tree.structure(step(fitted, 0.2)) == jax.tree.structure(fitted)
    slope = jax.grad(
        lambda size: step(PARAMS, size)["corrections"]["layer_0"]["filler"]["kernel"].sum()
    )
    assert slope(0.2) == pytest.approx(kernels(step(PARAMS, 1.0))[0].sum(), rel=1e-4)


def test_every_product_of_the_fit_asks_for_full_precision():
    model = dataclasses.replace(MODEL, dtype="bfloat16")
    for solver in ("svd", "iterative"):
        step = jax.jit(jf.filler_step, static_argnums=0, static_argnames="solver")
        text = step.lower(model, PARAMS, GRAPH, solver=solver).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert products
        assert all("[HIGHEST, HIGHEST]" in line and "bf16" not in line for line in products)
    assert jax.config.jax_default_matmul_precision is None


def test_fitting_again_replaces_and_a_shared_factor_changes_nothing():
    first, _ = jf.fit_filler(MODEL, PARAMS, GRAPH, local=True)
    again, _ = jf.fit_filler(MODEL, first, GRAPH, factor=jf.factorise_features(GRAPH))
    toy.assert_same(again, jf.fit_filler(MODEL, PARAMS, GRAPH)[0])
    toy.assert_same(jf.without_correction(again), PARAMS)


def test_a_batch_of_keys_fits_each_seed():
    seeds = [PARAMS, toy.random_params(MODEL, 1)]
    batch, reports = jf.fit_filler(MODEL, toy.stacked(seeds), GRAPH, key=jax.random.split(KEY))
    toy.assert_close(batch, toy.stacked([jf.fit_filler(MODEL, p, GRAPH)[0] for p in seeds]))
    assert len(reports) == 2


@pytest.mark.parametrize("local", [False, True])
def test_padding_changes_neither_weights_nor_logits(local):
    padded = jraph.pad_with_graphs(toy.path(), 8, 64)
    padded = jf.prepare(
        padded._replace(nodes=np.r_[padded.nodes[:4], np.ones((4, 6))]), padded=True
    )
    plain, _ = jf.fit_filler(MODEL, PARAMS, toy.path(), local=local)
    hardened, _ = jf.fit_filler(MODEL, PARAMS, padded, local=local)
    toy.assert_close(hardened, plain, 1e-3)
    toy.assert_close(predict(MODEL, hardened, padded)[:4], predict(MODEL, plain, toy.path()), 1e-3)


def test_each_graph_of_a_batch_has_its_own_scale():
    hardened, _ = jf.fit_filler(MODEL, PARAMS, GRAPH)
    graphs = [toy.path(), toy.ring(5)]
    expected = [dense_reference.forward(MODEL, hardened, toy.adjacency(g), g.nodes) for g in graphs]
    toy.assert_close(predict(MODEL, hardened, jraph.batch_np(graphs)), np.concatenate(expected))


def test_an_edgeless_graph_needs_no_correction():
    hardened, _ = jf.fit_filler(MODEL, PARAMS, GRAPH.without_edges())
    assert not any(kernel.any() for kernel in kernels(hardened))


# The paper's conditions, at the first layer, whose input no correction changes.


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("local", [False, True])
def test_c1_recovery_and_c2_stability(seed, local):
    hardened, _ = jf.fit_filler(MODEL, PARAMS, GRAPH, local=local)
    shifts = [jf.drop_edges(GRAPH, rate, key=jax.random.key(seed)) for rate in (0, 0.05, 0.5, 1)]
    sites = [jf.core.Site("layer_0", None, graph, (graph.nodes,)) for graph in shifts]
    filler = corrections_of(hardened, "filler")["layer_0"]
    terms = [np.asarray(Filler().apply(filler, site, 0.0)) for site in sites]
    toy.assert_close(terms[-1], X @ filler["kernel"] + filler.get("bias", 0))  # C1
    assert (np.diff([np.linalg.norm(term) for term in terms]) > 0).all()  # C2


def test_c3_the_gap_falls_to_what_no_linear_map_can_explain():
    _, report = jf.fit_filler(MODEL, PARAMS, GRAPH, iterations=60)
    layer = report.layers["layer_0"]
    gap = aggregate(MODEL, PARAMS, 0, X, A) - aggregate(MODEL, PARAMS, 0, X, NO_EDGES)
    floor = np.linalg.norm(gap - X @ np.linalg.pinv(X) @ gap) / np.linalg.norm(gap)
    assert (np.diff(layer.gap[:15]) < 0).all()
    assert layer.gap[-1] == pytest.approx(floor, rel=1e-4)
    assert layer.robustness[-1] > layer.robustness[0]
    assert layer.stability[0] == pytest.approx(1)


def test_c3_the_gap_falls_to_zero_where_the_features_span_the_nodes():
    graph = toy.random_graph(nodes=6, edges=10)._replace(nodes=np.eye(6, dtype=np.float32) + 0.1)
    _, report = jf.fit_filler(MODEL, PARAMS, graph, step_size=0.5, iterations=40)
    assert report.layers["layer_0"].remaining_gap < 1e-4


def test_a_nan_is_an_error_that_names_the_layer():
    params = jax.tree.map(np.copy, PARAMS)
    params["params"]["layer_1"]["kernel"][0, 0] = np.nan
    with pytest.raises(jf.FitError, match="layer 'layer_1' is not finite"):
        jf.fit_filler(MODEL, params, GRAPH)


def test_a_cached_adjacency_is_an_error_that_names_the_layer():
    @dataclasses.dataclass(frozen=True)
    class Cached:
        model: GCN

        def forward(self, params, graph, hook, key=None):
            first, second = self.model.layers(jf.core.base_weights(params))
            stale = second._replace(aggregate=lambda _, h: second.aggregate(graph, h))
            return jf.core.run_layers([first, stale], graph, hook)

    model = toy.FIVE["gcn"]
    with pytest.raises(jf.InputError, match=r"'layer_1'.*cached adjacency"):
        jf.fit_filler(Cached(model), toy.random_params(model), GRAPH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_size": -1}, "step_size must be above 0"),
        ({"iterations": 0}, "iterations must be above 0"),
        ({"solver": "lu"}, "Unknown solver"),
        ({"perturbation": 1.5}, "between 0 and 1"),
        ({"perturbation": 0.5}, "needs a `key`"),
        ({"expect": "new-nodes"}, "local=True"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.fit_filler(MODEL, PARAMS, GRAPH, **options)


def test_a_model_without_aggregations_is_refused():
    model = MLP((8,), toy.CLASSES)
    with pytest.raises(jf.InputError, match="nothing to correct"):
        jf.fit_filler(model, toy.random_params(model), GRAPH)
