import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import console, predict
from jax_filler.datasets import FeatureTransform, Schema
from jax_filler.params.layout import WEIGHTED
from tests import toy

SAMPLES = Path(__file__).parent / "samples"
KERNEL, FILLER = np.float32([[2, -1], [-1, 1]]), np.float32([[0, 3], [1, 0]])
PARAMS = {
    "params": {"layer_0": {"kernel": KERNEL, "bias": np.zeros(2, "f")}},
    "corrections": {"layer_0": {"filler": {"kernel": FILLER, "exponent": np.float32(1)}}},
}
SAVED = {
    "model": jf.models.GCN(hidden=(), num_classes=2),
    "preprocessing": FeatureTransform("standardise", np.float32([1, 2]), np.float32([2, 4])),
    "task": "binary",
    "class_names": ["=cat", "dog"],
    "columns": Schema.of_numbers(["height", "Body Weight"]),
}
ARGUMENTS = ["--model", "model.safetensors", "--dataset", "graph", "--out", "out.csv"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A model, and an unlabelled graph with other columns in another order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "cache_compilations", lambda: None)
    jf.save("model.safetensors", PARAMS, **SAVED)
    (tmp_path / "graph").mkdir()
    nodes = "id,body_weight,age,height\n007,2,1,9\n=A1,14,1,1\nNA,6,1,-3\n"
    (tmp_path / "graph/nodes.csv").write_text(nodes)
    (tmp_path / "graph/edges.csv").write_text("source,target\n007,NA\n")
    return tmp_path


def run(arguments=ARGUMENTS):
    return console.run_command(lambda: predict.main(arguments))


def test_a_parquet_file_holds_what_the_csv_does_and_ids_as_they_are():
    assert run() == run([*ARGUMENTS[:-1], "out.parquet"]) == 0
    text, table = pd.read_csv("out.csv"), pd.read_parquet("out.parquet")
    assert set(table["id"]) == {"007", "=A1", "NA"}
    assert table["label"].tolist() == text["label"].str.lstrip("'").tolist()
    np.testing.assert_allclose(table.iloc[:, 2], text.iloc[:, 2], rtol=1e-6)


def test_a_name_that_promises_another_format_is_refused(folder, capsys):
    assert run([*ARGUMENTS[:-1], "out.xlsx"]) != 0
    assert "must end in one of .csv" in capsys.readouterr().err
    assert not (folder / "out.xlsx").exists()


def test_command_equals_the_model_by_hand_and_caches_its_compilations(folder):
    environment = {name: v for name, v in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment["JAX_FILLER_CACHE"] = str(folder / "cache")
    environment["PYTHONPATH"] = os.path.dirname(os.path.dirname(jf.__file__))
    command = [sys.executable, "-m", "jax_filler.predict", *ARGUMENTS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "not trained on: 'age'" in done.stderr
    assert any((folder / "cache/compiled").iterdir())

    x = (np.array([[9, 2], [1, 14], [-3, 6]]) - [1, 2]) / [2, 4]
    logits = np.array([[0.5, 0, 0.5], [0, 1, 0], [0.5, 0, 0.5]]) @ x @ KERNEL
    logits += x @ FILLER / (1 + 2 / 3)
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    with open("out.csv", newline="") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    assert len(rows) == 3
    assert {row["label"] for row in rows.values()} == {"'=cat", "dog"}
    for node, expected in zip(["'007", "'=A1", "NA"], shares, strict=True):
        assert rows[node]["label"] == ["'=cat", "dog"][expected.argmax()]
        assert float(rows[node]["uncalibrated_confidence"]) == pytest.approx(
            expected.max(), abs=1e-5
        )


def test_without_names_nodes_and_classes_are_numbers(folder):
    jf.save("model.safetensors", PARAMS, model=SAVED["model"], task="binary")
    np.savez("graph.npz", x=np.float32([[0, 1], [1, 0], [1, 0]]), edge_index=np.array([[1], [2]]))
    assert run([*ARGUMENTS, "--dataset", "graph.npz"]) == 0
    assert [line[:3] for line in (folder / "out.csv").read_text().split()[1:]] == [
        "0,1",
        "1,0",
        "2,0",
    ]


@pytest.mark.parametrize(
    ("params", "saved", "arguments", "message"),
    [
        (PARAMS, {"columns": Schema.of_numbers(["height", "width"])}, [], "lacks 1 feature column"),
        (PARAMS, {"columns": None, "preprocessing": None}, ["--no-scale"], "on 2 features, not 3"),
        (PARAMS, {"task": None}, [], "Pass --task"),
        (PARAMS, {"model": None}, [], "no architecture"),
        (PARAMS, {"correction_only": True}, [], "a correction alone"),
        (PARAMS, {"model": jf.models.SAGE((), 2)}, [], "do not fit its architecture"),
        (jax.tree.map(lambda w: np.stack([w] * 3), PARAMS), {}, [], "weights of 3 seeds"),
        (jax.tree.map(lambda w: w * np.nan, PARAMS), {}, [], "are not finite"),
        (PARAMS, {}, ["--model", "absent"], "Cannot read absent"),
        (PARAMS, {}, ["--out", "graph/nodes.csv"], "would overwrite"),
        (PARAMS, {}, ["--out", "model.safetensors"], "would overwrite"),
        (PARAMS, {}, ["--out", "graph"], "is a folder"),
    ],
)
def test_bad_input_ends_in_one_message(folder, capsys, params, saved, arguments, message):
    jf.save("model.safetensors", params, **SAVED | saved)
    assert run([*ARGUMENTS, *arguments]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert message in last_line
    assert not (folder / "out.csv").exists()


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(path, marks=[pytest.mark.slow] * path.stem.endswith(("not-given", "none")))
        for path in sorted(SAMPLES.glob("models-*/*.safetensors"))
    ],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_stored_models_predict_what_their_release_did(model):
    expected = pd.read_csv(model.with_suffix(".csv"), index_col="id")
    form = {"p": "probabilities", "v": "values", "e": "embeddings"}[expected.columns[0][0]]
    nodes = model.with_name("plain.csv" if "nameless" in model.stem else "nodes.csv")
    files = {"model": model, "nodes": nodes, "edges": model.with_name("edges.csv")}
    flags = [f"--write={form}", *["--no-scale"] * ("nameless" in model.stem)]
    assert run([*flags, *(f"--{flag}={file}" for flag, file in files.items())]) == 0
    found = pd.read_csv("predictions.csv", index_col="id")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["columns", "backfill"])
def test_files_of_version_2_give_their_outputs(name):
    recorded = json.loads((SAMPLES / "version-2.json").read_text())
    for table in ("nodes", "edges"):
        pd.DataFrame(recorded[table]).iloc[::-1, ::-1].to_csv(f"{table}.csv", index=False)
    model = str(SAMPLES / f"version-2-{name}.safetensors")
    assert run(["--model", model, "--nodes", "nodes.csv", "--edges", "edges.csv"]) == 0
    values = pd.read_csv("predictions.csv")["value"]
    np.testing.assert_allclose(values, recorded["outputs"][name], atol=1e-4)


@pytest.mark.parametrize(
    ("saved", "message"),
    [({}, "no value to fill it with"), ({"columns": None}, "does not say how to read them")],
)
def test_a_model_without_a_column_transform_gets_no_new_one(folder, capsys, saved, message):
    jf.save("model.safetensors", PARAMS, **SAVED | saved)
    (folder / "graph/nodes.csv").write_text("id,height,body_weight\n007,2,\nNA,6,1\n")
    assert run() == 2
    assert message in capsys.readouterr().err


def test_each_label_has_the_probability_of_its_answer(capsys):
    jf.save("model.safetensors", PARAMS, **SAVED | {"task": None, "class_names": ["a", "b"]})
    tables = {}
    for form in ("labels", "probabilities"):
        assert run([*ARGUMENTS, "--task", "multilabel", "--write", form]) == 0
        tables[form] = pd.read_csv("out.csv").iloc[:, 1:]
    shares, labels = tables["probabilities"].to_numpy(), tables["labels"]
    assert list(labels) == [
        "label_a",
        "label_b",
        "uncalibrated_confidence_a",
        "uncalibrated_confidence_b",
    ]
    assert (shares < 0.5).any()
    np.testing.assert_array_equal(labels.iloc[:, :2], shares > 0.5)
    np.testing.assert_allclose(labels.iloc[:, 2:], np.maximum(shares, 1 - shares), atol=2e-6)
    assert "without a calibration" in capsys.readouterr().err


@pytest.mark.parametrize("names", [None, ["height", "mass"]])
def test_a_model_that_does_not_say_how_to_read_tables_is_not_served_unscaled(folder, capsys, names):
    (folder / "graph/nodes.csv").write_text("id,height,mass\n007,2,9\nNA,1,1\n")
    jf.save("model.safetensors", PARAMS, model=SAVED["model"], task="binary", feature_names=names)
    assert run() == 2
    assert "--no-scale" in capsys.readouterr().err
    assert run([*ARGUMENTS, "--no-scale"]) == 0


def test_a_datasets_columns_tell_how_its_edges_were_read(folder):
    (folder / "graph/edges.csv").write_text("source,target,cost\n007,NA,3\n")
    reading = {"ignore": "age", "require_labels": False}
    data = jf.datasets.load("graph", weight_column="cost", directed=True, **reading)
    params, model = PARAMS | {WEIGHTED: {}}, SAVED["model"]
    jf.save("model.safetensors", params, model=model, task="binary", columns=data.columns)
    assert run([*ARGUMENTS, "--write", "probabilities"]) == 0
    expected = jax.nn.softmax(model.apply(params, jf.prepare(data.graph, weights=True)))
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 1:], expected, atol=1e-5)
    columns = jf.load("model.safetensors").columns
    assert jf.datasets.load("graph", columns=columns, **reading).graph.n_edge == 1


@pytest.mark.slow
def test_a_hardened_models_confidence_is_its_share_of_right_answers(capsys):
    data, model = jf.datasets.load("demo"), jf.models.GCN((16,), 6)
    problem, test = (data.graph, data.labels, data.split), data.split.test
    base, _ = jf.train(model, *problem, key=jax.random.key(0), max_epochs=10)
    gaps = []
    for params in (base, jf.harden(model, base, *problem, methods=["backfill"])[0]):
        jf.save("model.safetensors", params, model=model)
        assert run([*ARGUMENTS, "--dataset", "demo"]) == 0
        assert ("without a calibration" in capsys.readouterr().err) == (params is base)
        written = pd.read_csv("out.csv")[test]
        claimed = written["uncalibrated_confidence" if params is base else "confidence"]
        gaps.append(abs(claimed.mean() - (written.label == data.labels[test]).mean()))
    assert gaps[1] < 0.05 < gaps[0]


def test_suspect_edges_are_written_once_each_by_their_ids(folder, capsys):
    assert run([*ARGUMENTS, "--write", "edges"]) == 2
    assert "has no screen" in capsys.readouterr().err
    rng, nodes = np.random.default_rng(0), np.arange(200)
    x = np.float32(rng.normal(size=(200, 2)) + 9 * np.eye(2)[nodes % 2])
    real = np.c_[np.tile(nodes, 3), (np.tile(nodes, 3) + np.repeat([2, 4, 6], 200)) % 200]
    wrong = np.c_[nodes[:100], nodes[:100] + 51]
    graph = toy.graph_of(*np.r_[real, real[:, ::-1]].T, x)
    params, _ = jf.fit_screen(SAVED["model"], PARAMS, graph, backfill=0)
    jf.save("model.safetensors", params, **SAVED | {"preprocessing": None})
    ids = np.array([f"0{node}" for node in nodes])
    table = pd.DataFrame({"id": ids, "height": x[:, 0], "Body Weight": x[:, 1]})
    table.to_csv("graph/nodes.csv", index=False)
    edges = pd.DataFrame(ids[np.r_[real, wrong]], columns=["source", "target"])
    edges.to_csv("graph/edges.csv", index=False)
    for more, expected in (([], wrong), (["--ids", "07"], wrong[[7]])):
        assert run([*ARGUMENTS, "--write", "edges", *more]) == 0
        header, *rows = csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())
        assert header == ["source", "target", "probability", "dropped"]
        pairs = [sorted(int(re.sub(r"\D", "", end)) for end in row[:2]) for row in rows]
        assert sorted(pairs) == expected.tolist()
        assert all(float(row[2]) > 0.9 and row[3] == "1" for row in rows)
