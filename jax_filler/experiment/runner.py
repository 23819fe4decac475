"""Runs an experiment seed by seed, and resumes one that was cut off."""

import time
from collections.abc import Mapping

import numpy as np

from jax_filler import storage
from jax_filler.core import predict
from jax_filler.experiment.execution import Execution
from jax_filler.experiment.methods import Fitted, SeedGroup
from jax_filler.experiment.results import SeedResult
from jax_filler.experiment.setup import Setup, Trial, seed_key
from jax_filler.graph import Graph, drop_edges
from jax_filler.graph.sharding import to_host
from jax_filler.models import GNN

_TERMS = {"bias": "validation_loss", "robustness": "validation_robustness"}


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
                results[trial.seed] = _score(setup, trial, own, execution)
                _save_models(setup, trial, own, execution)
                folder.add(results[trial.seed])
        folder.write_table(setup.name, settings, in_order())
        folder.clear_scratch()
        seconds = time.monotonic() - began
        reporter.say(f"Finished {len(results)} of {settings.seeds} seeds ({seconds:.1f} s).")
    if finished.all():  # the last run may have been cut off just before these
        folder.write_table(setup.name, settings, in_order())
        folder.clear_scratch()
    return in_order()


def _score(
    setup: Setup, trial: Trial, fitted: Mapping[str, Fitted], execution: Execution
) -> SeedResult:
    groups = setup.traits.groups(trial.stage.scored)
    validation = np.asarray(trial.split.validation)
    result = SeedResult(
        seed=trial.seed,
        test={method: {group: [] for group in groups} for method in fitted},
        validation={method: [] for method in fitted},
        choices={method: dict(row.choices) for method, row in fitted.items() if row.choices},
        terms={method: terms for method, row in fitted.items() if (terms := _terms(row))},
    )

    def correct(row: Fitted, graph: Graph) -> np.ndarray:
        model, graph = execution.for_inference(row.model, graph)
        return to_host(predict(model, row.params, graph)).argmax(axis=1) == setup.labels

    for level in setup.settings.levels:
        execution.reporter.doing(f"seed {trial.seed}: scoring at {level:.0%}")
        graph, rehearsed = trial.stage.graph_at(level), None
        if trial.stage.name == "new-nodes":
            # The shift spares the validation nodes, so they get one of their own.
            key = seed_key(trial.seed, "shift")
            rehearsed = drop_edges(trial.stage.training_graph, level, key=key, touching=validation)
        for method, row in fitted.items():
            hits = correct(row, graph)
            for group, nodes in groups.items():
                result.test[method][group].append(float(hits[nodes].mean()))
            hits = hits if rehearsed is None else correct(row, rehearsed)
            result.validation[method].append(float(hits[validation].mean()))
    return result


def _terms(row: Fitted) -> dict[str, list[float]]:
    if row.history is None or _TERMS["robustness"] not in row.history.metrics:
        return {}
    return {term: row.history[name][: row.history.epochs].tolist() for term, name in _TERMS.items()}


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
            feature_names=setup.dataset.feature_names,
        )
