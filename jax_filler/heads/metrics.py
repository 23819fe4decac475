"""The metrics. Each is written once, and runs in NumPy on the host or in JAX in a compiled loop.

They equal scikit-learn's, ties included. Where a metric is not defined, it is NaN.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.ops.host import Array, array_module

# The number of sampled non-links that a link is ranked among, for hits@k and MRR.
RIVALS = 100


class _Classifier(Protocol):
    """A head that turns outputs into classes, as accuracy and F1 need."""

    def decide(self, outputs: Array) -> Array: ...
    def counts(self, outputs: Array, targets: Array, mask: Array) -> list[Array]: ...


class _Ranker(Protocol):
    """A head that turns outputs into rankings, as ROC-AUC and average precision need."""

    def ranking(
        self, outputs: Array, targets: Array, mask: Array
    ) -> tuple[Array, Array, Array]: ...


class _Converter(Protocol):
    """A head that converts outputs and targets for a user's own metric."""

    def for_users(self, outputs: Array, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@dataclasses.dataclass(frozen=True)
class Metric:
    """A way to score a model's outputs, with what is needed to compare and to show its scores.

    Attributes:
        name: the name that users give.
        title: the name that a table shows.
        score: the function `score(head, outputs, targets, mask)`, which scores the rows in `mask`.
        higher_is_better: whether a higher score means a better model.
        is_share: whether the score is at most 1, and is shown in percent. Otherwise it has a unit.
        reads_decisions: whether it needs only the predicted classes.
    """

    name: str
    title: str
    score: Callable[..., Array] = dataclasses.field(repr=False)
    higher_is_better: bool = True
    is_share: bool = True
    reads_decisions: bool = False

    @property
    def key(self) -> str:
        """The key under which a training history holds this metric's validation scores."""
        return f"validation_{self.name.replace('-', '_')}"

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    def points_lost(self, base: Array, other: Array) -> Array:
        """Returns how much worse the score `other` is than `base`, in percentage points.

        For a score with a unit, the result is in percent of `base`.
        """
        return 100 * self.sign * (base - other) / (1 if self.is_share else abs(base) + 1e-30)


def _ratio(numerator: Array, denominator: Array, otherwise: float = np.nan) -> Array:
    xp = array_module(numerator, denominator)
    return xp.where(
        denominator > 0, numerator / xp.where(denominator > 0, denominator, 1), otherwise
    )


def _mean(values: Array, mask: Array, axis: int | None = None) -> Array:
    return _ratio(array_module(values, mask).where(mask, values, 0).sum(axis), mask.sum(axis))


# Metrics of predicted classes


def _accuracy(head: _Classifier, outputs: Array, targets: Array, mask: Array) -> Array:
    return _mean(head.decide(outputs) == targets, mask)


def _balanced_accuracy(head: _Classifier, *picked: Array) -> Array:
    hits, _, actual = head.counts(*picked)
    return _mean(_ratio(hits, actual), actual > 0)


def _macro_f1(head: _Classifier, *picked: Array) -> Array:
    hits, predicted, actual = head.counts(*picked)
    return _mean(_ratio(2 * hits, predicted + actual), predicted + actual > 0)


# Metrics of rankings


def _over_rankings(score: Callable[[Array, Array, Array], Array]) -> Callable[..., Array]:
    """Turns a score of one ranking into a metric: its mean over the rankings of `Head.ranking`.

    `score` takes the results of `_ranked`. Rankings for which it is NaN are left out.
    """

    def of_one(*ranking: Array) -> Array:
        return score(*_ranked(*(array.ravel() for array in ranking)))

    def of_all(head: _Ranker, *picked: Array) -> Array:
        rankings = head.ranking(*picked)
        if len(rankings[0]) == 1:
            return of_one(*rankings)
        if array_module(*rankings) is np:
            scores = np.array(list(map(of_one, *rankings)))
        else:
            scores = jax.vmap(of_one)(*rankings)
        return _mean(scores, scores == scores)

    return of_all


def _ranked(scores: Array, truth: Array, mask: Array) -> tuple[Array, Array, Array]:
    """Sorts a ranking by rising score, with negatives first among ties and masked entries last.

    Returns:
        In that order, the mask of the positives, the mask of the negatives, and for each entry the
            position of the first one that has the same score.
    """
    xp, places = array_module(scores), np.arange(len(scores))
    if xp is np:
        order = np.lexsort((truth, scores, ~mask))
        scores, truth = scores[order], truth[order]
    else:
        # XLA sorts one array of integers many times more quickly than it sorts by a key.
        keys = jnp.where(mask, 2 * _as_integers(scores) + truth, np.iinfo(np.int32).max)
        scores, truth = jnp.divmod(jax.lax.sort(keys, is_stable=False), 2)
    starts = xp.where(scores != xp.roll(scores, 1), places, 0)
    starts = np.maximum.accumulate(starts) if xp is np else jax.lax.cummax(starts)
    counted = places < mask.sum()
    return counted & (truth == 1), counted & (truth == 0), starts


def _as_integers(scores: jax.Array) -> jax.Array:
    """Maps scores to int32 in the same order, leaving one bit free for the caller.

    Magnitudes below 2^-90 tie, and so do those above 2^36 that have the same sign.
    """
    sizes = jnp.clip(abs(scores.astype(jnp.float32)), 2.0**-90, 2.0**36)
    words = jax.lax.bitcast_convert_type(sizes, jnp.int32) - np.float32(2.0**-90).view(np.int32)
    return jnp.where(scores < 0, -words, words)


def _before(flags: Array) -> Array:
    """Counts, for each position, the true flags that come before it."""
    return flags.cumsum() - flags


@_over_rankings
def _roc_auc(positives: Array, negatives: Array, starts: Array) -> Array:
    beaten = _before(negatives)
    return _mean(_ratio(beaten / 2 + beaten[starts] / 2, negatives.sum()), positives)


@_over_rankings
def _average_precision(positives: Array, negatives: Array, starts: Array) -> Array:
    right = positives.sum() - _before(positives)[starts]
    return _mean(_ratio(right, (positives | negatives).sum() - starts), positives)


def _place(scores: Array) -> Array:
    """Returns the rank of each row's first score within its row, from 1. A tie counts half."""
    link, rivals = scores[:, :1], scores[:, 1:]
    return 1 + ((rivals > link).sum(axis=1) + (rivals >= link).sum(axis=1)) / 2


def _mrr(head: object, scores: Array, targets: Array, mask: Array) -> Array:
    return _mean(1 / _place(scores), mask)


@functools.cache
def _hits(k: int) -> Metric:
    return Metric(
        f"hits@{k}", f"hits@{k}", lambda _, scores, __, mask: _mean(_place(scores) <= k, mask)
    )


# Metrics of regression. Each target is scored on the rows that have it, and all count alike.


def _by_target(score: Callable[[Array, Array, Array], Array]) -> Callable[..., Array]:
    """Makes a metric of the mean of `score(errors, targets, known)`, which scores each column."""

    def over_targets(head: object, outputs: Array, targets: Array, mask: Array) -> Array:
        known = mask[:, None] & (targets == targets)
        return _mean(score(outputs - targets, targets, known), known.any(axis=0))

    return over_targets


def _r2(errors: Array, targets: Array, known: Array) -> Array:
    variance = _mean((targets - _mean(targets, known, 0)) ** 2, known, 0)
    return 1 - _ratio(_mean(errors**2, known, 0), variance)


_rmse = _by_target(lambda errors, _, known: _mean(errors**2, known, 0) ** 0.5)
_mae = _by_target(lambda errors, _, known: _mean(abs(errors), known, 0))

METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy", _accuracy, reads_decisions=True),
        Metric("balanced-accuracy", "balanced accuracy", _balanced_accuracy, reads_decisions=True),
        Metric("macro-f1", "macro F1", _macro_f1, reads_decisions=True),
        Metric("roc-auc", "ROC-AUC", _roc_auc),
        Metric("average-precision", "average precision", _average_precision),
        Metric("r2", "R²", _by_target(_r2)),
        Metric("rmse", "RMSE", _rmse, higher_is_better=False, is_share=False),
        Metric("mae", "MAE", _mae, higher_is_better=False, is_share=False),
        Metric("mrr", "MRR", _mrr),
    )
}
HITS = "hits@k"
NAMES = (*METRICS, HITS)


def metric_named(name: str) -> Metric | None:
    """Returns the metric of this name, such as `"roc-auc"` or `"hits@10"`, or None if unknown."""
    if (hits := re.fullmatch(r"hits@(\d+)", name)) and 1 <= int(hits[1]) <= RIVALS:
        return _hits(int(hits[1]))
    return METRICS.get(name)


@dataclasses.dataclass(frozen=True)
class UsersScore:
    """Adapts a user's `function(labels, predictions)` on NumPy arrays to serve as `Metric.score`.

    A compiled loop calls back to the host for it.
    """

    function: Callable[[np.ndarray, np.ndarray], float]

    def __call__(self, head: _Converter, *picked: Array) -> Array:
        def on_host(*picked: Array) -> float:
            outputs, targets, mask = map(np.asarray, picked)
            return self.function(*head.for_users(np.float64(outputs[mask]), targets[mask]))

        if array_module(*picked) is np:
            return on_host(*picked)
        result = jax.ShapeDtypeStruct((), jnp.float32)
        return unstable.call_host(lambda *picked: np.float32(on_host(*picked)), result, *picked)
