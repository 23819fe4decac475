import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import corrections, predict
from tests import toy
from tests.serving.reference import corrected, users_model

GRAPH = toy.random_graph(nodes=120, edges=240)
MODEL = toy.FIVE["gcn"]
PARAMS = toy.random_params(MODEL)


def with_edge_data():
    graph = toy.random_graph(nodes=120, edges=240, directed=True)
    return graph._replace(edges=np.float32(np.random.default_rng(0).random((240, 1))))


def test_a_long_stream_compiles_a_few_times():
    rng = np.random.default_rng(0)
    predictor = jf.Predictor(MODEL, PARAMS, toy.random_graph(nodes=600, edges=2400))
    before, ids = corrections._predict._cache_size(), list(range(600))
    for _ in range(300):
        new = predictor.num_nodes + np.arange(2)
        predictor.add(toy.features(2), np.c_[new.repeat(4), rng.choice(ids, 8)])
        predictor.remove([ids.pop(rng.integers(len(ids))) for _ in new])
        ids += new.tolist()
        predictor.predict(rng.choice(ids, rng.integers(1, 20)))
    assert corrections._predict._cache_size() - before <= 6
    graph, ids = predictor.graph()
    toy.assert_close(predictor.predict(ids), predict(MODEL, PARAMS, graph))


def test_a_model_or_a_correction_that_reads_the_whole_graph_is_refused(monkeypatch):
    graph = with_edge_data()
    with pytest.raises(jf.InputError, match="pooling"):
        jf.Predictor(*users_model(graph, pools=True), graph)

    class Thinning(jf.Kind):
        name, at_graph = "thinning", True

        def apply(self, arrays, site, value):
            return value & (site.graph.degree[site.graph.index.cols] < site.graph.degree.max())

    monkeypatch.setitem(corrections.KINDS, "thinning", Thinning())
    with pytest.raises(jf.InputError, match="'thinning' changes the whole graph"):
        jf.Predictor(MODEL, jf.with_correction(PARAMS, "thinning", {"graph": {}}), GRAPH)


def test_bad_input_leaves_the_predictor_as_it_was():
    model, row = toy.FIVE["gcn"], np.ones((1, 6))
    predictor = jf.Predictor(
        model, toy.random_params(model), jf.prepare(GRAPH).without_nodes(np.arange(120) == 9)
    )
    before = predictor.predict([0, 1])
    for message, arguments in [
        (r"shape \[count, 6\]", {"nodes": np.ones((1, 5))}),
        ("Feature 0 of new node 0 is nan", {"nodes": row * np.nan}),
        ("is inf in float32", {"nodes": row * 1e300}),
        ("array of numbers", {"nodes": [["a"] * 6]}),
        ("unknown node 121", {"nodes": row, "edges": [[120, 0], [121, 0]]}),
        ("unknown node -1", {"edges": [[0, -1]]}),
        ("unknown node 9", {"edges": [[0, 9]]}),
        ("integer node ids", {"edges": [[0.5, 1]]}),
        (r"\[count, 2\]", {"edges": [0, 1]}),
        ("no weights", {"nodes": row, "edges": [[120, 0]], "weights": [1]}),
        ("no edges", {"weights": [1]}),
        ("no nodes", {"ids": [120]}),
        ("2 ids for 1 rows", {"nodes": row, "ids": [120, 121]}),
        ("120 twice", {"nodes": np.r_[row, row], "ids": [120, 120]}),
        ("must lie from 0", {"nodes": row, "ids": [-1]}),
        ("integer node ids", {"nodes": row, "ids": ["ann"]}),
        ("integer node ids", {"edges": [[True, False]]}),
        ("node 3 is there already", {"nodes": np.r_[row, row], "ids": [120, 3]}),
        ("one kind of node", {"nodes": row, "is_item": True}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            predictor.add(**arguments)
    with pytest.raises(jf.InputError, match=f"unknown node {2**32}"):
        predictor.predict([2**32])
    with pytest.raises(jf.InputError, match="pass ids="):
        predictor.update(row)
    assert (predictor.num_nodes, len(predictor)) == (120, 119)
    assert predictor.has([8, 9, 120]).tolist() == [True, False, False]
    toy.assert_same(predictor.predict([0, 1]), before)


@pytest.mark.parametrize("name", [*toy.FIVE, "own"])
def test_a_hardened_model_is_exported_for_any_number_of_nodes_and_edges(name):
    if name == "own":
        model, params = users_model(graph := with_edge_data())
    else:
        model, params, graph = toy.FIVE[name], toy.random_params(toy.FIVE[name]), GRAPH
    params = corrected(model, params, graph)

    def as_tuple(nodes, senders, receivers):
        counts = jnp.array([[nodes.shape[0]], [senders.shape[0]]])
        edges = jnp.ones((senders.shape[0], 1)) if name == "own" else None
        return jraph.GraphsTuple(nodes, edges, receivers, senders, None, *counts)

    n, e = jax.export.symbolic_shape("n, e")
    shapes = [jax.ShapeDtypeStruct(*own) for own in (((n, 6), "f"), ((e,), "i"), ((e,), "i"))]
    exported = jax.export.export(jax.jit(lambda *own: model.apply(params, as_tuple(*own))))(*shapes)
    for other in (toy.path(), toy.random_graph(1)):
        arrays = other.nodes, np.int32(other.senders), np.int32(other.receivers)
        toy.assert_close(exported.call(*arrays), predict(model, params, as_tuple(*arrays)))


def test_a_node_that_overflows_harms_no_other_and_can_be_removed():
    model = toy.FIVE["sage"]
    params = jax.tree.map(abs, toy.random_params(model))
    params["params"]["layer_0"] = jax.tree.map(lambda w: 1e21 * w, params["params"]["layer_0"])
    predictor = jf.Predictor(model, params, toy.ring(20))
    before = predictor.predict([10])
    with pytest.raises(jf.InputError, match="must lie within"):
        predictor.add(np.full((1, 6), np.finfo(np.float32).max))
    predictor.add(np.full((1, 6), 9e18), [(20, 0)])
    assert 20 not in predictor.propose([10], 25).targets
    with pytest.raises(jf.InputError, match="node 0 are not finite"):
        predictor.predict([0])
    toy.assert_same(predictor.predict([10]), before)
    predictor.remove([20])
    assert np.isfinite(predictor.predict([0])).all()


def ends_of(predictor):
    graph, ids = predictor.graph()
    plain = graph.to_graphs_tuple()
    return sorted(zip(ids[plain.senders].tolist(), ids[plain.receivers].tolist(), strict=True))


def test_an_edge_counts_as_often_as_one_request_gives_it_if_the_graph_has_repeats():
    simple = jf.Predictor(MODEL, PARAMS, toy.path())
    repeating = jf.Predictor(MODEL, PARAMS, toy.graph_of([0, 0], [1, 1], toy.features(4)))
    for predictor in (simple, repeating, simple, repeating):
        predictor.add(edges=[(0, 1), (0, 2), (0, 2)])
    assert ends_of(simple) == [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]
    assert ends_of(repeating) == [(0, 1), (0, 1), (0, 2), (0, 2)]


def test_only_update_changes_a_weight():
    predictor = jf.Predictor(MODEL, PARAMS, jf.prepare(toy.path(), weights=np.full(4, 0.1)))
    predictor.add(edges=[(0, 1)], weights=[0.1])
    with pytest.raises(jf.InputError, match=r"edge \[., .\] is there already"):
        predictor.add(toy.features(1), edges=[(0, 1)], weights=[2])
    with pytest.raises(jf.InputError, match=r"edge \[0, 3\] is given twice"):
        predictor.update(edges=[(0, 3), (0, 3)], weights=[1, 2])
    predictor.update(edges=[(0, 1)], weights=[2])
    assert predictor.num_nodes == 4
    toy.assert_close(predictor.graph()[0].weighted_degree(), np.array([2, 2.1, 0.1, 0]))


def test_a_user_is_never_the_item_of_the_same_id():
    graph = jf.prepare(toy.path(), is_item=np.array([False, True, False, True]))
    predictor = jf.Predictor(MODEL, PARAMS, graph, ids=[5, 5, 6, 7])
    with pytest.raises(jf.InputError, match="Pass is_item="):
        predictor.predict([5])
    with pytest.raises(jf.InputError, match="unknown item 6"):
        predictor.add(edges=[(5, 6)])
    predictor.remove([5], is_item=False)
    assert predictor.has([5, 5], is_item=[False, True]).tolist() == [False, True]
    assert ends_of(predictor) == [(5, 6), (6, 5)]

    numbered = jf.Predictor(MODEL, PARAMS, graph)
    for message, arguments in [
        ("must join a user and an item", {"edges": [(0, 2)]}),
        ("Pass is_item= for new nodes", {"nodes": toy.features(1)}),
        ("node 1 is an item", {"nodes": toy.features(1), "ids": [1], "is_item": False}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            numbered.add(**arguments)


def test_ids_keep_their_text_and_their_size_in_a_file(tmp_path):
    for ids in (["007", "7", " é\n=1", "\ud800"], [-1, 0, 2**70, 3]):
        jf.Predictor(MODEL, PARAMS, toy.path(), ids=ids).save(tmp_path / "live")
        predictor = jf.Predictor.load(tmp_path / "live")
        assert predictor.graph()[1].tolist() == ids
        predictor.remove(ids)
        predictor.save(tmp_path / "live")
        empty = jf.Predictor.load(tmp_path / "live")
        assert empty.add(toy.features(1), ids=ids[2:3]).tolist() == ids[2:3]
        with pytest.raises(jf.InputError, match="pass ids="):
            empty.add(toy.features(1))
    for ids, message in (("abcd", "one for each of 4"), (["a", "b", "c", "a"], "'a' twice")):
        with pytest.raises(jf.InputError, match=message):
            jf.Predictor(MODEL, PARAMS, toy.path(), ids=ids)
