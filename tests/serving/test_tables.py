"""Raw rows, one at a time, give what reading the whole tables again gives."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.datasets import FeatureTransform
from jax_filler.heads import with_task
from tests import toy
from tests.samples import make_predictors
from tests.samples.make_models import EDGES, NODES

MODEL = jf.models.GCN((4,), 3)
UNLABELLED = {"require_labels": False, "task": "link"}
WEIGHED = EDGES.rename(columns={"source": "payer", "target": "payee"}).assign(sum=np.arange(24) + 1)
USERS = pd.DataFrame({"userId": range(12), "age": 20 + np.arange(12) ** 2})
ITEMS = pd.DataFrame({"movieId": range(8), "genre": ["drama", "comedy"] * 4})
RATINGS = pd.DataFrame({"userId": np.arange(30) % 12, "movieId": np.arange(30) * 3 % 7})


def random_params(data):
    graph = jf.prepare(data.graph, weights=False)
    return toy.randomised(jax.eval_shape(MODEL.init, jax.random.key(0), graph))


def test_rows_and_edges_are_read_as_in_training(tmp_path):
    read = {"source": "payer", "target": "payee", "weight_column": "sum", **UNLABELLED}
    data = jf.datasets.from_tables(NODES, WEIGHED, **read)
    params, scale = random_params(data), FeatureTransform("row-normalise")
    described = {"columns": data.columns, "preprocessing": scale, "weight_column": "sum"}
    jf.save(tmp_path / "model", params, model=MODEL, **described)
    predictor = jf.Predictor.from_saved(tmp_path / "model", nodes=NODES, edges=WEIGHED)

    new = NODES[:2].assign(id=["7", "ann"], amount=[5000, 3], colour=["BLUE", "teal"], visits=None)
    changed = NODES[4:5].assign(rate=0.99)
    edges = pd.DataFrame([("ann", "7", 2), ("7", "ann", 5), ("7", "n3", 1), ("7", "7", 4)])
    edges = edges.set_axis(WEIGHED.columns, axis=1)
    for _ in range(2):
        predictor.add(NODES[5:6])
        assert predictor.add(new.iloc[0].to_dict() | {"id": 7}).tolist() == ["7"]
        predictor.add(new[1:].iloc[:, ::-1].assign(id=" ann "), edges.iloc[:, ::-1])
        predictor.update(changed.to_dict("records"), WEIGHED[2:3].assign(sum=0))
        predictor.save(tmp_path / "live")
        predictor = jf.Predictor.load(tmp_path / "live")

    nodes, edges = pd.concat([NODES.drop(4), changed, new]), pd.concat([WEIGHED.drop(2), edges])
    now = jf.datasets.from_tables(nodes, edges, columns=data.columns, **read)
    graph = jf.prepare(now.graph._replace(nodes=scale(now.graph.nodes)), weights=True)
    toy.assert_close(predictor.predict(now.node_ids), predict(MODEL, params, graph))
    assert jf.load(tmp_path / "live").columns == data.columns
    assert predictor.has([7, 7.0, "7.0", "'7", "07"]).tolist() == [True] * 4 + [False]

    for message, arguments in [
        ("Give nodes as a DataFrame", {"nodes": now.graph.nodes[:1], "ids": ["bob"]}),
        ("lacks 1 feature column.*'amount'", {"nodes": new.drop(columns="amount")}),
        ("column 'amount'", {"nodes": new.assign(amount="much")}),
        ("pass ids=", {"nodes": new.drop(columns="id")}),
        ("one column 'payee'", {"edges": edges.drop(columns="payee")}),
        ("has weights", {"edges": edges.drop(columns="sum")}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            predictor.add(**arguments)
    with pytest.raises(jf.InputError, match="but no graph"):
        jf.Predictor.load(tmp_path / "model")


def test_stored_outputs_follow_the_ids_of_users_and_items(tmp_path):
    data = jf.datasets.from_tables(users=USERS, items=ITEMS, edges=RATINGS)
    table = toy.features(20, width=3) + 1
    model, params = jf.adapters.from_outputs(table, task="link")
    jf.save(tmp_path / "model", params, model=model, columns=data.columns)
    later = {"users": USERS[1:], "items": ITEMS, "edges": RATINGS[RATINGS.userId > 0]}
    with pytest.raises(jf.InputError, match="outputs_for"):
        jf.Predictor.from_saved(tmp_path / "model", **later)
    predictor = jf.Predictor.from_saved(tmp_path / "model", outputs_for=data, **later)
    toy.assert_close(predictor.predict([5, 5], is_item=[False, True]), table[[5, 17]])

    edges = [{"movieId": 8, "userId": 2}, {"movieId": 8, "userId": 8}]
    predictor.add({"movieId": 8, "genre": "drama"}, edges, is_item=True)
    toy.assert_close(predictor.predict(8, is_item=True), table[[2, 8]].mean(axis=0))
    assert "8" not in predictor.propose(2, 9, is_item=False).targets
    assert "8" in predictor.propose(3, 9, is_item=False).targets
    with pytest.raises(jf.InputError, match="is_item=True or False"):
        predictor.add({"movieId": 9, "genre": "drama"})


@pytest.mark.slow
def test_a_users_own_model_gets_the_weights_as_its_edges(tmp_path):
    read = {"source": "payer", "target": "payee", "weight_column": "sum", **UNLABELLED}
    data = jf.datasets.from_tables(NODES, WEIGHED, **read)

    def apply(kernel, graph):
        def spread(h):
            sent = h[graph.senders] * graph.edges[:, None]
            return jax.ops.segment_sum(sent, graph.receivers, h.shape[0])

        return jf.adapters.site("spread", spread)(graph.nodes @ kernel)

    kernel = toy.features(data.graph.nodes.shape[1], width=3)
    model, params = jf.adapters.from_apply(apply, kernel, data.graph)
    jf.save(tmp_path / "model", params, columns=data.columns, weight_column="sum")
    tables = {"nodes": NODES, "edges": WEIGHED[1:]}
    with pytest.raises(jf.InputError, match="Pass your own as `model`"):
        jf.Predictor.from_saved(tmp_path / "model", **tables)
    predictor = jf.Predictor.from_saved(tmp_path / "model", model=model, **tables)
    predictor.add(edges=WEIGHED[:1])
    toy.assert_close(predictor.predict(data.node_ids), model.apply(params, data.graph))


def test_arrays_pass_through_the_saved_preprocessing(tmp_path):
    data = jf.datasets.load("demo")
    params, scale = random_params(data), FeatureTransform.fit("standardise", data.graph.nodes)
    jf.save(tmp_path / "model", with_task(params, "multiclass"), model=MODEL, preprocessing=scale)
    predictor = jf.Predictor.from_saved(tmp_path / "model", data)
    (new,) = predictor.add(data.graph.nodes[3:4])
    features = np.asarray(predictor.graph()[0].nodes)
    toy.assert_close(features[[3, new]], scale(data.graph.nodes[[3, 3]]))
    with pytest.raises(jf.InputError, match="Only a link model"):
        predictor.propose([0])


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_predictor_opens_and_goes_on(version):
    path = Path(__file__).parents[1] / "samples" / f"predictor-{version}.safetensors"
    predictor, expected = jf.Predictor.load(path), json.loads(path.with_suffix(".json").read_text())
    toy.assert_close(predictor.predict(make_predictors.IDS), np.array(expected["saved"]))
    assert not predictor.has("n1")
    predictor.add(**make_predictors.LATER)
    toy.assert_close(predictor.predict(make_predictors.IDS), np.array(expected["later"]))
    assert predictor.drift().mean_degree[0] == 2
