"""Tables of stored outputs."""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import jax_filler as jf
from jax_filler.core.kinds import feature_map as features
from tests import toy

KNOWN, NODES = 70, 90


def graph_of(density=1.0):
    rng = np.random.default_rng(0)
    nodes = np.float32(rng.normal(size=(NODES, 6)) * (rng.random((NODES, 6)) < density))
    return toy.random_graph(nodes=NODES, edges=130)._replace(nodes=nodes)


def table(width=3):
    outputs = np.float32(np.random.default_rng(1).normal(size=(KNOWN, width)))
    outputs[::9] = np.nan
    return outputs, np.r_[~np.isnan(outputs[:, 0]), np.zeros(NODES - KNOWN, bool)]


@pytest.mark.parametrize("density", [0.15, 1.0])
def test_new_nodes_get_the_formula_and_known_ones_their_rows(density, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_ROWS", 8)
    graph, (outputs, known) = graph_of(density), table()
    model, plain = jf.adapters.from_outputs(outputs, task="regression")
    params, _ = jf.fit_backfill(model, plain, graph, strength=2)
    alone = jf.prepare(graph).without_edges().as_new(np.ones(NODES, bool))
    student, a = np.float64(model.apply(params, alone)), toy.adjacency(graph)
    rows = np.where(known[:, None], np.resize(outputs, (NODES, 3)), student)
    expected = (2 * student + a @ rows) / (2 + a.sum(1, keepdims=True))
    found = np.asarray(model.apply(params, graph))
    toy.assert_close(found[~known], expected[~known])
    toy.assert_same(found[known], outputs[known[:KNOWN]])
    # Only the known nodes teach.
    noisy = graph._replace(nodes=np.where(known[:, None], graph.nodes, 3 * graph.nodes))
    toy.assert_close(jf.fit_backfill(model, plain, noisy, strength=2)[0], params)


@pytest.mark.parametrize(
    ("task", "width"), [("multiclass", 3), ("binary", 1), ("binary", 2), ("multilabel", 3)]
)
def test_probabilities_and_logits_stay_what_they_were(task, width):
    graph, (logits, known) = graph_of(), table(width)
    is_softmax = task != "multilabel" and width > 1
    link = (lambda x: scipy.special.softmax(x, axis=1)) if is_softmax else scipy.special.expit
    found = []
    for outputs in (logits, link(logits)):
        model, params = jf.adapters.from_outputs(outputs, task=task)
        found.append(np.asarray(model.apply(jf.fit_backfill(model, params, graph)[0], graph)))
        toy.assert_same(found[-1][known], outputs[known[:KNOWN]])
    toy.assert_close(link(found[0]), found[1], 1e-3)


def test_a_rehearsal_cannot_read_the_rows_that_it_hides():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=400)  # neither features nor edges tell them
    graph, everyone = toy.random_graph(nodes=400, edges=800), np.ones(400, bool)
    model, params = jf.adapters.from_outputs(np.eye(4)[labels], task="multiclass")
    split = jf.Split(~everyone, np.arange(400) < 80, everyone)
    for labelled in ((), (labels, split)):
        _, report = jf.harden(model, params, graph, *labelled)
        assert max(level.after for level in report.by_level.values()) < 0.45
    assert "behind what the table's own model gave" in report.notes[-1]
    assert not any("filler" in name for name in report.candidates)

    stage = jf.stage("new-nodes", graph, everyone, key=jax.random.key(0))
    with pytest.warns(UserWarning, match="no better than a constant|same class"):
        scores = jf.evaluate(
            {"table": lambda g: model.apply(params, g), "none": lambda g: np.zeros(400, int)},
            graph, labels, split, key=jax.random.key(0), scenario=stage,
        )  # fmt: skip
    assert scores["table"].max() < 0.45


@pytest.mark.slow
def test_harden_serves_new_nodes_saves_and_predicts(tmp_path):
    data = jf.datasets.load("demo")
    stored = (0.7 * np.eye(6)[data.labels] + 0.05)[:1700]
    model, plain = jf.adapters.from_outputs(stored, task="multiclass")
    params, report = jf.harden(model, plain, data.graph)
    edgeless = jf.prepare(data.graph).without_edges()

    def accuracy(params, graph):
        return (np.argmax(model.apply(params, graph), 1) == data.labels)[1700:].mean()

    assert accuracy(params, edgeless) > accuracy(plain, edgeless) + 0.3
    assert accuracy(params, data.graph) > accuracy(plain, data.graph)
    assert accuracy(params, edgeless) == pytest.approx(report.by_level[1].after, abs=0.08)
    jf.save(tmp_path / "table.safetensors", params, model=model)
    saved = jf.load(tmp_path / "table.safetensors")
    found = jf.Predictor(saved.model, saved.params, data.graph).predict(np.arange(1690, 1730))
    toy.assert_close(found, model.apply(params, data.graph)[1690:1730])


def test_evaluate_takes_a_table_of_probabilities_for_what_they_are():
    graph, labels = toy.random_graph(nodes=60, edges=90), np.arange(60) % 2
    model, params = jf.adapters.from_outputs(0.2 + 0.6 * labels, task="binary")
    split = jf.Split(*[np.ones(60, bool)] * 3)
    options = {"key": jax.random.key(0), "levels": [0], "metric": "accuracy"}
    scores = jf.evaluate(lambda g: model.apply(params, g), graph, labels, split, **options)
    assert scores["accuracy"].tolist() == [1]


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        ([[1, np.nan], [0, 1]], {}, "Row 0 of outputs has a gap"),
        ([[1e300, 0]], {}, "not finite"),
        ([[np.nan, np.nan]], {}, "no node is known"),
        ([["a"]], {}, "must be numbers"),
        ([[30, 70]], {}, "hardly are logits"),
        ([[0.2, 0.2]], {"probabilities": True}, "no probabilities"),
        ([[0.5, 0.5]], {"probabilities": True, "task": "link"}, "no probabilities"),
        ([0, 2, 1], {}, "One output is too few"),
    ],
)
def test_refusals(outputs, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.adapters.from_outputs(outputs, **{"task": "multiclass"} | options)


def test_a_table_with_an_index_of_its_own_is_refused():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(jf.InputError, match="reindex"):
        jf.adapters.from_outputs(pandas.Series([1.0, 2.0], index=[1, 0]), task="regression")


def test_amounts_and_shares_keep_their_range_through_a_file(tmp_path):
    graph = graph_of()
    x = graph.nodes[:KNOWN, 0]
    outputs = np.c_[np.maximum(x, 0.1), np.clip(x, 0, 1), x]
    model, plain = jf.adapters.from_outputs(outputs, task="regression")
    jf.save(tmp_path / "table.safetensors", jf.fit_backfill(model, plain, graph)[0], model=model)
    saved, alone = jf.load(tmp_path / "table.safetensors"), jf.prepare(graph).without_edges()
    found = np.asarray(saved.model.apply(saved.params, alone.with_features(3 * graph.nodes)))
    assert found[:, 0].min() == np.float32(0.1)
    assert (found[:, 1].min(), found[:, 1].max()) == (0, 1)
    assert found[KNOWN:, 2].min() < 0


def test_scipy_features_are_read_and_left_as_they_are():
    values, columns = np.array([2.0, 1.0, 3.0]), np.int32([5, 0, 2])
    given = scipy.sparse.csr_array((values, columns, np.int32([0, 2] + [3] * 9)), (10, 6))
    expected = given.toarray()
    graph = jf.prepare(toy.random_graph(nodes=10, edges=10)._replace(nodes=given))
    for matrix in (given, graph.to_graphs_tuple().nodes):
        np.testing.assert_array_equal(matrix.toarray(), expected)
    given.data[0] = np.inf
    with pytest.raises(jf.InputError, match="Feature 5 of node 0 is inf"):
        jf.prepare(toy.random_graph(nodes=10, edges=10)._replace(nodes=given))
