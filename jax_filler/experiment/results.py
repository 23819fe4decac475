"""What one seed of an experiment measured."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class SeedResult:
    """Plain lists and dicts, stored under these names. There is a score for each level.

    Attributes:
        seed: its number.
        test: by method and then by group.
        validation: by method, on validation nodes under the same kind of shift.
        choices: by method, what it chose on validation nodes or held-out rows.
        terms: by method, the bias and robustness terms of each epoch, where they were tracked.
        constant: by group, the score of the training rows' majority class or mean.
        one_class: by method, the levels at which it gave all test nodes the same class.
        estimates: by method, what it expected of itself: an `Estimate` for each level it rehearsed.
        reliability: by method, the log loss and the calibration error at each level.
        margins: by method and for seed 0 only, how much of its gain over the constant at the
            mildest level may be chance.
    """

    seed: int
    test: dict[str, dict[str, list[float]]]
    validation: dict[str, list[float]]
    choices: dict[str, dict[str, float]]
    terms: dict[str, dict[str, list[float]]]
    constant: dict[str, float] = dataclasses.field(default_factory=dict)
    one_class: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    estimates: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    reliability: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    margins: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Earlier formats lack the later fields."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: stored[name] for name in names if name in stored})


def accuracies(
    results: Sequence[SeedResult], method: str, group: str = "all", scale: float = 100
) -> np.ndarray:
    """`[seeds, levels]`: the scores on test nodes, by default in percent."""
    return scale * np.array([result.test[method][group] for result in results])


def constants(results: Sequence[SeedResult], groups: Sequence[str], scale: float) -> np.ndarray:
    """`[seeds, groups]`, without the seeds of a folder of format 1, which have none."""
    return scale * np.array(
        [[r.constant[group] for group in groups] for r in results if r.constant]
    )
