"""Both commands on each task, from CSV files."""

import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import predict as predict_command
from jax_filler.core import predict
from tests import toy

QUICK = [
    "--model",
    "gcn",
    "--hidden",
    8,
    "--max-epochs",
    8,
    "--seeds",
    2,
    "--devices",
    1,
    "--levels",
    "0,1",
]
GRAPH, CLASSES, SPLIT = toy.problem()
PLAIN = GRAPH.to_graphs_tuple()
PRICES = (1e5 + 1e4 * CLASSES + np.arange(60) / 8).round(3)


def write(folder, **labels):
    folder.mkdir()
    features = {f"x{k}": column for k, column in enumerate(np.asarray(PLAIN.nodes).T)}
    split = np.select(list(SPLIT), ["train", "validation", "test"], "")
    nodes = pd.DataFrame({"id": range(60), "split": split, **labels, **features})
    nodes.to_csv(folder / "nodes.csv", index=False)
    one_way = PLAIN.senders < PLAIN.receivers
    edges = pd.DataFrame({"source": PLAIN.senders[one_way], "target": PLAIN.receivers[one_way]})
    edges.assign(weight=1 + edges.source % 4).to_csv(folder / "edges.csv", index=False)
    return folder


def predictions(tmp_path, *flags):
    model, out = tmp_path / "out" / "models" / "0-filler-local.safetensors", tmp_path / "p.csv"
    predict_command.main(
        list(map(str, ["--model", model, "--dataset", tmp_path / "data", "--out", out, *flags]))
    )
    return jf.load(model), pd.read_csv(out)


def test_a_weighted_directed_regression_is_predicted_as_it_was_trained(command, tmp_path):
    data = write(tmp_path / "data", label=np.where(np.arange(60) == 3, np.nan, PRICES))
    flags = "--metric", "rmse", "--weight-column", "Weight", "--directed", "--tune"
    status, out, _ = command("--dataset", data, *QUICK, *flags, "--out", tmp_path / "out")
    assert status == 0
    assert "Task: regression (inferred" in out
    assert max(len(line) for line in out.splitlines() if str(tmp_path) not in line) <= 80
    known = SPLIT.train & (np.arange(60) != 3)
    constant = np.sqrt(np.mean((PRICES[SPLIT.test] - PRICES[known].mean()) ** 2))
    assert f"{constant:.4g} ±" in next(
        line for line in out.splitlines() if line.startswith("constant")
    )

    saved, table = predictions(tmp_path)
    edges = pd.read_csv(data / "edges.csv")
    graph = jf.prepare(toy.graph_of(edges.source, edges.target, PLAIN.nodes), weights=edges.weight)
    values = np.float64(predict(saved.model, saved.params, graph))[:, 0]
    np.testing.assert_allclose(table["value"], values, 1e-6)
    scores = pd.read_csv(tmp_path / "out" / "results.csv")
    score = scores.query("method == 'filler-local' and level == 0 and group == 'all' and seed == 0")
    assert score["rmse"].item() == pytest.approx(
        np.sqrt(np.mean((values - PRICES)[SPLIT.test] ** 2)), rel=1e-4
    )
    with pytest.raises(jf.InputError, match="gives values, not labels"):
        predictions(tmp_path, "--write", "labels")


@pytest.mark.slow
def test_several_labels(command, tmp_path):
    flags = {
        "label_red": CLASSES != 0,
        "label_big": np.where(np.arange(60) == 5, np.nan, CLASSES != 1),
    }
    data = write(tmp_path / "data", **flags)
    status, out, _ = command("--dataset", data, *QUICK, "--out", tmp_path / "out")
    assert (status, "6 features, 2 labels" in out, out.count("--weight-column")) == (0, True, 1)
    assert pd.read_csv(tmp_path / "out" / "results.csv").columns[-1] == "average-precision"
    saved, shares = predictions(tmp_path, "--write", "probabilities")
    assert list(shares) == ["id", "probability_red", "probability_big"]
    logits = np.asarray(predict(saved.model, saved.params, GRAPH))
    np.testing.assert_allclose(shares.iloc[:, 1:], 1 / (1 + np.exp(-logits)), atol=2e-6)
    np.testing.assert_array_equal(predictions(tmp_path)[1].iloc[:, 1:3], logits > 0)


@pytest.mark.slow
def test_links_need_no_labels_and_give_the_best_new_ones(command, tmp_path):
    data = write(tmp_path / "data")
    flags = (
        "--task",
        "link",
        "--metric",
        "hits@20",
        "--scenario",
        "new-nodes",
        "--parallel-seeds",
        2,
    )
    assert command("--dataset", data, *QUICK, *flags, "--out", tmp_path / "out")[0] == 0
    saved, links = predictions(tmp_path, "--top-k", 3)
    embeddings = np.float64(predict(saved.model, saved.params, GRAPH))
    toy.assert_close(
        predictions(tmp_path, "--write", "embeddings")[1].iloc[:, 1:].to_numpy(), embeddings
    )
    logits = np.where(toy.adjacency(GRAPH) + np.eye(60), -np.inf, embeddings @ embeddings.T)
    toy.assert_close(logits[links.id, links.target].reshape(60, 3), -np.sort(-logits)[:, :3])
    assert links["rank"].tolist() == [1, 2, 3] * 60


@pytest.mark.plumbing
def test_a_model_that_flags_nobody_is_not_named(command, tmp_path):
    data = write(tmp_path / "data", label=np.where(np.arange(60) % 10 == 4, "fraud", "fine"))
    flags = "--class-weights", "1,0.001", "--learning-rate", 0.3, "--metric", "accuracy"
    status, out, _ = command("--dataset", data, *QUICK, *flags, "--out", tmp_path / "out")
    assert (status, "What to deploy: nothing." in out, "jax_filler.predict" in out) == (
        0,
        True,
        False,
    )
    assert not (tmp_path / "out" / "models" / "deploy.safetensors").exists()
    _, shares = predictions(tmp_path, "--write", "probabilities")
    assert list(shares) == ["id", "probability_fine", "probability_fraud"]


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        (7 * np.arange(60), [], "(or --task) as 'regression' or 'multiclass'"),
        (PRICES, ["--metric", "accuracy"], "does not fit the task 'regression'"),
        (PRICES, ["--methods", "tuneup"], "tuneup needs one class for each node"),
        (
            np.where(CLASSES, "a", "1"),
            ["--task", "regression"],
            "row 3, column 'label': 'a' is not a number",
        ),
        (CLASSES, ["--task", "binary"], "classes 0 and 1"),
        (CLASSES * SPLIT.train, [], "validation has nodes of one class only"),
        (CLASSES, ["--weight-column", "cost"], "beside its source and target it has 'weight'"),
        (CLASSES, ["--weight-column", "weight", "--model", "gat"], "cannot use weights"),
        (CLASSES, ["--class-weights", "heavy"], "--class-weights must be balanced"),
    ],
)
@pytest.mark.plumbing
def test_what_does_not_fit_is_one_line_and_no_folder(command, tmp_path, labels, flags, message):
    data = write(tmp_path / "data", label=labels)
    status, _, error = command("--dataset", data, *flags, "--out", tmp_path / "out")
    assert (status, error.count("\n"), (tmp_path / "out").exists()) == (2, 1, False)
    assert message in error
