"""The one call."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import (
    Arrays,
    Model,
    Params,
    before_fit,
    in_logits,
    on_its_devices,
    output_width,
    with_correction,
)
from jax_filler.core.corrections import GRAPH, KINDS, OUTPUT, has_stored_outputs
from jax_filler.errors import InputError, check_choice, check_not_traced, check_positive
from jax_filler.graph import Graph, GraphLike, Split, sees_only_the_past
from jax_filler.heads import with_task
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.methods.backfill import Backfill
from jax_filler.methods.calibration import Calibration, no_calibration
from jax_filler.methods.filler import pin_mean_degree
from jax_filler.methods.harden.choice import Contest
from jax_filler.methods.harden.reference import Reference, beside_table, check_enough
from jax_filler.methods.harden.rehearsal import Rehearsal, with_share_of
from jax_filler.methods.harden.report import HardeningReport, describe
from jax_filler.methods.harden.trials import for_each_trial
from jax_filler.methods.length import choose_length, is_recommender, with_length
from jax_filler.methods.method import SHIFTS, Fitted, Job, Method
from jax_filler.methods.profile import with_profile
from jax_filler.methods.registry import default_repairs, repairs
from jax_filler.training.seeds import keys_or_default

# Where neighbours are unlike a node, the last leaves nearly all to the student.
_STRENGTHS_FOR_TABLES = (1.0, 3.0, 10.0, 100.0)


@sees_only_the_past
def harden(
    model: Model,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike | None = None,
    split: Split | None = None,
    *,
    expect: str | Sequence[str] = "new-nodes",
    max_loss_points: float = 0.5,
    methods: Sequence[str] | None = None,
    task: str | None = None,
    metric: MetricOption = None,
    buffer_options: Mapping[str, object] | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, HardeningReport | list[HardeningReport]]:
    """Picks the repair that serves a trained model best under the expected shift, and fits it.

    The shift is rehearsed on validation nodes. Each method is tried at several strengths, alone and
    combined, and so is no repair. With labels, probabilities are calibrated too. A node's output
    depends on its own neighbourhood alone, and with a screen, on the graph's share of wrong edges.
    Among users and items, cold items then get the length that ranks them best beside warm ones.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, beside the corrections and a profile
            of the graph for `drift`. Earlier corrections of these methods are replaced.
        graph: the training graph.
        labels: as for `train`. Only those of validation nodes are scored. Without labels, the
            choice goes by agreement with the model's own predictions on the intact graph.
        split: as for `train`, with 30 validation nodes or more. It is needed with `labels`.
        expect: `"new-nodes"`, which keeps validation nodes out of the trial fits; `"removal"`;
            `"noise"`, for wrong edges; or a list of them, for one repair that serves them all.
        max_loss_points: how many percentage points the intact graph, or any other level, may lose;
            for a score with a unit, how many percent. On the intact graph the log loss may rise
            by 4 times as many percent, and a class's recall may fall by 10 times as many points.
            New nodes of a table of stored outputs have nothing to lose, so it bounds nothing there.
        methods: those to try: by default `"backfill"`, `"filler-local"` for missing edges,
            `"screen"` for wrong ones, and any that you have registered. Add `"buffer"`, which
            trains. With none, it only calibrates.
        task: see `TaskOptions`. Without labels it must be given, unless the params know it.
        metric: see `TaskOptions`.
        buffer_options: passed to `fit_buffer`.
        key: for the rehearsed shift. A batch of keys goes with `params` that have a seed axis.

    Returns:
        The params, and a `HardeningReport`; for a batch of keys, a list of them.

    Example:
        >>> hardened, report = jf.harden(model, params, graph, data.labels, data.split)
        >>> report.by_level[1.0].after >= report.by_level[1.0].before
        True
    """
    check_not_traced("harden", "`model.apply` with its result", params, graph, labels, split, key)
    check_positive("max_loss_points", max_loss_points, or_zero=True)
    if labels is not None and split is None:
        raise InputError("With labels, pass a split too, to say which nodes validate.")
    if labels is None and metric is not None:
        raise InputError("A metric needs labels. Without them, agreement is scored.")
    shifts = checked_shifts(expect)
    tried = _methods_to_try(methods, shifts, labels is not None, buffer_options)
    if has_stored_outputs(params):
        tried, max_loss_points = _for_table(tried, is_asked_for=methods is not None), np.inf
    (model, graph), keys = on_its_devices(in_logits(model), graph), keys_or_default(key)
    params = before_fit(params, *(str(method.kind) for method in tried))
    params = pin_mean_degree(params, graph)  # of a FILLER correction that stays

    def run(
        job: Job, reference: Reference, rng: np.random.Generator
    ) -> tuple[Params, HardeningReport]:
        check_enough(reference.rows, "labelled")
        rehearsal = Rehearsal(job, reference, tried, shifts, rng)
        params, report = _hardened(rehearsal, Contest(rehearsal, max_loss_points), keys.ndim > 0)
        params = with_profile(params, graph)
        if not is_recommender(job):
            return params, report

        def repaired(graph: Graph) -> Params:
            return _fitted_again(report, job._replace(graph=graph), tried)

        placing = choose_length(job, repaired, _half_degree(report), rng)
        params = with_length(job, params, placing.multiple, _half_degree(report))
        return params, dataclasses.replace(report, placing=placing, reliability_by_shift={})

    fit_for = _shift_of_fits(shifts)
    return for_each_trial(run, model, params, graph, labels, split, keys, fit_for, task, metric)


def checked_shifts(expect: str | Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(expect, Iterable) and not isinstance(expect, str)
    shifts: Any = tuple(expect) if is_list else (expect,)
    for shift in shifts or [expect]:
        check_choice("expectation", shift, SHIFTS)
    return tuple(dict.fromkeys(shifts))


def repeat(report: HardeningReport, job: Job) -> Params:
    """Fits what `harden` chose, with its calibration, for a model that was trained again.

    It chooses nothing, so the `job` needs labels only for a method that trains.
    """
    shifts = tuple(report.by_shift)
    methods = _methods_to_try(tuple(report.chosen), shifts, job.labels is not None, None)
    params = before_fit(with_task(job.params, report.task), *(str(m.kind) for m in methods))
    job = job._replace(params=params, task=report.task, expect=_shift_of_fits(shifts))
    params = with_profile(_fitted_again(report, job, methods), job.graph)
    if report.placing is not None:
        return with_length(job, params, report.placing.multiple, _half_degree(report))
    if report.calibration is None:
        return params
    bias = np.asarray(report.calibration["bias"])
    new_classes = output_width(job.model, params, job.graph) - bias.shape[1]
    padded: Any = np.pad(bias, [(0, 0), (0, new_classes)])
    return _with_calibration(params, {**report.calibration, "bias": padded})


def _fitted_again(report: HardeningReport, job: Job, methods: Sequence[Method]) -> Params:
    params = job.params
    for method in (method for method in methods if method.name in report.chosen):
        fitted = method.fit(job, **report.options[method.name])
        params = with_share_of(params, fitted.params, str(method.kind), report.chosen[method.name])
    return params


def _half_degree(report: HardeningReport) -> float:
    return report.chosen.get(Backfill.name, 1.0)


def _for_table(methods: Sequence[Method], is_asked_for: bool) -> list[Method]:
    """It has no layer to correct."""
    return [
        dataclasses.replace(m, strengths=_STRENGTHS_FOR_TABLES) if m.kind == Backfill.name else m
        for m in methods
        if is_asked_for or KINDS[str(m.kind)].place in (GRAPH, OUTPUT)
    ]


def _hardened(
    rehearsal: Rehearsal, contest: Contest, is_stacked: bool
) -> tuple[Params, HardeningReport]:
    job, reference, winner = rehearsal.job, rehearsal.reference, contest.winner
    chosen, calibration = dict(winner.candidate), winner.calibration
    fits, unused = rehearsal.final_fits(tuple(chosen)), {}
    # Seeds are stacked, so each needs every correction, if only one that changes nothing.
    if is_stacked:
        unused = dict.fromkeys((name for name in rehearsal.methods if name not in chosen), 0.0)
        if calibration is None and reference.has_labels and has_probabilities(reference.head):
            width = output_width(job.model, job.params, job.graph)
            calibration = no_calibration(reference.head, width)
    params = rehearsal.combined(job.params, fits, (*unused.items(), *chosen.items()))
    by_shift, by_degree = contest.estimates()
    return _with_calibration(params, calibration), HardeningReport(
        chosen=chosen,
        expect=rehearsal.expect if rehearsal.expect[1:] else job.expect,
        task=job.task,
        metric=reference.scorer.metric,
        used_labels=reference.has_labels,
        by_shift=by_shift,
        by_degree=by_degree,
        candidates={describe(dict(tried)): row for tried, row in contest.scores.items()},
        notes=(*rehearsal.notes, *beside_table(job, reference, by_shift)),
        reliability_by_shift=contest.reliability(),
        ruled_out={describe(dict(tried)): why for tried, why in contest.objections.items()},
        options={name: dict(fits[name].choices) for name in chosen},
        calibration=winner.calibration,
    )


def _with_calibration(params: Params, arrays: Arrays | None) -> Params:
    if arrays is None:
        return params
    return with_correction(params, Calibration.name, {OUTPUT: jax.device_put(arrays)})


def _shift_of_fits(shifts: Sequence[str]) -> str:
    return "new-nodes" if "new-nodes" in shifts else shifts[0]


def _methods_to_try(
    names: Sequence[str] | None,
    shifts: Sequence[str],
    has_labels: bool,
    buffer_options: Mapping[str, object] | None,
) -> list[Method]:
    known = repairs()
    if isinstance(names, str):
        raise InputError(f"methods must list some of {', '.join(known)}, but is {names!r}.")
    if names is None:
        names = [n for n in default_repairs(shifts) if has_labels or not known[n].trains]
    for name in names:
        check_choice("method", name, known)
        if known[name].trains and not has_labels:
            raise InputError(f"The method {name!r} needs labels, to know when to stop.")
    # The screen gets its backfill by being combined with that method.
    given = {"buffer": buffer_options or {}, "screen": {"backfill": 0}}
    return [_kept_local(known[name], given.get(name, {})) for name in names]


def _kept_local(method: Method, options: Mapping[str, object]) -> Method:
    """With these options, and so that its correction reads no mean over the whole graph."""

    def fit(job: Job, **settled: Any) -> Fitted:
        fitted = method.fit(job, **options, **settled)
        return fitted._replace(params=pin_mean_degree(fitted.params, job.graph))

    return dataclasses.replace(method, fit=fit)
