"""Ridge regression from the normal equations `HᵀH W = Hᵀ targets` alone.

Both `HᵀH` and `Hᵀ targets` are sums over rows, so the rows of `H` need not all be in memory at
once: `NormalSums` adds them up batch by batch. `ridge.py` searches for a ridge through the
interface `NormalEquations`.
"""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from jax_filler.graph.features import Features, dense, transposed_linear
from jax_filler.linalg.direct import Gram, GramSvd
from jax_filler.linalg.factor import Ridge, Solution
from jax_filler.linalg.solvers import direct_solver
from jax_filler.linalg.units import column_sizes, scales_for
from jax_filler.ops import SparseMatrix, tall


class NormalEquations(Protocol):
    """The matrix `HᵀH`, which `Gram` stores and `IterativeFactor` applies without forming it."""

    def times(self, weights: jax.Array) -> jax.Array:
        """Returns `HᵀH weights`."""
        ...

    def solve_normal(self, right: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        """Solves the problem of `Factor.solve`, given `right = Hᵀ targets` in place of targets."""
        ...


class NormalSums(NamedTuple):
    """The normal equations of all rows seen so far. Their size does not depend on how many.

    Attributes:
        gram: `[width, width]`, the sum `HᵀH`.
        right: `[width, outputs]`, the sum `Hᵀ targets`.
        gram_excess: What rounding has added to `gram`. The next addition takes it out again, as in
            Kahan's summation, so the error does not grow with the number of batches.
        right_excess: The same for `right`.
        sizes: `[width]`, each column's largest absolute entry, or None if the columns are not to be
            rescaled as in `units.py`.
    """

    gram: jax.Array
    right: jax.Array
    gram_excess: jax.Array
    right_excess: jax.Array
    sizes: jax.Array | None

    @classmethod
    def zeros(cls, width: int, outputs: int, rescales: bool) -> Self:
        """Returns the sums of no rows."""
        sums = (jnp.zeros(shape, jnp.float32) for shape in [(width, width), (width, outputs)] * 2)
        return cls._make([*sums, jnp.zeros(width, jnp.float32) if rescales else None])

    def add(self, h: Features, targets: jax.Array) -> "NormalSums":
        """Returns the sums with the rows of `h` and their `targets`. Zero rows add nothing."""
        with jax.default_matmul_precision("highest"):
            gram = transposed_linear(h, dense(h)) if isinstance(h, SparseMatrix) else tall.gram(h)
            right = transposed_linear(h, targets)
        gram, gram_excess = _compensated_sum(self.gram, self.gram_excess, gram)
        right, right_excess = _compensated_sum(self.right, self.right_excess, right)
        sizes = None if self.sizes is None else jnp.maximum(self.sizes, column_sizes(h))
        return NormalSums(gram, right, gram_excess, right_excess, sizes)

    def scales(self) -> jax.Array:
        """Returns the factor for each column of `H`, `[width, 1]`."""
        ones = jnp.ones(len(self.gram), jnp.float32)
        return (ones if self.sizes is None else scales_for(self.sizes))[:, None]

    def scaled(self, scales: jax.Array) -> tuple[Gram, jax.Array]:
        """Returns `HᵀH` and `Hᵀ targets` for `H` with its columns times `scales [width, 1]`."""
        return Gram(scales * self.gram * scales.T), scales * self.right

    def solve(self, ridge: Ridge, solver: str) -> tuple[jax.Array, jax.Array | None]:
        """Returns the weights of `Factor.solve` for all rows, and the rank if the SVD found it.

        The other `solver` is Cholesky's, which solves the damped problem of `IterativeFactor`.
        `"auto"` takes it for a matrix that is too wide for the SVD.
        """
        equations, right = self.scaled(scales := self.scales())
        with jax.default_matmul_precision("highest"):
            if solver == "svd" or (solver == "auto" and direct_solver(len(right)) == "svd"):
                svd = GramSvd.of(equations.matrix)
                return scales * svd.solve(right, ridge, len(right)), svd.rank
            return scales * equations.solve_normal(right, ridge, None).weights, None


def _compensated_sum(
    total: jax.Array, excess: jax.Array, term: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `total + term` less the earlier `excess`, and what rounding has added this time."""
    term = term - excess
    new = total + term
    return new, (new - total) - term
