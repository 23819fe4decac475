"""Scores one seed's models as the graph shifts, and collects the scores in a `SeedResult`."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.setup import Setup, Trial, seed_key
from jax_filler.core import predict
from jax_filler.evaluation import stage as draw_stage
from jax_filler.evaluation.scoring import Scorer, score_under_shift
from jax_filler.evaluation.statistics import jackknife_error, jackknife_masks
from jax_filler.graph import Graph, drop_edges
from jax_filler.graph.sharding import resident
from jax_filler.heads.masks import nodes_owning, present_rows
from jax_filler.methods.harden import HardeningReport
from jax_filler.methods.method import Fitted
from jax_filler.ops.host import Array

_TERMS = {"bias": "validation_loss", "robustness": "validation_robustness"}


def measure(
    setup: Setup, machine: Machine, trial: Trial, models: Mapping[str, Fitted]
) -> SeedResult:
    """Scores each of a trial's `models` at each level, on the test and on the validation nodes.

    The test scores are for the report, and the validation scores for choosing the model to deploy.
    A constant prediction is scored too, as the least that a model should beat.
    """
    head, labels, stage, seen = setup.head, setup.labels, trial.stage, trial.seen
    levels, owners = setup.settings.levels, head.nodes_of(labels)[:, 0]
    scored = np.asarray(trial.split.test) & stage.scored[owners]
    groups = setup.traits.groups(scored, owners)
    on_test = Scorer(head, head.targets(labels, scored, setup.graph), groups)
    validation = np.asarray(seen.split.validation) & present_rows(head, seen.labels, seen.graph)
    targets, rows = head.targets(seen.labels, validation, seen.graph), np.flatnonzero(validation)
    on_validation = functools.partial(head.measure, targets=targets, rows=rows)

    def outputs(fitted: Fitted, graph: Graph) -> Array:
        model = machine.for_inference(setup.settings, fitted.model or setup.model, graph)
        return resident(predict(model, fitted.params, graph))

    predictors = {name: functools.partial(outputs, fitted) for name, fitted in models.items()}
    nodes = nodes_owning(head, seen.labels, validation, seen.graph.num_nodes)
    key = seed_key(trial.seed, "shift")
    for_validation: Callable[[float], Graph] | None = None
    # A shift that singles out the test nodes spares the validation nodes, so they get another.
    if stage.name == "new-nodes":
        for_validation = functools.partial(drop_edges, seen.graph, key=key, touching=nodes)
    elif (wrong_edges := setup.settings.wrong_edges) != "random":
        is_aimed = wrong_edges == "aimed"
        classes = head.decide(predictors["base"](seen.graph)) if is_aimed else None  # type: ignore[attr-defined]
        noise = functools.partial(
            draw_stage, "noise", seen.graph, key=key, wrong_edges=wrong_edges, classes=classes
        )
        stage, aimed_at = noise(stage.scored), noise(nodes).graph_at
        # Each validation node gets as many wrong edges as each test node.
        ratio = nodes.sum() / stage.scored.sum()
        for_validation = (lambda level: aimed_at(level * ratio)) if is_aimed else None
    if for_validation is not None:
        tests = score_under_shift(predictors, stage.graph_at, levels, on_test)
        validated = score_under_shift(predictors, for_validation, levels, on_validation)
    else:
        both = score_under_shift(
            predictors, stage.graph_at, levels, lambda out: (on_test(out), on_validation(out))
        )
        tests = {name: [scores for scores, _ in row] for name, row in both.items()}
        validated = {name: [score for _, score in row] for name, row in both.items()}
    constant = head.constant(seen.labels[seen.split.train], setup.model.num_classes)
    constant = np.broadcast_to(constant, (setup.graph.num_nodes, len(constant)))
    margins = {}
    if trial.seed == 0:
        margin = functools.partial(_margin_of_gain, on_test, constant)
        margins = score_under_shift(predictors, stage.graph_at, [min(levels)], margin)
    reports = {name: fitted.report for name, fitted in models.items()}
    return SeedResult(
        seed=trial.seed,
        test={
            name: {group: [scores.by_group[group] for scores in row] for group in groups}
            for name, row in tests.items()
        },
        validation=validated,
        choices={name: dict(fitted.choices) for name, fitted in models.items() if fitted.choices},
        terms={name: terms for name, fitted in models.items() if (terms := _terms(fitted))},
        constant=on_test(constant).by_group,
        one_class={
            name: [level for level, scores in zip(levels, row, strict=True) if scores.is_one_class]
            for name, row in tests.items()
        },
        estimates={
            name: list(map(list, report.by_level.values()))
            for name, report in reports.items()
            if isinstance(report, HardeningReport)
        },
        reliability={
            name: [list(scores.reliability) for scores in row if scores.reliability]
            for name, row in tests.items()
        },
        margins={name: row[0] for name, row in margins.items()},
        code={name: setup.code[name] for name in models if setup.code[name]},
    )


def _margin_of_gain(scorer: Scorer, constant: np.ndarray, outputs: Array) -> float:
    """Returns two standard errors of the test score's gain over the `constant` prediction.

    It is NaN with fewer than two test rows.
    """
    head, targets, rows = scorer.head, scorer.targets, scorer.groups["all"]
    if len(rows) < 2:
        return float("nan")
    scores, least = (
        head.scores(head.picked(each, targets, rows), targets[rows], jackknife_masks(rows))
        for each in (outputs, constant)
    )
    return float(2 * jackknife_error(scores - least))


def _terms(fitted: Fitted) -> dict[str, list[float]]:
    """Returns the bias and robustness terms of each epoch, or nothing if they were not tracked."""
    history = fitted.history
    if history is None or _TERMS["robustness"] not in history.metrics:
        return {}
    return {term: history[name][: history.epochs].tolist() for term, name in _TERMS.items()}
