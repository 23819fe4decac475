import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import predict as command
from jax_filler.core import corrections, predict
from jax_filler.heads import with_task
from jax_filler.methods.profile import with_profile
from tests import toy
from tests.serving.reference import Reference

MODEL, KEY = toy.FIVE["gcn"], jax.random.key(0)
BASE = with_task(toy.random_params(MODEL), "multiclass")


def drawn(seed, nodes=1000, degree=6, features=lambda rows: rows):
    """Heavy tails, and a column that is nearly always zero."""
    rng = np.random.default_rng(seed)
    ends = rng.integers(0, nodes, (2, nodes * degree // 2))
    rows = rng.standard_cauchy((nodes, 6)) * (rng.random((nodes, 6)) < [1, 1, 1, 0.5, 0.1, 0.001])
    rows[:, 0] = 1 + abs(rows[:, 0])
    return toy.graph_of(*np.c_[ends, ends[::-1]], np.float32(features(rows)))


PARAMS = with_profile(BASE, jf.prepare(drawn(0)))


def test_other_draws_of_the_same_graph_have_not_drifted():
    for seed, nodes in enumerate([30, 100, 300, 1000, 3000] * 6, 1):
        found = jf.drift(PARAMS, drawn(seed, nodes))
        assert not found, found
    assert str(found) == "The graph has not drifted from the one that the model was hardened on."


def test_degrees_and_edgeless_nodes_are_told():
    then, now = (toy.adjacency(graph).sum(axis=1) for graph in (drawn(0), drawn(1, degree=2)))
    found = jf.drift(PARAMS, drawn(1, degree=2))
    assert found.notes == (
        f"The mean degree is {now.mean():.2f}, and was {then.mean():.2f}.",
        f"{np.mean(now == 0):.0%} of the nodes have no edges; {np.mean(then == 0):.0%} had none.",
    )
    toy.assert_close(found.edgeless, (np.mean(then == 0), np.mean(now == 0)))

    spokes = np.arange(3, 1000)  # three hubs, at the same mean degree
    ends = np.stack([np.tile(spokes, 3), np.arange(3).repeat(997)])
    hubs = toy.graph_of(*np.c_[ends, ends[::-1]], drawn(0).nodes)
    had = np.mean(then <= 4)
    assert jf.drift(PARAMS, hubs).notes == (
        f"100% of the nodes have at most 4 edges; {had:.0%} had.",
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_features_outside_their_range_are_counted_and_named(sparse):
    first = drawn(0)
    params = with_profile(BASE, jf.prepare(first, sparse_features=sparse))
    rows = first.nodes.copy()
    rows[:40, 0], rows[:20, 4], rows[20:25, 4], rows[:3, 2] = 0, 1e9, -1e9, 1e9
    graph = jf.prepare(first._replace(nodes=rows), sparse_features=sparse)
    found = jf.drift(params, graph, "abcdef")
    assert found.outside == {"a": 40, "e": 25}
    assert found.notes == ("2 features left the training range, in up to 40 nodes: 'a', 'e'.",)
    assert jf.drift(params, graph.without_nodes(np.arange(1000) < 15)).outside == {0: 25}


def test_a_predictor_says_what_the_whole_graph_does():
    reference = Reference()
    params, _ = jf.fit_screen(MODEL, BASE, reference.graph(), backfill=0)
    params = with_profile(params, reference.graph())
    predictor = reference.predictor(MODEL, params)
    assert not predictor.drift()
    for _ in range(50):
        method, arguments = reference.request()
        getattr(predictor, method)(**arguments)
    found = predictor.drift()
    assert found == jf.drift(params, reference.graph())
    assert "of the edges look wrong; 0% did." in str(found)


def test_the_profile_survives_decay_and_compiles_nothing(tmp_path):
    decayed = optax.apply_updates(PARAMS, jax.tree.map(lambda leaf: -leaf / 2, PARAMS))
    assert not jf.drift(decayed, drawn(0))
    graph = jf.prepare(toy.path())
    expected, programs = predict(MODEL, BASE, graph), corrections._predict._cache_size()
    toy.assert_same(predict(MODEL, PARAMS, graph), expected)
    assert corrections._predict._cache_size() == programs

    repaired = jf.with_zero_filler(MODEL, PARAMS, graph)
    toy.assert_same(jf.without_correction(repaired), BASE)
    for base in (BASE, repaired):
        jf.save(tmp_path / "alone", repaired, correction_only=True)
        loaded = jf.load(tmp_path / "alone", base=base).params
        assert jax.tree.structure(loaded) == jax.tree.structure(repaired)
    with pytest.raises(jf.InputError, match="no profile"):
        jf.drift(BASE, graph)


@pytest.mark.slow
def test_harden_records_it_for_each_seed(tmp_path):
    graph, keys = drawn(0), jax.random.split(KEY)
    stacked, _ = jf.harden(MODEL, toy.stacked([BASE, BASE]), graph, methods=(), key=keys)
    jf.save(tmp_path / "both", stacked)
    stacked = jf.load(tmp_path / "both").params
    with pytest.raises(jf.InputError, match="several seeds"):
        jf.drift(stacked, graph)
    assert jax.vmap(MODEL.apply, (0, None))(stacked, jf.prepare(graph)).shape == (2, 1000, 3)
    for params in (toy.seed_of(stacked, 1), jf.harden(MODEL, BASE, graph, methods=())[0]):
        toy.assert_same(params["profile"], PARAMS["profile"])


@pytest.mark.plumbing
def test_the_command_prints_the_same_lines(tmp_path, capsys):
    names, model = [*"abcdef"], tmp_path / "model"
    for params, graph in (
        (PARAMS, drawn(1)),
        (BASE, drawn(1, degree=2)),
        (PARAMS, drawn(1, degree=2)),
    ):
        jf.save(model, params, model=MODEL, columns=jf.datasets.Schema.of_numbers(names))
        pd.DataFrame(graph.nodes, columns=names).to_csv(tmp_path / "nodes.csv", index_label="id")
        edges = pd.DataFrame({"source": graph.senders, "target": graph.receivers})
        edges.to_csv(tmp_path / "edges.csv", index=False)
        assert "drifted" not in capsys.readouterr().err
        command.main([f"--model={model}", f"--dataset={tmp_path}", f"--out={tmp_path / 'out.csv'}"])
    found = jf.Predictor.from_saved(model, tmp_path).drift()
    assert found
    assert str(found) in capsys.readouterr().err
