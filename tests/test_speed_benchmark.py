"""The speed benchmark runs, and compares like with like. Nothing here judges a time."""

import importlib.util
import json

import numpy as np
import pytest

import jax_filler as jf
from benchmarks.speed import bench, cases, inputs
from benchmarks.speed.__main__ import main
from benchmarks.speed.peers import settings


def test_a_case_runs_and_a_missing_peer_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(bench.PACKAGES, "DGL", "no_such_package")
    file = tmp_path / "speed.json"
    assert main(["--quick", "--graph", "demo", "--only", "cora-gcn", "--json", str(file)]) == 0

    assert "Skipped DGL: not installed" in capsys.readouterr().out
    result = json.loads(file.read_text())["cases"]["cora-gcn"]
    has_pyg = importlib.util.find_spec("torch_geometric") is not None
    assert list(result["contenders"]) == ["ours", *["PyG"] * has_pyg]
    assert [target["met"] for target in result["targets"] if target["is_check"]] == [True] * has_pyg
    assert result["graph"] == "demo"


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--only", "cora-gnc"])
    assert "no case 'cora-gnc'" in capsys.readouterr().err


def test_a_dataset_that_cannot_be_had_is_generated_at_its_size(tmp_path, monkeypatch):
    def offline(name):
        raise jf.InputError("There is no network.")

    monkeypatch.setattr(jf.datasets, "load", offline)
    graph = inputs.write_graph("cora", tmp_path)
    monkeypatch.undo()

    assert graph.label == "generated, of cora's size"
    np.testing.assert_allclose(graph.size, inputs.SIZES["cora"], rtol=0.05)
    assert jf.datasets.load(graph.flags[1]).num_classes == 7


@pytest.mark.parametrize("difference", [0.01, float("nan")])
def test_outputs_that_differ_fail_the_check(difference):
    (check,) = cases.agreement({"PyG": {"difference": 0.0}, "DGL": {"difference": difference}})
    assert not check.met


def test_the_search_keeps_what_helps_and_survives_what_fails():
    def seconds(setting):
        if "broken" in setting:
            raise RuntimeError("no compiler\nand much more")
        return 4 - ("good" in setting) + ("bad" in setting)

    best, tried = settings.search(["bad", "good", "broken"], seconds)
    assert best == ["good"]
    assert tried == {"none": 4, "bad": 5, "good": 3, "good, broken": "no compiler"}
