"""Choosing the ridge by how well it predicts rows that the fit has not seen. No labels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.graph import Features
from jax_filler.graph.features import keep_rows, linear, transposed_linear
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.ops import bits, tall

# In mean eigenvalues of `HᵀH`, from the strongest: each solution starts the next.
RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.0)
HELD_OUT_SHARE = 0.1
_WIDEST_GRAM = 3000


def choose_ridge(h: Features, target: jax.Array, key: jax.Array) -> float:
    """Weakens the ridge for as long as that lowers the error on a held-out tenth of the rows.

    It always solves iteratively: with a ridge that takes few steps, and no second SVD.
    """
    factor, right, h, held = _problem(h, target, key)
    solution, best, lowest = jnp.zeros_like(right), RIDGES[0], np.inf
    for ridge in RIDGES:
        solution, error = _held_out_error(factor, right, h, target, held, ridge, solution)
        if not float(error) < lowest:
            break
        best, lowest = ridge, float(error)
    return best


@jax.jit
@jax.default_matmul_precision("highest")
def _problem(
    h: Features, target: jax.Array, key: jax.Array
) -> tuple[IterativeFactor, jax.Array, Features, jax.Array]:
    h = scale_columns(h, column_scales(h))
    fitted = bits.survives(bits.position_bits(key, jnp.arange(len(target))), HELD_OUT_SHARE)
    rows = keep_rows(h, fitted)
    factor = IterativeFactor.of(rows)
    if isinstance(rows, jax.Array) and rows.shape[1] <= min(len(rows), _WIDEST_GRAM):
        factor = dataclasses.replace(factor, gram=tall.gram(rows))
    return factor, transposed_linear(rows, target), h, ~fitted


@jax.jit
@jax.default_matmul_precision("highest")
def _held_out_error(
    factor: IterativeFactor,
    right: jax.Array,
    h: Features,
    target: jax.Array,
    held: jax.Array,
    ridge: float,
    guess: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    solution, _ = factor.solve_normal(right, ridge, guess)
    return solution, jnp.where(held[:, None], (linear(h, solution) - target) ** 2, 0).sum()
