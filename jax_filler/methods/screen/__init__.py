"""The screen, a correction that drops edges whose two ends do not look as if they belong together.

It learns from the training graph how the features of linked nodes are related, and needs no labels.
The equations are in `core.kinds.screen`. `fit` and `directions` learn the arrays, and
`suspects` lists the doubtful edges for users.
"""

from jax_filler.core.kinds.screen import (
    GRADES,
    Screen,
    Verdict,
    grades,
    pair_grades,
    profiles,
    verdict,
)
from jax_filler.methods.screen.fit import ScreenReport, fit_screen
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
