"""A request's rows are read by the model's schema alone, which gets there by itself."""

import os
import signal
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jax_filler as jf
from jax_filler.methods.profile import with_profile
from tests import toy

COUNT, MODEL = 48, jf.models.SAGE((4,), 3)
ROWS = np.arange(COUNT)
EDGES = pd.DataFrame({"from": ROWS, "to": (5 * ROWS + 1) % COUNT, "sum": 1 + ROWS % 3})


def drawn(seed):
    """Each column has cells that only the others settle, such as 1.500 and 01/02/2024."""
    rng = np.random.default_rng(seed)

    def cells(*values):
        return pd.Series(rng.permutation(np.resize(np.array(values, object), COUNT)))

    return pd.DataFrame(
        {
            "id": ROWS,
            "label": cells("cat", "dog", "eel"),
            "amount": cells("1.500", "2.250,5", "0,25", "12", None, "N/A"),
            "rate": cells(*rng.normal(size=9).round(3).tolist(), 7),
            "share": cells("12%", "7 %", "100%"),
            "member": cells("yes", "no", "Y", True, "n"),
            "joined": cells("01/02/2024", "25/03/2024", "2024-05-06", ""),
            "postcode": cells("02139", "07030", "10001", None),
            "place": cells("[1, 2]", "[0.5, 4]", None),
            "genres": cells("a|b", "b", "c|a", ""),
            "title": [f"on w{k} and x{rng.integers(5)}" for k in rng.integers(9, size=COUNT)],
        }
    )


def read(nodes, **options):
    return jf.datasets.from_tables(nodes, EDGES, categories="postcode", text="title", **options)


@pytest.fixture
def served(tmp_path):
    def of(nodes, edges=EDGES):
        data = read(nodes)
        graph = jf.prepare(data.graph)
        params = toy.randomised(jax.eval_shape(MODEL.init, jax.random.key(0), graph))
        jf.save(tmp_path / "m", with_profile(params, graph), model=MODEL, columns=data.columns)
        return data, jf.Predictor.from_saved(tmp_path / "m", nodes=nodes, edges=edges)

    return of


@pytest.mark.parametrize("seed", range(3))
def test_rows_in_any_batches_and_order_give_the_features_of_training(served, seed):
    rng, nodes = np.random.default_rng(seed), drawn(seed)
    data, predictor = served(nodes)
    assert {column.kind for column in data.columns.features} == {
        *("number", "flag", "date", "category", "tags", "text")
    }
    predictor.remove(ROWS)
    cuts = np.sort([1, 2, *rng.choice(np.arange(3, COUNT), 6, replace=False)])
    for batch in np.split(rng.permutation(COUNT), cuts):
        rows = nodes.iloc[batch, rng.permutation(nodes.shape[1])]
        dicts = [row | {f"extra{rng.integers(2)}": 1} for row in rows.to_dict("records")]
        ids = predictor.add([rows, dicts][rng.integers(2)])
        assert ids.tolist() == list(map(str, batch))
    graph, ids = predictor.graph()
    features = scipy.sparse.csr_array(graph.features_of(np.argsort(ids.astype(int))))
    np.testing.assert_array_equal(features.toarray(), data.graph.nodes)


@pytest.mark.parametrize(("seed", "directed", "weighted"), [(0, False, False), (1, True, True)])
def test_a_model_saved_by_the_shortest_call_serves_what_it_gave_in_training(
    tmp_path, seed, directed, weighted
):
    options = {"directed": directed, "weight_column": "sum"}
    data = read(nodes := drawn(seed), **options)
    graph = jf.prepare(data.graph, weights=weighted)
    params, _ = jf.train(MODEL, graph, data.labels, data.split, key=jax.random.key(0), max_epochs=2)
    expected = MODEL.apply(params, graph)
    jf.save(tmp_path / "first", jax.tree.map(np.asarray, params), model=MODEL)
    jf.save(tmp_path / "again", jf.load(tmp_path / "first").params, model=MODEL)
    assert jf.load(tmp_path / "again").class_names == ("cat", "dog", "eel")

    late = np.random.default_rng(seed).random(COUNT) < 0.7  # The others have other statistics.
    is_early = ~late[EDGES["from"]] & ~late[EDGES.to]
    tables = {"nodes": nodes[~late].drop(columns="label"), "edges": EDGES[is_early]}
    saved = jf.Predictor.from_saved(tmp_path / "again", **tables)
    unsaved = jf.Predictor(MODEL, params, graph, ids=data.node_ids)
    unsaved.remove(nodes[late])
    of_dataset = jf.Predictor.from_saved(tmp_path / "again", data)
    for predictor in (saved, unsaved, of_dataset):
        predictor.add(nodes[late], EDGES[~is_early])
        toy.assert_close(predictor.predict(data.node_ids), expected)
    with pytest.raises(jf.InputError, match=r"columns=saved\.columns"):
        jf.Predictor.from_saved(tmp_path / "again", read(nodes.assign(rate=ROWS**2), **options))


def test_a_row_that_lacks_a_column_is_refused_in_a_batch_too(served):
    whole, partial = drawn(0)[:2].to_dict("records")
    del partial["rate"]
    with pytest.raises(jf.InputError, match="row 2 lacks 1 feature column"):
        served(drawn(0))[1].update([whole, partial])


def test_rows_stand_for_their_ids_and_no_other_cell_is_taken_for_one(served):
    _, predictor = served(nodes := drawn(0).assign(rate=ROWS[::-1]))
    for rows in (
        nodes[:2],
        nodes.iloc[2],
        {"id": 3, "rate": 9},
        nodes.id[4:5],
        nodes[5:6].set_index("id"),
    ):
        predictor.remove(rows)
    assert predictor.has(nodes).tolist() == [False] * 6 + [True] * (COUNT - 6)
    for wrong in (nodes[["rate"]], nodes[["id", "rate"]].to_numpy()):
        with pytest.raises(jf.InputError, match="ids"):
            predictor.remove(wrong)
    assert len(predictor) == COUNT - 6


def test_drift_counts_the_cells_that_have_no_feature(served, tmp_path):
    _, predictor = served(nodes := drawn(0))
    assert not predictor.drift()
    for _ in range(2):
        predictor.update(nodes[:3].assign(postcode=2139, rate=[None, 0, 0]))
    predictor.save(tmp_path / "live")
    predictor = jf.Predictor.load(tmp_path / "live")
    assert predictor.drift().unfit == {"rate": 1, "postcode": 3}
    assert "In 3 nodes, 'postcode'" in str(predictor.drift())
    predictor.update(nodes[:2])
    predictor.remove([2])
    assert predictor.drift().unfit == {}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_it_saves_but_says_why_it_cannot_predict(served, tmp_path):
    _, predictor = served(drawn(0))
    with warnings.catch_warnings(action="ignore"), predictor._lock:  # as by another thread
        child = os.fork()
    if not child:
        try:
            signal.alarm(30)
            predictor.save(tmp_path / "live")
            predictor.predict([0])
        except jf.InputError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(jf.Predictor.load(tmp_path / "live")) == COUNT
