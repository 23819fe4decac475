"""Gathers and sorted segment sums in plain XLA: the back end that runs anywhere.

The others derive from it, and replace what they do better.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_filler.ops.index import SparseIndex

# Elements of the entries-by-features array that exist at once. A CPU wants them in its cache; an
# accelerator wants few, large kernels.
_CPU_SCRATCH = 1 << 16
_ACCELERATOR_SCRATCH = 1 << 26


@dataclasses.dataclass(frozen=True)
class Segment:
    """The primitives' computations. Arrays have a head axis, and none is empty."""

    name: ClassVar[str] = "segment"

    on_cpu: bool = False

    @property
    def description(self) -> str:
        return "sorted segment sums"

    @property
    def scratch(self) -> int:
        return _CPU_SCRATCH if self.on_cpu else _ACCELERATOR_SCRATCH

    def spmm(
        self, index: SparseIndex, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        n_out = index.shape[int(transpose)]
        stored = index.transposed if transpose else None

        def add_chunk(out: jax.Array, chunk: _Chunk) -> jax.Array:
            if stored is not None:
                order = chunk.of(stored.order)
                targets, sources = take(index.cols, order), chunk.of(stored.rows)
                weights = take(values, order)
            else:
                targets, sources = chunk.of(index.rows), chunk.of(index.cols)
                weights = chunk.of(values)
                if transpose:
                    targets, sources = sources, targets
            # Ids out of range are dropped, and these two keep sorted ids sorted.
            targets = jnp.where(chunk.positions < index.indptr[-1], targets, n_out)
            targets = jnp.where(chunk.is_new, targets, -1)
            return out.at[targets].add(
                weights[:, :, None] * take(x, sources).astype(values.dtype),
                indices_are_sorted=not transpose or stored is not None,
                mode="drop",
                wrap_negative_indices=False,
            )

        zeros = jnp.zeros((n_out, *x.shape[1:]), values.dtype)
        return self._over_chunks(index.nnz, x[0].size, add_chunk, zeros).astype(x.dtype)

    def sddmm(self, index: SparseIndex, a: jax.Array, b: jax.Array) -> jax.Array:
        dtype = jnp.promote_types(a.dtype, jnp.float32)

        def write_chunk(out: jax.Array, chunk: _Chunk) -> jax.Array:
            left, right = take(a, chunk.of(index.rows)), take(b, chunk.of(index.cols))
            dots = jnp.sum(left.astype(dtype) * right.astype(dtype), axis=-1)
            dots = jnp.where(chunk.positions[:, None] < index.indptr[-1], dots, 0)
            return jax.lax.dynamic_update_slice_in_dim(out, dots, chunk.start, 0)

        zeros = jnp.zeros((index.nnz, a.shape[1]), dtype)
        return self._over_chunks(index.nnz, a[0].size, write_chunk, zeros)

    def attention(
        self,
        index: SparseIndex,
        weights: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        *,
        slope: float,
    ) -> jax.Array:
        live = (weights > 0) & is_real(index)[:, None]
        scores = _add_ends(index, row_scores, col_scores)
        logits = jnp.where(live, jnp.where(scores > 0, scores, slope * scores), -jnp.inf)
        peaks = take(self.max_rows(index, logits), index.rows)
        shares = jnp.where(live, weights * jnp.exp(logits - peaks), 0)
        totals = take(self.sum_rows(index, shares), index.rows)
        return jnp.where(live, shares / totals, 0)

    def attention_tangent(
        self,
        index: SparseIndex,
        alpha: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        d_row_scores: jax.Array,
        d_col_scores: jax.Array,
        *,
        slope: float,
    ) -> jax.Array:
        d_scores = _add_ends(index, d_row_scores, d_col_scores)
        rising = _add_ends(index, row_scores, col_scores) > 0
        return self._through_softmax(index, alpha, jnp.where(rising, d_scores, slope * d_scores))

    def attention_cotangent(
        self,
        index: SparseIndex,
        alpha: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        d_alpha: jax.Array,
        *,
        slope: float,
    ) -> tuple[jax.Array, jax.Array]:
        d_logits = self._through_softmax(index, alpha, d_alpha)
        rising = _add_ends(index, row_scores, col_scores) > 0
        d_scores = jnp.where(rising, d_logits, slope * d_logits)
        return self.sum_rows(index, d_scores), self.sum_cols(index, d_scores)

    def sum_rows(self, index: SparseIndex, values: jax.Array) -> jax.Array:
        """`[nnz, H] -> [n_rows, H]`."""
        return jax.ops.segment_sum(values, _row_ids(index), index.shape[0], True)

    def max_rows(self, index: SparseIndex, values: jax.Array) -> jax.Array:
        """`[nnz, H] -> [n_rows, H]`, with minus infinity for an empty row."""
        return jax.ops.segment_max(values, _row_ids(index), index.shape[0], True)

    def sum_cols(self, index: SparseIndex, values: jax.Array) -> jax.Array:
        """`[nnz, H] -> [n_cols, H]`."""
        cols = jnp.where(is_real(index), index.cols, index.shape[1])
        return jax.ops.segment_sum(values, cols, index.shape[1])

    def _through_softmax(self, index: SparseIndex, alpha: jax.Array, d: jax.Array) -> jax.Array:
        """Multiplies by the softmax's Jacobian, which is symmetric."""
        weighted = alpha * d
        return weighted - alpha * take(self.sum_rows(index, weighted), index.rows)

    def _over_chunks(
        self, nnz: int, width: int, step: Callable[[jax.Array, "_Chunk"], jax.Array], out: jax.Array
    ) -> jax.Array:
        """Folds `step` over equal chunks of the entries that each fit the scratch."""
        count = min(-(-nnz * width // self.scratch), nnz)
        size = -(-nnz // count)
        if count == 1:
            return step(out, _Chunk(0, 0, size))

        def body(k: jax.Array, out: jax.Array) -> jax.Array:
            return step(out, _Chunk(jnp.minimum(k * size, nnz - size), k * size, size))

        return jax.lax.fori_loop(0, -(-nnz // size), body, out)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """`size` entries from `start`. The last chunk reaches back, so it is new only from `new`."""

    start: jax.Array | int
    new: jax.Array | int
    size: int

    @property
    def positions(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    @property
    def is_new(self) -> jax.Array:
        return self.positions >= self.new

    def of(self, array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size)


def take(array: jax.Array, ids: jax.Array) -> jax.Array:
    """Gathers rows. XLA clamps ids by itself, so this mode costs nothing."""
    return jnp.take(array, ids, axis=0, mode="clip")


def is_real(index: SparseIndex) -> jax.Array:
    """`[nnz]`, False for padding."""
    return jnp.arange(index.nnz, dtype=jnp.int32) < index.indptr[-1]


def _row_ids(index: SparseIndex) -> jax.Array:
    return jnp.where(is_real(index), index.rows, index.shape[0])


def _add_ends(index: SparseIndex, by_row: jax.Array, by_col: jax.Array) -> jax.Array:
    return take(by_row, index.rows) + take(by_col, index.cols)
