"""What one seed of an experiment measured."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class SeedResult:
    """Plain lists and dicts, as they are stored. Accuracies are shares, one for each level.

    Attributes:
        seed: its number.
        test: accuracy by method and then by group.
        validation: accuracy by method, on validation nodes under the same kind of shift.
        choices: by method, what it chose on validation nodes or held-out rows.
        terms: by method, the bias and robustness terms of each epoch, where they were tracked.
    """

    seed: int
    test: dict[str, dict[str, list[float]]]
    validation: dict[str, list[float]]
    choices: dict[str, dict[str, float]]
    terms: dict[str, dict[str, list[float]]]


def accuracies(results: Sequence[SeedResult], method: str, group: str = "all") -> np.ndarray:
    """`[seeds, levels]` on test nodes, in percent."""
    return 100 * np.array([result.test[method][group] for result in results])
