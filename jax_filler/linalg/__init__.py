"""Least squares: factorise a matrix once, then solve for many targets.

The methods use this package to regress on node features `H [rows, width]`, dense or sparse.
`factorise` returns a `Factor`, whose `solve` gives the weights for any targets and any ridge.
"""

from jax_filler.linalg.direct import Gram
from jax_filler.linalg.factor import CUTOFF, Factor, Solution
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import NormalEquations, NormalSums
from jax_filler.linalg.solvers import (
    DIRECT_MAX_WIDTH,
    SOLVERS,
    choose_solver,
    direct_solver,
    factorise,
)

__all__ = [
    "CUTOFF",
    "DIRECT_MAX_WIDTH",
    "SOLVERS",
    "Factor",
    "Gram",
    "IterativeFactor",
    "NormalEquations",
    "NormalSums",
    "Solution",
    "choose_solver",
    "direct_solver",
    "factorise",
]
