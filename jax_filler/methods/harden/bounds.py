"""Checks that a repair keeps what the bare model, the one without any repair, does well.

Each bound is a multiple of `max_loss_points`. At its default of 0.5, the metric may lose 0.5 points
at any level. On the intact graph the log loss may rise by 2%, and a class's recall may fall by 5
points.
"""

from typing import NamedTuple

import numpy as np

from jax_filler.heads import Multilabel
from jax_filler.heads.probabilities import Answers, answers
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Entries
from jax_filler.methods.harden.scores import scores_by_level

_LOG_LOSS_PERCENT, _RECALL_POINTS, _OUT_OF_RANGE_PERCENT = 4, 10, 10
# Below this log loss a model is all but certain, and a share of it would allow no change at all.
_SMALLEST_LOSS = 0.05
# How often chance alone may make some class's recall seem to fall.
_FALSE_ALARMS = 0.1


class Breach(NamedTuple):
    """A bound that some outputs break, in words, with the class or label if it is a recall."""

    bound: str
    label: int | None = None


class Bounds:
    """Compares picked outputs with those of the bare model, which are `base`."""

    def __init__(
        self, reference: Reference, entries: Entries, base: np.ndarray, max_loss_points: float
    ) -> None:
        self._reference, self._entries, self._points = reference, entries, max_loss_points
        self._is_intact, self._is_far = entries.levels == 0, entries.levels == OUT_OF_RANGE
        self._targets = reference.targets[entries.rows[self._is_intact]]
        self._base, self._base_answers = base, self._answers(base)
        self._base_scores = scores_by_level(reference, entries, base)

    def gains(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the points gained at each level or, for a score with a unit, the percent."""
        scores = scores_by_level(self._reference, self._entries, outputs)
        return -self._reference.scorer.metric.points_lost(self._base_scores, scores)

    def breach(self, outputs: np.ndarray) -> Breach | None:
        """Returns the first bound that these outputs do not keep, if there is one."""
        if self._points == np.inf:
            return None
        if self._is_far.any() and self._strays(outputs):
            return Breach("the values for features outside the training range")
        before, after = self._base_answers, self._answers(outputs)
        if before is not None and after is not None:
            if self._reference.has_labels and self._raises_log_loss(before, after):
                return Breach("the log loss")
            if (label := self._lower_recall(before, after)) is not None:
                is_label = isinstance(self._reference.head, Multilabel)
                return Breach(f"the recall of {'label' if is_label else 'class'} {label}", label)
        return Breach("the score") if (self.gains(outputs) < -self._points - 1e-7).any() else None

    def class_with_lower_recall(self, outputs: np.ndarray) -> int | None:
        """Returns the class that most surely loses more recall than is allowed, if one does."""
        before, after = self._base_answers, self._answers(outputs)
        return None if before is None or after is None else self._lower_recall(before, after)

    def _answers(self, outputs: np.ndarray) -> Answers | None:
        head = self._reference.head
        if not (head.is_by_node or self._reference.has_labels) or self._reference.only_ranks:
            return None  # embeddings without pairs, or whose products are no logits
        return answers(head, outputs[self._is_intact], self._targets)

    def _raises_log_loss(self, before: Answers, after: Answers) -> bool:
        """Returns whether the log loss rises too much.

        A standard error is added to the rise, so that the bound holds on other nodes too.
        """
        base, rise = (
            np.where(before.truth >= 0, loss, 0).mean(axis=1)
            for loss in (before.loss, after.loss - before.loss)
        )
        rise = np.sort(rise)[:-1]  # among a few hundred nodes, one alone could hold a repair back
        bound = _LOG_LOSS_PERCENT * self._points / 100 * max(base.mean(), _SMALLEST_LOSS)
        return not rise.mean() + rise.std() / len(rise) ** 0.5 <= bound + 1e-7

    def _lower_recall(self, before: Answers, after: Answers) -> int | None:
        """Returns a class that loses more than the bound, and more than a sign test excuses."""
        from scipy.special import bdtr

        known, questions = before.truth >= 0, before.truth.shape[1]
        classes = (before.truth.astype(int) * questions + np.arange(questions))[known]
        change = np.int8(after.decided == after.truth) - (before.decided == before.truth)
        sizes = np.bincount(classes)
        lost, gained = (np.bincount(classes, change[known] == sign) for sign in (-1, 1))
        is_large = 100 * (lost - gained) > _RECALL_POINTS * self._points * sizes
        chance = np.where(is_large, bdtr(gained, (lost + gained).astype(int), 0.5), 1)
        worst = int(chance.argmin())
        if chance[worst] >= _FALSE_ALARMS / np.count_nonzero(sizes):
            return None
        if isinstance(self._reference.head, Multilabel):
            return worst % questions
        return worst // questions

    def _strays(self, outputs: np.ndarray) -> bool:
        """Returns whether the repair changes values too much for features far out of range.

        No label tells what is right out there, so the repair must follow the bare model.
        """
        intact, far = self._base[self._is_intact], self._base[self._is_far]

        def size(difference: np.ndarray) -> np.ndarray:
            return np.linalg.norm(np.float64(difference), axis=0)

        allowed = _OUT_OF_RANGE_PERCENT * self._points / 100 * size(far - intact)
        usual = size(outputs[self._is_intact] - intact)
        return bool((size(outputs[self._is_far] - far) > allowed + usual).any())
