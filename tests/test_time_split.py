"""Whatever the test period holds, a fit from Python gives the same weights."""

import dataclasses
import inspect

import jax
import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler import baselines
from jax_filler.core import as_arrays, predict
from jax_filler.graph import past_only

PAST, KEY = 160, jax.random.key(0)
MODEL = jf.models.GCN((8,), 3)


def random_period(rng, ids, days, others, words, size=1):
    count = len(ids)
    nodes = pd.DataFrame(
        {
            "id": ids,
            "day": rng.integers(*days, count),
            "label": rng.choice(words, count),
            "plan": rng.choice(words, count),
            "amount": size * rng.lognormal(5, 1, count),
        }
    )
    ends = {"source": rng.choice(ids, 3 * count), "target": rng.choice(others, 3 * count)}
    return nodes, pd.DataFrame(ends | {"cost": size * rng.random(3 * count)})


def dataset(seed, **options):
    """One past. The seed draws the future: its size, ids, cells, classes and edges."""
    old = 2 * np.arange(PAST)
    nodes, edges = random_period(np.random.default_rng(99), old, (0, 100), old, list("bcd"))
    rng = np.random.default_rng(seed)
    new = 1 + 2 * rng.permutation(PAST)[: rng.integers(20, 90)]
    words = ["a", "B", "b", "c", f"new {seed}"]
    later_nodes, later_edges = random_period(rng, new, (100, 130), [*old, *new], words, 10**seed)
    later_nodes.loc[::7, "amount"] = None
    late = pd.DataFrame(rng.choice(old, (30, 2)), columns=["source", "target"]).assign(cost=5)
    edges = pd.concat([edges.assign(made=99), later_edges.assign(made=100), late.assign(made=120)])
    times = {"time": "day", "time_cuts": (60, 100), "edge_time": "made"}
    return jf.datasets.from_tables(pd.concat([nodes, later_nodes]), edges, **times, **options)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, as_arrays(first), as_arrays(second))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_all_that_a_fit_gets_is_the_same(is_prepared):
    seen = []
    for seed in range(6):
        data = dataset(seed, weight_column="cost")
        graph = jf.prepare(data.graph, weights=True) if is_prepared else data.graph
        described = data.columns, data.class_names, data.num_classes, data.task
        past, *labelled = past_only(graph, data.labels, data.split)
        # Only a table of stored outputs reads the nodes' numbers in the whole graph.
        numbers = np.asarray(jf.prepare(past).numbers)
        np.testing.assert_array_equal(numbers, np.flatnonzero(data.arrival == 0))
        past = (
            dataclasses.replace(past, numbers=None) if is_prepared else past._replace(globals=None)
        )
        seen.append(((past, *labelled), described))
        assert len(seen[-1][0][1]) == PAST
        assert_same(seen[0][0], seen[-1][0])
        assert seen[0][1] == seen[-1][1]


def test_trained_and_hardened_weights_are_the_same():
    fitted = []
    for data in map(dataset, (0, 1)):
        problem = data.graph, data.labels, data.split
        params, _ = jf.train(MODEL, *problem, key=KEY, max_epochs=5)
        hardened, _ = jf.harden(MODEL, params, *problem, methods=["backfill"])
        filled, _ = jf.fit_filler(MODEL, params, data.graph)
        fitted.append((params, hardened, filled, jf.fit_backfill(MODEL, params, data.graph)[0]))
    assert_same(*fitted)
    assert predict(MODEL, hardened, jf.prepare(data.graph)).shape == (len(data.labels), 3)


def test_every_public_fit_cuts_the_future_out():
    fits = {
        name: getattr(module, name)
        for module in (jf, baselines)
        for name in module.__all__
        if name.startswith(("train", "fit_", "harden", "tune_", "factorise_"))
    }
    takes_graph = [
        name
        for name, fit in fits.items()
        if callable(fit) and "graph" in inspect.signature(fit).parameters
    ]
    assert len(takes_graph) > 10

    def cuts(function):
        return function.__code__.co_name == "on_the_past"

    assert not [name for name in takes_graph if not cuts(inspect.unwrap(fits[name], stop=cuts))]


def test_a_changed_graph_keeps_its_changes():
    data = dataset(0, weight_column="cost")
    old, hidden = data.arrival == 0, np.arange(len(data.labels)) % 9 == 0
    graph = jf.drop_edges(jf.prepare(data.graph, weights=True), 0.5, key=KEY).without_nodes(hidden)
    past = past_only(graph)[0]
    for name in ("degree", "weight_sum", "node_mask"):
        np.testing.assert_allclose(getattr(past, name), np.asarray(getattr(graph, name))[old], 1e-6)


def test_the_mean_degree_is_that_of_the_past():
    data = dataset(0)
    graph, expected = jf.prepare(data.graph), past_only(data.graph)[0].n_edge[0] / PAST
    for found in (graph, graph.with_links(graph.links), jax.jit(jf.prepare)(data.graph)):
        np.testing.assert_allclose(found.mean_degree, expected, 1e-6)


def test_a_split_that_trains_on_the_future_is_refused():
    data = dataset(0)
    split = data.split._replace(train=data.split.train | data.split.test)
    with pytest.raises(jf.InputError, match="without `time=`"):
        jf.train(MODEL, data.graph, data.labels, split, key=KEY)


@pytest.mark.parametrize("directed", [False, True])
def test_a_predictor_knows_whether_edges_have_a_direction(directed):
    graph = dataset(0, directed=directed).graph
    assert jf.Predictor(MODEL, MODEL.init(KEY, jf.prepare(graph)), graph).directed == directed


def test_a_class_that_training_never_had_counts_as_wrong():
    data = dataset(0)
    known, test = data.labels < data.num_classes, data.split.test
    logits = np.eye(3, dtype=np.float32)[np.where(known, data.labels, 0)]
    table = jf.evaluate(lambda _: logits, data.graph, data.labels, data.split, key=KEY, levels=[0])
    assert 0 < known[test].mean() < 1
    assert table.iloc[0, 0] == pytest.approx(known[test].mean())
