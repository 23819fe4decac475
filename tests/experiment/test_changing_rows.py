"""Rows that are added to a finished folder, run again or edited, and folders side by side."""

import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli.experiment import plots
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.rows import BUILT_IN
from jax_filler.cli.experiment.settings import Settings
from jax_filler.heads import DEFAULT_HEAD
from tests import toy

pytestmark = [pytest.mark.plumbing, pytest.mark.usefixtures("private_methods")]
QUICK = ["--protocol", "filler", "--hidden", 8, "--max-epochs", 12, "--seeds", 2, "--devices", 1]
SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def run(command, tiny, tmp_path, monkeypatch):
    """Runs the command, which must succeed, and returns the scores by method and the notes."""
    monkeypatch.setattr(plots, "save_figure", lambda *_: None)

    def call(*flags, out="out"):
        status, _, error = command("--dataset", tiny, *QUICK, *flags, "--out", tmp_path / out)
        assert status == 0, error
        table = pd.read_csv(tmp_path / out / "results.csv").groupby("method", sort=False)
        return {name: list(rows["accuracy"]) for name, rows in table}, " ".join(error.split())

    return call


def written(folder):
    return {path.stem: path.stat().st_mtime_ns for path in (folder / "models").iterdir()}


def scaling_by(factor):
    def fit(job):
        weights = jax.tree.map(lambda leaf: factor * leaf, job.params["params"])
        return jf.Fitted({**job.params, "params": weights})

    return jf.Method("mine", fit)


def test_a_row_added_later_equals_one_that_was_there_from_the_start(run, tmp_path):
    together, _ = run("--methods", "filler,filler-local", out="together")
    run("--methods", "filler")
    before = written(tmp_path / "out")
    assert list(run("--methods", "filler-local")[0].items()) == list(together.items())
    assert before.items() < written(tmp_path / "out").items()
    toy.assert_same(
        *(
            jf.load(tmp_path / out / "models" / "1-filler-local.safetensors").params
            for out in ("out", "together")
        )
    )


def test_a_methods_setting_may_change_only_if_its_row_runs_again(run, command, tiny, tmp_path):
    first, _ = run("--methods", "filler")
    before, flags = written(tmp_path / "out"), ["--dataset", tiny, *QUICK, "--step-size", 3]
    assert "--step-size 0.2, not 3.0" in command(*flags, "--out", tmp_path / "out")[2]
    assert "Did you mean 'filler'" in command(*flags, "--rerun=filer", "--out", tmp_path / "out")[2]
    assert written(tmp_path / "out") == before

    second, _ = run("--step-size", 3, "--rerun", "filler")
    assert (list(second), second["base"]) == (["base", "filler"], first["base"])
    assert second["filler"] != first["filler"]
    changed = {name for name, time in written(tmp_path / "out").items() if time != before[name]}
    assert changed == {"0-filler", "1-filler"}
    assert ResultFolder(tmp_path / "out").manifest().settings["step_size"] == 3


def test_an_edited_method_never_gets_its_old_scores(run, command, tmp_path):
    jf.register_method(scaling_by(1))
    first, _ = run("--methods", "mine")
    assert first["mine"] == first["base"]
    shutil.copytree(tmp_path / "out", tmp_path / "earlier")
    jf.register_method(scaling_by(1))
    assert "2 of 2 seeds are finished" in run("--methods", "mine")[1]

    jf.register_method(scaling_by(-1))
    second, notes = run("--methods", "base")
    assert "The code of mine has changed" in notes
    assert second["mine"] != second["base"] == first["base"]
    lines = command("--compare", tmp_path / "earlier", tmp_path / "out")[1].splitlines()
    drafts = [line.split() for line in lines if line.startswith("100% mine@")]
    assert [(cells[2] == "-", cells[-1] == "-") for cells in drafts] == [(0, 1), (1, 0)]

    del jf.methods.registry.METHODS["mine"]  # as in a script that does not have it
    assert run("--methods", "base")[0] == second


def test_an_edited_architecture_runs_every_row_again(run, monkeypatch, tmp_path):
    def architecture(loop):
        class Sum(jf.models.GraphLayer):
            def combine(self, graph, h, key):
                return graph.propagate(graph.link_weights(loop=loop), nn.Dense(self.features)(h))

        class Mine(jf.models.GNN):
            def make_layer(self, is_last, **common):
                return Sum(**common)

        jf.register_model("mine", Mine)

    flags = "--model", "mine", "--seeds", 1, "--levels", 0, "--methods", "mine"
    jf.register_method(scaling_by(1))
    monkeypatch.setitem(jf.models.ARCHITECTURES, "mine", None)  # so that it is removed again
    del jf.models.ARCHITECTURES["mine"]
    architecture(1.0)
    first, _ = run(*flags)
    architecture(1.0)
    assert "1 of 1 seeds are finished" in run(*flags)[1]
    architecture(-9.0)
    second, notes = run(*flags)
    assert "--model mine has changed" in notes
    assert second["mine"] == second["base"] != first["base"]


def test_one_table_has_the_folders_of_all_releases(command, tmp_path):
    folders = [SAMPLES / f"result-folder-{version}" for version in (1, 2, 3)]
    status, out, _ = command("--compare", *folders)
    lines = {line[:18].strip(): line[18:].split() for line in out.splitlines()}
    assert (status, lines[""]) == (0, ["demo", "demo", "years"])
    scores = pd.read_csv(folders[0] / "results.csv").query("group == 'all' and level == 1")
    scores = 100 * scores.query("method == 'filler'")["accuracy"]
    assert lines["100% filler"] == [f"{scores.mean():.1f}", "±", f"{scores.std():.1f}", "-", "-"]
    assert "not a result folder" in command("--compare", tmp_path)[2]
    assert "Leave out the other flags" in command("--compare", folders[0], "--seeds", 3)[2]


def test_no_two_rows_are_drawn_alike():
    stored = json.loads((SAMPLES / "result-folder-1" / "seeds" / "0.json").read_text())
    rows = ["base", *BUILT_IN, "mine", "theirs"]
    result = plots.SeedResult(0, dict.fromkeys(rows, stored["test"]["base"]), {}, {}, {})
    figure = plots.accuracy_figure("", Settings(levels=(0, 1)), [result], DEFAULT_HEAD.metric, None)
    assert len({line.get_color() for line in figure.axes[0].lines}) == len(rows)
