"""Scoring predictors as the graph shifts. `evaluate`, `harden` and the command all do it here."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from jax.typing import ArrayLike

from jax_filler.graph import Graph
from jax_filler.heads import Head, Multiclass
from jax_filler.heads.probabilities import Reliability, reliability

Predict = Callable[[Graph], ArrayLike]
Level = TypeVar("Level")
Result = TypeVar("Result")


def score_under_shift(
    predictors: Mapping[str, Predict],
    graph_at: Callable[[Level], Graph],
    levels: Iterable[Level],
    measure: Callable[[np.ndarray], Result],
) -> dict[str, list[Result]]:
    """For each predictor, `measure` of its outputs at each level. No two outputs exist at once."""
    results: dict[str, list[Result]] = {name: [] for name in predictors}
    for level in levels:
        graph = graph_at(level)
        for name, predict in predictors.items():
            results[name].append(measure(np.asarray(predict(graph))))
    return results


class Scores(NamedTuple):
    """What is kept of one predictor's outputs on one graph.

    Attributes:
        by_group: the metric on each group of rows.
        is_one_class: whether all rows of the first group got the same class.
        reliability: of the probabilities on the first group, if the task has any.
    """

    by_group: dict[str, float]
    is_one_class: bool
    reliability: Reliability | None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The usual `measure`: `head`'s metric against its `targets`, on named lists of rows."""

    head: Head
    targets: np.ndarray
    groups: Mapping[str, np.ndarray]

    def __call__(self, outputs: np.ndarray) -> Scores:
        head, targets, groups = self.head, self.targets, self.groups
        picked = head.pick(outputs, targets, next(iter(groups.values())))[:2]
        is_one_class = isinstance(head, Multiclass) and not np.ptp(head.decide(picked[0]))
        by_group = {name: head.measure(outputs, targets, rows) for name, rows in groups.items()}
        return Scores(by_group, is_one_class and len(picked[0]) > 1, reliability(head, *picked))

    def constant(self, seen: np.ndarray, shape: tuple[int, ...]) -> dict[str, float]:
        """By group, the score of the majority class or the mean of the labels `seen`.

        `shape` is that of a model's outputs.
        """
        output = self.head.constant(seen, shape[1])
        return self(np.broadcast_to(output, (shape[0], len(output)))).by_group
