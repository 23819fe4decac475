"""The screen: it drops the edges that do not look like the training graph's."""

from jax_filler.methods.screen.fit import ScreenReport, fit_screen
from jax_filler.methods.screen.grading import (
    GRADES,
    Screen,
    Verdict,
    grades,
    pair_grades,
    profiles,
    verdict,
)
from jax_filler.methods.screen.suspects import SuspectEdges, suspect_edges

__all__ = [
    "GRADES",
    "Screen",
    "ScreenReport",
    "SuspectEdges",
    "Verdict",
    "fit_screen",
    "grades",
    "pair_grades",
    "profiles",
    "suspect_edges",
    "verdict",
]
