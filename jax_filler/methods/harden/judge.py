"""What a rehearsal is scored against: validation labels, or the model's own intact predictions."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads import Head, Multiclass, head_named
from jax_filler.heads.masks import check_varied

FEWEST_ROWS = 30
# More would hardly narrow an estimate, and a ranking metric sorts them many times.
MOST_ROWS = 10_000

Picked = tuple[np.ndarray, np.ndarray]


class Judge(NamedTuple):
    """`head` scores the `rows` of `targets`, which belong to the nodes `owners`.

    With a `link`, it is given that head's predictions in place of outputs.
    """

    head: Head
    targets: np.ndarray
    rows: np.ndarray
    owners: np.ndarray
    rng: np.random.Generator
    link: Head | None = None

    def pick(self, outputs: np.ndarray, rows: np.ndarray) -> Picked:
        picked, targets, _ = self.head.pick(outputs, self.targets, rows)
        picked = picked.astype(np.float64)
        return picked if self.link is None else self.link.link(picked), targets

    def score(self, picked: Picked, among: np.ndarray) -> float:
        """NaN where the metric is not defined, as a ranking is on one class."""
        outputs, targets = (array[among] for array in picked)
        if self.head.sameness(targets) and self.head.metric.name != "accuracy":
            return np.nan
        return float(self.head.score(outputs, targets, np.ones(len(targets), bool)))


def by_labels(
    head: Head, labels: np.ndarray, mask: np.ndarray, graph: Graph, rng: np.random.Generator
) -> Judge:
    rows = _some(mask, MOST_ROWS, rng, "labelled validation")
    targets = head.targets(labels, mask, graph)
    check_varied("split.validation", head, targets[rows])
    return Judge(head, targets, rows, head.nodes_of(labels)[rows, 0], rng)


def by_agreement(
    head: Head, outputs: np.ndarray, mask: np.ndarray, most: int, rng: np.random.Generator
) -> Judge:
    """The share of nodes that keep their class; for other tasks, R² against the predictions."""
    rows = _some(mask, min(max(most, FEWEST_ROWS), MOST_ROWS), rng, "linked validation")
    if type(head) is Multiclass:
        return Judge(
            _titled(head_named(head.name), "agreement"), head.decide(outputs), rows, rows, rng
        )
    targets = np.asarray(head.link(outputs.astype(np.float64)))
    if not (varies := np.ptp(targets[rows], axis=0) > 0).any():
        raise InputError("The model gives every node the same output, so there is none to keep.")
    scorer = _titled(head_named("regression"), "agreement (R²)")
    return Judge(scorer, np.where(varies, targets, np.nan), rows, rows, rng, head)


def _titled(head: Head, title: str) -> Head:
    return dataclasses.replace(head, metric=dataclasses.replace(head.metric, title=title))


def _some(mask: np.ndarray, most: int, rng: np.random.Generator, what: str) -> Any:
    if (count := np.count_nonzero(mask)) < FEWEST_ROWS:
        raise InputError(
            f"harden needs {FEWEST_ROWS} {what} nodes or more to tell repairs apart, but there "
            f"are {count}. Give it more, or call fit_backfill or fit_filler, which choose nothing."
        )
    return np.sort(rng.permutation(np.flatnonzero(mask))[:most])
