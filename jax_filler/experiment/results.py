"""What one seed of an experiment measured."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class SeedResult:
    """Plain lists and dicts, as they are stored. There is a score for each level.

    Attributes:
        seed: its number.
        test: by method and then by group.
        validation: by method, on validation nodes under the same kind of shift.
        choices: by method, what it chose on validation nodes or held-out rows.
        terms: by method, the bias and robustness terms of each epoch, where they were tracked.
        constant: by group, the score of the training rows' majority class or mean.
        one_class: by method, the levels at which it gave all test nodes the same class.
        estimates: by method, what it expected of itself: an `Estimate` for each level it rehearsed.
    """

    seed: int
    test: dict[str, dict[str, list[float]]]
    validation: dict[str, list[float]]
    choices: dict[str, dict[str, float]]
    terms: dict[str, dict[str, list[float]]]
    constant: dict[str, float] = dataclasses.field(default_factory=dict)
    one_class: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    estimates: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)


def accuracies(
    results: Sequence[SeedResult], method: str, group: str = "all", scale: float = 100
) -> np.ndarray:
    """`[seeds, levels]`: the scores on test nodes, by default in percent."""
    return scale * np.array([result.test[method][group] for result in results])


def constants(results: Sequence[SeedResult], groups: Sequence[str], scale: float) -> np.ndarray:
    """`[seeds, groups]`, without the seeds of a folder of format 1, which have none."""
    return scale * np.array([[own.constant[g] for g in groups] for own in results if own.constant])
