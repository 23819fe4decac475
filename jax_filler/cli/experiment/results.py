"""The measurements of one seed of an experiment, and functions that stack them over the seeds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class SeedResult:
    """What one seed measured, in plain lists and dicts that are stored as JSON under these names.

    A list of scores has one entry for each of the experiment's levels. A *group* is a subset of the
    test nodes, and the group `"all"` has all of them.

    Attributes:
        seed: the seed's number.
        test: the test scores, by method and then by group.
        validation: by method, the scores on validation nodes under the same kind of shift.
        choices: by method, the options that it chose on validation nodes or held-out rows.
        terms: by method, the bias and robustness terms of each epoch, where they were tracked.
        constant: by group, the score of always predicting the training rows' majority class or
            mean.
        one_class: by method, the levels at which it gave all test nodes the same class.
        estimates: by method, its own forecast of its scores: the fields of an `Estimate` for each
            level that it simulated while it was fitted.
        reliability: by method, the log loss and the calibration error at each level.
        margins: by method, how much of its gain over the constant at the mildest level may be due
            to chance. Only seed 0 has them.
        code: by method, the fingerprint of the user's code that it ran, if it ran any.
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
    code: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuilds a stored result. The fields that an earlier format lacks stay empty."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: stored[name] for name in names if name in stored})

    def edited_rows(self, code: Mapping[str, str]) -> list[str]:
        """Returns the rows that were scored with other code than these fingerprints describe."""
        return [row for row in self.test if row in code and code[row] != self.code.get(row, "")]

    def only(self, rows: Sequence[str]) -> Self:
        """Returns the measurements of these rows, in their order, as far as there are any."""
        fields = {name: getattr(self, name) for name in _BY_ROW}
        kept = {
            name: {r: by_row[r] for r in rows if r in by_row} for name, by_row in fields.items()
        }
        return self.from_json(vars(self) | kept)

    def joined(self, newer: Self) -> Self:
        """Returns these measurements with the rows of `newer` added, or put in their place."""
        older = self.only([row for row in self.test if row not in newer.test])
        both = {name: getattr(older, name) | getattr(newer, name) for name in _BY_ROW}
        return self.from_json(vars(newer) | both)


_BY_ROW = [f.name for f in dataclasses.fields(SeedResult) if f.name not in ("seed", "constant")]


def finished_rows(by_seed: Mapping[int, SeedResult]) -> list[SeedResult]:
    """Returns the results in the order of their seeds, with only the rows that all of them have."""
    results = [by_seed[seed] for seed in sorted(by_seed)]
    return [
        result.only([row for row in result.test if all(row in other.test for other in results)])
        for result in results
    ]


def accuracies(
    results: Sequence[SeedResult], method: str, group: str = "all", scale: float = 100
) -> np.ndarray:
    """Returns a method's test scores as `[seeds, levels]`, times `scale`: by default in percent."""
    return scale * np.array([result.test[method][group] for result in results])


def constants(results: Sequence[SeedResult], groups: Sequence[str], scale: float) -> np.ndarray:
    """Returns the constant prediction's scores as `[seeds, groups]`, times `scale`.

    Seeds from a result folder of format 1 have no such scores, and are left out.
    """
    return scale * np.array(
        [[r.constant[group] for group in groups] for r in results if r.constant]
    )
