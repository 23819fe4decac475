"""Measures how far a model's probabilities can be trusted, by log loss and calibration error.

It all runs in the library of the outputs: in NumPy, or compiled on their device.
"""

from typing import NamedTuple

import numpy as np

from jax_filler.heads.classes import Multiclass
from jax_filler.heads.head import Head
from jax_filler.heads.multilabel import Multilabel, sigmoid
from jax_filler.ops.host import Array, array_module, mapped, numpy_or_jit, tally

_BINS = 15


class Reliability(NamedTuple):
    """Two measures of the quality of probabilities. Lower is better in both.

    Attributes:
        log_loss: the mean negative logarithm of the true class's probability.
        calibration_error: the expected calibration error (ECE), which is the mean gap between the
            confidence and the share of right answers, over 15 equally wide bins of confidence.
    """

    log_loss: float
    calibration_error: float


class Answers(NamedTuple):
    """A model's answers to classification questions. Each array is `[rows, questions]`.

    A multiclass task asks one question of each row. A multilabel task asks one for each label, with
    the classes 0 and 1.

    Attributes:
        truth: the true class, or -1 where it is unknown.
        decided: the most probable class.
        confidence: the probability of the decided class.
        loss: the negative logarithm of the true class's probability.
    """

    truth: Array
    decided: Array
    confidence: Array
    loss: Array


def has_probabilities(head: Head) -> bool:
    """Returns whether a node's outputs are logits in this task."""
    return isinstance(head, Multiclass | Multilabel)


def are_probabilities(head: Head, outputs: Array) -> bool:
    """Returns whether outputs that should be logits look like probabilities instead.

    They must lie in [0, 1], up to the rounding of float32. Those of several classes must also sum
    to 1, allowing for rounding to two digits.
    """
    has_one_sum = isinstance(head, Multiclass) and outputs.shape[1] > 1
    return has_probabilities(head) and bool(_are_shares(has_one_sum, outputs))


@numpy_or_jit(0)
def _are_shares(has_one_sum: bool, outputs: Array) -> Array:
    is_inside = (outputs.min() >= -1e-6) & (outputs.max() <= 1 + 1e-6)
    if not has_one_sum:
        return is_inside
    return is_inside & (abs(outputs.sum(axis=1) - 1).max() <= min(0.0051 * outputs.shape[1], 0.25))


def has_answers(head: Head) -> bool:
    """Returns whether what `Head.pick` gives are logits, as for all tasks but regression."""
    return has_probabilities(head.judged_as) or not head.judged_as.is_by_node


def answers(head: Head, outputs: Array, targets: Array) -> Answers:
    """Returns the answers for rows from `Head.pick`, in a task that `has_answers`.

    A row of a link task gives two questions: its true link, and its first sampled non-link.
    """
    xp = array_module(outputs)
    if isinstance(head := head.judged_as, Multiclass):
        logs, truth = head.log_probabilities(outputs), targets[:, None]
        confidence = xp.exp(logs.max(axis=1, keepdims=True))
        loss = -xp.take_along_axis(logs, truth, axis=1)
        return Answers(truth, logs.argmax(axis=1, keepdims=True), confidence, loss)
    if not head.is_by_node:
        outputs, targets = outputs[:, :2], xp.tile(np.array([1, 0]), (len(outputs), 1))
    truth = xp.nan_to_num(targets, nan=-1).astype(np.int8)
    loss = xp.logaddexp(0, xp.where(truth == 1, -outputs, outputs))
    return Answers(truth, (outputs > 0).astype(np.int8), sigmoid(abs(outputs)), loss)


def reliabilities(head: Head, outputs: Array, targets: Array, among: Array) -> list[Reliability]:
    """Measures rows from `Head.pick`, in each of the groups of rows `among [groups, rows]`."""
    losses, errors = np.asarray(_measures(head, outputs, targets, among)).tolist()
    return list(map(Reliability, losses, errors))


@numpy_or_jit(0)
def _measures(head: Head, outputs: Array, targets: Array, among: Array) -> Array:
    xp, found = array_module(outputs), answers(head, outputs, targets)
    bins = xp.minimum(xp.nan_to_num(found.confidence) * _BINS, _BINS - 1).astype(np.int32)
    excess = found.confidence - (found.decided == found.truth)

    def of_group(rows: Array) -> Array:
        known = (found.truth >= 0) & rows[:, None]
        loss, gaps = (tally(bins, xp.where(known, v, 0), _BINS) for v in (found.loss, excess))
        return xp.stack([loss.sum(), abs(gaps).sum()]) / known.sum()

    return mapped(of_group, among).T
