"""The interface that all least-squares solvers share, and their common limit on conditioning.

`direct.py` and `iterative.py` each define a `Factor`, and `solvers.py` chooses between them.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

Ridge = float | jax.Array

# Every solver suppresses directions whose singular value is below this share of the largest. To fit
# them takes large weights that cancel each other, which fails once an accelerator has rounded the
# factors of a product.
CUTOFF = 3e-3


class Solution(NamedTuple):
    """The result of a least-squares solve.

    Attributes:
        weights: `[width, outputs]`, the fitted weights.
        converged: Whether an iterative solver reached its tolerance. A direct solver gives True.
    """

    weights: jax.Array
    converged: jax.Array | bool = True


def least_damping(times: Callable[[jax.Array], jax.Array], diagonal: jax.Array) -> jax.Array:
    """Returns the smallest multiple of the identity that a solver should add to `HᵀH`.

    For a solver that sees no singular values, this bounds the weights as `CUTOFF` does. It is
    `(CUTOFF / 2)²` times the largest eigenvalue of `HᵀH`, which three steps of the power method
    estimate from below.

    Args:
        times: A function that multiplies by `HᵀH`.
        diagonal: `[width]`, the diagonal of `HᵀH`.
    """

    def power_step(_: int, vector: jax.Array) -> jax.Array:
        unit = vector / jnp.maximum(abs(vector).max(), 1e-30)
        return times(unit / jnp.maximum(jnp.linalg.norm(unit), 1))

    image = jax.lax.stop_gradient(jax.lax.fori_loop(0, 3, power_step, diagonal[:, None]))
    unit = jnp.maximum(jax.lax.stop_gradient(diagonal).max(), 1e-30)  # its square may overflow
    return (CUTOFF / 2) ** 2 * unit * jnp.maximum(jnp.linalg.norm(image / unit), 1)


class Factor:
    """A matrix `H [rows, width]`, with the work done that solves for any targets can share.

    Subclasses are pytrees. Each defines `attempt`, and gives its name in `solver`.
    """

    solver: ClassVar[str]

    @property
    def rank(self) -> jax.Array | None:
        """The number of singular directions of `H` that are used, if the solver knows it."""
        return None

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        """Solves the problem that `solve` states. Subclasses define this method.

        It is called through `solution`, so it may count on matrix products at full precision.
        """
        raise NotImplementedError

    def solution(
        self, targets: jax.Array, ridge: Ridge = 0.0, guess: jax.Array | None = None
    ) -> Solution:
        """Returns the weights of `solve`, together with whether the solver converged."""
        with jax.default_matmul_precision("highest"):
            return self.attempt(targets, ridge, guess)

    def solve(
        self, targets: jax.Array, ridge: Ridge = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        """Returns the `W [width, outputs]` that minimises `|H W - targets|² + ridge m |W|²`.

        `m` is the mean eigenvalue of `HᵀH`, so `ridge` does not depend on the features' scale. A
        `guess` at `W` saves an iterative solver steps. It need only be right up to a factor for
        each column.
        """
        return self.solution(targets, ridge, guess).weights
