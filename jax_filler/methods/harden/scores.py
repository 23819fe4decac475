"""Scoring the outputs of a rehearsal's entries, with the range that chance leaves open."""

from typing import NamedTuple

import numpy as np

from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import Entries

_JACKKNIFE_GROUPS = 20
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


def groups_of(entries: Entries, count: int) -> np.ndarray:
    """Deals the entries at random into so many groups. A row's levels stay together."""
    _, ranks = np.unique(entries.rows, return_inverse=True)
    return np.random.default_rng(0).permutation(ranks.max() + 1)[ranks] % count


def scores_by_level(reference: Reference, entries: Entries, outputs: np.ndarray) -> np.ndarray:
    """The score on the intact graph, and then at each further level of each shift in turn."""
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
        self._groups = groups_of(entries, _JACKKNIFE_GROUPS)

    def by_shift(self) -> dict[str, dict[float, Estimate]]:
        """An estimate for each level of each shift."""
        return {
            shift: {level: self.estimate(at) for level, at in levels.items()}
            for shift, levels in self._entries.by_shift().items()
        }

    def estimate(self, among: np.ndarray) -> Estimate:
        """For a mask of the entries. The ranges are the jackknife's, which serves any metric."""
        partial = [self._scores(among & (self._groups != k)) for k in range(_JACKKNIFE_GROUPS)]
        _, *margins = _MARGIN * np.std(partial, axis=0) * (_JACKKNIFE_GROUPS - 1) ** 0.5
        before, after, _ = self._scores(among)
        size = len(np.unique(self._entries.rows[among]))
        return Estimate(size, before, after, *map(float, margins))

    def _scores(self, among: np.ndarray) -> tuple[float, float, float]:
        rows = self._entries.rows[among]
        before, after = (self._reference.score(outputs[among], rows) for outputs in self._outputs)
        return before, after, after - before
