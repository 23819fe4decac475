"""From a rehearsal to the best candidate, and to estimates of what it will do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_filler.methods.harden.judge import Judge
from jax_filler.methods.harden.rehearsal import Candidate, Rehearsal
from jax_filler.methods.harden.report import Estimate

_JACKKNIFE_GROUPS = 20
# Student's t for 95% at 19 degrees of freedom, for the difference of two samples of one size.
_MARGIN = 2.09 * 2**0.5
_DEGREES = {"0": (0, 0), "1-2": (1, 2), "3-5": (3, 5), "6-10": (6, 10), "11+": (11, np.inf)}
_FEWEST_TO_SHOW = 20


def choose(
    rehearsal: Rehearsal, judge: Judge, max_loss_points: float
) -> tuple[Candidate, dict[Candidate, np.ndarray]]:
    """The winner, and each candidate's score by level.

    A candidate may lose no more than the bound at any level. Its merit is its mean gain, less one
    standard error, so that a gain which may be chance leaves the model as it was.
    """
    levels = [rehearsal.levels == level for level in np.unique(rehearsal.levels)]

    def scores(candidate: Candidate, among: Any = True) -> np.ndarray:
        return np.array([judge.score(rehearsal.picked[candidate], own & among) for own in levels])

    def mean_gain(candidate: Candidate, among: Any) -> float:
        return -judge.head.metric.points_lost(scores((), among), scores(candidate, among)).mean()

    table = {candidate: scores(candidate) for candidate in rehearsal.picked}
    gains = {c: -judge.head.metric.points_lost(table[()], own) for c, own in table.items()}
    allowed = [c for c, own in gains.items() if own.min() >= -max_loss_points - 1e-7]
    best: Candidate = ()
    highest = 0.0
    # The sort is stable, so that in a tie the simpler and weaker candidate comes first.
    for candidate in sorted(allowed, key=lambda own: -gains[own].mean()):
        if (gain := gains[candidate].mean()) <= highest:
            break
        error = _standard_error(lambda among, own=candidate: mean_gain(own, among), rehearsal)  # type: ignore[misc]
        if gain - error > highest:
            best, highest = candidate, gain - error
    return best, table


def estimates(
    rehearsal: Rehearsal, judge: Judge, candidate: Candidate
) -> tuple[dict[float, Estimate], dict[str, Estimate]]:
    """By level; and by the degree that a node has at any level, where enough nodes have it."""

    def estimate(group: np.ndarray) -> Estimate:
        def both(among: Any = True) -> np.ndarray:
            picked = rehearsal.picked[()], rehearsal.picked[candidate]
            before, after = (judge.score(own, group & among) for own in picked)
            return np.array([before, after, after - before])

        (before, after, _), margins = both(), _MARGIN * _standard_error(both, rehearsal)
        count = len(np.unique(rehearsal.rows[group]))
        return Estimate(count, float(before), float(after), *map(float, margins[1:]))

    degrees = rehearsal.degrees
    groups = {name: (low <= degrees) & (degrees <= high) for name, (low, high) in _DEGREES.items()}
    large = {
        n: g for n, g in groups.items() if len(np.unique(rehearsal.rows[g])) >= _FEWEST_TO_SHOW
    }
    by_degree = {name: estimate(group) for name, group in large.items()}
    return (
        {float(own): estimate(rehearsal.levels == own) for own in np.unique(rehearsal.levels)},
        {name: own for name, own in by_degree.items() if np.isfinite(own.after)},
    )


def _standard_error(statistic: Callable[[np.ndarray], Any], rehearsal: Rehearsal) -> Any:
    """By the jackknife, which serves any metric. A node's levels are left out together."""
    _, ranks = np.unique(rehearsal.rows, return_inverse=True)
    groups = np.random.default_rng(0).permutation(ranks.max() + 1)[ranks] % _JACKKNIFE_GROUPS
    values = np.array([statistic(groups != group) for group in range(_JACKKNIFE_GROUPS)])
    return values.std(axis=0) * (_JACKKNIFE_GROUPS - 1) ** 0.5
