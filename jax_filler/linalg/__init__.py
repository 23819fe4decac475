"""Least squares: factorise a matrix once, then solve for many targets."""

from jax_filler.linalg.factor import SOLVERS, SVD_MAX_WIDTH, Factor, choose_solver, factorise

__all__ = ["SOLVERS", "SVD_MAX_WIDTH", "Factor", "choose_solver", "factorise"]
