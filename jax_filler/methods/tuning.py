"""Choosing how much of a FILLER correction to apply, on validation nodes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import (
    Model,
    Params,
    corrections_of,
    predict,
    with_correction,
    without_correction,
)
from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.evaluation import LEVELS, stage
from jax_filler.graph import GraphLike, Split, prepare
from jax_filler.methods.filler import FillerReport, fit_filler
from jax_filler.methods.filler.fit import EXPECTATIONS
from jax_filler.methods.filler.step import Filler
from jax_filler.ops.bits import as_key, named_key
from jax_filler.training.seeds import for_each_seed
from jax_filler.training.task import check_labels, check_mask


@dataclasses.dataclass(frozen=True)
class TuningReport:
    """How the strength was chosen.

    Attributes:
        strength: the factor on the fitted correction. At 0 the model is left as it was.
        levels: the levels of the expected shift that were tried; 0 is the intact graph.
        accuracy: on validation nodes, `[levels]` for each strength.
        fit: the report of the fit, at strength 1.
    """

    strength: float
    levels: tuple[float, ...]
    accuracy: dict[float, np.ndarray]
    fit: FillerReport

    def __str__(self) -> str:
        lines = ["strength" + "".join(f"{level:>8.0%}" for level in self.levels)]
        for strength, row in self.accuracy.items():
            cells = "".join(f"{value:>8.1%}" for value in row)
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
    **fit_options: Any,
) -> tuple[Params, Any]:
    """`fit_filler`, scaled to the strength that does best on validation nodes, which may be 0.

    The expected shift is rehearsed on the validation nodes. Of the strengths that keep enough
    accuracy on the intact graph, the one with the best mean over the shifted graphs wins; in a
    tie, the weaker. Use it where edges may mislead, as on heterophilous graphs.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights.
        graph: the training graph.
        labels: `[nodes]`. Only those of validation nodes are read.
        split: boolean masks `[nodes]`, or `[seeds, nodes]`.
        key: for the rehearsed shift. A batch of keys goes with `params` that have a seed axis.
        max_loss_points: how many percentage points the intact graph may lose.
        strengths: the candidates, beside 0.
        local: whether to fit `filler-local`, or the paper's version.
        expect: `"removal"`, or `"new-nodes"`, which rehearses on a fit without validation nodes.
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
    whole, key = prepare(graph), as_key(key)
    classes = check_labels(labels, whole.num_nodes)
    masks = check_mask("split.validation", split.validation, classes, whole.node_mask, key.shape)

    def tune(params: Params, key: jax.Array, validation: np.ndarray) -> tuple[Params, TuningReport]:
        options = {"local": local, "expect": expect, "key": named_key(key, "fit"), **fit_options}
        fitted, report = fit_filler(model, params, whole, **options)
        rehearsal, trial = stage(expect, whole, validation, key=key), fitted
        if expect == "new-nodes":
            options.pop("factor", None)  # it belongs to the graph with those nodes
            trial, _ = fit_filler(model, params, rehearsal.training_graph, **options)
        graphs = [rehearsal.graph_at(level) for level in LEVELS[expect]]

        def accuracy(strength: float) -> np.ndarray:
            scaled = _scaled(trial, strength)
            predicted = np.stack([np.asarray(predict(model, scaled, g)).argmax(1) for g in graphs])
            return (predicted == classes)[:, rehearsal.scored].mean(axis=1)

        table = {strength: accuracy(strength) for strength in sorted({0.0, *strengths})}
        floor = table[0.0][0] - max_loss_points / 100 - 1e-9
        allowed = [strength for strength, row in table.items() if row[0] >= floor]
        best = max(allowed, key=lambda strength: table[strength][1:].mean())
        return _scaled(fitted, best), TuningReport(best, LEVELS[expect], table, report)

    if key.ndim:
        return for_each_seed(lambda params, key, seed: tune(params, key, masks[seed]), params, key)
    tuned, report = tune(params, key, masks)
    return (tuned if report.strength else without_correction(params, Filler.name)), report


def _scaled(params: Params, strength: float) -> Params:
    fillers = corrections_of(params, Filler.name).items()
    scaled = {name: {**own, "kernel": strength * own["kernel"]} for name, own in fillers}
    return with_correction(params, Filler.name, scaled)
