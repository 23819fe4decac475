"""Which model the command names, and how it is fitted again."""

import shlex

import jax
import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import predict
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.settings import Settings
from jax_filler.cli.experiment.setup import seed_key
from jax_filler.cli.experiment.verdict import row_to_deploy
from jax_filler.core.kinds.blend import has_calibration
from jax_filler.heads import metrics
from tests import toy

COUNT = 400
LABELS = np.arange(COUNT) % 2
QUICK = ["--hidden", 8, "--max-epochs", 40, "--seeds", 1, "--devices", 1, "--levels", "0,1"]


def verdict(validation, test=None, margin=0.02, metric="accuracy", constant=0.5):
    scores = {row: {"all": values} for row, values in (validation | (test or {})).items()}
    margins = dict.fromkeys(scores, margin)
    result = SeedResult(0, scores, validation, {}, {}, {"all": constant}, margins=margins)
    return row_to_deploy(Settings(levels=(0, 1)), [result], metrics.METRICS[metric])


def test_validation_chooses_the_row_and_the_test_scores_do_not():
    rows = {"base": [0.8, 0.6], "filler": [0.8, 0.7], "filler-local": [0.78, 0.78]}
    assert verdict(rows, {"base": [0.99, 0.99]}) == "filler"  # the last loses on the intact graph
    assert verdict(rows | {"auto": [0.8, 0.65]}) == "auto"
    assert verdict(rows | {"mlp": [0.79, 0.79]}) == "filler"
    assert verdict(rows | {"mlp": [0.8, 0.8]}) == "mlp"
    errors = {"base": [2.0, 4.0], "backfill": [2.0, 3.0], "mlp": [3.0, 3.0]}
    assert verdict(errors, metric="rmse", constant=5.0) == "backfill"


def test_no_row_is_named_that_is_within_chance_of_the_constant():
    rows = {"base": [0.7, 0.6], "mlp": [0.6, 0.6]}
    assert verdict(rows, {"base": [0.51, 0.9]}) == "mlp"
    assert verdict(rows, {"base": [0.5, 0.5], "mlp": [0.51, 0.51]}) is None
    assert verdict({"base": [6.0, 6.0]}, metric="rmse", constant=5.0) is None


def tables(folder, signal, step, labels=LABELS):
    """Edges join nodes `step` apart, which share their class if that is even. 0 draws them."""
    rng, nodes = np.random.default_rng(0), np.arange(COUNT)
    features = {f"x{k}": rng.normal(signal * LABELS) for k in range(2)}
    pd.DataFrame({"id": nodes, "label": labels, **features}).to_csv(folder / "n.csv", index=False)
    targets = [(nodes + k * step) % COUNT if step else rng.permutation(nodes) for k in (1, 2, 3)]
    edges = pd.DataFrame({"source": np.tile(nodes, 3), "target": np.concatenate(targets)})
    edges.to_csv(folder / "e.csv", index=False)
    return "--nodes", folder / "n.csv", "--edges", folder / "e.csv", "--out", folder / "out"


def test_the_named_model_is_trained_on_all_labels_for_the_epochs_that_validation_chose(
    command, tmp_path
):
    flags = *tables(tmp_path, 1, 2), *QUICK, "--methods", "base"
    status, out, _ = command(*flags)
    said = " ".join(out.split())
    assert (status, "from the row base" in said) == (0, True)
    assert "The scores above come from before that fit." in said
    assert "A model of the features alone has" in said

    data = jf.datasets.from_tables(tmp_path / "n.csv", tmp_path / "e.csv")
    model, split = (
        jf.models.SAGE((8,), 2),
        jf.datasets.stratified_split(LABELS, 0, train=0.6, validation=0.2),
    )
    options = {"key": seed_key(0, "train"), "weight_decay": 1e-4}
    _, history = jf.train(model, data.graph, LABELS, split, max_epochs=40, **options)
    everything = split._replace(train=np.ones(COUNT, bool))
    epochs = {"max_epochs": int(history.best_epoch), "patience": None}
    expected, _ = jf.train(model, data.graph, LABELS, everything, **epochs, **options)
    path = tmp_path / "out" / "models" / "deploy.safetensors"
    deployed = jf.load(path).params
    toy.assert_close(deployed["params"], expected["params"])
    assert has_calibration(deployed)
    assert jf.drift(deployed, data.graph).edgeless == (0, 0)

    path.unlink()  # as if the run had been cut off in that fit
    assert command(*flags)[1] == out
    toy.assert_same(jf.load(path).params, deployed)

    path.write_bytes(path.with_name("0-mlp.safetensors").read_bytes())
    path.with_suffix(".json").write_text('{"row": "mlp"}')  # as if another row had been chosen
    assert command(*flags)[1] == out
    toy.assert_same(jf.load(path).params, deployed)


@pytest.mark.slow
def test_the_repair_that_validation_chose_is_fitted_again(command, tmp_path):
    status, out, _ = command(*tables(tmp_path, 1, 2), *QUICK, "--methods", "auto")
    assert (status, "from the row auto" in " ".join(out.split())) == (0, True)
    scored, deployed = (
        jf.load(tmp_path / "out" / "models" / f"{name}.safetensors").params
        for name in ("0-auto", "deploy")
    )
    assert jax.tree.structure(scored["corrections"]) == jax.tree.structure(deployed["corrections"])
    assert not np.allclose(*(jax.tree.leaves(each["params"])[0] for each in (scored, deployed)))
    predict.main([*shlex.split(out.splitlines()[-1])[3:], "--out", str(tmp_path / "p.csv")])
    assert (pd.read_csv(tmp_path / "p.csv").iloc[:, 1] == LABELS).mean() > 0.9


@pytest.mark.slow
def test_where_edges_mislead_the_features_alone_are_named(command, tmp_path):
    flags = *tables(tmp_path, 2, 0), *QUICK, "--model", "gcn", "--methods", "base"
    assert "from the row mlp" in " ".join(command(*flags)[1].split())
    deployed = jf.load(tmp_path / "out" / "models" / "deploy.safetensors")
    assert isinstance(deployed.model, jf.models.MLP)


@pytest.mark.slow
@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("row", "labels", "flags"),
    [
        ("auto", LABELS, ["--task", "link"]),
        ("filler", 2.5 * LABELS + np.arange(COUNT) / 1e3, ["--tune", "--scenario", "new-nodes"]),
        ("buffer", LABELS, []),
        ("dropedge", LABELS, ["--baseline-rates", "0.2,0.6"]),
    ],
    ids=["links", "a tuned regression", "buffer", "a chosen rate"],
)
def test_any_row_is_fitted_again_for_any_task(command, tmp_path, monkeypatch, row, labels, flags):
    monkeypatch.setattr("jax_filler.cli.experiment.command.row_to_deploy", lambda *_: row)
    status, out, error = command(*tables(tmp_path, 1, 2, labels), *QUICK, "--methods", row, *flags)
    assert status == 0, error
    scored, deployed = (
        jf.load(tmp_path / "out" / "models" / f"{name}.safetensors").params
        for name in (f"0-{row}", "deploy")
    )
    for kind in ("filler", "backfill", "buffer"):
        assert (
            jf.core.corrections_of(scored, kind).keys()
            == jf.core.corrections_of(deployed, kind).keys()
        )
    assert not np.allclose(*(jax.tree.leaves(each["params"])[-1] for each in (scored, deployed)))
    predict.main([*shlex.split(out.splitlines()[-1])[3:], "--out", str(tmp_path / "p.csv")])
    assert pd.read_csv(tmp_path / "p.csv")["id"].nunique() == COUNT


@pytest.mark.parametrize("seed", range(3))
def test_labels_that_are_noise_give_nothing_to_deploy(command, tmp_path, seed):
    noise = np.random.default_rng(seed).permutation(LABELS)
    status, out, _ = command(*tables(tmp_path, 1, 2, noise), *QUICK, "--methods", "base")
    assert (status, "What to deploy: nothing." in out) == (0, True)


@pytest.mark.plumbing
def test_one_registration_gives_a_row_of_the_command_and_a_candidate_of_harden(
    command, tmp_path, monkeypatch
):
    def fit(job, iterations=1):
        calls.append(iterations)
        return jf.Fitted(jf.fit_filler(job.model, job.params, job.graph, iterations=iterations)[0])

    calls = []
    method = jf.Method("mine", fit, "filler", strengths=(0.7,), flags={"iterations": "iterations"})
    monkeypatch.setitem(jf.methods.registry.METHODS, "mine", method)  # so that it is removed again
    jf.register_method(method)
    flags = *tables(tmp_path, 1, 2), *QUICK, "--protocol", "filler", "--split", "60-20-20"
    status, out, _ = command(*flags, "--methods", "mine", "--iterations", 3)
    assert (status, calls, "\nmine " in out) == (0, [3], True)

    saved = jf.load(tmp_path / "out" / "models" / "0-base.safetensors")
    data = jf.datasets.from_tables(tmp_path / "n.csv", tmp_path / "e.csv")
    _, report = jf.harden(saved.model, saved.params, data.graph, LABELS, data.split)
    assert "mine at strength 0.7" in report.candidates


@pytest.mark.slow
def test_after_a_split_by_time_the_named_model_knows_the_last_periods_class(command, tmp_path):
    flags = tables(tmp_path, 2, 2)
    nodes = pd.read_csv(tmp_path / "n.csv").assign(year=2015 + np.arange(COUNT) // 40)
    nodes["label"] = np.array(["cat", "dog", "fox"])[np.where(nodes.id % 10 == 0, 2, LABELS)]
    is_new = (nodes.year == 2024) & (LABELS == 1)
    nodes.loc[is_new, ["label", "x0"]] = ["ant", -9.0]
    nodes.to_csv(tmp_path / "n.csv", index=False)
    status, out, _ = command(*flags, *QUICK, "--time-column", "year", "--methods", "auto")
    assert status == 0
    models = tmp_path / "out" / "models"
    assert jf.load(models / "0-auto.safetensors").class_names == ("cat", "dog", "fox")
    assert jf.load(models / "deploy.safetensors").class_names == ("cat", "dog", "fox", "ant")
    words = [*shlex.split(out.splitlines()[-1])[3:], "--write", "probabilities"]
    predict.main([*words, "--out", str(tmp_path / "p.csv")])
    shares = pd.read_csv(tmp_path / "p.csv")["probability_ant"]
    assert shares[is_new].median() > 0.5 > shares[~is_new].max()
