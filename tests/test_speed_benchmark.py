"""The speed benchmark runs, and compares like with like. Nothing here judges a time."""

import json
import subprocess

import numpy as np
import pytest

import jax_filler as jf
from benchmarks.like_device import rounded
from benchmarks.speed import bench, cases, catalogue, checks, inputs, report
from benchmarks.speed.__main__ import main
from benchmarks.speed.peers import settings


@pytest.mark.slow
@pytest.mark.plumbing
@pytest.mark.parametrize(
    "only", ["cora-gcn,filler-fit", "check-backends,product-256 --all-settings"]
)
def test_a_quick_run_agrees_with_pyg_and_writes_its_rows(tmp_path, only):
    pytest.importorskip("torch_geometric")
    file = tmp_path / "speed.json"
    assert main(["--quick", "--graph", "demo", "--json", str(file), "--only", *only.split()]) == 0

    found = json.loads(file.read_text())
    assert ",".join(found["cases"]) == only.split()[0]
    assert not found["skipped"]
    assert " | **" in file.with_suffix(".md").read_text()


@pytest.mark.slow
@pytest.mark.plumbing
def test_a_missing_peer_is_named_and_a_baseline_is_timed(tmp_path, monkeypatch, capsys):
    for peer in ("PyG", "DGL"):
        monkeypatch.setitem(bench.PACKAGES, peer, "no_such_package")
    flags = ["--graph", "demo", "--only", "product-40", "--baseline", str(bench.ROOT)]
    assert main([*flags, "--json", str(tmp_path / "speed.json")]) == 0

    printed = capsys.readouterr().out
    assert "Skipped DGL: not installed" in printed
    assert "time over the baseline's" in printed


def test_a_run_that_is_cut_off_keeps_its_rows_and_resumes(tmp_path, monkeypatch, capsys):
    started = []

    def case(_):
        started.append(len(started))
        if len(started) == 2:
            raise subprocess.TimeoutExpired("a contender", 1)
        times = {
            "ours": {"seconds": 0.5},
            "PyG plain": {"seconds": 9},
            "PyG cached": {"seconds": 2},
        }
        return report.Outcome(f"Case {len(started)}", "demo", times)

    monkeypatch.setattr(bench.Bench, "machine", bench.Machine("chip", "cpu", "sums", 1e9, 1e9))
    for name in ("buffer", "demo"):
        monkeypatch.setitem(catalogue.CASES, name, case)
    flags = ["--only", "buffer,demo", "--resume", "--json", str(tmp_path / "speed.json")]
    assert main(flags) == 0
    assert "--resume goes on with demo" in capsys.readouterr().out
    first = "| Case 1, on demo | 500 ms | 2.00 s |  |  | **4.0** |"
    assert first in (tmp_path / "speed.md").read_text()

    assert main(flags) == 0
    tables = (tmp_path / "speed.md").read_text()
    assert len(started) == 3
    assert "Case 3" in tables
    page = "Text | more\n| Case 1, on demo | old |\n| Case 9, on demo | old |\n"
    assert report.with_rows_of(tables, page) == page.replace("| Case 1, on demo | old |", first)


@pytest.mark.slow
@pytest.mark.parametrize("check", [checks.backends, checks.methods])
def test_the_checks_pass_under_a_tpus_rounding(check):
    with rounded("bfloat16"):
        errors = check()["errors"]
    assert errors
    assert not {what: pair for what, pair in errors.items() if not pair[0] <= pair[1]}


@pytest.mark.slow
def test_the_checks_notice_a_fit_whose_weights_cancel(monkeypatch):
    monkeypatch.setattr("jax_filler.linalg.direct.CUTOFF", 1e-5)
    with rounded("bfloat16"):
        error, limit = checks.methods()["errors"]["outputs of `filler-local`"]
    assert not error <= limit


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--only", "cora-gnc"])
    assert "no case 'cora-gnc'" in capsys.readouterr().err


def test_without_downloads_a_missing_dataset_is_generated_at_its_size(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JAX_FILLER_DATA", str(tmp_path))
        patch.setattr(jf.datasets, "load", lambda name: pytest.fail("it would download"))
        graph = inputs.write_graph("cora", tmp_path, download=False)

    assert graph.label == "a generated graph of cora's size"
    np.testing.assert_allclose(graph.size, inputs.SIZES["cora"], rtol=0.05)
    assert jf.datasets.load(graph.flags[1]).num_classes == 7


@pytest.mark.parametrize("difference", [0.01, float("nan")])
def test_outputs_that_differ_fail_the_check(difference):
    (check,) = cases.agreement({"PyG": {"difference": 0.0}, "DGL": {"difference": difference}})
    assert not check.met


def test_the_search_keeps_what_helps_and_survives_what_fails():
    def measure(setting):
        if "broken" in setting:
            raise RuntimeError("no compiler\nand much more")
        return {"seconds": 4 - ("good" in setting) + ("bad" in setting)}

    tried = {"none": 4, "bad": 5, "good": 3, "good, broken": "no compiler"}
    found = settings.search(["bad", "good", "broken"], measure)
    assert found == {"seconds": 3, "setting": ["good"], "tried": tried}
