"""Measures how far a model's probabilities can be trusted, by log loss and calibration error.

It all runs in NumPy, on the host.
"""

from typing import NamedTuple

import numpy as np

from jax_filler.heads.classes import Multiclass
from jax_filler.heads.head import Head
from jax_filler.heads.multilabel import Multilabel, sigmoid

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

    truth: np.ndarray
    decided: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray

    def reliability(self, rows: np.ndarray | bool = True) -> Reliability:
        """Measures the answers whose truth is known, in the mask `rows` or else in all rows."""
        known = (self.truth >= 0) & np.reshape(rows, (-1, 1))
        confidence, is_right = self.confidence[known], (self.decided == self.truth)[known]
        bins = np.minimum(np.nan_to_num(confidence) * _BINS, _BINS - 1).astype(int)
        gaps = np.bincount(bins, confidence - is_right)
        return Reliability(float(self.loss[known].mean()), float(abs(gaps).sum() / known.sum()))


def has_probabilities(head: Head) -> bool:
    """Returns whether a node's outputs are logits in this task."""
    return isinstance(head, Multiclass | Multilabel)


def are_probabilities(head: Head, outputs: np.ndarray) -> bool:
    """Returns whether outputs that should be logits look like probabilities instead.

    They must lie in [0, 1], up to the rounding of float32. Those of several classes must also sum
    to 1, allowing for rounding to two digits.
    """
    if not (has_probabilities(head) and outputs.min() >= -1e-6 and outputs.max() <= 1 + 1e-6):
        return False
    if isinstance(head, Multilabel) or outputs.shape[1] == 1:
        return True
    return bool(abs(outputs.sum(axis=1) - 1).max() <= min(0.0051 * outputs.shape[1], 0.25))


def answers(head: Head, outputs: np.ndarray, targets: np.ndarray) -> Answers | None:
    """Returns the answers for rows from `Head.pick`, or None for regression.

    A row of a link task gives two questions: its true link, and its first sampled non-link.
    """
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
    """Returns the reliability of rows from `Head.pick`, or None for regression."""
    found = answers(head, outputs, targets)
    return None if found is None else found.reliability()
