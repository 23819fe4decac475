"""The one call."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, output_width, predict, without_correction
from jax_filler.errors import FitError, InputError, check_choice, check_positive
from jax_filler.evaluation.doubts import uneven_classes
from jax_filler.evaluation.scenarios import MOST_NEW_NODES
from jax_filler.graph import Graph, GraphLike, Split, prepare
from jax_filler.heads import Head, choose_head, head_of_model, task_of
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.masks import check_mask
from jax_filler.methods.filler import pin_mean_degree
from jax_filler.methods.filler.fit import EXPECTATIONS
from jax_filler.methods.harden.choice import choose, estimates
from jax_filler.methods.harden.judge import Judge, by_agreement, by_labels
from jax_filler.methods.harden.rehearsal import Candidate, combined, rehearse
from jax_filler.methods.harden.repairs import REPAIRS, Job
from jax_filler.methods.harden.report import HardeningReport, describe
from jax_filler.ops.bits import as_key
from jax_filler.training.seeds import for_each_seed


def harden(
    model: Model,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike | None = None,
    split: Split | None = None,
    *,
    expect: str = "new-nodes",
    max_loss_points: float = 0.5,
    methods: Sequence[str] = ("filler-local", "backfill"),
    task: str | None = None,
    metric: MetricOption = None,
    buffer_options: Mapping[str, Any] | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, Any]:
    """Picks the repair that serves a trained model best under the expected shift, and fits it.

    The shift is rehearsed on validation nodes. Each method is tried at several strengths, alone and
    combined, and so is no repair. The winner is fitted again on the whole graph. It is local: a
    node's output depends on its own neighbourhood alone.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the corrections beside them.
            Earlier corrections of these methods are replaced.
        graph: the training graph.
        labels: as for `train`. Only those of validation nodes are read. Without labels, the choice
            goes by agreement with the model's own predictions on the intact graph.
        split: as for `train`, with 30 validation nodes or more. It is needed with `labels`.
        expect: `"new-nodes"`, which keeps validation nodes out of the trial fits, or `"removal"`.
        max_loss_points: how many percentage points the intact graph, or any other level, may lose;
            for a score with a unit, how many percent.
        methods: those to try. Add `"buffer"` for the Aggregation Buffer, which trains.
        task: see `TaskOptions`; without labels, as for `fit_backfill`.
        metric: see `TaskOptions`.
        buffer_options: passed to `fit_buffer`.
        key: for the rehearsed shift. A batch of keys goes with `params` that have a seed axis.

    Returns:
        The params, and a `HardeningReport`; for a batch of keys, a list of them.
    """
    check_choice("expectation", expect, EXPECTATIONS)
    check_positive("max_loss_points", max_loss_points, or_zero=True)
    _check_request(methods, labels, split, metric)
    given, keys = prepare(graph), as_key(jax.random.key(0) if key is None else key)
    width = output_width(model, params, given, keys.ndim)
    params = functools.reduce(without_correction, (REPAIRS[name].kind for name in methods), params)
    params = pin_mean_degree(params, given)  # of a FILLER correction that stays
    if labels is None:
        head = head_of_model(params, width, task)
    else:
        head, labels = choose_head(
            labels, given.num_nodes, width, task_of(params, task), metric, split=split
        )
        head_of_model(params, width, head.name)  # raises if they were trained for another

    def for_seed(params: Params, key: jax.Array, seed: int) -> tuple[Params, HardeningReport]:
        own = split and Split(*(mask[seed] if np.ndim(mask) > 1 else mask for mask in split))
        rng, supervision = np.random.default_rng(np.asarray(jax.random.key_data(key))), None
        if labels is None:
            whole, judge = given, _by_agreement(model, params, given, head, own, rng)
        else:
            whole, judge = _by_labels(head, np.asarray(labels), own, given, width, rng)
            supervision = {"labels": labels, "split": own, "task": head.name}
            supervision |= buffer_options or {}
        job = Job(model, params, head.name, expect, key, supervision)
        return _harden(job, whole, judge, methods, max_loss_points, keeps_structure=keys.ndim > 0)

    return for_each_seed(for_seed, params, keys)


def _harden(
    job: Job,
    graph: Graph,
    judge: Judge,
    methods: Sequence[str],
    max_loss_points: float,
    keeps_structure: bool,
) -> tuple[Params, HardeningReport]:
    rehearsal = rehearse(job, graph, judge, methods)
    if not np.isfinite(rehearsal.picked[()][0]).all():
        raise FitError(
            "The model's outputs are not finite under the shift, as for an edgeless node."
        )
    best, table = choose(rehearsal, judge, max_loss_points)
    fitted = {name: params for name, (params, _) in rehearsal.fits.items()}
    for name, _ in best if job.expect == "new-nodes" else ():
        fitted[name], _ = REPAIRS[name].fit(job, graph, **rehearsal.fits[name][1])
    # Seeds are stacked, so each needs every correction, if only at strength 0.
    applied: Candidate = tuple(
        (dict.fromkeys(fitted if keeps_structure else (), 0.0) | dict(best)).items()
    )
    uneven = job.supervision and uneven_classes(judge.head, judge.targets[judge.rows])
    report = HardeningReport(
        dict(best),
        job.expect,
        job.task,
        judge.head.metric,
        job.supervision is not None,
        *estimates(rehearsal, judge, best),
        {describe(dict(candidate)): scores for candidate, scores in table.items()},
        (*rehearsal.notes, *([uneven] if uneven else [])),
    )
    return combined(job.params, fitted, applied), report


def _by_labels(
    head: Head, labels: np.ndarray, split: Any, graph: Graph, width: int, rng: np.random.Generator
) -> tuple[Graph, Judge]:
    mask = check_mask("split.validation", split.validation, head, labels, graph)
    head.check_width(labels[mask], width)
    graph = head.messages(graph, labels, ~np.asarray(split.train))
    return graph, by_labels(head, labels, mask, graph, rng)


def _by_agreement(
    model: Model, params: Params, graph: Graph, head: Head, split: Any, rng: np.random.Generator
) -> Judge:
    mask = np.asarray(graph.node_mask)
    most = int(MOST_NEW_NODES * mask.sum())
    if split is not None:
        chosen = np.asarray(split.validation)
        if chosen.shape != mask.shape or chosen.dtype != bool:
            raise InputError(f"split.validation must be a boolean mask over the {len(mask)} nodes.")
        mask, most = mask & chosen, len(mask)
    # What the model says of a node without edges is no standard to hold a repair to.
    mask = mask & (np.asarray(graph.degree) > 0)
    return by_agreement(head, np.asarray(predict(model, params, graph)), mask, most, rng)


def _check_request(methods: Sequence[str], labels: Any, split: Any, metric: Any) -> None:
    if isinstance(methods, str):
        raise InputError(f"methods must list some of {', '.join(REPAIRS)}, but is {methods!r}.")
    for name in methods:
        check_choice("method", name, REPAIRS)
        if REPAIRS[name].needs_labels and labels is None:
            raise InputError(f"The method {name!r} needs labels, to know when to stop.")
    if labels is not None and split is None:
        raise InputError("With labels, pass a split too, to say which nodes validate.")
    if labels is None and metric is not None:
        raise InputError("A metric needs labels. Without them, agreement is scored.")
