"""A screen's verdict on the whole graph, kept up to date from the edges that come and go."""

import jax
import numpy as np

from jax_filler.core import Arrays
from jax_filler.errors import InputError
from jax_filler.methods import screen
from jax_filler.serving.arrays import Journal
from jax_filler.serving.features import Rows

# The grade of a given self loop, which neither counts nor is dropped.
_LOOP = screen.GRADES
_EDGES_AT_ONCE = 2048


class Screening:
    """An edge's grade depends on its two ends alone, and the verdict on the count of each grade.

    Attributes:
        share: of the edges that are wrong, by estimate.
        is_kept: by grade.
    """

    def __init__(self, journal: Journal, arrays: Arrays) -> None:
        self._journal, self._arrays = journal, jax.device_get(arrays)
        self._counts = np.zeros(_LOOP + 1, np.int64)
        self.share, self.is_kept = 0.0, np.ones(_LOOP + 1, bool)

    def profiles(self, features: Rows) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            profiles = screen.profiles(self._arrays, features)
        if not np.isfinite(profiles).all():
            raise InputError("A node's features are too large for the screen to judge its edges.")
        return profiles

    def grades(
        self, profiles: np.ndarray, senders: np.ndarray, receivers: np.ndarray
    ) -> np.ndarray:
        grades = np.empty(len(senders), np.uint8)
        for start in range(0, len(grades), _EDGES_AT_ONCE):
            part = slice(start, start + _EDGES_AT_ONCE)
            ends = profiles[receivers[part]], profiles[senders[part]]
            grades[part] = screen.pair_grades(self._arrays, *ends)
        grades[senders == receivers] = _LOOP
        return grades

    def count(self, gone: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Takes in the grades of these edges. Returns, by grade, where the verdict has turned."""
        less, more = (np.bincount(grades, minlength=_LOOP + 1) for grades in (gone, added))
        counts, was_kept = self._counts - less + more, self.is_kept
        verdict = screen.verdict(self._arrays, counts[:_LOOP])
        is_kept = np.append(~verdict.is_dropped, True)
        share = round(float(verdict.share), 4)
        self._journal.assign(self, _counts=counts, share=share, is_kept=is_kept)
        return is_kept != was_kept
