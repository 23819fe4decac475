"""`harden` itself, which takes the four steps and then fits their result on the whole graph."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler import core
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.contract import OUTPUT
from jax_filler.core.kinds.blend import TAUGHT, Blend, idle_blend
from jax_filler.core.kinds.fold_in import FoldIn
from jax_filler.errors import check_not_traced
from jax_filler.graph import (
    Graph,
    GraphLike,
    Split,
    StreamLike,
    samples_streams,
    sees_only_the_past,
)
from jax_filler.heads import head_named, with_task
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.methods.backfill import Backfill
from jax_filler.methods.fold_in import fit_fold_in, repeat_fold_in
from jax_filler.methods.harden.fit import fit_blend
from jax_filler.methods.harden.problem import (
    Plan,
    Problem,
    class_shares,
    for_each_problem,
    training_labels,
)
from jax_filler.methods.harden.reference import check_enough
from jax_filler.methods.harden.rehearsal import (
    Rehearsal,
    final_fits,
    regression_of,
    rehearse,
    students_for,
    with_repairs,
    with_share_of,
)
from jax_filler.methods.harden.report import HardeningReport, blank_report, report_of
from jax_filler.methods.method import Fitted, Job
from jax_filler.methods.profile import with_profile
from jax_filler.models.stored import prepared_for
from jax_filler.params import schema_of, with_schema
from jax_filler.training.seeds import keys_or_default


@samples_streams
@sees_only_the_past
def harden(
    model: Model,
    params: Params,
    graph: GraphLike | StreamLike,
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
    """Makes a trained model robust to the expected shift, from nothing but its outputs.

    It fits two regressions on the features, the students: one to the training labels and one to the
    model's predictions. It then rehearses the shift on validation nodes, and there fits how to
    blend the model, the students and their means over the neighbours, by a node's degree. With
    labels, that also calibrates the probabilities. The blend reads nodes up to two hops away, and
    a screen also reads the graph's share of wrong edges.

    A table of embeddings gets a *fold-in* in place of the blend. For each kind of node, that is a
    fitted map from a new node's neighbours and features to its embedding. The edges' weights count
    as ratings, and the validation pairs or else the latest edges choose among the maps. In any
    other recommender, a fold-in follows the blend, and serves the nodes without edges.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, beside the corrections and a profile
            of the graph for `drift`. An earlier blend and earlier corrections of these methods are
            replaced, and the report compares the result with them.
        graph: the training graph. If it has times and the validation nodes are its latest, they
            are rehearsed as they arrived. It may be a stream of graphs, or of
            `(graph, labels, split)`. A bounded random sample of its batches is then used.
        labels: as for `train`. The students learn those of training nodes, and the blend's weights
            those of validation nodes. Without labels, the blend imitates the model's own
            predictions on the intact graph.
        split: as for `train`, with 30 validation nodes or more. It is needed with `labels`.
        expect: `"new-nodes"`, which keeps validation nodes out of the trial fits; `"removal"`;
            `"noise"`, for wrong edges; or a list of them, for one repair that serves them all.
        max_loss_points: how many percentage points the intact graph, or any other level, may lose;
            for a score with a unit, how many percent. On the intact graph the log loss may rise
            by 4 times as many percent, and a class's recall may fall by 10 times as many points.
            A table's new nodes have nothing to lose, so it bounds neither them nor a fold-in.
        methods: the sources of the blend, beside the model: by default `"backfill"`, which stands
            for the students, `"screen"` for wrong edges, and any that you have registered. Add
            `"filler-local"`, or `"buffer"`, which trains. With none, it only calibrates.
        task: see `TaskOptions`. Without labels it must be given, unless the params know it.
        metric: see `TaskOptions`.
        buffer_options: passed to `fit_buffer`.
        key: for the rehearsed shift. A batch of keys goes with `params` that have a seed axis.

    Returns:
        The params, and a `HardeningReport`; for a batch of keys, a list of them.

    Example:
        >>> hardened, report = jf.harden(model, params, graph, data.labels, data.split)
        >>> report.by_level[1.0].after > report.by_level[1.0].before
        True
    """
    check_not_traced("harden", "`model.apply` with its result", params, graph, labels, split, key)
    core.check_node_outputs(model, "harden")
    plan = Plan.of(params, labels is not None, expect, methods, max_loss_points, buffer_options)
    model, graph, keys = (
        core.in_logits(model),
        prepared_for(model, cast(GraphLike, graph)),
        keys_or_default(key),
    )
    params = with_schema(params, schema_of(params) or graph.schema)
    given = model, params, graph, labels, split, keys, task, metric
    return for_each_problem(_harden_seed, plan, *given)


def _harden_seed(problem: Problem) -> tuple[Params, HardeningReport]:
    """Hardens one seed's model."""
    job, plan = problem.job, problem.plan
    params, report = _blended(problem) if plan.has_blend else (job.params, blank_report(problem))

    def repaired(graph: Graph) -> Params:
        return _fitted_again(report, plan, job._replace(graph=graph))

    if plan.has_fold_in:
        params, fold_in = fit_fold_in(job._replace(params=params), repaired, problem.rng)
        chosen = report.chosen | {FoldIn.name: 1.0}
        report = dataclasses.replace(
            report, chosen=chosen, fold_in=fold_in, reliability_by_shift={}
        )
    return with_profile(params, job.graph), report


def _blended(problem: Problem) -> tuple[Params, HardeningReport]:
    """Rehearses the shifts, fits the blend to them, and returns the params that have it."""
    check_enough(problem.reference.rows, "labelled")
    rehearsal = rehearse(problem)
    fit = fit_blend(rehearsal)
    applied = [*fit.blend.strengths, *[Backfill.name] * fit.blend.has_students]
    fits = final_fits(rehearsal, applied)
    report = report_of(rehearsal, fit, fits)
    return _hardened(rehearsal, report, fits), report


def repeat(report: HardeningReport, job: Job) -> Params:
    """Fits the students and repairs of a report for a model that was trained again on more labels.

    It keeps the report's weights and strengths, so the `job` needs no validation nodes.
    """
    methods = [name for name in report.chosen if name != FoldIn.name]
    plan = Plan.of(job.params, job.labels is not None, report.expect, methods)
    params = plan.bare(with_task(job.params, report.task), job.graph)
    job = job._replace(params=params, task=report.task, expect=plan.shift_of_fits)
    params = _fitted_again(report, plan, job)
    if report.fold_in is not None:
        params = repeat_fold_in(report.fold_in, job._replace(params=params))
    return with_profile(params, job.graph)


def _hardened(rehearsal: Rehearsal, report: HardeningReport, fits: Mapping[str, Fitted]) -> Params:
    """Returns the bare params with the report's repairs and blend."""
    problem, blend = rehearsal.problem, report.blend
    strengths = report.repairs
    students = fits[Backfill.name].params if Backfill.name in report.chosen else {}
    # Seeds are stacked, so each needs every correction, if only one that changes nothing.
    if problem.is_stacked:
        unused = {name: 0.0 for name in fits if name not in (*strengths, Backfill.name)}
        strengths, head = unused | strengths, head_named(problem.job.task)
        students = fits[Backfill.name].params if Backfill.name in fits else {}
        if students or (report.used_labels and has_probabilities(head)):
            idle = idle_blend(head, _width(problem.job), students, problem.hops)
            blend = idle if blend is None else _padded_like(idle, blend)
    return _with_blend(with_repairs(problem, fits, strengths), students, blend)


def _fitted_again(report: HardeningReport, plan: Plan, job: Job) -> Params:
    """Returns the job's params with the report's repairs and students, fitted anew.

    The blend's weights and the repairs' strengths stay those of the report.
    """
    params, head, students = job.params, head_named(job.task), {}
    for method in (method for method in plan.repairs if method.name in report.chosen):
        fitted = method.fit(job, **report.options[method.name])
        params = with_share_of(
            params, fitted.params, method.correction.name, report.chosen[method.name]
        )
    if report.blend is None:
        return params
    if Backfill.name in report.chosen:
        labels = training_labels(job, head) if TAUGHT in report.sources else None
        if labels is None and TAUGHT in report.sources:  # it then learns the spread predictions
            labels = np.full(job.graph.num_nodes, -1, np.int32)
        ridge = report.options[Backfill.name]["ridge"]
        students = dict(students_for(job, regression_of(job), labels, ridge=ridge).params)
    hops = sum(name.startswith("neighbours") for name in report.sources)
    blend = _padded_like(idle_blend(head, _width(job), students, hops), report.blend)
    bias = _remaining_bias(
        np.asarray(blend["class_bias"]), report.class_shares, class_shares(job, head)
    )
    return _with_blend(params, students, {**blend, "class_bias": jax.device_put(bias)})


def _remaining_bias(
    bias: np.ndarray, then: np.ndarray | None, now: np.ndarray | None
) -> np.ndarray:
    """Returns the class bias, less the part that a model has learnt by itself from more labels.

    The bias makes up for classes that are more common among the validation nodes than among the
    training nodes. Once those train too, the model's logits have moved by the log of the ratio of
    the class shares, and the same bias on top would overshoot.
    """
    if then is None or now is None:
        return bias
    learnt = np.pad(np.log(now[: len(then)] / then), (0, len(now) - len(then)))
    return (bias - np.clip(learnt, np.minimum(bias, 0), np.maximum(bias, 0))).astype(np.float32)


def _padded_like(larger: Arrays, blend: Arrays) -> Arrays:
    """Pads the blend with zeros for the sources or classes that only the `larger` one has."""

    def padded(name: str) -> jax.Array:
        missing = np.subtract(np.shape(larger[name]), np.shape(blend[name]))
        return np.pad(blend[name], [(0, n) for n in missing]) if missing.any() else blend[name]  # type: ignore[return-value]

    return {name: padded(name) for name in blend}


def _with_blend(params: Params, students: Arrays, blend: Arrays | None) -> Params:
    if blend is None:
        return params
    return core.with_correction(params, Blend.name, {OUTPUT: {**students, **jax.device_put(blend)}})


def _width(job: Job) -> int:
    return core.output_width(job.model, job.params, job.graph)
