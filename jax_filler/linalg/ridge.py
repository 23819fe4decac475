"""Chooses the strength of a ridge regression by how well it predicts rows that it has not seen.

There are two ways. `choose_ridge` and `ridge_for` measure the error on held-out rows, and work with
any `NormalEquations`. `Spectrum` computes leave-one-out errors from an eigendecomposition.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, keep_rows, transposed_linear
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import Gram, NormalEquations
from jax_filler.linalg.solvers import SVD_MAX_WIDTH
from jax_filler.ops import SparseMatrix, tall

# The candidates, as multiples of the mean eigenvalue of `HᵀH`. The strongest comes first, and each
# solution is the starting guess for the next.
RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.0)
_STRIDE = 10
# Columns of a smaller mean variance differ by rounding alone.
_FLAT = 1e-8
# The least damping, as a share of the largest eigenvalue. It is ten times the error that float32
# makes in the smallest eigenvalue.
_ROUNDING = 4e-7


class Choice(NamedTuple):
    """The outcome of a search for the best ridge.

    Attributes:
        ridge: The chosen strength, as a multiple of the mean eigenvalue of `HᵀH`.
        weights: `[width, outputs]`, the solution at that strength.
        gain: How far the squared error on unseen rows lies below that of predicting zeros.
    """

    ridge: jax.Array
    weights: jax.Array
    gain: jax.Array


class Spectrum(NamedTuple):
    """The eigendecomposition of `HᵀH` for a centred `H`, which makes each further ridge cheap.

    Attributes:
        gram: `[width, width]`, the matrix `HᵀH`.
        values: `[width]`, its eigenvalues, clipped at zero.
        vectors: `[width, width]`, its eigenvectors, as columns.
        probes: `[probes, width]`, the rows of `H` on which errors are measured, in the basis of the
            eigenvectors.
        rows: The number of rows of `H`.
    """

    gram: jax.Array
    values: jax.Array
    vectors: jax.Array
    probes: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, gram: jax.Array, probes: jax.Array, count: jax.Array) -> "Spectrum":
        """Decomposes `gram`, a sum over `count` centred rows, of which `probes` holds some."""
        values, vectors = jnp.linalg.eigh(gram)
        return cls(gram, jnp.maximum(values, 0), vectors, probes @ vectors, count)

    def choose_ridge(
        self,
        right: jax.Array,
        targets: jax.Array,
        mask: jax.Array,
        ridges: jax.Array,
        shares: jax.Array,
    ) -> Choice:
        """Chooses the ridge that gives the probes the least exact leave-one-out error.

        Args:
            right: `[width, outputs]`, the product of `Hᵀ` and the centred targets of all rows.
            targets: `[probes, outputs]`, the centred targets of the probes.
            mask: `[probes]`, True for the probes whose error counts.
            ridges: The candidates. A NaN among them is passed over.
            shares: `[width]`, a factor on the chosen ridge for each column. It applies to the
                weights that are returned, and plays no part in the choice.
        """
        rotated, unit = self.vectors.T @ right, jnp.maximum(self.values.mean(), _FLAT * self.rows)
        inverses = 1 / (self.values + ridges[:, None] * unit)
        leverages = inverses @ (self.probes**2).T + 1 / self.rows  # the intercept adds 1 / rows

        def error(inverse: jax.Array, leverage: jax.Array) -> jax.Array:
            residuals = targets - self.probes @ (inverse[:, None] * rotated)
            return ((residuals**2).sum(axis=1) / (1 - leverage) ** 2).sum(where=mask)

        errors = lax.map(lambda both: error(*both), (inverses, leverages))
        best = jnp.where(jnp.isnan(errors), jnp.inf, errors).argmin()
        # A TPU's decomposition is good enough to choose by, but its weights would be 9% off.
        damping = jnp.maximum(ridges[best] * unit, _ROUNDING * self.values.max())
        factor = jax.scipy.linalg.cho_factor(self.gram + jnp.diag(damping * shares))
        weights = jax.scipy.linalg.cho_solve(factor, right)
        return Choice(ridges[best], weights, (targets**2).sum() - errors[best])


def is_held_out(graph: Graph, first_id: int | jax.Array = 0) -> jax.Array:
    """Returns a mask of the nodes that judge a ridge: those whose id is a multiple of ten.

    In a stream, the ids go on from batch to batch, and `first_id` is that of this batch's first.
    """
    return graph.node_mask & ((first_id + graph.node_ids()) % _STRIDE == 0)


def _held_out_rows(
    h: Features, graph: Graph, targets: jax.Array
) -> tuple[Features, jax.Array, jax.Array]:
    """Returns features, a mask and targets, in which the mask marks the held-out rows.

    Every tenth row is sliced out where that is possible. Otherwise all rows are returned.
    """
    if isinstance(h, SparseMatrix) or graph.sender_ids is not None:
        return h, is_held_out(graph), targets
    return h[::_STRIDE], graph.node_mask[::_STRIDE], targets[::_STRIDE]


def choose_ridge(
    fitted: tuple[NormalEquations, jax.Array],
    held_out: tuple[NormalEquations, jax.Array],
    ridges: jax.Array,
) -> Choice:
    """Tries the `ridges` in order for as long as the held-out error falls, and returns the best.

    Args:
        fitted: `HᵀH` and `Hᵀ targets` over the rows to which the weights are fitted.
        held_out: The same pair over the rows on which the error is measured.
        ridges: The candidates, strongest first. A NaN ends the list early.
    """
    (equations, right), (held_equations, held_right) = fitted, held_out
    ridges = jnp.append(ridges, jnp.nan)

    def step(state: tuple[jax.Array, Choice]) -> tuple[jax.Array, Choice]:
        place, best = state
        weights, _ = equations.solve_normal(right, ridges[place], best.weights)
        gain = (weights * (2 * held_right - held_equations.times(weights))).sum()
        better = place + 1, Choice(ridges[place], weights, gain)
        return lax.cond(gain > best.gain, lambda: better, lambda: (len(ridges) - 1, best))

    start = jnp.int32(0), Choice(ridges[0], jnp.zeros_like(right), jnp.float32(-jnp.inf))
    return lax.while_loop(lambda state: ~jnp.isnan(ridges[state[0]]), step, start)[1]


def ridge_for(h: Features, graph: Graph, targets: jax.Array) -> jax.Array:
    """Returns the one of `RIDGES` with which `h W = targets` best predicts the held-out nodes.

    Both `h` and `targets` must be zero in the rows outside the graph's `node_mask`.
    """
    rows, is_held, held_targets = _held_out_rows(h, graph, targets)
    held_h = keep_rows(rows, is_held)
    held_right = transposed_linear(held_h, held_targets)
    most: NormalEquations
    held: NormalEquations
    if isinstance(h, SparseMatrix) or h.shape[1] > min(len(h), SVD_MAX_WIDTH):
        most, held = map(IterativeFactor.of, (keep_rows(h, ~is_held_out(graph)), held_h))
    else:
        held = Gram(tall.gram(dense(held_h)))
        most = Gram(tall.gram(h) - held.matrix)
    right = transposed_linear(h, targets) - held_right
    return choose_ridge((most, right), (held, held_right), jnp.array(RIDGES, right.dtype)).ridge
