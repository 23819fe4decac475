"""A student's ridge regression with an intercept, from `phi(features)` to any targets.

`OnLandmarks` serves dense features, and `OnColumns` sparse ones. Each is made once for a graph's
features. Its `solve` then fits one set of targets, on that graph or on one that hides some of its
nodes, as `harden`'s trial fits do.
"""

import dataclasses
import functools
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp

from jax_filler.core import Arrays
from jax_filler.core.kinds.feature_map import (
    fit_dense,
    fit_sparse,
    for_student,
    phi,
    ridge_shares,
    sum_over_rows,
)
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, keep_rows, transposed_linear
from jax_filler.linalg import IterativeFactor
from jax_filler.linalg.ridge import Centred, Probes, choose_ridge, is_held_out
from jax_filler.ops import tall
from jax_filler.ops.rows import take_rows

# With some sixty rows for each landmark, more would hardly change a student.
MOST_ROWS = 65_536
_PROBES = 4096


class Targets(NamedTuple):
    """What a regression is to predict.

    Attributes:
        rows: `[nodes, outputs]`.
        classes: how many of the first columns are the probabilities of one node's classes, or 0.
        has_trend: whether to ease the penalty on the linear columns, as `ridge_shares` explains.
    """

    rows: jax.Array
    classes: int
    has_trend: bool


class Regressed(NamedTuple):
    """A fitted regression.

    Attributes:
        student: the arrays of `phi`, with the `kernel` and the `bias`.
        ridge: the chosen penalty, as a multiple of the mean eigenvalue of the Gram matrix.
        explained: the share of the targets' variance that is explained on held-out rows.
        converged: false if an iterative solver ran out of steps.
        landmarks: how many of the landmarks have a weight, if there are any.
    """

    student: Arrays
    ridge: jax.Array
    explained: jax.Array
    converged: jax.Array | bool = True
    landmarks: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnLandmarks:
    """The regression for dense features, fitted on a sample of at most `MOST_ROWS` nodes.

    The Gram matrix is summed once, and a fit that hides some nodes subtracts theirs. The ridge and
    the number of landmarks are chosen by the leave-one-out error of the sample's first rows.

    Attributes:
        arrays: the arrays of `phi`.
        sample: `[rows]`, the nodes that the regression learns from, shuffled.
        rows: `[rows, features]`, their features.
        is_counted: `[rows]`, false for the entries that only pad the sample.
        origin: a point near the mean of `phi`. It is taken off first, so that centring cancels no
            digits.
        moments: the Gram matrix and the column sums of `phi - origin`.
        tiers: the numbers of landmarks to choose from.
    """

    arrays: Arrays
    sample: jax.Array
    rows: jax.Array
    is_counted: jax.Array
    origin: jax.Array
    moments: tuple[jax.Array, jax.Array]
    tiers: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        h: Features,
        sample: jax.Array,
        is_counted: jax.Array,
        tiers: tuple[int, ...],
        are_words: bool,
    ) -> Self:
        """Fits `phi` on the counted rows of the sample, and sums its Gram matrix."""
        rows = take_rows(dense(h), sample)
        arrays = fit_dense(rows, is_counted, tiers, are_words)
        origin = phi(arrays, rows[:_PROBES]).mean(axis=0)
        moments = _moments(arrays, origin, rows, is_counted)
        return cls(arrays, sample, rows, is_counted, origin, moments, tiers)

    def solve(self, graph: Graph, targets: Targets, ridges: jax.Array) -> Regressed:
        """Fits the targets on those nodes of the sample that the graph has."""
        is_present, wanted = take_rows((graph.node_mask, targets.rows), self.sample)
        mask, is_hidden = self.is_counted & is_present, self.is_counted & ~is_present
        hidden = _moments(self.arrays, self.origin, self.rows, is_hidden)
        products, sums = jax.tree.map(jnp.subtract, self.moments, hidden)
        count = mask.sum(dtype=jnp.float32)
        mean, gram = self.origin + sums / count, products - jnp.outer(sums, sums) / count
        offset = wanted.mean(axis=0, where=mask[:, None])
        centred = cast(jax.Array, keep_rows(wanted - offset, mask))

        def with_targets(rows: jax.Array, centred: jax.Array) -> jax.Array:
            return transposed_linear(phi(self.arrays, rows) - mean, centred)

        right = sum_over_rows(with_targets, self.rows, centred, where=mask)
        h = phi(self.arrays, self.rows[:_PROBES]) - mean
        probes, direct = Probes(h, centred[:_PROBES], mask[:_PROBES]), len(gram) - self.tiers[-1]
        widths = [direct + landmarks for landmarks in self.tiers]
        shares = ridge_shares(self.arrays, len(gram), targets.has_trend)
        error = functools.partial(_error, targets.classes, wanted[:_PROBES])
        choice, width = Centred(gram, right, count).choose(probes, ridges, widths, error, shares)
        kernel, bias = for_student(self.arrays, choice.weights), offset - mean @ choice.weights
        student = {**self.arrays, "kernel": kernel, "bias": bias}
        explained = _share(choice.gain, (probes.targets**2).sum())
        return Regressed(student, choice.ridge, explained, landmarks=width - direct)


def _error(classes: int, wanted: jax.Array, residuals: jax.Array) -> jax.Array:
    """Returns whether each row's likeliest class is missed or, without classes, its squared error.

    More landmarks go on lowering the squared error long after they have stopped changing classes.
    """
    if classes <= 2:  # Two classes are scored by their ranking.
        return (residuals**2).sum(axis=1)
    right, found = (rows[:, :classes].argmax(axis=1) for rows in (wanted, wanted - residuals))
    return (right != found).astype(jnp.float32)


def _moments(
    arrays: Arrays, origin: jax.Array, rows: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the Gram matrix and the column sums of `phi - origin`, over the rows in `mask`."""

    def of_block(rows: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = cast(jax.Array, keep_rows(phi(arrays, rows) - origin, mask))
        return tall.gram(moved), moved.sum(axis=0)

    return sum_over_rows(of_block, rows, mask, where=mask)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OnColumns:
    """The regression for sparse features, solved by conjugate gradients.

    Every tenth node is held out to choose the ridge. The final fit then uses all nodes. No matrix
    is formed, so fits have no work to share. `are_counts` is as in `fit_sparse`.
    """

    are_counts: bool

    def solve(self, graph: Graph, targets: Targets, ridges: jax.Array) -> Regressed:
        """Fits the targets, trying the `ridges` in turn while the held-out error falls."""
        h, mask = keep_rows(graph.nodes, graph.node_mask), graph.node_mask
        arrays, is_held = fit_sparse(h, mask, self.are_counts), is_held_out(graph)
        centred = functools.partial(_OnRows.of, phi(arrays, h), targets.rows)
        whole, most, held = map(centred, (mask, mask & ~is_held, is_held))
        choice = choose_ridge(most.equations, held.equations, ridges)
        factor, right = whole.equations
        kernel, converged = factor.solve_normal(right, choice.ridge, choice.weights)
        student = {**arrays, "kernel": kernel, "bias": whole.offset - whole.mean @ kernel}
        return Regressed(student, choice.ridge, _share(choice.gain, held.squares), converged)


class _OnRows(NamedTuple):
    """A regression on some rows, whose inputs and targets are centred on those.

    Attributes:
        equations: `HᵀH` and `Hᵀ targets`.
        mean: the mean input.
        offset: the mean target.
        squares: the sum of the centred targets' squares.
    """

    equations: tuple[IterativeFactor, jax.Array]
    mean: jax.Array
    offset: jax.Array
    squares: jax.Array

    @classmethod
    def of(cls, inputs: Features, targets: jax.Array, mask: jax.Array) -> Self:
        h, count = keep_rows(inputs, mask), jnp.maximum(mask.sum(dtype=jnp.float32), 1)
        mean = transposed_linear(h, jnp.ones((len(mask), 1), jnp.float32))[:, 0] / count
        offset = jnp.where(mask[:, None], targets, 0).sum(axis=0) / count
        centred = jnp.where(mask[:, None], targets - offset, 0)
        equations = IterativeFactor.centred(h, mean, count), transposed_linear(h, centred)
        return cls(equations, mean, offset, (centred**2).sum())


Regression = OnLandmarks | OnColumns


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.where(whole > 0, part / whole, 0)
