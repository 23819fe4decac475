"""The statistics by which models are compared, and the rule by which one is chosen."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jax_filler.heads import Metric

Candidate = TypeVar("Candidate")
JACKKNIFE_GROUPS = 20


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """Returns the p-value of a two-sided paired t-test: NaN for one pair, 1 if no pair differs."""
    from scipy.special import stdtr  # `scipy.stats.ttest_rel` takes four times as long to import

    differences = np.subtract(first, second, dtype=float)
    if (error := spread(differences) / np.sqrt(differences.size)) == 0:
        return float(not differences.any())
    return float(2 * stdtr(differences.size - 1, -abs(differences.mean()) / error))


def spread(values: ArrayLike) -> float:
    """Returns the sample standard deviation, or NaN for a single value."""
    return float(np.std(np.asarray(values), ddof=1)) if np.size(values) > 1 else float("nan")


def jackknife_groups(rows: np.ndarray, count: int = JACKKNIFE_GROUPS) -> np.ndarray:
    """Deals `rows` at random into `count` groups, and returns each one's group.

    Equal rows stay together, as the scores of one node at several levels must. The deal is the same
    in every call.
    """
    _, ranks = np.unique(rows, return_inverse=True)
    return np.random.default_rng(0).permutation(ranks.max() + 1)[ranks] % count


def jackknife_masks(rows: np.ndarray) -> np.ndarray:
    """Returns `[groups, rows]`: masks that each leave out one of the `jackknife_groups`."""
    groups = jackknife_groups(rows)
    return groups != np.arange(groups.max() + 1)[:, None]


def jackknife_error(values: np.ndarray) -> np.ndarray:
    """Returns any statistic's standard error, from its `values [..., groups]` under those masks."""
    return np.std(values, axis=-1) * (values.shape[-1] - 1) ** 0.5


def best_candidate(
    scores: Mapping[Candidate, np.ndarray], metric: Metric, max_loss_points: float
) -> Candidate:
    """Returns the candidate that does best under a shift without costing much on the intact graph.

    Args:
        scores: each candidate's validation scores, `[levels]`, with the mildest level first. The
            first candidate is the unrepaired model.
        metric: the metric of the scores.
        max_loss_points: how much a candidate may lose to the first one at the mildest level, as
            `Metric.points_lost` counts it.

    Returns:
        Of the candidates within that bound, the one with the best mean over the other levels, or
        with the best score if there is only one level. A tie goes to the earlier candidate.
    """
    first, *others = scores
    lost = {name: metric.points_lost(scores[first][0], scores[name][0]) for name in others}
    allowed = [first, *(name for name in others if lost[name] <= max_loss_points + 1e-7)]
    shifted = slice(1 if len(scores[first]) > 1 else 0, None)
    return max(allowed, key=lambda name: metric.sign * scores[name][shifted].mean())
