"""Least squares: factorise a matrix once, then solve for many targets."""

from jax_filler.linalg.factor import CUTOFF, Factor, Solution
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import Gram, NormalEquations
from jax_filler.linalg.solvers import SOLVERS, SVD_MAX_WIDTH, choose_solver, factorise

__all__ = [
    "CUTOFF",
    "SOLVERS",
    "SVD_MAX_WIDTH",
    "Factor",
    "Gram",
    "IterativeFactor",
    "NormalEquations",
    "Solution",
    "choose_solver",
    "factorise",
]
