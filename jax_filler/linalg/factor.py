"""The interface that all solvers share, and the choice between them."""

from typing import Protocol

import jax

from jax_filler.errors import check_choice
from jax_filler.graph import Features
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.svd import SvdFactor

SOLVERS = ("auto", "svd", "iterative")

# An SVD's cost grows with the cube of the width, and near 4,096 it compiles for minutes on a TPU.
SVD_MAX_WIDTH = 3000


class Factor(Protocol):
    """A matrix `H [rows, width]`, ready for least squares. It is a pytree."""

    @property
    def solver(self) -> str: ...

    @property
    def rank(self) -> jax.Array | None:
        """How many directions of `H` the solution uses, if the solver knows."""
        ...

    def solve(
        self, targets: jax.Array, ridge: float | jax.Array = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        """The `W [width, outputs]` that minimises `|H W - targets|² + ridge m |W|²`.

        `m` is the mean eigenvalue of `HᵀH`, so `ridge` does not depend on the features' scale.
        A `guess`, right up to a factor for each column, saves an iterative solver its steps.
        """
        ...


def choose_solver(solver: str, width: int) -> str:
    """Resolves `"auto"`. The rule is the same on every device."""
    check_choice("solver", solver, SOLVERS)
    if solver != "auto":
        return solver
    return "svd" if width <= SVD_MAX_WIDTH else "iterative"


def factorise(h: Features, solver: str = "auto") -> Factor:
    """Does the work that depends on `h` alone. Pure, and at full precision on every device."""
    return (SvdFactor if choose_solver(solver, h.shape[1]) == "svd" else IterativeFactor).of(h)
