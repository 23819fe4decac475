"""Makes the model to deploy.

An experiment holds labels back for validation and testing, which a deployed model should not do
without. So the chosen row is fitted again on all labelled nodes. No labels are then left to decide
anything, so the fit repeats what validation chose for seed 0: the number of epochs, the options and
the repair.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_filler.cli.experiment.fitting import Fitter
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.rows import known_rows, method_named
from jax_filler.cli.experiment.runner import profiled, save_model
from jax_filler.cli.experiment.settings import Settings, load_dataset
from jax_filler.cli.experiment.setup import Seen, Setup, Trial, seed_key
from jax_filler.core.corrections import at_strength
from jax_filler.datasets import Dataset
from jax_filler.evaluation import stage
from jax_filler.methods.harden import HardeningReport, harden, repeat
from jax_filler.methods.method import Fitted
from jax_filler.support.progress import working


def deploy(
    fitter: Fitter,
    folder: ResultFolder,
    row: str | None,
    first_models: Mapping[str, Fitted],
    data_dir: Path | None,
) -> Path:
    """Saves the model to deploy, unless the folder has it already, and returns its path.

    Under a paper's protocol nothing is fitted, and the path is that of seed 0's model as it was
    scored. All hosts must call this function, and they follow the first one's `row`.

    Args:
        fitter: the experiment's fitter.
        folder: the result folder.
        row: the row that was chosen, or None if no model is worth deploying.
        first_models: seed 0's models by row, as far as this process has fitted them.
        data_dir: the folder that is searched for a benchmark, should the data be read again.
    """
    setup = fitter.setup
    if setup.settings.protocol != "deploy":
        return folder.model_path(0, row or "base")
    rows = known_rows()
    wanted = -1 if row is None or folder.has_deployed(row) else rows.index(row)
    if (wanted := int(fitter.machine.as_first_host(np.array(wanted, np.int32)))) < 0:
        return folder.deployed_path
    row, trial, checkpoints = rows[wanted], setup.trial(0), folder.checkpoint_path([0])
    with working("the model to deploy"):
        if row not in first_models:  # An earlier process fitted it, so its choices are made again.
            fitted = fitter.fit_rows([row], [trial], checkpoints)
            first_models = {name: fits[0] for name, fits in fitted.items()}
        whole, everything = _with_all_labels(setup, trial, data_dir)
        final = Fitter(whole, fitter.machine)
        model = _fit_again(final, everything, row, first_models, checkpoints / "deploy")
        if report := _report_on(fitter, trial, first_models[row]):
            job = final.job(everything, model)
            model = model._replace(params=repeat(report, job))
        model = profiled(model, everything)
    if folder.writes:
        folder.begin_deploying(row)
        save_model(folder.deployed_path, whole, everything, model)
    return folder.deployed_path


def _with_all_labels(setup: Setup, first: Trial, data_dir: Path | None) -> tuple[Setup, Trial]:
    """Returns the whole graph as `predict` will read it, and a trial that trains on all labels."""
    settings = dataclasses.replace(setup.settings, tune=False, metric=setup.head.metric.name)
    dataset = setup.loaded
    if settings.time_column is not None:
        dataset = _all_periods(settings, dataset, data_dir)
        if settings.class_weights not in (None, "balanced"):
            more = ",1" * (dataset.num_classes - setup.dataset.num_classes)
            settings = dataclasses.replace(
                settings, class_weights=f"{settings.class_weights}{more}"
            )
    whole = Setup(settings, dataset)
    whole.prepare = setup.prepare
    split = first.split._replace(train=whole.head.known(whole.labels))
    nobody = np.zeros(whole.graph.num_nodes, bool)
    unshifted = stage("removal", whole.graph, nobody, key=seed_key(0, "shift"))
    return whole, Trial(
        0, split, unshifted, whole.transform, Seen(whole.graph, whole.labels, split)
    )


def _all_periods(settings: Settings, timed: Dataset, data_dir: Path | None) -> Dataset:
    """Reads a dataset with a split by time again, with all periods' edges, scales and classes.

    The classes of `timed` keep their numbers, and those that only appear later follow them.
    """
    untimed: dict[str, Any] = {"time_column": None, "edge_time_column": None, "time_cuts": ()}
    untimed["ignore_columns"] = (*settings.ignore_columns, str(settings.time_column))
    settings = dataclasses.replace(settings, **untimed)
    read = load_dataset(settings, data_dir)
    kept = {name: getattr(timed, name) for name in ("labels", "task", "split", "own_splits")}
    names, count = timed.class_names, timed.num_classes
    if timed.labels.ndim == 1 and names and read.class_names:
        later = range(count, timed.labels.max() + 1)
        examples = (read.labels[np.argmax(timed.labels == label)] for label in later)
        names, count = (*names, *(read.class_names[i] for i in examples)), count + len(later)
    return dataclasses.replace(read, **kept, class_names=names, num_classes=count)


def _fit_again(
    fitter: Fitter, trial: Trial, row: str, earlier: Mapping[str, Fitted], checkpoints: Path
) -> Fitted:
    """Fits a row for as many epochs, and with the same options, as its `earlier` fit settled on.

    For `auto` it returns only the base model, to which the caller adds the repair.
    """
    row = "base" if row == "auto" else row
    method, history = method_named(row), earlier[row].history
    bases = [] if method.from_scratch else [_fit_again(fitter, trial, "base", earlier, checkpoints)]
    settled: dict[str, object] = dict(earlier[row].choices)
    settled.pop("strength", None)
    if method.trains and history is not None:
        settled |= {"max_epochs": int(history.best_epoch), "patience": None}
    (fitted,) = fitter.fit(row, [trial], bases, checkpoints, **settled)
    if (strength := earlier[row].choices.get("strength")) is None:
        return fitted
    return fitted._replace(params=at_strength(fitted.params, method.correction.name, strength))


def _report_on(fitter: Fitter, trial: Trial, fitted: Fitted) -> HardeningReport | None:
    """Returns the report that says how to harden the model to deploy.

    For `auto` that is its own report. Any other row is only calibrated, and with too few validation
    nodes even for that, the result is None.
    """
    if isinstance(fitted.report, HardeningReport):
        return fitted.report
    if fitter.setup.too_few_for_auto:
        return None
    job = fitter.job(trial, fitted)
    problem = job.model, job.params, job.graph, job.labels, job.split
    _, report = harden(*problem, methods=(), expect=job.expect, metric=job.metric, key=job.key)
    assert isinstance(report, HardeningReport)
    return report
