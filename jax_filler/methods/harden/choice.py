"""From a rehearsal to the best candidate, and to estimates of what it will do."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jax_filler import progress
from jax_filler.core import Arrays
from jax_filler.errors import FitError
from jax_filler.heads.probabilities import Answers, Reliability, answers, has_probabilities
from jax_filler.methods.backfill import Backfill
from jax_filler.methods.calibration import calibrated, fit_calibration
from jax_filler.methods.harden.guards import Guards
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Candidate, Rehearsal
from jax_filler.methods.harden.report import Estimate

_JACKKNIFE_GROUPS = 20
# Student's t for 95% at 19 degrees of freedom, for the difference of two samples of one size.
_MARGIN = 2.09 * 2**0.5
_DEGREES = {"0": (0, 0), "1-2": (1, 2), "3-5": (3, 5), "6-10": (6, 10), "11+": (11, np.inf)}
_FEWEST_TO_SHOW = 20

Found = TypeVar("Found")


class Outcome(NamedTuple):
    """What is kept of a candidate's outputs. For classes, that does not grow with their number."""

    candidate: Candidate
    calibration: Arrays | None
    condensed: np.ndarray
    scores: np.ndarray  # at each level of each shift, with the intact graph once
    answers: Answers | None = None


class Contest:
    """Scores each candidate of a rehearsal, and finds the winner.

    A candidate may lose no more than `max_loss_points` at any level, and must pass the `Guards`.
    Its merit is its mean gain less one standard error, so that a gain which may be chance leaves
    the model as it was.

    Attributes:
        base: the model as it was.
        winner: in a tie, the simpler and weaker candidate.
        scores: by level, of each candidate.
        objections: for each candidate that was ruled out, what it did not keep.
    """

    def __init__(self, rehearsal: Rehearsal, max_loss_points: float) -> None:
        self._rehearsal, self._reference = rehearsal, rehearsal.reference
        self._max_loss_points = max_loss_points
        self._shifts = {shift: entries_by_level(rehearsal, shift) for shift in rehearsal.expect}
        self._levels = [rehearsal.levels == 0] + [
            group for levels in self._shifts.values() for level, group in levels.items() if level
        ]
        _, ranks = np.unique(rehearsal.rows, return_inverse=True)
        self._groups = np.random.default_rng(0).permutation(ranks.max() + 1)[ranks]
        self._groups %= _JACKKNIFE_GROUPS
        self.scores: dict[Candidate, np.ndarray] = {}
        self.objections: dict[Candidate, str] = {}
        self._highest_merit = 0.0
        with progress.in_steps("candidate", rehearsal.candidates()) as candidates:
            for candidate in candidates:
                self._consider(candidate)

    def estimates(self) -> tuple[dict[str, dict[float, Estimate]], dict[str, Estimate]]:
        """By shift and level; and by the degree that a node has there, where enough have it."""
        rehearsal, by_degree = self._rehearsal, {}
        for name, (low, high) in _DEGREES.items():
            group = (low <= rehearsal.degrees) & (rehearsal.degrees <= high)
            group &= rehearsal.levels != OUT_OF_RANGE
            if len(np.unique(rehearsal.rows[group])) >= _FEWEST_TO_SHOW:
                by_degree[name] = self._estimate(group)
        return (
            self._by_shift(self._estimate),
            {name: found for name, found in by_degree.items() if np.isfinite(found.after)},
        )

    def reliability(self) -> dict[str, dict[float, tuple[Reliability, Reliability]]]:
        """By shift and level, before and after. Empty without labels or probabilities."""
        if self.base.answers is None or self.winner.answers is None:
            return {}
        before, after = self.base.answers, self.winner.answers
        return self._by_shift(lambda group: (before.reliability(group), after.reliability(group)))

    def _by_shift(self, measure: Callable[[np.ndarray], Found]) -> dict[str, dict[float, Found]]:
        return {
            shift: {level: measure(group) for level, group in levels.items()}
            for shift, levels in self._shifts.items()
        }

    def _consider(self, candidate: Candidate) -> None:
        outputs = self._rehearsal.outputs(candidate)
        if not candidate:
            self._begin(outputs)
        outcome, outputs = self._first_allowed(candidate, outputs)
        is_promising = self._gains(outcome.scores).mean() > self._highest_merit
        merit = self._merit(outcome) if is_promising and candidate not in self.objections else 0
        if not candidate or merit > self._highest_merit:
            self.winner = self._with_answers(outcome, outputs)
            self._highest_merit = merit if merit > 0 else 0

    def _begin(self, outputs: np.ndarray) -> None:
        if not np.isfinite(outputs[self._rehearsal.levels != OUT_OF_RANGE]).all():
            raise FitError(
                "The model's outputs are not finite under the shift, as for an edgeless node."
            )
        self._guards = Guards(self._rehearsal, outputs, self._max_loss_points)
        self.base = self.winner = self._with_answers(self._outcome((), None, outputs), outputs)

    def _first_allowed(self, candidate: Candidate, raw: np.ndarray) -> tuple[Outcome, np.ndarray]:
        """The candidate with the fullest calibration that keeps what it must, or else with none."""
        degrees = self._rehearsal.degrees_under(candidate)
        for calibration in self._calibrations(candidate, raw, degrees):
            outputs = raw if calibration is None else calibrated(calibration, raw, degrees)
            outcome = self._outcome(candidate, calibration, outputs)
            self.scores[candidate], gains = outcome.scores, self._gains(outcome.scores)
            is_close = gains.min() >= -self._max_loss_points - 1e-7
            objection = self._guards.objection(outputs) if is_close else "the score"
            if objection is None:
                return outcome, outputs
        self.objections[candidate] = str(objection)
        return outcome, outputs

    def _calibrations(
        self, candidate: Candidate, logits: np.ndarray, degrees: np.ndarray
    ) -> Iterator[Arrays | None]:
        reference, rehearsal = self._reference, self._rehearsal
        if reference.has_labels and has_probabilities(reference.head) and np.isfinite(logits).all():
            targets = reference.targets[rehearsal.rows]
            for spares_linked_nodes in (False, True):
                yield fit_calibration(
                    reference.head,
                    logits,
                    targets,
                    degrees,
                    half_degree=dict(candidate).get(Backfill.name, 1.0),
                    nodes=len(reference.rows),
                    has_bias=reference.head.has_uneven_classes(targets),
                    spares_linked_nodes=spares_linked_nodes,
                )
        yield None

    def _outcome(
        self, candidate: Candidate, calibration: Arrays | None, outputs: np.ndarray
    ) -> Outcome:
        condensed = self._reference.for_scorer(outputs)
        return Outcome(candidate, calibration, condensed, self._by_level(condensed))

    def _with_answers(self, outcome: Outcome, outputs: np.ndarray) -> Outcome:
        head, targets = self._reference.head, self._reference.targets[self._rehearsal.rows]
        found = answers(head, outputs, targets) if self._reference.has_labels else None
        return outcome._replace(answers=found)

    def _score(self, condensed: np.ndarray, entries: np.ndarray) -> float:
        return self._reference.score(condensed[entries], self._rehearsal.rows[entries])

    def _by_level(self, condensed: np.ndarray, among: Any = True) -> np.ndarray:
        return np.array([self._score(condensed, level & among) for level in self._levels])

    def _gains(self, scores: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
        metric = self._reference.scorer.metric
        return -metric.points_lost(self.base.scores if base is None else base, scores)

    def _merit(self, outcome: Outcome) -> float:
        def mean_gain(among: np.ndarray) -> float:
            after, before = (self._by_level(one.condensed, among) for one in (outcome, self.base))
            return float(self._gains(after, before).mean())

        return float(self._gains(outcome.scores).mean() - self._standard_error(mean_gain))

    def _estimate(self, group: np.ndarray) -> Estimate:
        def both(among: Any = True) -> np.ndarray:
            outcomes = self.base, self.winner
            before, after = (self._score(one.condensed, group & among) for one in outcomes)
            return np.array([before, after, after - before])

        (before, after, _), margins = both(), _MARGIN * self._standard_error(both)
        count = len(np.unique(self._rehearsal.rows[group]))
        return Estimate(count, float(before), float(after), *map(float, margins[1:]))

    def _standard_error(self, statistic: Callable[[np.ndarray], Any]) -> np.ndarray:
        """By the jackknife, which serves any metric. A node's levels are left out together."""
        values = np.array([statistic(self._groups != group) for group in range(_JACKKNIFE_GROUPS)])
        return values.std(axis=0) * (_JACKKNIFE_GROUPS - 1) ** 0.5


def entries_by_level(rehearsal: Rehearsal, shift: str) -> dict[float, np.ndarray]:
    """A mask for each level of the shift."""
    levels = rehearsal.levels
    among = (levels == 0) | (rehearsal.shifts == shift) & (levels != OUT_OF_RANGE)
    return {float(level): among & (levels == level) for level in np.unique(levels[among])}
