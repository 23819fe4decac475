"""Choosing a ridge by how well it predicts rows that the fit has not seen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.graph import Features, Graph
from jax_filler.graph.features import keep_rows, transposed_linear
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import Gram, NormalEquations
from jax_filler.linalg.solvers import SVD_MAX_WIDTH
from jax_filler.ops import SparseMatrix, tall

# In mean eigenvalues of `HᵀH`, from the strongest: each solution starts the next.
RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.0)
_STRIDE = 10
# Columns of a smaller mean variance differ by rounding alone.
_FLAT = 1e-8
_ROUNDING = 4e-7  # of the largest eigenvalue: ten times what float32 does to the smallest


class Choice(NamedTuple):
    """The `ridge`, its `weights`, and the `gain`: how far they lower the held-out squared error."""

    ridge: jax.Array
    weights: jax.Array
    gain: jax.Array


class Spectrum(NamedTuple):
    """A centred `HᵀH` over so many `rows`, its eigendecomposition, and some rows, rotated."""

    gram: jax.Array
    values: jax.Array
    vectors: jax.Array
    probes: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, gram: jax.Array, probes: jax.Array, count: jax.Array) -> "Spectrum":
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
        """By the exact leave-one-out error of the probes in `mask`, for their centred `targets`.

        In the weights that it returns, each column then bears its entry of `shares` of that ridge.
        """
        rotated, unit = self.vectors.T @ right, jnp.maximum(self.values.mean(), _FLAT * self.rows)
        inverses = 1 / (self.values + ridges[:, None] * unit)
        leverages = inverses @ (self.probes**2).T + 1 / self.rows  # the last is the intercept's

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


def is_held_out(graph: Graph) -> jax.Array:
    return graph.node_mask & (graph.node_ids() % _STRIDE == 0)


def _held_out_rows(h: Features, graph: Graph, targets: jax.Array) -> tuple[Any, ...]:
    """`h`, a mask and the targets. Where rows cannot be sliced out, the mask tells them."""
    if isinstance(h, SparseMatrix) or graph.sender_ids is not None:
        return h, is_held_out(graph), targets
    return tuple(array[::_STRIDE] for array in (h, graph.node_mask, targets))


def choose_ridge(
    fitted: tuple[NormalEquations, jax.Array],
    held_out: tuple[NormalEquations, jax.Array],
    ridges: jax.Array,
) -> Choice:
    """Goes down the `ridges` for as long as the held-out error falls, or until one is NaN.

    `fitted` and `held_out` are each `HᵀH` and `Hᵀ targets` over their rows.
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
    """The best of `RIDGES` for `h W = targets`. Both are zero outside the graph's `node_mask`."""
    rows, is_held, held_targets = _held_out_rows(h, graph, targets)
    held_h: Any = keep_rows(rows, is_held)
    held_right = transposed_linear(held_h, held_targets)
    most: NormalEquations
    held: NormalEquations
    if isinstance(h, SparseMatrix) or h.shape[1] > min(len(h), SVD_MAX_WIDTH):
        most, held = map(IterativeFactor.of, (keep_rows(h, ~is_held_out(graph)), held_h))
    else:
        held = Gram(tall.gram(held_h))
        most = Gram(tall.gram(h) - held.matrix)
    right = transposed_linear(h, targets) - held_right
    return choose_ridge((most, right), (held, held_right), jnp.array(RIDGES, right.dtype)).ridge
