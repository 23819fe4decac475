"""The experiment's main loop, which fits, scores and saves one group of seeds after another.

It runs only the rows that the backlog lists. A row that is added later builds on the base model in
the folder, so that its scores pair up with those of the other rows.
"""

import functools
from collections.abc import Callable
from pathlib import Path

from jax_filler import storage
from jax_filler.cli.experiment.backlog import Backlog
from jax_filler.cli.experiment.fitting import Fitter
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.measuring import measure
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.rows import known_rows
from jax_filler.cli.experiment.setup import Setup, Trial
from jax_filler.methods.method import Fitted
from jax_filler.methods.profile import with_profile
from jax_filler.models import GNN
from jax_filler.params import profile_of, without_profile
from jax_filler.support.progress import in_steps, mapped, working


def run_seeds(
    fitter: Fitter, folder: ResultFolder, backlog: Backlog, meanwhile: Callable[[], object]
) -> dict[str, Fitted]:
    """Runs the backlog's missing rows, and adds their scores to its results and to the folder.

    If other threads run the seeds, this thread first calls `meanwhile`, to make use of the wait.

    Returns:
        The models of seed 0 that were fitted here, by method, if its base model is among them.
    """
    setup, machine, results, missing = (
        fitter.setup,
        fitter.machine,
        backlog.results,
        backlog.missing,
    )
    first: dict[str, Fitted] = {}
    settings, metric = setup.settings, setup.head.metric.name
    # The groups do not depend on what is finished, so a resumed run computes just the same.
    groups = machine.seed_groups(settings, setup.graph)
    groups = [seeds for seeds in groups if any(missing[seed] for seed in seeds)]

    def stored_base(seed: int) -> Fitted:
        params = storage.load(folder.model_path(seed, "base")).params
        return Fitted(without_profile(params), model=setup.model)

    def run(seeds: range) -> list[tuple[Trial, dict[str, Fitted], SeedResult]]:
        trials = [setup.trial(seed) for seed in seeds]
        rows = [row for row in known_rows() if any(row in missing[seed] for seed in seeds)]
        bases = [] if "base" in rows else [stored_base(seed) for seed in seeds]
        fitted = fitter.fit_rows(rows, trials, folder.checkpoint_path(seeds), bases)
        each = [
            {name: profiled(fits[i], trial) for name, fits in fitted.items()}
            for i, trial in enumerate(trials)
        ]
        with working("scoring"):
            scores = machine.for_each(functools.partial(measure, setup, machine), trials, each)
        return list(zip(trials, each, scores, strict=True))

    threads = machine.groups_at_once(settings, setup.graph)
    with in_steps("run", groups) as steps, mapped(run, groups, threads) as outcomes:
        if threads > 1:
            meanwhile()
        for seeds in steps:
            for trial, models, result in next(outcomes):
                seed, rows = trial.seed, missing[trial.seed]
                if seed == 0 and "base" in rows:
                    first = models
                if rows:
                    for row in rows if folder.writes else ():
                        save_model(folder.model_path(seed, row), setup, trial, models[row])
                    new = result.only(rows)
                    results[seed] = results.get(seed, new).joined(new).only(backlog.rows)
                    folder.add(results[seed])
            folder.write_table(setup.name, settings, results, metric)
            folder.clear_checkpoints(seeds)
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
        feature_names=setup.dataset.feature_names,
        columns=setup.dataset.columns,
    )
