"""Scores the outputs of a rehearsal's entries, with the range that chance leaves open."""

from typing import NamedTuple

import numpy as np

from jax_filler.evaluation.statistics import jackknife_error, jackknife_groups
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import Entries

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


def scores_by_level(reference: Reference, entries: Entries, outputs: np.ndarray) -> np.ndarray:
    """Returns the score on the intact graph, and then at each further level of each shift."""
    shifted = (at for levels in entries.by_shift().values() for k, at in levels.items() if k)
    condensed = reference.for_scorer(outputs)
    return np.array(
        [reference.score(condensed[at], entries.rows[at]) for at in (entries.levels == 0, *shifted)]
    )


class Comparison:
    """Compares two models' picked outputs on any group of the entries."""

    def __init__(
        self, reference: Reference, entries: Entries, before: np.ndarray, after: np.ndarray
    ) -> None:
        self._reference, self._entries = reference, entries
        self._outputs = reference.for_scorer(before), reference.for_scorer(after)
        self._groups = jackknife_groups(entries.rows)

    def by_shift(self) -> dict[str, dict[float, Estimate]]:
        """Returns an estimate for each level of each shift."""
        return {
            shift: {level: self.estimate(at) for level, at in levels.items()}
            for shift, levels in self._entries.by_shift().items()
        }

    def estimate(self, among: np.ndarray) -> Estimate:
        """Scores the entries of a mask. The ranges are the jackknife's, which fits any metric."""
        errors = jackknife_error(lambda kept: self._scores(among & kept), self._groups)
        _, *margins = _MARGIN * errors
        before, after, _ = self._scores(among)
        size = len(np.unique(self._entries.rows[among]))
        return Estimate(size, before, after, *map(float, margins))

    def _scores(self, among: np.ndarray) -> tuple[float, float, float]:
        rows = self._entries.rows[among]
        before, after = (self._reference.score(outputs[among], rows) for outputs in self._outputs)
        return before, after, after - before
