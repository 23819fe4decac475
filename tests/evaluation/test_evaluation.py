import jax
import jraph
import numpy as np
import pytest
import scipy.stats

import jax_filler as jf
from jax_filler.evaluation.groups import NodeTraits
from jax_filler.evaluation.statistics import paired_p_value

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def demo():
    return jf.datasets.load("demo")


def edge_set(graph):
    plain = graph.to_graphs_tuple()
    return set(zip(plain.senders.tolist(), plain.receivers.tolist(), strict=True))


def test_restoration_puts_the_missing_edges_back(demo):
    stage = jf.stage("restoration", demo.graph, demo.split.test, key=KEY)
    seen, half, whole = (edge_set(stage.graph_at(level)) for level in (0, 0.5, 1))
    assert edge_set(stage.training_graph) == seen < half < whole
    total = len(demo.graph.senders)
    assert [len(seen), len(half), len(whole)] == pytest.approx(
        [0.6 * total, 0.8 * total, total], abs=2
    )


def test_noise_adds_to_the_real_edges(demo):
    stage = jf.stage("noise", demo.graph, demo.split.test, key=KEY)
    real, noisy = edge_set(stage.training_graph), edge_set(stage.graph_at(0.5))
    assert real < noisy
    assert len(noisy) == pytest.approx(1.5 * len(real), abs=2)


def test_wrong_edges_come_from_hubs_or_are_aimed_at_the_scored_nodes(demo):
    real, test = edge_set(jf.prepare(demo.graph)), demo.split.test

    def added(**options):
        stage = jf.stage("noise", demo.graph, test, key=KEY, **options)
        pairs = np.array(list(edge_set(stage.graph_at(0.5)) - real))
        assert len(pairs) == pytest.approx(len(real) / 2, abs=2)
        return pairs

    from_hubs = added(wrong_edges="hubs")
    is_hub = np.bincount(from_hubs[:, 0]) > 30
    assert is_hub.sum() == len(test) // 100
    assert is_hub[from_hubs].any(axis=1).all()
    aimed = added(wrong_edges="aimed", classes=demo.labels)
    assert test[aimed].any(axis=1).all()
    assert (demo.labels[aimed[:, 0]] != demo.labels[aimed[:, 1]]).all()
    with pytest.raises(jf.InputError, match="predicted `classes`"):
        added(wrong_edges="aimed")


def test_new_nodes_are_absent_from_training_and_lose_only_their_own_edges(demo):
    stage = jf.stage("new-nodes", demo.graph, demo.split.test, key=KEY)
    new = stage.scored
    assert new.sum() == len(new) // 5
    assert demo.split.test[new].all()
    assert not np.asarray(stage.training_graph.to_graphs_tuple().nodes)[new].any()
    whole = edge_set(stage.graph_at(0))
    others = {(a, b) for a, b in whole if not (new[a] or new[b])}
    assert edge_set(stage.training_graph) == edge_set(stage.graph_at(1)) == others
    half = edge_set(stage.graph_at(0.5))
    assert others < half
    assert len(half - others) == pytest.approx(len(whole - others) / 2, abs=2)


def test_groups_are_thirds_by_degree_and_by_agreement():
    pairs = np.array([(0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (1, 6)])
    senders, receivers = np.concatenate([pairs, pairs[:, ::-1]]).T
    graph = jraph.GraphsTuple(np.ones((7, 1)), None, receivers, senders, None, [7], [12])
    traits = NodeTraits.of(jf.prepare(graph), np.array([0, 0, 0, 1, 0, 1, -1]))
    np.testing.assert_allclose(traits.homophily[:6], [4 / 5, 1, 1, 1 / 2, 1, 1])
    groups = traits.groups(np.arange(7) < 6)
    assert set(groups["head"]) == {0, 1}
    assert set(groups["tail"]) == {5, 3}
    assert set(groups["heterophilous"]) == {3, 0}


def test_paired_test_equals_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 10))
    assert paired_p_value(first, second) == pytest.approx(
        scipy.stats.ttest_rel(first, second).pvalue
    )
    assert paired_p_value(first, first) == 1
    assert np.isnan(paired_p_value([1.0], [2.0]))


def test_evaluate_scores_any_function_on_plain_tuples(demo):
    def right_with_a_neighbour(graph):
        assert isinstance(graph, jraph.GraphsTuple)
        return np.where(np.bincount(graph.receivers, minlength=len(demo.labels)), demo.labels, -2)

    predictors = {
        "needs edges": right_with_a_neighbour,
        "oracle": lambda _: np.eye(99)[demo.labels],
    }
    table = jf.evaluate(predictors, demo.graph, demo.labels, demo.split, key=KEY)
    assert list(table.index) == [0, 0.25, 0.5, 0.75, 1]
    assert (table["oracle"] == 1).all()
    assert (np.diff(table["needs edges"]) < 0).all()
    assert table.loc[1.0, "needs edges"] == 0


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (np.zeros(3), {}, "must give logits"),
        (None, {"scenario": "new-nodes"}, "changes the training graph"),
        (None, {"scenario": "removl"}, "Did you mean 'removal'"),
        (None, {"levels": [50]}, "between 0 and 1"),
    ],
)
def test_evaluate_names_what_is_wrong(demo, output, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.evaluate(lambda _: output, demo.graph, demo.labels, demo.split, key=KEY, **options)
