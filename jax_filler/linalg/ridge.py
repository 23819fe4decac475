"""Choosing the ridge by how well it predicts rows that the fit has not seen. No labels."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.graph import Features
from jax_filler.graph.features import keep_rows
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.ops import bits

# In mean eigenvalues of `HᵀH`, from the strongest: each solution starts the next.
RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.0)
HELD_OUT_SHARE = 0.1


def choose_ridge(h: Features, target: jax.Array, key: jax.Array) -> float:
    """Weakens the ridge for as long as that lowers the error on a held-out tenth of the rows.

    It always solves iteratively: with a ridge that takes few steps, and no second SVD.
    """
    solution = np.zeros((h.shape[1], target.shape[1]), np.float32)
    best, lowest = RIDGES[0], np.inf
    for ridge in RIDGES:
        solution, error = _held_out_error(h, target, ridge, solution, key)
        if not float(error) < lowest:
            break
        best, lowest = ridge, float(error)
    return best


@jax.jit
def _held_out_error(
    h: Features, target: jax.Array, ridge: float, guess: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    h = scale_columns(h, column_scales(h))
    fitted = bits.survives(bits.position_bits(key, jnp.arange(len(target))), HELD_OUT_SHARE)
    factor = IterativeFactor.of(keep_rows(h, fitted))
    solution = factor.solve(jnp.where(fitted[:, None], target, 0), ridge, guess)
    with jax.default_matmul_precision("highest"):
        return solution, jnp.where(fitted[:, None], 0, (h @ solution - target) ** 2).sum()
