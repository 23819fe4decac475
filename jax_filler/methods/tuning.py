"""Choosing how much of a FILLER correction to apply, on validation nodes."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, check_node_outputs
from jax_filler.errors import InputError, check_choice, check_not_traced, check_positive
from jax_filler.evaluation.statistics import best_candidate
from jax_filler.graph import GraphLike, Split, prepare, sees_only_the_past
from jax_filler.heads import Metric
from jax_filler.heads.choice import MetricOption
from jax_filler.methods.filler import FillerReport
from jax_filler.methods.filler.fit import EXPECTATIONS
from jax_filler.methods.harden.problem import Plan, Problem, for_each_problem
from jax_filler.methods.harden.rehearsal import final_fits, rehearse, run_trials, with_repairs
from jax_filler.methods.harden.scores import scores_by_level
from jax_filler.methods.method import Fitted, Job
from jax_filler.methods.registry import METHODS
from jax_filler.ops.bits import as_key


@dataclasses.dataclass(frozen=True)
class TuningReport:
    """How the strength was chosen.

    Attributes:
        strength: the factor on the fitted correction. At 0 the model is left as it was.
        levels: the levels of the expected shift that were tried; 0 is the intact graph.
        accuracy: the score on validation nodes, `[levels]` for each strength.
        fit: the report of the fit, at strength 1.
        metric: that of the scores.
    """

    strength: float
    levels: tuple[float, ...]
    accuracy: dict[float, np.ndarray]
    fit: FillerReport
    metric: Metric

    def __str__(self) -> str:
        lines = ["strength" + "".join(f"{level:>8.0%}" for level in self.levels)]
        for strength, row in self.accuracy.items():
            cells = "".join(
                format(value, ">8.1%" if self.metric.is_share else ">8.4g") for value in row
            )
            lines.append(f"{strength:<8g}{cells}" + "  chosen" * (strength == self.strength))
        return "\n".join(lines)


@sees_only_the_past
def tune_filler(
    model: Model,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    max_loss_points: float = 0.5,
    strengths: Sequence[float] = (0.25, 0.5, 0.75, 1.0),
    local: bool = True,
    expect: str = "removal",
    task: str | None = None,
    metric: MetricOption = None,
    **fit_options: object,
) -> tuple[Params, TuningReport | list[TuningReport]]:
    """Fits FILLER, and scales it to the strength that does best on validation nodes, even 0.

    The expected shift is rehearsed on the validation nodes. Of the strengths that keep enough
    of the score on the intact graph, the one with the best mean over the shifted graphs wins; in a
    tie, the weaker. Use it where edges may mislead, as on heterophilous graphs.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights.
        graph: the training graph.
        labels: as for `train`. Only those of validation nodes are read.
        split: as for `train`.
        key: for the rehearsed shift. A batch of keys goes with `params` that have a seed axis.
        max_loss_points: how many percentage points the intact graph may lose; for a score with a
            unit, how many percent.
        strengths: the candidates, beside 0.
        local: whether to fit `filler-local`, or the paper's version.
        expect: `"removal"`, or `"new-nodes"`, which rehearses on a fit without validation nodes.
        task: see `TaskOptions`.
        metric: see `TaskOptions`.
        **fit_options: passed to `fit_filler`.

    Returns:
        The params, and a `TuningReport`; for a batch of keys, a list of them.

    Example:
        >>> tuned, report = jf.tune_filler(model, params, graph, data.labels, data.split, key=key)
        >>> sorted(report.accuracy)
        [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    check_not_traced("tune_filler", "`filler_step`", params, graph, labels, split, key)
    check_node_outputs(model, "tune_filler")
    check_positive("max_loss_points", max_loss_points, or_zero=True)
    check_choice("expectation", expect, EXPECTATIONS)
    for strength in strengths:
        check_positive("A strength", strength, or_zero=True)
    if not strengths:
        raise InputError("strengths needs at least one value.")
    if expect == "new-nodes" and not local:
        raise InputError("The paper's scale cannot single out a new node. Pass local=True too.")
    graph, keys, filler = (
        prepare(graph),
        as_key(key),
        METHODS["filler-local" if local else "filler"],
    )

    def fit(job: Job, **settled: object) -> Fitted:
        options = {"measure": True, **fit_options, **settled}
        if not np.array_equal(job.graph.node_mask, graph.node_mask):
            options.pop("factor", None)  # it belongs to the graph with all nodes
        return filler.fit(job, **options)

    def tune(problem: Problem) -> tuple[Params, TuningReport]:
        rehearsal, reference, table = rehearse(problem), problem.reference, {}
        for strength in sorted({0.0, *strengths}):
            trials = run_trials(rehearsal, {filler.name: strength} if strength else {})
            table[strength] = scores_by_level(reference, rehearsal.entries, trials.outputs())
        rule, levels = reference.head.metric, tuple(rehearsal.entries.by_shift()[expect])
        best = best_candidate(table, rule, max_loss_points)
        fits = final_fits(rehearsal, [filler.name] if best else [])
        # Seeds are stacked, so each needs the correction, if only at strength 0.
        applied = {filler.name: best} if best or problem.is_stacked else {}
        fitted = cast(FillerReport, fits[filler.name].report)
        return with_repairs(problem, fits, applied), TuningReport(best, levels, table, fitted, rule)

    plan = Plan((expect,), (dataclasses.replace(filler, fit=fit),))
    return for_each_problem(tune, plan, model, params, graph, labels, split, keys, task, metric)
