"""Every method on every architecture, fitted and run under an accelerator's arithmetic."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_filler as jf
from benchmarks.like_device import rounded
from benchmarks.precision import arithmetic
from jax_filler.core import predict
from jax_filler.heads import with_task
from jax_filler.methods.registry import repairs
from jax_filler.models import GAT, GCN, GIN, MLP, SAGE, SGC
from tests import toy

pytestmark = pytest.mark.slow

KEY, COUNT, WIDTH = jax.random.key(0), 300, 24
NODES = np.arange(COUNT)
LABELS, SPLIT = NODES % 3, jf.Split(NODES < 150, NODES >= 150, NODES < 0)
MODELS = {
    "gcn": GCN((32,), 3),
    "sage": SAGE((32,), 3),
    "sgc": SGC((32,), 3),
    "gat": GAT((32,), 3, heads=2),
    "gin": GIN((32,), 3),
    "mlp": MLP((32,), 3),
}
# As shares of the largest output. A base model moves by up to 0.1% and 1%.
BOUNDS = {"tf32": 0.015, "bfloat16": 0.1}


@functools.cache
def graphs():
    """With features of condition 3, and of a million: a large mean, and near repeats."""
    rng, plain = np.random.default_rng(0), toy.random_graph(nodes=COUNT, edges=4 * COUNT)
    noise, rotation = (
        rng.normal(size=(COUNT, WIDTH)),
        np.linalg.qr(rng.normal(size=(WIDTH,) * 2))[0],
    )
    sound = noise + np.eye(3, WIDTH)[LABELS]
    ill = 1 + (sound * np.geomspace(2, 1e-5, WIDTH)) @ rotation
    return [jf.prepare(plain._replace(nodes=np.float32(x))) for x in (sound, ill)]


def outputs(model, methods):
    """By method and graph, with all edges and without any."""
    found = {}
    for position, graph in enumerate(graphs()):
        shapes = jax.eval_shape(model.init, KEY, graph)
        base = with_task(toy.randomised(shapes, scale=0.3), "multiclass")
        job = jf.Job(model, base, graph, "multiclass", KEY, "removal", LABELS, SPLIT)
        for name, method in methods.items():
            options = {"max_epochs": 3} if method.trains else {}
            params = method.fit(job, **options).params
            both = [predict(model, params, one) for one in (graph, graph.without_edges())]
            found[name, position] = np.array(both)
    return found


def largest_change(found, exact):
    return {case: abs(found[case] - exact[case]).max() / abs(exact[case]).max() for case in exact}


@pytest.mark.parametrize("name", MODELS)
def test_every_method_gives_what_it_gives_in_float32(name):
    methods = {n: m for n, m in repairs().items() if name != "mlp" or n == "backfill"}
    exact = outputs(MODELS[name], methods)
    for rounding, bound in BOUNDS.items():
        with arithmetic(rounding):
            changes = largest_change(outputs(MODELS[name], methods), exact)
        assert min(changes.values()) > 1e-5, "nothing was rounded"
        assert max(changes.values()) < bound, changes


@pytest.mark.parametrize("solver", ["svd", "iterative"])
def test_a_model_in_bfloat16_keeps_its_repair(solver):
    method = repairs()["filler-local"]
    methods = {"": dataclasses.replace(method, fit=functools.partial(method.fit, solver=solver))}
    exact, found = (
        outputs(dataclasses.replace(MODELS["gcn"], dtype=dtype), methods)
        for dtype in ("float32", "bfloat16")
    )
    assert max(largest_change(found, exact).values()) < BOUNDS["bfloat16"]


@pytest.mark.parametrize("rounding", BOUNDS)
def test_harden_scores_as_it_does_in_float32(rounding):
    model, graph = MODELS["sage"], graphs()[1]
    params, _ = jf.train(model, graph, LABELS, SPLIT, key=KEY, max_epochs=50)
    _, exact = jf.harden(model, params, graph, LABELS, SPLIT)
    with rounded(rounding):
        _, found = jf.harden(model, params, graph, LABELS, SPLIT)
    toy.assert_close(found.candidates, exact.candidates, 0.015)


def test_a_student_of_few_columns_keeps_its_values_in_bfloat16():
    x = np.float32(np.random.default_rng(0).lognormal(size=(900, 2)))
    graph = toy.random_graph(nodes=900, edges=0)._replace(nodes=x)
    model, params = jf.adapters.from_outputs(np.sin(3 * x[:800, 0]), task="regression")

    def values():
        return np.asarray(predict(model, jf.fit_backfill(model, params, graph)[0], graph))

    exact = values()
    with arithmetic("bfloat16"):
        assert abs(values() - exact).max() < 2**-8  # one rounding of a value near 1
