import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import predict
from jax_filler.cli.experiment import presets
from jax_filler.support.files import exclusive
from tests import toy
from tests.samples import make_result_folders

SAMPLES = Path(make_result_folders.__file__).parent


@pytest.fixture
def tables(tmp_path):
    nodes, folder = np.arange(400), tmp_path / "my graph"
    folder.mkdir()
    features = np.random.default_rng(0).normal(nodes % 2)
    table = {
        "id": [f"n{n}" for n in nodes],
        "label": np.array(["cat", "dog"])[nodes % 2],
        "x": features,
    }
    pd.DataFrame(table).to_csv(folder / "nodes.csv", index=False)
    edges = {"source": table["id"], "target": np.roll(table["id"], 2)}
    pd.DataFrame(edges).to_csv(folder / "edges.csv", index=False)
    return folder


def flags(tables, *more):
    small = "--seeds", 2, "--hidden", 4, "--max-epochs", 30, "--levels", "0,1"
    return "--dataset", tables, *small, "--out", tables.parent / "out", *more


@pytest.mark.slow
def test_a_default_run_has_auto_and_its_last_line_predicts(command, tables, tmp_path):
    status, out, _ = command(*flags(tables))
    assert status == 0
    assert "\nauto " in out
    assert "deploy.safetensors" in out.splitlines()[-1]
    written = tmp_path / "some.csv"
    predict.main([*shlex.split(out.splitlines()[-1])[3:], "--ids", "n7,n3", "--out", str(written)])
    assert list(pd.read_csv(written)["id"]) == ["n7", "n3"]


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(command, tables, monkeypatch):
    given, folder = flags(tables, "--methods", "backfill"), tables.parent / "out"
    first = command(*given)
    (folder / "seeds" / "1.json").unlink()
    monkeypatch.setattr(presets, "_deploy", lambda *_: {"weight_decay": 0.5})
    status, out, error = command(*given)
    assert (status, out, "Resuming: 1 of 2" in error) == (0, first[1], True)
    assert "--weight-decay 0.0001, not 0.5" in command(*given, "--weight-decay", 0.5)[2]
    assert "--hidden 4, not 64" in command(*given[:4], *given[6:])[2]


@pytest.mark.slow
def test_a_checkpoint_of_another_grouping_of_the_seeds_only_costs_its_epochs(command, tmp_path):
    out = shutil.copytree(SAMPLES / "unfinished-demo-2", tmp_path / "out")
    (out / "checkpoints" / "1-1").rename(out / "checkpoints" / "0-1")
    given = *make_result_folders.SMALL, "--parallel-seeds", 2, "--out", out
    assert command(*given)[0] == 0
    assert set(pd.read_csv(out / "results.csv")["seed"]) == {0, 1}


def test_resuming_notices_a_rival_a_lost_model_and_a_renamed_class(command, tables):
    given, out = flags(tables, "--methods", "backfill"), tables.parent / "out"
    first = command(*given)
    with exclusive(out, ""):
        status, _, error = command(*given)
    assert (status, "Another run is using" in error) == (2, True)

    lost = out / "models" / "1-backfill.safetensors"
    before = jf.load(lost).params
    lost.unlink()
    _, table, error = command(*given)
    assert "seeds [1] again" in error
    assert table == first[1]
    toy.assert_same(jf.load(lost).params, before)

    (tables / "nodes.csv").write_text((tables / "nodes.csv").read_text().replace("dog", "fox"))
    status, _, error = command(*given)
    assert (status, "'dog'" in error, "'fox'" in error) == (2, True, True)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("demo", 1),
        ("folder", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("demo", 2), ("tables", 2), ("tables", 3), ("years", 3), ("dated", 3)]
        ),
    ],
)
def test_an_unfinished_folder_of_each_release_ends_as_it_would_have(
    command, tmp_path, monkeypatch, name, version
):
    monkeypatch.chdir(SAMPLES)
    sample = SAMPLES / f"unfinished-{name}-{version}"
    out, loaded = shutil.copytree(sample, tmp_path / "out"), []
    load = jf.Checkpoints.load
    monkeypatch.setattr(jf.Checkpoints, "load", lambda *a: loaded.append(load(*a)) or loaded[-1])
    status, _, error = command(*make_result_folders.COMMANDS[name][0], "--out", out)
    assert (status, "Resuming: 1 of 2" in error) == (0, True), error
    assert loaded[0], "seed 1 should go on from its checkpoint"
    found, expected = pd.read_csv(out / "results.csv"), pd.read_csv(sample.with_suffix(".csv"))
    pd.testing.assert_frame_equal(found.query("seed == 0"), expected.query("seed == 0"))
    pd.testing.assert_frame_equal(found.iloc[:, :-1], expected.iloc[:, :-1])
    # The repairs may have changed since, but not the training that was cut off.
    base = "method == 'base' and group == 'all'"
    pd.testing.assert_frame_equal(found.query(base), expected.query(base), atol=0.005)
