"""Scores the outputs of a rehearsal's entries, with the range that chance leaves open."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from jax_filler.evaluation.statistics import jackknife_error, jackknife_masks
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import Entries
from jax_filler.ops.host import Array

Name = TypeVar("Name")

# Student's t for 95% at 19 degrees of freedom, for the difference of two samples of one size.
_MARGIN = 2.09 * 2**0.5


class Estimate(NamedTuple):
    """A score before and after the repair, on `size` validation nodes (for links, pairs).

    In 19 cases of 20, as many other nodes would score within `margin` of `after`, and gain within
    `gain_margin` of what these did.
    """

    size: int
    before: float
    after: float
    margin: float
    gain_margin: float


def scores_by_level(reference: Reference, entries: Entries, outputs: Array) -> np.ndarray:
    """Returns the score on the intact graph, and then at each further level of each shift."""
    shifted = (at for levels in entries.by_shift().values() for k, at in levels.items() if k)
    return reference.scores(outputs, entries.rows, np.array([entries.levels == 0, *shifted]))


class Comparison:
    """Compares two models' picked outputs on any groups of the entries."""

    def __init__(self, reference: Reference, entries: Entries, before: Array, after: Array) -> None:
        self._reference, self._entries, self._outputs = reference, entries, (before, after)
        # All entries come first, and then those that each step of the jackknife keeps.
        self._kept = np.pad(jackknife_masks(entries.rows), [(1, 0), (0, 0)], constant_values=True)

    def by_shift(self) -> dict[str, dict[float, Estimate]]:
        """Returns an estimate for each level of each shift."""
        return {shift: self.estimates(at) for shift, at in self._entries.by_shift().items()}

    def estimates(self, groups: Mapping[Name, np.ndarray]) -> dict[Name, Estimate]:
        """Scores the entries of each mask. The ranges are the jackknife's, for any metric."""
        if not groups:
            return {}
        rows, among = (
            self._entries.rows,
            np.concatenate([at & self._kept for at in groups.values()]),
        )
        before, after = (
            self._reference.scores(outputs, rows, among).reshape(len(groups), -1)
            for outputs in self._outputs
        )
        margins = _MARGIN * jackknife_error(np.stack([after, after - before])[:, :, 1:])
        columns = np.c_[before[:, 0], after[:, 0], margins.T].tolist()
        return {
            name: Estimate(self._entries.count_rows(at), *found)
            for (name, at), found in zip(groups.items(), columns, strict=True)
        }
