"""Chooses the strength of a ridge regression by how well it predicts rows that it has not seen.

There are two ways. `choose_ridge` and `ridge_for` measure the error on held-out rows, and work with
any `NormalEquations`. `Centred` leaves out one row at a time, by a Cholesky factorisation for each
ridge. It also finds how many of the leading columns are needed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, keep_rows, transposed_linear
from jax_filler.linalg.direct import Gram
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.linalg.normal import NormalEquations
from jax_filler.linalg.solvers import DIRECT_MAX_WIDTH
from jax_filler.ops import SparseMatrix, tall

# The candidates, as multiples of the mean eigenvalue of `HᵀH`. The strongest comes first, and each
# solution is the starting guess for the next.
RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.0)
_STRIDE = 10
# Columns of a smaller mean variance differ by rounding alone.
_FLAT = 1e-8
# The least damping, as a share of the sum of the eigenvalues. It is ten times the error that
# float32 makes in the smallest one.
_ROUNDING = 4e-7
# Fewer columns are preferred unless they raise the error by more than this share of it. Where the
# features explain less than they leave, it is a share of what they explain.
_TOLERATED = 0.01
# The squared error is smooth in the ridge, so this many probes are enough to choose one.
_PROBES_FOR_RIDGE = 1024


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


class Probes(NamedTuple):
    """Some of a regression's rows, on which its error is measured.

    Attributes:
        h: `[probes, width]`, their centred inputs.
        targets: `[probes, outputs]`, their centred targets.
        mask: `[probes]`, True for those whose error counts. The others' targets are zero.
    """

    h: jax.Array
    targets: jax.Array
    mask: jax.Array


class Centred(NamedTuple):
    """A regression on centred rows, whose leave-one-out errors can be computed exactly.

    Attributes:
        gram: `[width, width]`, the matrix `HᵀH`.
        right: `[width, outputs]`, the product of `Hᵀ` and the targets.
        num_rows: The number of rows of `H`.
    """

    gram: jax.Array
    right: jax.Array
    num_rows: jax.Array

    def choose(
        self,
        probes: Probes,
        ridges: jax.Array,
        widths: Sequence[int],
        error: Callable[[jax.Array], jax.Array],
        shares: jax.Array,
    ) -> tuple[Choice, jax.Array]:
        """Chooses a ridge, and then the fewest leading columns whose error is near the least.

        Args:
            probes: The rows that are left out in turn.
            ridges: The candidates, of which that with the least squared error wins. A NaN among
                them is passed over.
            widths: The numbers of columns to choose from, rising to all of them.
            error: Maps the probes' residuals to the error `[probes]` that the width is chosen by.
            shares: `[width]`, a factor on the chosen ridge for each column. It applies to the
                weights that are returned, and plays no part in the choice.

        Returns:
            The choice, whose weights are zero beyond the chosen width, and that width.
        """
        size, trace = len(self.gram), jnp.trace(self.gram)
        unit = jnp.maximum(trace / size, _FLAT * self.num_rows)
        dampings = jnp.maximum(ridges * unit, _ROUNDING * trace)
        few = Probes(*(array[:_PROBES_FOR_RIDGE] for array in probes))

        def squares(damping: jax.Array) -> jax.Array:
            return (self._residuals(few, damping, [size]) ** 2).sum()

        def unless_nan(damping: jax.Array) -> jax.Array:
            return lax.cond(jnp.isnan(damping), lambda nan: nan, squares, damping)

        best = jnp.nan_to_num(lax.map(unless_nan, dampings), nan=jnp.inf).argmin()
        residuals = self._residuals(probes, dampings[best], widths)
        errors = jax.vmap(error)(residuals).sum(axis=1, where=probes.mask)
        explained = error(probes.targets).sum(where=probes.mask) - errors.min()
        fewest = (errors - errors.min() <= _TOLERATED * explained.clip(0, errors.min())).argmax()
        is_used = jnp.arange(size) < (width := jnp.array(widths)[fewest])
        damped = self.gram * jnp.outer(is_used, is_used) + jnp.diag(dampings[best] * shares)
        weights = cho_solve(cho_factor(damped), self.right * is_used[:, None])
        gain = (probes.targets**2 - residuals[fewest] ** 2).sum()
        return Choice(ridges[best], weights, gain), width

    def _residuals(self, probes: Probes, damping: jax.Array, widths: Sequence[int]) -> jax.Array:
        """Returns `[widths, probes, outputs]`: each probe's residual in the fit that lacks it.

        The leading part of a Cholesky factor is the factor of the leading columns, so one
        factorisation serves all widths.
        """
        lower = jnp.linalg.cholesky(self.gram + damping * jnp.eye(len(self.gram), dtype="float32"))
        both = jnp.concatenate([probes.h.T, self.right], axis=1)
        rows, weights = jnp.split(solve_triangular(lower, both, lower=True), [len(probes.h)], 1)
        residuals, leverages, found = probes.targets, 1 / self.num_rows, []  # that of the intercept
        for start, end in itertools.pairwise((0, *widths)):
            residuals -= rows[start:end].T @ weights[start:end]
            leverages += (rows[start:end] ** 2).sum(axis=0)
            found.append(jnp.where(probes.mask[:, None], residuals / (1 - leverages[:, None]), 0))
        return jnp.stack(found)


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
    if isinstance(h, SparseMatrix) or h.shape[1] > min(len(h), DIRECT_MAX_WIDTH):
        most, held = map(IterativeFactor.of, (keep_rows(h, ~is_held_out(graph)), held_h))
    else:
        held = Gram(tall.gram(dense(held_h)))
        most = Gram(tall.gram(h) - held.matrix)
    right = transposed_linear(h, targets) - held_right
    return choose_ridge((most, right), (held, held_right), jnp.array(RIDGES, right.dtype)).ridge
