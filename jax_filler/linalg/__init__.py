"""Least squares: factorise a matrix once, then solve for many targets.

The methods use this package to regress on node features `H [rows, width]`, dense or sparse.
`factorise` returns a `Factor`, whose `solve` gives the weights for any targets and any ridge.
"""

from jax_filler.linalg.factor import CUTOFF, Factor, Solution
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import Gram, NormalEquations, NormalSums
from jax_filler.linalg.solvers import SOLVERS, SVD_MAX_WIDTH, choose_solver, factorise

__all__ = [
    "CUTOFF",
    "SOLVERS",
    "SVD_MAX_WIDTH",
    "Factor",
    "Gram",
    "IterativeFactor",
    "NormalEquations",
    "NormalSums",
    "Solution",
    "choose_solver",
    "factorise",
]
