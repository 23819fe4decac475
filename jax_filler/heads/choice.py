"""Chooses the `Head` for a call, from its options, the task recorded in the params and the labels.

`HEADS` lists the tasks by name. Where labels fit more than one, the caller is asked to name it.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.graph import Split
from jax_filler.heads import metrics
from jax_filler.heads.classes import Binary, Multiclass
from jax_filler.heads.head import ClassWeights, Head
from jax_filler.heads.links import Link
from jax_filler.heads.metrics import Metric, UsersScore
from jax_filler.heads.multilabel import Multilabel
from jax_filler.heads.regression import Regression
from jax_filler.params import Params, recorded_task
from jax_filler.params.layout import TASK

HEADS: dict[str, type[Head]] = {
    head.name: head for head in (Multiclass, Binary, Multilabel, Regression, Link)
}
DEFAULT_HEAD = Multiclass(metrics.METRICS["accuracy"])
_FEW_CLASSES, _SMALLEST_CLASS = 20, 5
MetricOption = str | Callable[[np.ndarray, np.ndarray], float] | None


class TaskOptions(TypedDict, total=False):
    """The keywords that say what is to be predicted, and how it is scored.

    docs/reference/tasks.md describes the tasks.

    Attributes:
        task: `"multiclass"`, `"binary"`, `"multilabel"`, `"regression"` or `"link"`. By default it
            is the one recorded in the params, or is inferred from labels that leave no doubt.
        metric: a name, or a function `(labels, predictions) -> float` on NumPy arrays, which is
            tried on perfect and poor predictions to learn whether higher is better. The metric
            decides when training stops. By default it is the task's own, or ROC-AUC where one class
            has 70% of the nodes or more.
        class_weights: `"balanced"`, or a weight for each class in the loss. For `"multilabel"`, it
            lists the weight of each label's 1s.
    """

    task: str | None
    metric: MetricOption
    class_weights: str | Sequence[float] | None


def infer_task(labels: ArrayLike, width: int | None = None) -> str:
    """Returns the name of the task that the labels imply, and raises if several would fit.

    `width` is the number of the model's outputs, if it is known.
    """
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2):
        return Multiclass.name  # its check of the labels will name the fault
    values = labels[labels == labels]
    if labels.dtype.kind == "f" and (values != np.rint(values)).any():
        if width is None and labels.ndim == 1 and _may_be_classes(values):
            raise InputError(
                "Labels that take a few values again and again, some with a fraction, fit more "
                "than one task. Pass task= (or --task) as 'regression' or 'multiclass'."
            )
        return Regression.name
    is_flags = np.isin(values, (-1, 0, 1)).all()
    if labels.ndim == 2 and labels.shape[1] > 1:
        if is_flags and ((labels == 1).sum(axis=1) > 1).any():
            return Multilabel.name
        doubt = (
            "'multilabel', or give one class for each node"
            if is_flags
            else "'regression' or 'link'"
        )
    elif labels.dtype.kind == "f" and not (is_flags and width == 1):
        doubt = "'regression' or 'multiclass'"
    elif values.max(initial=0) <= 1 and width in (None, 1, 2):
        return Binary.name
    elif width is None and _may_be_values(values):
        doubt = "'regression' or 'multiclass'"
    elif width == 1:
        doubt = "'regression', or give the model an output for each class"
    else:
        return Multiclass.name
    raise InputError(
        f"Labels that are {labels.dtype} of shape {labels.shape}, all whole numbers, fit more than "
        f"one task. Pass task= (or --task) as {doubt}."
    )


def _may_be_classes(numbers: np.ndarray) -> bool:
    """Returns whether a few values recur often, as half-step ratings or section numbers do."""
    sizes = np.unique_counts(numbers).counts
    return bool(len(sizes) <= _FEW_CLASSES and np.median(sizes) >= _SMALLEST_CLASS)


def _may_be_values(numbers: np.ndarray) -> bool:
    """Returns whether whole numbers look like quantities: many distinct, and rare or negative."""
    distinct, sizes = np.unique_counts(numbers)
    if len(distinct) <= _FEW_CLASSES:
        return False
    return bool(np.median(sizes) < _SMALLEST_CLASS or np.count_nonzero(distinct < 0) > 1)


def head_named(
    task: str, metric: str | None = None, class_weights: str | Sequence[float] | None = None
) -> Head:
    """Returns the head of this task, after checking that the metric and class weights suit it."""
    check_choice("task", task, HEADS)
    kind = HEADS[task]
    name = kind.metrics[0] if metric is None else metric
    if (found := metrics.metric_named(name)) is None:
        if name.startswith("hits@"):
            raise InputError(f"In hits@k, k must be a number from 1 to {metrics.RIVALS}: hits@10.")
        if name.startswith(("recall@", "ndcg@")):
            raise InputError(f"{name} ranks all candidates. Get it from `evaluate_ranking`.")
        check_choice("metric", name, metrics.NAMES)
    if found is None or re.sub(r"@\d+", "@k", name) not in kind.metrics:
        raise InputError(
            f"The metric {name!r} does not fit the task {task!r}. Choose from: "
            f"{', '.join(kind.metrics)}."
        )
    if class_weights is not None and not kind.takes_class_weights:
        raise InputError(f"The task {task!r} has no classes to weight.")
    return kind(found, _checked_weights(class_weights))


def with_task(params: Params, task: str) -> Params:
    """Returns `params` with `task` recorded. An existing record is kept, and must agree with it."""
    task_of(params, task)
    return params if recorded_task(params) else {**params, TASK: {task: {}}}


def task_of(params: object, task: str | None) -> str | None:
    """Returns the caller's `task`, or else the recorded one. It raises if the two conflict."""
    recorded = recorded_task(params)
    if task is not None:
        check_choice("task", task, HEADS)
    # Two classes are also a case of several.
    if task and recorded and task != recorded and {task, recorded} != {"binary", "multiclass"}:
        raise InputError(f"These params were trained for the task {recorded!r}, not {task!r}.")
    return task or recorded


def head_of_model(params: Params, width: int, task: str | Head | None = None) -> Head:
    """Returns the head of a trained model with `width` outputs, when there are no labels."""
    if isinstance(task, Head):
        return task
    if (task := task_of(params, task)) is None:
        fitting = [name for name in HEADS if name != Binary.name or width <= 2]
        raise InputError(
            "Nothing tells what this model's outputs mean: its params have no record of a task, "
            f"and there are no labels. Pass task= as one of: {', '.join(fitting[width == 1 :])}."
        )
    if width == 1 and task == Multiclass.name:
        raise InputError("One output is too few for several classes. Pass task='binary'.")
    head = head_named(task)
    if isinstance(head, Binary):
        head.check_width(np.zeros(1), width)
    return head


def choose_head(
    labels: ArrayLike,
    num_nodes: int,
    width: int | None,
    task: str | Head | None = None,
    metric: MetricOption = None,
    class_weights: str | Sequence[float] | None = None,
    split: Split | None = None,
) -> tuple[Head, np.ndarray]:
    """Returns the head for these options, and the labels checked and converted to its form.

    `width` is the number of the model's outputs, if it is known. The default metric is chosen from
    the labels of the `split`'s training and validation rows, or without a split from all labels.
    """
    if isinstance(task, Head):
        return task, task.checked(labels, num_nodes)
    if not (metric is None or isinstance(metric, str) or callable(metric)):
        raise InputError(f"metric must be a name or a function, but is {metric!r}.")
    task = task or infer_task(labels, width)
    head = head_named(task, None if callable(metric) else metric, class_weights)
    checked = head.checked(labels, num_nodes)
    if callable(metric):
        head = dataclasses.replace(head, metric=_users_metric(metric, head, checked, width or 0))
    elif metric is None:
        head = head_named(task, head.suitable_metric(_seen(checked, split)), class_weights)
    return head, checked


def _seen(labels: np.ndarray, split: Split | None) -> np.ndarray:
    """Returns the labels of the rows that any seed trains or validates on, or all if none does.

    A mask of the wrong shape is passed over here, and refused where it is used.
    """
    seen = np.zeros(len(labels), bool)
    for mask in map(np.atleast_2d, split[:2] if split else ()):
        if mask.dtype == bool and mask.shape[1:] == seen.shape:
            seen |= mask.any(axis=0)
    return labels[seen] if seen.any() else labels


def _checked_weights(weights: Any) -> ClassWeights:
    if isinstance(weights, str):
        check_choice("class_weights", weights, ("balanced",))
    elif weights is not None:
        if np.ndim(weights) != 1 or not np.any(weights):
            raise InputError(
                f"class_weights must list a number for each class, but is {weights!r}."
            )
        weights = tuple(map(float, weights))
        for weight in weights:
            check_positive("A class weight", weight, or_zero=True)
    return weights


def _users_metric(
    function: Callable[[np.ndarray, np.ndarray], float], head: Head, labels: np.ndarray, width: int
) -> Metric:
    """Wraps a user's function `(labels, predictions) -> float` as a `Metric`.

    Whether higher is better is found by scoring perfect predictions and poor ones.
    """
    name = re.sub(r"\W", "", getattr(function, "__name__", "metric"))
    targets = labels[head.known(labels)] if head.is_by_node else np.zeros((2, 3), int)
    perfect, score = head.ideal(targets, width), UsersScore(function)
    try:
        good, poor = (
            float(score(head, outputs, targets, np.ones(len(targets), bool)))
            for outputs in (perfect, 1 - np.roll(perfect, 1, axis=0))
        )
    except Exception as error:  # it is the user's code
        raise InputError(
            f"The metric {name} fails on (labels, predictions) of the task {head.name!r}, where "
            f"predictions are probabilities or values, not classes: {error}"
        ) from error
    if not abs(good - poor) > 0:
        raise InputError(
            f"The metric {name} gives {good:g} for perfect predictions and {poor:g} for poor ones, "
            "so it has no direction."
        )
    # A training history already uses these two names for other values.
    name = f"own_{name}" if name in ("loss", "robustness") else name
    return Metric(name, name, score, higher_is_better=good > poor, is_share=False)
