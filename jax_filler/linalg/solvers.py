"""The entry point for least squares: chooses a direct or the iterative solver for a matrix."""

import jax

from jax_filler.errors import check_choice
from jax_filler.graph import Features
from jax_filler.linalg.direct import DirectFactor
from jax_filler.linalg.factor import Factor
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.ops import SparseMatrix, backends

SOLVERS = ("auto", "svd", "cholesky", "iterative")

# A direct solver's cost grows with the cube of the width.
DIRECT_MAX_WIDTH = 3000
# From this width on, an SVD takes many times as long as iterating on a sparse matrix.
_WIDE = 1024
# With fewer rows for each column, iterating is slow to reach the SVD's solution.
_WELL_DETERMINED = 1.5


def direct_solver(width: int) -> str:
    """Returns `"svd"`, or `"cholesky"` for a matrix that is too wide for it on this device."""
    is_narrow = width <= min(DIRECT_MAX_WIDTH, backends.this_platform().widest_svd)
    return "svd" if is_narrow else "cholesky"


def choose_solver(solver: str, width: int, sparse_rows: int = 0) -> str:
    """Returns `solver`, with `"auto"` resolved by the matrix's shape.

    `sparse_rows` is the number of rows of a sparse matrix, and 0 for a dense one.
    """
    check_choice("solver", solver, SOLVERS)
    if solver != "auto":
        return solver
    agrees = width > _WIDE and sparse_rows >= _WELL_DETERMINED * width
    return "iterative" if agrees or width > DIRECT_MAX_WIDTH else direct_solver(width)


def factorise(h: Features, solver: str = "auto") -> Factor:
    """Does the part of a least-squares solve that depends on `h [rows, width]` alone.

    The function is pure, and multiplies at full precision on every device.
    """
    chosen = choose_solver(solver, h.shape[1], h.shape[0] * isinstance(h, SparseMatrix))
    with jax.default_matmul_precision("highest"):
        return IterativeFactor.of(h) if chosen == "iterative" else DirectFactor.of(h, chosen)
