"""Choosing how much of a FILLER correction to apply, on validation nodes."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import (
    Model,
    Params,
    output_width,
    predict,
    without_correction,
)
from jax_filler.core.corrections import at_strength
from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.evaluation import LEVELS, stage
from jax_filler.evaluation.doubts import uneven_classes
from jax_filler.graph import GraphLike, Split, prepare
from jax_filler.heads import DEFAULT_HEAD, Metric, choose_head, task_of
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.masks import check_mask, check_varied, nodes_owning
from jax_filler.methods.filler import FillerReport, fit_filler
from jax_filler.methods.filler.fit import EXPECTATIONS
from jax_filler.methods.filler.step import Filler
from jax_filler.ops.bits import as_key, named_key
from jax_filler.training.seeds import for_each_seed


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
    metric: Metric = DEFAULT_HEAD.metric

    def __str__(self) -> str:
        lines = ["strength" + "".join(f"{level:>8.0%}" for level in self.levels)]
        for strength, row in self.accuracy.items():
            cells = "".join(
                format(value, ">8.1%" if self.metric.is_share else ">8.4g") for value in row
            )
            lines.append(f"{strength:<8g}{cells}" + "  chosen" * (strength == self.strength))
        return "\n".join(lines)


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
    **fit_options: Any,
) -> tuple[Params, Any]:
    """`fit_filler`, scaled to the strength that does best on validation nodes, which may be 0.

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
    """
    check_choice("expectation", expect, EXPECTATIONS)
    check_positive("max_loss_points", max_loss_points, or_zero=True)
    for strength in strengths:
        check_positive("A strength", strength, or_zero=True)
    if not strengths:
        raise InputError("strengths needs at least one value.")
    given, keys = prepare(graph), as_key(key)
    width = output_width(model, params, given, keys.ndim)
    head, checked = choose_head(
        labels, given.num_nodes, width, task_of(params, task), metric, split=split
    )

    def tune(params: Params, key: jax.Array, seed: int) -> tuple[Params, TuningReport]:
        rows = check_mask(
            "split.validation", split.validation, head, checked, given, keys.shape, seed
        )
        head.check_width(checked[rows], width)
        train = np.broadcast_to(split.train, (keys.size, len(rows)))[seed]
        whole = head.messages(given, checked, ~train)
        targets = head.targets(checked, rows, whole)
        check_varied("split.validation", head, targets[rows])
        if uneven := uneven_classes(head, targets[rows]):
            warnings.warn(uneven, stacklevel=1)
        options = {"local": local, "expect": expect, "key": named_key(key, "fit"), **fit_options}
        fitted, report = fit_filler(model, params, whole, **options)
        nodes = nodes_owning(head, checked, rows, whole.num_nodes)
        rehearsal, trial = stage(expect, whole, nodes, key=key), fitted
        if expect == "new-nodes":
            options.pop("factor", None)  # it belongs to the graph with those nodes
            trial, _ = fit_filler(model, params, rehearsal.training_graph, **options)
        graphs = [rehearsal.graph_at(level) for level in LEVELS[expect]]
        scored = np.flatnonzero(rows & rehearsal.scored[head.nodes_of(checked)[:, 0]])

        def scores(strength: float) -> np.ndarray:
            outputs = (
                predict(model, at_strength(trial, Filler.name, strength), own) for own in graphs
            )
            return np.array([head.measure(own, targets, scored) for own in outputs])

        table, rule = {own: scores(own) for own in sorted({0.0, *strengths})}, head.metric
        lost = {own: rule.points_lost(table[0.0][0], row[0]) for own, row in table.items()}
        allowed = [own for own in table if not own or lost[own] <= max_loss_points + 1e-7]
        best = max(allowed, key=lambda strength: rule.sign * table[strength][1:].mean())
        tuned = at_strength(fitted, Filler.name, best)
        return tuned, TuningReport(best, LEVELS[expect], table, report, rule)

    tuned, report = for_each_seed(tune, params, keys)
    is_unchanged = not keys.ndim and not report.strength
    return (without_correction(params, Filler.name) if is_unchanged else tuned), report
