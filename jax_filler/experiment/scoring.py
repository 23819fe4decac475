"""Scoring one seed's models at each level of its shift."""

from collections.abc import Mapping

import numpy as np

from jax_filler.core import predict
from jax_filler.evaluation import doubts
from jax_filler.experiment.execution import Execution
from jax_filler.experiment.group import Fitted
from jax_filler.experiment.keys import seed_key
from jax_filler.experiment.results import SeedResult
from jax_filler.experiment.setup import Setup, Trial
from jax_filler.graph import Graph, drop_edges
from jax_filler.graph.sharding import to_host
from jax_filler.heads.masks import nodes_owning, present_rows

_TERMS = {"bias": "validation_loss", "robustness": "validation_robustness"}


def score(
    setup: Setup, trial: Trial, fitted: Mapping[str, Fitted], execution: Execution
) -> SeedResult:
    head, labels, split, seen = setup.head, setup.labels, trial.split, trial.stage.training_graph
    owners = head.nodes_of(labels)[:, 0]
    scored = np.asarray(split.test) & trial.stage.scored[owners]
    validation = np.asarray(split.validation) & present_rows(head, labels, seen)
    groups, targets = setup.traits.groups(scored, owners), head.targets(labels, scored, setup.graph)
    held_out = head.targets(labels, validation, seen), np.flatnonzero(validation)
    shape = seen.num_nodes, setup.model.num_classes
    result = SeedResult(
        seed=trial.seed,
        test={method: {group: [] for group in groups} for method in fitted},
        validation={method: [] for method in fitted},
        choices={method: dict(row.choices) for method, row in fitted.items() if row.choices},
        terms={method: terms for method, row in fitted.items() if (terms := _terms(row))},
        estimates={name: list(row.estimates) for name, row in fitted.items() if row.estimates},
        constant={
            group: doubts.constant_score(head, targets, rows, labels[split.train], shape)
            for group, rows in groups.items()
        },
    )

    def outputs(row: Fitted, graph: Graph) -> np.ndarray:
        model, graph = execution.for_inference(row.model, graph)
        return to_host(predict(model, row.params, graph))

    for level in setup.settings.levels:
        execution.reporter.doing(f"seed {trial.seed}: scoring at {level:.0%}")
        graph, rehearsed = trial.stage.graph_at(level), None
        if trial.stage.name == "new-nodes":
            # The shift spares the validation nodes, so they get one of their own.
            nodes = nodes_owning(head, labels, validation, seen.num_nodes)
            rehearsed = drop_edges(seen, level, key=seed_key(trial.seed, "shift"), touching=nodes)
        for method, row in fitted.items():
            found = outputs(row, graph)
            for group, rows in groups.items():
                result.test[method][group].append(head.measure(found, targets, rows))
            if doubts.predicts_one_class(head, found, groups["all"]):
                result.one_class.setdefault(method, []).append(level)
            found = found if rehearsed is None else outputs(row, rehearsed)
            result.validation[method].append(head.measure(found, *held_out))
    return result


def _terms(row: Fitted) -> dict[str, list[float]]:
    if row.history is None or _TERMS["robustness"] not in row.history.metrics:
        return {}
    return {term: row.history[name][: row.history.epochs].tolist() for term, name in _TERMS.items()}
