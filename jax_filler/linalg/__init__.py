"""Least squares: factorise a matrix once, then solve for many targets."""

from jax_filler.linalg.factor import Factor, Solution
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import Gram
from jax_filler.linalg.ridge import choose_ridge
from jax_filler.linalg.solvers import SOLVERS, SVD_MAX_WIDTH, choose_solver, factorise

__all__ = [
    "SOLVERS",
    "SVD_MAX_WIDTH",
    "Factor",
    "Gram",
    "IterativeFactor",
    "Solution",
    "choose_ridge",
    "choose_solver",
    "factorise",
]
