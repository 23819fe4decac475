"""Keeps a screen's verdict on a live graph up to date as edges come and go.

A screen (`methods.screen`) is the correction that drops edges that look wrong. It maps each node's
features to a *profile*, and sorts each edge into a bin, its *grade*, by the likeness of its ends'
profiles. From the histogram of the grades it reaches a *verdict* on which grades to drop.
"""

import jax
import numpy as np

from jax_filler.core import Arrays
from jax_filler.errors import InputError
from jax_filler.methods import screen
from jax_filler.serving.arrays import Journal
from jax_filler.serving.features import Rows

# A self loop gets this extra grade, which does not affect the verdict and is never dropped.
_LOOP = screen.GRADES
_EDGES_AT_ONCE = 2048


class Screening:
    """The histogram of the edges' grades, and the verdict that follows from it.

    An edge's grade depends only on its two ends, and the verdict only on the histogram. So a change
    needs to grade only the edges that it touches.

    Attributes:
        share: the estimated share of the edges that are wrong.
        is_kept: for each grade, whether the edges of that grade are kept.
    """

    def __init__(self, journal: Journal, arrays: Arrays) -> None:
        self._journal, self._arrays = journal, jax.device_get(arrays)
        self._counts = np.zeros(_LOOP + 1, np.int64)
        self.share, self.is_kept = 0.0, np.ones(_LOOP + 1, bool)

    def profiles(self, features: Rows) -> np.ndarray:
        """Returns the profile of each row of features, and raises if one is not finite."""
        with np.errstate(over="ignore", invalid="ignore"):
            profiles = screen.profiles(self._arrays, features)
        if not np.isfinite(profiles).all():
            raise InputError("A node's features are too large for the screen to judge its edges.")
        return profiles

    def grades(
        self, profiles: np.ndarray, senders: np.ndarray, receivers: np.ndarray
    ) -> np.ndarray:
        """Returns the grade of each edge. `senders` and `receivers` are rows of `profiles`."""
        grades = np.empty(len(senders), np.uint8)
        for start in range(0, len(grades), _EDGES_AT_ONCE):
            part = slice(start, start + _EDGES_AT_ONCE)
            ends = profiles[receivers[part]], profiles[senders[part]]
            grades[part] = screen.pair_grades(self._arrays, *ends)
        grades[senders == receivers] = _LOOP
        return grades

    def count(self, gone: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Updates the histogram and the verdict with the grades of removed and of added edges.

        Returns a mask of the grades that were kept and are now dropped, or the other way round.
        """
        less, more = (np.bincount(grades, minlength=_LOOP + 1) for grades in (gone, added))
        counts, was_kept = self._counts - less + more, self.is_kept
        verdict = screen.verdict(self._arrays, counts[:_LOOP])
        is_kept = np.append(~verdict.is_dropped, True)
        share = round(float(verdict.share), 4)
        self._journal.assign(self, _counts=counts, share=share, is_kept=is_kept)
        return is_kept != was_kept
