"""What a repair must keep on the intact graph, beside the metric.

Each bound is a multiple of `max_loss_points`. At its default of 0.5, the log loss may rise by 2%,
and a class's recall may fall by 5 points.
"""

import numpy as np

from jax_filler.heads.probabilities import Answers, answers
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Rehearsal

_LOG_LOSS_PERCENT, _RECALL_POINTS, _OUT_OF_RANGE_PERCENT = 4, 10, 10
# Below this log loss a model is all but certain, and a share of it would allow no change at all.
_SMALLEST_LOSS = 0.05
# How often chance alone may make some class's recall seem to fall.
_FALSE_ALARMS = 0.1


class Guards:
    """Compares a candidate's picked outputs with the `base` model's."""

    def __init__(self, rehearsal: Rehearsal, base: np.ndarray, max_loss_points: float) -> None:
        self._reference, self._points = rehearsal.reference, max_loss_points
        self._is_intact, self._is_far = rehearsal.levels == 0, rehearsal.levels == OUT_OF_RANGE
        self._targets = self._reference.targets[rehearsal.rows[self._is_intact]]
        self._base_answers = self._answers(base)
        self._base_values = (
            [base[self._is_intact], base[self._is_far]] if self._is_far.any() else []
        )

    def objection(self, outputs: np.ndarray) -> str | None:
        """What the candidate does not keep, if anything."""
        if self._points == np.inf:
            return None
        if self._base_values and self._strays(outputs):
            return "the values for features outside the training range"
        if self._base_answers is None or (found := self._answers(outputs)) is None:
            return None
        if self._reference.has_labels and self._raises_log_loss(self._base_answers, found):
            return "the log loss"
        return "a class's recall" if self._lowers_recall(self._base_answers, found) else None

    def _answers(self, outputs: np.ndarray) -> Answers | None:
        head = self._reference.head
        if not (head.is_by_node or self._reference.has_labels) or self._reference.only_ranks:
            return None  # embeddings without pairs, or whose products are no logits
        return answers(head, outputs[self._is_intact], self._targets)

    def _raises_log_loss(self, before: Answers, after: Answers) -> bool:
        """With a standard error to spare, so that the bound holds on other nodes too."""
        base, rise = (
            np.where(before.truth >= 0, loss, 0).mean(axis=1)
            for loss in (before.loss, after.loss - before.loss)
        )
        rise = np.sort(rise)[:-1]  # among a few hundred nodes, one alone could rule a repair out
        bound = _LOG_LOSS_PERCENT * self._points / 100 * max(base.mean(), _SMALLEST_LOSS)
        return not rise.mean() + rise.std() / len(rise) ** 0.5 <= bound + 1e-7

    def _lowers_recall(self, before: Answers, after: Answers) -> bool:
        """By more than the bound, and by more than chance explains in a sign test."""
        from scipy.special import bdtr

        known, questions = before.truth >= 0, before.truth.shape[1]
        classes = (before.truth.astype(int) * questions + np.arange(questions))[known]
        change = np.int8(after.decided == after.truth) - (before.decided == before.truth)
        sizes = np.bincount(classes)
        lost, gained = (np.bincount(classes, change[known] == sign) for sign in (-1, 1))
        is_large = 100 * (lost - gained) > _RECALL_POINTS * self._points * sizes
        chance = bdtr(gained, (lost + gained).astype(int), 0.5)
        return bool((is_large & (chance < _FALSE_ALARMS / np.count_nonzero(sizes))).any())

    def _strays(self, outputs: np.ndarray) -> bool:
        """No label tells what is right out there, so the repair must follow the base model."""
        intact, far = self._base_values

        def size(difference: np.ndarray) -> np.ndarray:
            return np.linalg.norm(np.float64(difference), axis=0)

        allowed = _OUT_OF_RANGE_PERCENT * self._points / 100 * size(far - intact)
        usual = size(outputs[self._is_intact] - intact)
        return bool((size(outputs[self._is_far] - far) > allowed + usual).any())
