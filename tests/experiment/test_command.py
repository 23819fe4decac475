import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jax_filler as jf
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.rows import METHODS
from jax_filler.cli.experiment.settings import Settings
from jax_filler.cli.experiment.setup import seed_key
from jax_filler.cli.experiment.tables import format_results
from jax_filler.cli.predict import main as predict_command
from jax_filler.core import predict
from tests import toy
from tests.samples import make_result_folders

QUICK = ["--protocol", "filler", "--hidden", 8, "--max-epochs", 12, "--seeds", 3, "--devices", 1]
BUILT_IN = [name for name, method in METHODS.items() if method.title]
SAMPLE = Path(__file__).parents[1] / "samples" / "result-folder-1"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_prints_and_writes_what_the_saved_models_score(command, tiny, tmp_path):
    status, out, _ = command("--dataset", tiny, *QUICK, "--out", tmp_path)
    assert status == 0
    assert max(len(line) for line in out.splitlines() if str(tmp_path) not in line) <= 80
    header = (tmp_path / "results.csv").read_text().splitlines()[0]
    assert header == "dataset,protocol,model,method,scenario,level,group,seed,accuracy"
    table = pd.read_csv(tmp_path / "results.csv")
    assert len(table) == 3 * 5 * 5 * 3  # methods, levels, groups, seeds
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["batching"] == "full"

    graph, labels, split = toy.problem()
    scores = table.query("group == 'all' and level == 1").pivot(index="seed", columns="method")
    scores = scores["accuracy"]
    for method in scores:
        saved = jf.load(tmp_path / "models" / f"2-{method}.safetensors")
        predicted = np.argmax(predict(saved.model, saved.params, graph.without_edges()), axis=1)
        assert scores[method][2] == pytest.approx(
            float((predicted == labels)[split.test].mean()), abs=1e-6
        )
    assert f"{100 * scores['base'].mean():.1f} ± {100 * scores['base'].std():.1f}" in out
    p_value = scipy.stats.ttest_rel(scores["filler-local"], scores["base"]).pvalue
    assert f"({p_value:.3f})" in out


@pytest.mark.slow
@pytest.mark.plumbing
def test_every_method_runs_under_the_buffer_protocol(command, tiny, tmp_path):
    methods = [name for name in BUILT_IN if name != "auto"]  # which needs more validation nodes
    flags = ["--protocol", "buffer", "--hidden", 8, "--max-epochs", 1, "--seeds", 1, "--tune"]
    flags += ["--methods", ",".join(methods), "--baseline-rates", 0.5, "--levels", "0,1"]
    status, out, _ = command("--dataset", tiny, *flags, "--devices", 1, "--out", tmp_path)
    assert status == 0
    assert set(pd.read_csv(tmp_path / "results.csv")["method"]) == {"base", *methods}
    assert all(group in out for group in ("head", "tail", "homophilous", "heterophilous"))
    assert (tmp_path / "terms.png").exists()


@pytest.mark.parametrize("scenario", ["restoration", "noise"])
@pytest.mark.slow
def test_other_scenarios_have_their_own_levels(command, tiny, tmp_path, scenario):
    command("--dataset", tiny, *QUICK, "--scenario", scenario, "--out", tmp_path)
    levels = {"restoration": {0, 0.5, 1}, "noise": {0, 0.25, 0.5, 1}}[scenario]
    assert set(pd.read_csv(tmp_path / "results.csv")["level"]) == levels


@pytest.mark.slow
def test_aimed_edges_cost_more_than_random_ones_and_the_screen_is_a_row(command, tmp_path):
    flags = ["--seeds", 1, "--max-epochs", 30, "--levels", "0,1", "--devices", 1]
    scores = {}
    for name, more in (("noise", "--scenario=noise"), ("noise-aimed", "--wrong-edges=aimed")):
        status, out, _ = command(*flags, more, "--out", tmp_path / name)
        table = pd.read_csv(tmp_path / name / "results.csv").query("group == 'all' and level == 1")
        assert (status, set(table["scenario"])) == (0, {name})
        scores[name] = dict(table.iloc[:, [3, -1]].values)
    assert list(scores["noise"]) == ["base", "screen", "auto"]
    assert scores["noise-aimed"]["base"] < scores["noise"]["base"] < scores["noise"]["auto"]
    assert "another predicted class" in " ".join(out.split())
    assert command("--wrong-edges", "hubs", "--scenario", "removal")[0] == 2


@pytest.mark.slow
def test_nothing_of_the_new_nodes_reaches_any_weight(command, tiny, tmp_path):
    graph, _, split = toy.problem()
    new = jf.stage("new-nodes", graph, split.test, key=seed_key(0, "shift")).scored
    arrays = dict(np.load(tiny))
    arrays["x"][new] = 50
    arrays["y"][new] = (arrays["y"][new] + 1) % toy.CLASSES
    kept = ~new[arrays["edge_index"]].any(axis=0)
    arrays["edge_index"] = np.c_[arrays["edge_index"][:, kept], [np.flatnonzero(new)[0], 0]]
    np.savez(tmp_path / "changed.npz", **arrays)

    methods = ["filler", "filler-local", "buffer", "glnn", "tuneup"]
    flags = [*QUICK, "--seeds", 1, "--scenario", "new-nodes", "--features", "standardise"]
    flags += ["--methods", ",".join(methods), "--baseline-rates", 0.5, "--levels", 1]
    for name, path in {"a": tiny, "b": tmp_path / "changed.npz"}.items():
        assert command("--dataset", path, *flags, "--out", tmp_path / name)[0] == 0
    for method in ["base", *methods]:
        first, second = (jf.load(tmp_path / run / f"models/0-{method}.safetensors") for run in "ab")
        toy.assert_close(first.params, second.params, 1e-5)
        assert first.preprocessing == second.preprocessing


@pytest.mark.slow
def test_seeds_on_several_devices_or_vmapped_score_as_on_one(command, tiny, tmp_path):
    ways = {
        "one": ["--parallel-seeds", 1],
        "threads": [],
        "spread": ["--devices", 3],
        "vmap": ["--parallel-seeds", 3],
    }
    for name, flags in ways.items():
        assert command("--dataset", tiny, *QUICK, *flags, "--out", tmp_path / name)[0] == 0
    assert len({(tmp_path / name / "results.csv").read_text() for name in ways}) == 1


@pytest.mark.slow
def test_sampled_batches_are_printed_and_recorded(command, tiny, tmp_path):
    flags = [*QUICK, "--seeds", 1, "--batching", "neighbor", "--batch-size", 8, "--devices", 2]
    status, out, _ = command("--dataset", tiny, *flags, "--out", tmp_path)
    assert status == 0
    assert "sampled batches" in " ".join(out.split())
    assert ResultFolder(tmp_path).manifest().settings["batching"] == "neighbor"


@pytest.mark.plumbing
def test_other_settings_and_other_files_are_refused_and_left_alone(command, tiny, tmp_path):
    command("--dataset", tiny, *QUICK, "--out", tmp_path / "ours")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "results.csv").write_text("mine")
    before = snapshot(tmp_path)
    status, _, error = command(
        "--dataset", tiny, *QUICK, "--dropout", 0.1, "--out", tmp_path / "ours"
    )
    assert status == 2
    assert "--dropout 0.5, not 0.1" in error
    assert "differs" in command(*QUICK, "--out", tmp_path / "ours")[2]
    assert "overwritten" in command("--dataset", tiny, *QUICK, "--out", tmp_path / "theirs")[2]
    assert snapshot(tmp_path) == before


@pytest.mark.plumbing
def test_a_full_disk_loses_no_finished_seed(command, tiny, tmp_path, monkeypatch):
    command("--dataset", tiny, *QUICK, "--out", tmp_path / "whole")
    out = tmp_path / "full"

    def fsync(descriptor):
        if (out / "seeds" / "0.json").exists() and (out / "results.csv").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        status, _, error = command("--dataset", tiny, *QUICK, "--out", out)
    assert status == 2
    assert "No space left on device" in error
    assert set(pd.read_csv(out / "results.csv")["seed"]) == {0}
    assert not list(out.rglob("*.part"))
    assert "Resuming: 1 of 3" in command("--dataset", tiny, *QUICK, "--out", out)[2]
    assert (out / "results.csv").read_text() == (tmp_path / "whole" / "results.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset", "corra"], "cora"),
        (["--dataset", "missing/graph.npz"], "missing/graph.npz"),
        (["--model", "gnn"], "Choose from: gcn, sage"),
        (["--methods", "filler,bufer"], "Did you mean 'buffer'"),
        (["--seeds", 0], "--seeds must be above 0"),
        (["--seeds", "many"], "--seeds"),
        (["--edge-rate", 1.5], "--edge-rate must be between 0 and 1"),
        (["--levels", "0,50"], "--levels must be between 0 and 1"),
        (["--model", "gat", "--hidden", 10], "8 heads"),
        (["--batching", "neighbor", "--fanout", 5], "--fanout needs a number for each of 2"),
        (["--devices", 99], "JAX finds"),
        (["--preset", "pubmd"], "Did you mean 'pubmed'"),
        (["--colour"], "unrecognized arguments"),
    ],
)
@pytest.mark.plumbing
def test_wrong_input_gives_one_line_and_no_folder(command, tmp_path, flags, message):
    status, out, error = command(*flags, "--out", tmp_path / "out")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"), [("x", np.nan, "(?i)nan"), ("edge_index", 600, "600")]
)
@pytest.mark.plumbing
def test_bad_values_in_a_file_are_named(command, tiny, tmp_path, key, value, message):
    arrays = dict(np.load(tiny))
    arrays[key][1, 2] = value
    np.savez(tmp_path / "bad.npz", **arrays)
    status, _, error = command("--dataset", tmp_path / "bad.npz", "--out", tmp_path / "out")
    assert status == 2
    assert re.search(message, error)
    assert not (tmp_path / "out").exists()


@pytest.mark.plumbing
def test_a_job_too_large_for_memory_is_refused_with_the_flag_that_helps(
    command, tmp_path, monkeypatch
):
    monkeypatch.setattr("jax_filler.training.memory.available_bytes", lambda: 4 * 10**9)
    flags = ["--hidden", "8192", "--seeds", 24, "--parallel-seeds", 24, "--devices", 1]
    status, _, error = command(*flags, "--out", tmp_path / "out")
    assert status == 2
    assert re.search(r"Training needs \d+\.\d GB .* 4.0 GB.* --parallel-seeds 1", error)
    assert not (tmp_path / "out").exists()


@pytest.mark.plumbing
def test_a_folder_of_format_1_opens_whole(command, tmp_path):
    out = shutil.copytree(SAMPLE, tmp_path / "copy")
    folder, table = ResultFolder(out), (out / "results.csv").read_text()
    settings = Settings(**folder.manifest().settings)
    (out / "results.csv").unlink()
    status, printed, error = command("--hidden", 2, "--seeds", 2, "--levels", "0,1", "--out", out)
    assert (status, "Resuming: 2 of 2" in error) == (0, True)
    assert format_results(settings, list(folder.finished().values())) in printed
    assert (out / "results.csv").read_text() == table
    assert jf.load(folder.model_path(1, "filler-local")).model.hidden == (2,)


@pytest.mark.plumbing
def test_a_folder_of_format_2_opens_whole(command, tmp_path):
    out = shutil.copytree(SAMPLE.with_name("result-folder-2"), tmp_path / "copy")
    table = (out / "results.csv").read_text()
    (out / "results.csv").unlink()
    flags = "--hidden", 2, "--seeds", 1, "--methods", "auto", "--metric", "macro-f1"
    status, _, error = command(*flags, "--out", out)
    assert (status, "Resuming: 1 of 1" in error) == (0, True)
    assert (out / "results.csv").read_text() == table
    assert ResultFolder(out).finished()[0].estimates["auto"]


@pytest.mark.plumbing
def test_a_folder_of_format_3_opens_whole(command, tmp_path, monkeypatch):
    monkeypatch.chdir(SAMPLE.parent)
    out = shutil.copytree("result-folder-3", tmp_path / "copy")
    table = (out / "results.csv").read_text()
    (out / "results.csv").unlink()
    status, _, error = command(*make_result_folders.COMMANDS["dated"][0], "--out", out)
    assert (status, "Resuming: 2 of 2" in error) == (0, True)
    assert (out / "results.csv").read_text() == table
    assert ResultFolder(out).finished()[0].estimates["auto"]
    files = {"model": out / "models" / "deploy.safetensors", "out": tmp_path / "found.csv"}
    files |= {"nodes": "years/nodes.csv", "edges": "years/edges.csv", "write": "probabilities"}
    predict_command([f"--{flag}={value}" for flag, value in files.items()])
    found, expected = pd.read_csv(files["out"]), pd.read_csv("result-folder-3.csv")
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)
