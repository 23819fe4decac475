"""The back end that runs anywhere, by gathers and sorted segment sums in plain XLA.

It also defines the interface: the other back ends derive from it, and replace what they do better.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_filler.ops.pattern import Pattern


@dataclasses.dataclass(frozen=True)
class Segment:
    """Computes each of the package's primitives, in a method of the same name.

    The arrays of the sparse operations always have a head axis `H`, and none of them is empty.

    Attributes:
        scratch: How many elements of a temporary `[entries, features]` array may exist at once.
            Larger work is done in chunks. It is None where XLA fuses the gather into its consumer,
            so that there is no such array.
        padded_width: The width to which the device pads the last axis of an array.
    """

    name: ClassVar[str] = "segment"
    is_portable: ClassVar[bool] = True  # free of custom calls, and so fit for export
    is_ours: ClassVar[bool] = False  # runs this package's kernels, which are checked before use
    # The widths at which that check runs the product and the dot products.
    product_widths: ClassVar[tuple[int, ...]] = (5, 40)
    dot_widths: ClassVar[tuple[int, ...]] = (5, 40)

    scratch: int | None = None
    padded_width: int = 1

    @property
    def description(self) -> str:
        return "sorted segment sums"

    def absence(self) -> str | None:
        """Returns why the kernels are missing, where that is no cause for a warning, or None."""
        return None

    def build(self) -> str | None:
        """Returns a string that identifies all that the kernels' results depend on, or None.

        A passed self-test is remembered under this string. With None, every process repeats it.
        """
        return None

    def suits(self, index: Pattern, heads: int = 1) -> bool:
        """Whether this back end can work on `index` with this many heads."""
        return True

    def spmm(
        self, index: Pattern, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        """Multiplies the matrix of `values [nnz, H]`, or its transpose, by `x [n, H, F]`."""
        n_out = index.shape[int(transpose)]
        stored = index.transposed if transpose else None

        def add_chunk(out: jax.Array, chunk: Chunk) -> jax.Array:
            if stored is not None:
                order = chunk.of(stored.order)
                targets, sources = take(index.cols, order), chunk.of(stored.rows)
                weights = take(values, order)
            else:
                targets, sources = chunk.of(index.rows), chunk.of(index.cols)
                weights = chunk.of(values)
                if transpose:
                    targets, sources = sources, targets
            # Padding and repeated entries get ids that are dropped and that keep sorted ids sorted.
            targets = jnp.where(chunk.positions < index.indptr[-1], targets, n_out)
            targets = jnp.where(chunk.is_new, targets, -1)
            return out.at[targets].add(
                weights[:, :, None] * take(x, sources).astype(values.dtype),
                indices_are_sorted=not transpose or stored is not None,
                mode="drop",
                wrap_negative_indices=False,
            )

        zeros = jnp.zeros((n_out, *x.shape[1:]), values.dtype)
        return self.over_chunks(index.nnz, self._size(x), add_chunk, zeros).astype(x.dtype)

    def sddmm(self, index: Pattern, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns `[nnz, H]`: the dot product of `a[i]` and `b[j]` for each entry `(i, j)`."""
        dtype = jnp.promote_types(a.dtype, jnp.float32)

        def dots(chunk: Chunk) -> jax.Array:
            left, right = take(a, chunk.of(index.rows)), take(b, chunk.of(index.cols))
            sums = jnp.sum(left.astype(dtype) * right.astype(dtype), axis=-1)
            return jnp.where(chunk.positions[:, None] < index.indptr[-1], sums, 0)

        return self._each_entry(dots, (index.nnz, a.shape[1]), dtype, self._size(a))

    def attention(
        self,
        index: Pattern,
        weights: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        *,
        slope: float,
    ) -> jax.Array:
        """Returns the coefficients `alpha [nnz, H]` that `ops.attention` defines."""
        live = (weights > 0) & is_real(index)[:, None]
        scores = self.add_ends(index, row_scores, col_scores)
        logits = jnp.where(live, leaky(scores, slope), -jnp.inf)
        peaks = self.spread((self.max_rows(index, logits), index.rows))
        shares = jnp.where(live, weights * jnp.exp(logits - peaks), 0)
        totals = self.spread((self.sum_rows(index, shares), index.rows))
        return jnp.where(live, shares / totals, 0)

    def attention_tangent(
        self,
        index: Pattern,
        alpha: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        d_row_scores: jax.Array,
        d_col_scores: jax.Array,
        *,
        slope: float,
    ) -> jax.Array:
        """Returns the tangent of the coefficients `alpha`, given the tangents of the scores."""
        d_scores = self.add_ends(index, d_row_scores, d_col_scores)
        rising = self.add_ends(index, row_scores, col_scores) > 0
        return self._through_softmax(index, alpha, jnp.where(rising, d_scores, slope * d_scores))

    def attention_cotangent(
        self,
        index: Pattern,
        alpha: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        d_alpha: jax.Array,
        *,
        slope: float,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the cotangents of the row and the column scores, given that of `alpha`."""
        d_logits = self._through_softmax(index, alpha, d_alpha)
        rising = self.add_ends(index, row_scores, col_scores) > 0
        d_scores = jnp.where(rising, d_logits, slope * d_logits)
        return self.sum_rows(index, d_scores), self.sum_cols(index, d_scores)

    def sum_rows(self, index: Pattern, values: jax.Array) -> jax.Array:
        """Sums `values [nnz, H]` over each row, which gives `[n_rows, H]`."""
        return jax.ops.segment_sum(values, _row_ids(index), index.shape[0], True)

    def max_rows(self, index: Pattern, values: jax.Array) -> jax.Array:
        """Returns each row's maximum of `values [nnz, H]`, or minus infinity for an empty row."""
        return jax.ops.segment_max(values, _row_ids(index), index.shape[0], True)

    def sum_cols(self, index: Pattern, values: jax.Array) -> jax.Array:
        """Sums `values [nnz, H]` over each column, which gives `[n_cols, H]`."""
        cols = jnp.where(is_real(index), index.cols, index.shape[1])
        return jax.ops.segment_sum(values, cols, index.shape[1])

    def tall_product(
        self, x: jax.Array, y: jax.Array, *, transpose: bool, precision: str | None
    ) -> jax.Array:
        """Returns the dense product `x @ y`, or `x.T @ y` with `transpose`, for `tall.py`."""
        return jnp.matmul(x.T if transpose else x, y, precision=precision)

    def stored(self, mask: jax.Array) -> jax.Array:
        """Returns `mask` unchanged. The native back end also makes XLA store it, for `relu.py`."""
        return mask

    def spread(self, *parts: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Returns the sum of `table[ids]` over the pairs `(table [n, H], ids [nnz])` in `parts`."""

        def rows(chunk: Chunk) -> jax.Array:
            return functools.reduce(jnp.add, (take(table, chunk.of(ids)) for table, ids in parts))

        table, ids = parts[0]
        if self.padded_width == 1 or table.shape[1] == 1:
            return rows(Chunk(0, 0, ids.size))
        return self._each_entry(rows, (ids.size, table.shape[1]), table.dtype, self._size(table))

    def add_ends(self, index: Pattern, by_row: jax.Array, by_col: jax.Array) -> jax.Array:
        """Returns `[nnz, H]`: the sum `by_row[i] + by_col[j]` for each entry `(i, j)`."""
        return self.spread((by_row, index.rows), (by_col, index.cols))

    def over_chunks(
        self,
        count: int,
        width: int,
        step: Callable[[jax.Array, "Chunk"], jax.Array],
        out: jax.Array,
    ) -> jax.Array:
        """Applies `out = step(out, chunk)` to equal chunks that cover `count` items.

        Each item needs `width` temporary elements, and the chunks are sized to fit in `scratch`.
        """
        if self.scratch is None or jax.export.is_symbolic_dim(count):
            return step(out, Chunk(0, 0, count))
        size = -(-count // min(-(-count * width // self.scratch), count))
        if size == count:
            return step(out, Chunk(0, 0, count))

        def body(k: jax.Array, out: jax.Array) -> jax.Array:
            return step(out, Chunk(jnp.minimum(k * size, count - size), k * size, size))

        return jax.lax.fori_loop(0, -(-count // size), body, out)

    def _each_entry(
        self,
        of: Callable[["Chunk"], jax.Array],
        shape: tuple[int, int],
        dtype: DTypeLike,
        width: int,
    ) -> jax.Array:
        """Builds an array `[nnz, H]` from `of(chunk)`, which gives the rows of one chunk.

        On a device that pads the last axis, the array is assembled as `[H, nnz]`, so that only one
        chunk at a time has its short axis of heads padded.
        """
        axis = int(self.padded_width > 1)

        def write(out: jax.Array, chunk: Chunk) -> jax.Array:
            part = jnp.moveaxis(of(chunk), 0, axis)
            return jax.lax.dynamic_update_slice_in_dim(out, part, chunk.start, axis)

        zeros = jnp.moveaxis(jnp.zeros(shape, dtype), 0, axis)
        return jnp.moveaxis(self.over_chunks(shape[0], width, write, zeros), axis, 0)

    def _size(self, array: jax.Array) -> int:
        """Returns how many elements one row of `array` takes on the device, padding included."""
        return math.prod(array.shape[1:-1]) * max(array.shape[-1], self.padded_width)

    def _through_softmax(self, index: Pattern, alpha: jax.Array, d: jax.Array) -> jax.Array:
        """Multiplies by the softmax's Jacobian, which is symmetric."""
        weighted = alpha * d
        return weighted - alpha * self.spread((self.sum_rows(index, weighted), index.rows))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A range of consecutive entries, which one step of `Segment.over_chunks` works on.

    All chunks have one size, so the last may overlap the one before it.

    Attributes:
        start: The position of the first entry.
        new: The position of the first entry that no earlier chunk has covered.
        size: The number of entries.
    """

    start: jax.Array | int
    new: jax.Array | int
    size: int

    @property
    def positions(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    @property
    def is_new(self) -> jax.Array:
        return self.positions >= self.new

    def of(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """Returns this chunk's slice of `array` along `axis`."""
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size, axis)


def take(array: jax.Array, ids: jax.Array) -> jax.Array:
    """Gathers rows, with ids clamped to the array. XLA clamps them anyway, so that is free."""
    return jnp.take(array, ids, axis=0, mode="clip")


def is_real(index: Pattern) -> jax.Array:
    """Returns a mask `[nnz]` that is False for the entries that are padding."""
    return jnp.arange(index.nnz, dtype=jnp.int32) < index.indptr[-1]


def _row_ids(index: Pattern) -> jax.Array:
    """Returns each entry's row. Padding gets an id past the last row, which segment sums drop."""
    return jnp.where(is_real(index), index.rows, index.shape[0])


def leaky(scores: jax.Array, slope: float) -> jax.Array:
    """Applies the leaky ReLU, with the given `slope` below zero."""
    return jnp.where(scores > 0, scores, slope * scores)


def has_kernel_dtype(array: jax.Array) -> bool:
    """Whether the array has a dtype that the C++ and CUDA kernels support."""
    return array.dtype in (jnp.float32, jnp.bfloat16)
