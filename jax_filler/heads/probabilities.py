"""How far a model's probabilities can be trusted. All in NumPy, on the host."""

from typing import NamedTuple

import numpy as np

from jax_filler.heads.classes import Multiclass
from jax_filler.heads.head import Head
from jax_filler.heads.multilabel import Multilabel, sigmoid

_BINS = 15


class Reliability(NamedTuple):
    """Lower is better in both.

    Attributes:
        log_loss: the mean negative logarithm of the true class's probability.
        calibration_error: the expected one (ECE): the mean gap between the confidence and the share
            of right answers, over 15 equally wide bins of confidence.
    """

    log_loss: float
    calibration_error: float


class Answers(NamedTuple):
    """`[rows, questions]` each. A multilabel task asks one for each label, of classes 0 and 1.

    Attributes:
        truth: the true class, or -1 where it is unknown.
        decided: the most probable class.
        confidence: its probability.
        loss: the negative logarithm of the true class's.
    """

    truth: np.ndarray
    decided: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray

    def reliability(self, rows: np.ndarray | bool = True) -> Reliability:
        """Over a mask of the rows."""
        known = (self.truth >= 0) & np.reshape(rows, (-1, 1))
        confidence, is_right = self.confidence[known], (self.decided == self.truth)[known]
        bins = np.minimum(np.nan_to_num(confidence) * _BINS, _BINS - 1).astype(int)
        gaps = np.bincount(bins, confidence - is_right)
        return Reliability(float(self.loss[known].mean()), float(abs(gaps).sum() / known.sum()))


def has_probabilities(head: Head) -> bool:
    """Whether a node's outputs are logits."""
    return isinstance(head, Multiclass | Multilabel)


def are_probabilities(head: Head, outputs: np.ndarray) -> bool:
    """Whether outputs for a task with logits look like their link, perhaps rounded to 2 digits."""
    if not (has_probabilities(head) and outputs.min() >= 0 and outputs.max() <= 1):
        return False
    if isinstance(head, Multilabel) or outputs.shape[1] == 1:
        return True
    return bool(abs(outputs.sum(axis=1) - 1).max() <= min(0.0051 * outputs.shape[1], 0.25))


def answers(head: Head, outputs: np.ndarray, targets: np.ndarray) -> Answers | None:
    """For picked rows; None for values. A link asks about itself, and about one non-link."""
    if isinstance(head := head.judged_as, Multiclass):
        logs, truth = head.log_probabilities(outputs), targets[:, None]
        confidence = np.exp(logs.max(axis=1, keepdims=True))
        loss = -np.take_along_axis(logs, truth, axis=1)
        return Answers(truth, logs.argmax(axis=1, keepdims=True), confidence, loss.astype(float))
    if not head.is_by_node:
        outputs, targets = outputs[:, :2], np.tile([1, 0], (len(outputs), 1))
    elif not has_probabilities(head):
        return None
    truth = np.nan_to_num(targets, nan=-1).astype(np.int8)
    loss = np.logaddexp(0, np.where(truth == 1, -outputs, outputs), dtype=float)
    return Answers(truth, (outputs > 0).astype(np.int8), sigmoid(abs(outputs)), loss)


def reliability(head: Head, outputs: np.ndarray, targets: np.ndarray) -> Reliability | None:
    found = answers(head, outputs, targets)
    return None if found is None else found.reliability()
