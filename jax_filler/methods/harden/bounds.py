"""Checks that a repair keeps what the bare model, the one without any repair, does well.

Each bound is a multiple of `max_loss_points`. At its default of 0.5, the metric may lose 0.5 points
at any level. On the intact graph the log loss may rise by 2%, and a class's recall may fall by 5
points.
"""

from typing import NamedTuple

import jax
import numpy as np

from jax_filler.heads import Head, Multilabel
from jax_filler.heads.probabilities import Answers, answers, has_answers
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Entries
from jax_filler.methods.harden.scores import scores_by_level
from jax_filler.ops.host import Array, array_module, beside, numpy_or_jit, tally

_LOG_LOSS_PERCENT, _RECALL_POINTS, _OUT_OF_RANGE_PERCENT = 4, 10, 10
# Below this log loss a model is all but certain, and a share of it would allow no change at all.
_SMALLEST_LOSS = 0.05
# How often chance alone may make some class's recall seem to fall.
_FALSE_ALARMS = 0.1


class Breach(NamedTuple):
    """A bound that some outputs break, in words, with the class or label if it is a recall."""

    bound: str
    label: int | None = None


class _Changes(NamedTuple):
    """How the answers on the intact graph differ from the bare model's.

    Attributes:
        base_loss: the bare model's log loss.
        rise: how far the log loss rises, plus a standard error so that it holds on other nodes too.
        answers: `[3, classes * questions]`: how many true answers each class has, how many of them
            are no longer given, and how many are given now.
    """

    base_loss: Array
    rise: Array
    answers: Array


class Bounds:
    """Compares picked outputs with those of the bare model, which are `base`."""

    def __init__(
        self, reference: Reference, entries: Entries, base: Array, max_loss_points: float
    ) -> None:
        self._reference, self._entries, self._points = reference, entries, max_loss_points
        self._is_intact, self._is_far = entries.levels == 0, entries.levels == OUT_OF_RANGE
        self._base, self._base_scores = base, scores_by_level(reference, entries, base)
        places, head = np.flatnonzero(self._is_intact), reference.head
        self._intact, self._base_answers = (places, reference.targets[entries.rows[places]]), None
        # Embeddings give no answers without pairs, or if their products are no logits.
        gives_logits = (head.is_by_node or reference.has_labels) and not reference.only_ranks
        if gives_logits and has_answers(head):
            self._intact = beside(base, self._intact)
            self._base_answers = _answers_at(head, base, *self._intact)

    def gains(self, outputs: Array) -> np.ndarray:
        """Returns the points gained at each level or, for a score with a unit, the percent."""
        scores = scores_by_level(self._reference, self._entries, outputs)
        return -self._reference.scorer.metric.points_lost(self._base_scores, scores)

    def breach(self, outputs: Array) -> Breach | None:
        """Returns the first bound that these outputs do not keep, if there is one."""
        if self._points == np.inf:
            return None
        if self._is_far.any() and self._strays(np.asarray(outputs)):
            return Breach("the values for features outside the training range")
        if changes := self._changes(outputs):
            most = _LOG_LOSS_PERCENT * self._points / 100 * max(changes.base_loss, _SMALLEST_LOSS)
            if self._reference.has_labels and not changes.rise <= most + 1e-7:
                return Breach("the log loss")
            if (label := self._lower_recall(changes)) is not None:
                is_label = isinstance(self._reference.head, Multilabel)
                return Breach(f"the recall of {'label' if is_label else 'class'} {label}", label)
        return Breach("the score") if (self.gains(outputs) < -self._points - 1e-5).any() else None

    def class_with_lower_recall(self, outputs: Array) -> int | None:
        """Returns the class that most surely loses more recall than is allowed, if one does."""
        changes = self._changes(outputs)
        return None if changes is None else self._lower_recall(changes)

    def _changes(self, outputs: Array) -> _Changes | None:
        if self._base_answers is None:
            return None
        after = _answers_at(self._reference.head, outputs, *self._intact)
        classes = max(outputs.shape[1], 2) if after.truth.shape[1] == 1 else 2
        return jax.device_get(_compared(classes, self._base_answers, after))

    def _lower_recall(self, changes: _Changes) -> int | None:
        """Returns a class that loses more than the bound, and more than a sign test excuses."""
        from scipy.special import bdtr

        assert self._base_answers is not None
        (sizes, lost, gained), questions = changes.answers, self._base_answers.truth.shape[1]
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
        intact, far = (np.asarray(self._base)[at] for at in (self._is_intact, self._is_far))

        def size(difference: np.ndarray) -> np.ndarray:
            return np.linalg.norm(np.float64(difference), axis=0)

        allowed = _OUT_OF_RANGE_PERCENT * self._points / 100 * size(far - intact)
        usual = size(outputs[self._is_intact] - intact)
        return bool((size(outputs[self._is_far] - far) > allowed + usual).any())


@numpy_or_jit(0)
def _answers_at(head: Head, outputs: Array, places: Array, targets: Array) -> Answers:
    return answers(head, outputs[places], targets)


@numpy_or_jit(0)
def _compared(classes: int, before: Answers, after: Answers) -> _Changes:
    xp, known, questions = array_module(after.loss), before.truth >= 0, before.truth.shape[1]
    base, rise = (
        xp.where(known, loss, 0).mean(axis=1) for loss in (before.loss, after.loss - before.loss)
    )
    rise = xp.sort(rise)[:-1]  # among a few hundred nodes, one alone could hold a repair back
    was_right, is_right = before.decided == before.truth, after.decided == after.truth
    ids = (known * before.truth).astype(np.int32) * questions + np.arange(questions)
    groups = known, was_right & ~is_right, is_right & ~was_right
    counts = xp.stack([tally(ids, group, classes * questions) for group in groups])
    return _Changes(base.mean(), rise.mean() + rise.std() / len(rise) ** 0.5, counts)
