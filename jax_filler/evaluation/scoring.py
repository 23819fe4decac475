"""The loop that scores predictors as the graph shifts, and what it measures at each level.

`evaluate`, `harden` and the command line all score through it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from jax.typing import ArrayLike

from jax_filler.graph import Graph
from jax_filler.graph.sharding import resident
from jax_filler.heads import Head, Multiclass
from jax_filler.heads.probabilities import Reliability, has_answers, reliabilities
from jax_filler.ops.host import Array, numpy_or_jit

Predict = Callable[[Graph], ArrayLike]
Level = TypeVar("Level")
Result = TypeVar("Result")


def score_under_shift(
    predictors: Mapping[str, Predict],
    graph_at: Callable[[Level], Graph],
    levels: Iterable[Level],
    measure: Callable[[Array], Result],
) -> dict[str, list[Result]]:
    """Returns, for each predictor, a list with `measure` of its outputs at each level.

    Each level's graph is built once. Outputs are measured as soon as they are computed, so no two
    need to be in memory at once. On an accelerator they stay there, and only scores come back.
    """
    results: dict[str, list[Result]] = {name: [] for name in predictors}
    for level in levels:
        graph = graph_at(level)
        for name, predict in predictors.items():
            results[name].append(measure(resident(predict(graph))))
    return results


class Scores(NamedTuple):
    """The measurements that are kept of one predictor's outputs on one graph.

    Attributes:
        by_group: the metric on each group of rows.
        is_one_class: whether all rows of the first group got the same class.
        reliability: the log loss and calibration error on the first group, if the task has
            probabilities.
    """

    by_group: dict[str, float]
    is_one_class: bool
    reliability: Reliability | None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The usual `measure` for `score_under_shift`, which turns a model's outputs into `Scores`.

    It computes the `head`'s metric against `targets`, on each named list of rows in `groups`. The
    first list has the rows of all the others.
    """

    head: Head
    targets: np.ndarray
    groups: Mapping[str, np.ndarray]

    def __call__(self, outputs: Array) -> Scores:
        head, rows = self.head, next(iter(self.groups.values()))
        picked, targets = head.picked(outputs, self.targets, rows), self.targets[rows]
        among = np.array([np.isin(rows, group, kind="table") for group in self.groups.values()])
        by_group = dict(zip(self.groups, head.scores(picked, targets, among).tolist(), strict=True))
        is_one_class = (
            isinstance(head, Multiclass) and len(rows) > 1 and _is_one_class(head, picked)
        )
        found = reliabilities(head, picked, targets, among[:1])[0] if has_answers(head) else None
        return Scores(by_group, bool(is_one_class), found)

    def constant(self, seen: np.ndarray, shape: tuple[int, ...]) -> dict[str, float]:
        """Returns each group's score for always giving the majority class or mean of `seen`.

        `seen` holds the labels that a model learnt from, and `shape` is that of its outputs.
        """
        output = self.head.constant(seen, shape[1])
        outputs = np.broadcast_to(output, (shape[0], len(output)))
        return {
            name: self.head.measure(outputs, self.targets, rows)
            for name, rows in self.groups.items()
        }


@numpy_or_jit(0)
def _is_one_class(head: Multiclass, outputs: Array) -> Array:
    classes = head.decide(outputs)
    return classes.min() == classes.max()
