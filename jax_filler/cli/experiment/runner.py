"""The experiment's main loop, which fits, scores and saves one group of seeds after another.

It skips the groups that are finished, so a run that was cut off resumes where it stopped.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jax_filler import storage
from jax_filler.cli.experiment.fitting import Fitter
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.measuring import measure
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.setup import Setup, Trial
from jax_filler.methods.method import Fitted
from jax_filler.methods.profile import with_profile
from jax_filler.models import GNN
from jax_filler.params import profile_of
from jax_filler.support.progress import in_steps, mapped, working


def run_seeds(
    fitter: Fitter,
    folder: ResultFolder,
    results: dict[int, SeedResult],
    meanwhile: Callable[[], object],
) -> dict[str, Fitted]:
    """Runs the seeds that `results` lacks, and adds them to `results` and to the folder.

    If other threads run the seeds, this thread first calls `meanwhile`, to make use of the wait.

    Returns:
        The models of seed 0 by method, or an empty dict if that seed did not run.
    """
    setup, machine = fitter.setup, fitter.machine
    first: dict[str, Fitted] = {}
    settings, metric = setup.settings, setup.head.metric.name
    finished = machine.as_first_host(np.isin(np.arange(settings.seeds), list(results)))
    # The groups do not depend on what is finished, so a resumed run computes just the same.
    groups = [
        seeds for seeds in machine.seed_groups(settings, setup.graph) if not finished[seeds].all()
    ]

    def run(seeds: range) -> list[tuple[Trial, dict[str, Fitted], SeedResult]]:
        trials = [setup.trial(seed) for seed in seeds]
        fitted = fitter.fit_rows(settings.methods, trials, folder.checkpoint_path(seeds))
        each = (
            {name: profiled(fits[i], trial) for name, fits in fitted.items()}
            for i, trial in enumerate(trials)
        )
        with working("scoring"):
            pairs = zip(trials, each, strict=True)
            return [(t, models, measure(setup, machine, t, models)) for t, models in pairs]

    threads = machine.groups_at_once(settings, setup.graph)
    with in_steps("run", groups) as steps, mapped(run, groups, threads) as outcomes:
        if threads > 1:
            meanwhile()
        for seeds in steps:
            for trial, models, result in next(outcomes):
                first = first if trial.seed else models
                if folder.writes and not finished[trial.seed]:
                    for name, model in models.items():
                        save_model(folder.model_path(trial.seed, name), setup, trial, model)
                    folder.add(result)
                results.setdefault(trial.seed, result)
            folder.write_table(setup.name, settings, results, metric)
            folder.clear_checkpoints(seeds)
    if not groups:  # the last run may have been cut off just before this
        folder.write_table(setup.name, settings, results, metric)
    return first


def profiled(fitted: Fitted, trial: Trial) -> Fitted:
    """Adds the training graph's profile to the params, unless they have one.

    A model is saved with it so that `predict` can detect drift. All hosts must call this function.
    """
    if profile_of(fitted.params):
        return fitted
    return fitted._replace(params=with_profile(fitted.params, trial.seen.graph))


def save_model(path: Path, setup: Setup, trial: Trial, fitted: Fitted) -> None:
    """Saves a fitted model with all that is needed to prepare new data as in training."""
    storage.save(
        path,
        fitted.params,
        model=fitted.model if isinstance(fitted.model, GNN) else None,
        preprocessing=trial.transform,
        class_names=setup.dataset.class_names,
        task=setup.head.name,
        weight_column=setup.settings.weight_column,
        directed=setup.settings.directed,
        feature_names=setup.dataset.feature_names,
        columns=setup.dataset.columns,
    )
