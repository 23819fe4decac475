"""Runs an experiment seed by seed, and resumes one that was cut off."""

import time
from collections.abc import Mapping

import numpy as np

from jax_filler import storage
from jax_filler.experiment.execution import Execution
from jax_filler.experiment.group import Fitted, SeedGroup
from jax_filler.experiment.results import SeedResult
from jax_filler.experiment.scoring import score
from jax_filler.experiment.setup import Setup, Trial
from jax_filler.models import GNN


def run_seeds(setup: Setup, execution: Execution) -> list[SeedResult]:
    """The results of all seeds. Those in the folder are read; each new one is written at once.

    A host that does not write returns only those that it took part in.
    """
    settings, folder, reporter = setup.settings, execution.folder, execution.reporter
    results = folder.finished() if folder.writes else {}
    finished = execution.as_first_host(np.isin(np.arange(settings.seeds), list(results)))
    if results:
        reporter.say(f"Resuming: {len(results)} of {settings.seeds} seeds are finished.")

    def in_order() -> list[SeedResult]:
        return [results[seed] for seed in sorted(results)]

    # The groups do not depend on what is finished, so a resumed run computes just the same.
    for seeds in execution.seed_groups():
        if finished[seeds].all():
            continue
        began = time.monotonic()
        group = SeedGroup(setup, [setup.trial(seed) for seed in seeds], execution)
        fitted = {method: group.fit(method) for method in ("base", *settings.methods)}
        for position, trial in enumerate(group.trials):
            if not finished[trial.seed]:
                own = {method: rows[position] for method, rows in fitted.items()}
                results[trial.seed] = score(setup, trial, own, execution)
                _save_models(setup, trial, own, execution)
                folder.add(results[trial.seed])
        folder.write_table(setup.name, settings, in_order(), setup.head.metric.name)
        folder.clear_scratch()
        seconds = time.monotonic() - began
        reporter.say(f"Finished {len(results)} of {settings.seeds} seeds ({seconds:.1f} s).")
    if finished.all():  # the last run may have been cut off just before these
        folder.write_table(setup.name, settings, in_order(), setup.head.metric.name)
        folder.clear_scratch()
    return in_order()


def _save_models(
    setup: Setup, trial: Trial, fitted: Mapping[str, Fitted], execution: Execution
) -> None:
    if not execution.folder.writes:
        return
    for method, row in fitted.items():
        storage.save(
            execution.folder.model_path(trial.seed, method),
            row.params,
            model=row.model if isinstance(row.model, GNN) else None,
            preprocessing=trial.transform,
            class_names=setup.dataset.class_names,
            task=setup.head.name,
            weight_column=setup.settings.weight_column,
            directed=setup.settings.directed,
            feature_names=setup.dataset.feature_names,
            columns=setup.dataset.columns,
        )
