"""A student's ridge regression with an intercept, from `phi(features)` to any targets.

`OnLandmarks` serves dense features, and `OnColumns` sparse ones. In both, `of` does the work that
depends only on the features, and `solve` then chooses a ridge and fits one set of targets.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from jax_filler.core import Arrays
from jax_filler.core.kinds.feature_map import (
    fit_dense,
    fit_sparse,
    phi,
    ridge_shares,
    sum_over_rows,
)
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense, keep_rows, transposed_linear
from jax_filler.linalg import IterativeFactor
from jax_filler.linalg.ridge import Spectrum, choose_ridge, is_held_out
from jax_filler.ops import tall
from jax_filler.ops.rows import take_rows

# With some thirty rows for each landmark, more would hardly change a student.
MOST_ROWS = 65_536
_PROBES = 4096


class Regressed(NamedTuple):
    """A fitted regression, which predicts `phi(features) @ weights + bias`.

    Attributes:
        weights: `[columns of phi, outputs]`.
        bias: `[outputs]`.
        ridge: the chosen penalty, as a multiple of the mean eigenvalue of the Gram matrix.
        explained: the share of the targets' variance that is explained on held-out rows.
        converged: false if an iterative solver ran out of steps.
    """

    weights: jax.Array
    bias: jax.Array
    ridge: jax.Array
    explained: jax.Array
    converged: jax.Array | bool


class OnLandmarks(NamedTuple):
    """The regression for dense features, fitted on a sample of at most `MOST_ROWS` nodes.

    One eigendecomposition of the Gram matrix gives the leave-one-out error of every ridge. That
    error is measured on the first `_PROBES` rows of the sample, the *probes*.

    Attributes:
        arrays: the arrays of `phi`.
        sample: `[rows]`, the nodes that the regression learns from, shuffled.
        is_counted: `[rows]`, false for the entries that only pad the sample.
        mean: the mean of `phi` over the sample.
        spectrum: the decomposed Gram matrix of the centred `phi`, with the probes.
    """

    arrays: Arrays
    sample: jax.Array
    is_counted: jax.Array
    mean: jax.Array
    spectrum: Spectrum

    @classmethod
    def of(
        cls, h: Features, sample: jax.Array, mask: jax.Array, landmarks: int, are_words: bool
    ) -> "OnLandmarks":
        """Fits `phi` on the sampled rows that `mask` counts, and decomposes its Gram matrix."""
        rows, count = take_rows(dense(h), sample), mask.sum(dtype=jnp.float32)
        arrays = fit_dense(rows, mask, landmarks, are_words)
        probes = phi(arrays, rows[:_PROBES])
        near = probes.mean(axis=0)  # taken off first, so that centring cancels no digits

        def moments(rows: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
            centred = cast(jax.Array, keep_rows(phi(arrays, rows) - near, mask))
            return tall.gram(centred), centred.sum(axis=0)

        products, sums = sum_over_rows(moments, rows, mask)
        mean, gram = near + sums / count, products - jnp.outer(sums, sums) / count
        return cls(arrays, sample, mask, mean, Spectrum.of(gram, probes - mean, count))

    def solve(
        self, h: Features, targets: jax.Array, ridges: jax.Array, has_trend: bool
    ) -> Regressed:
        """Fits `targets [nodes, outputs]` with the ridge that has the least leave-one-out error.

        `has_trend` eases the penalty on the linear columns, as `ridge_shares` explains.
        """
        mask, (rows, wanted) = self.is_counted, take_rows((dense(h), targets), self.sample)
        offset = wanted.mean(axis=0, where=mask[:, None])
        centred = cast(jax.Array, keep_rows(wanted - offset, mask))

        def products(rows: jax.Array, centred: jax.Array) -> jax.Array:
            return transposed_linear(phi(self.arrays, rows) - self.mean, centred)

        right = sum_over_rows(products, rows, centred)
        shares = ridge_shares(self.arrays, len(right), has_trend)
        choice = self.spectrum.choose_ridge(
            right, centred[:_PROBES], mask[:_PROBES], ridges, shares
        )
        explained = _share(choice.gain, (centred[:_PROBES] ** 2).sum())
        bias = offset - self.mean @ choice.weights
        return Regressed(choice.weights, bias, choice.ridge, explained, True)


class OnColumns(NamedTuple):
    """The regression for sparse features, solved by conjugate gradients.

    Every tenth node is held out to choose the ridge. The final fit then uses all nodes.

    Attributes:
        arrays: the arrays of `phi`.
        masks: `[3, nodes]`: all nodes, those that the trial fits use, and the held-out ones.
        means: `[3, features]`, the mean of `phi` over each of the three masks.
        equations: the normal equations of the centred `phi`, over each of the three masks.
    """

    arrays: Arrays
    masks: jax.Array
    means: jax.Array
    equations: tuple[IterativeFactor, ...]

    @classmethod
    def of(cls, graph: Graph, are_counts: bool) -> "OnColumns":
        """Fits `phi` on the graph's nodes, and sets up the normal equations."""
        h, mask = keep_rows(graph.nodes, graph.node_mask), graph.node_mask
        arrays, held = fit_sparse(h, mask, are_counts), is_held_out(graph)
        masks, features = jnp.stack([mask, mask & ~held, held]), phi(arrays, h)
        counts = jnp.maximum(masks.sum(axis=1, dtype=jnp.float32), 1)
        means = (transposed_linear(features, masks.T.astype(jnp.float32)) / counts).T
        parts = features, *(keep_rows(features, rows) for rows in masks[1:])
        return cls(arrays, masks, means, tuple(map(IterativeFactor.centred, parts, means, counts)))

    def solve(
        self, h: Features, targets: jax.Array, ridges: jax.Array, has_trend: bool
    ) -> Regressed:
        """Fits `targets [nodes, outputs]`, trying `ridges` in turn while the held-out error falls.

        `h` and `has_trend` are not used. They keep the signature the same as `OnLandmarks.solve`.
        """
        rows = self.masks[:, :, None]
        offsets = jnp.where(rows, targets, 0).sum(axis=1) / jnp.maximum(rows.sum(axis=1), 1)
        centred = jnp.where(rows, targets - offsets[:, None], 0)
        parts = zip(self.equations, centred, strict=True)
        (whole, right), *trial = ((e, transposed_linear(e.h, part)) for e, part in parts)
        choice = choose_ridge(trial[0], trial[1], ridges)
        weights, converged = whole.solve_normal(right, choice.ridge, choice.weights)
        explained = _share(choice.gain, (centred[2] ** 2).sum())
        bias = offsets[0] - self.means[0] @ weights
        return Regressed(weights, bias, choice.ridge, explained, converged)


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.where(whole > 0, part / whole, 0)
