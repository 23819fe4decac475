"""The back end that sums rows by gathers over equal tiles, and is the first choice on a TPU.

It uses no scatter, and so gives the same bits on every run. `buckets.py` builds the tiles.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.ops.backends.segment import Chunk, Segment, take
from jax_filler.ops.buckets import Buckets
from jax_filler.ops.pattern import Pattern


class Bucketed(Segment):
    """Replaces each of `Segment`'s reductions over a row or a column by gathers over tiles.

    The other operations are inherited, since they use no scatter anyway.
    """

    name = "bucketed"

    @property
    def description(self) -> str:
        return "gathers over tiles"

    def suits(self, index: Pattern, heads: int = 1) -> bool:
        return index.buckets is not None

    def spmm(
        self, index: Pattern, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        # Heads lie side by side: on a separate axis, a TPU would pad each of them.
        flat = lax.collapse(x, 1)

        def terms(entries: jax.Array, sources: jax.Array) -> jax.Array:
            weights = jnp.repeat(take(values, entries), x.shape[2], axis=-1)
            return weights * take(flat, sources).astype(values.dtype)

        sums = self._reduce(index, transpose, terms, flat.shape[1], values.dtype, jnp.sum, 0)
        return sums.astype(x.dtype).reshape(len(sums), *x.shape[1:])

    def sum_rows(self, index: Pattern, values: jax.Array) -> jax.Array:
        return self._reduce_values(index, False, values, jnp.sum, 0)

    def max_rows(self, index: Pattern, values: jax.Array) -> jax.Array:
        return self._reduce_values(index, False, values, jnp.max, -jnp.inf)

    def sum_cols(self, index: Pattern, values: jax.Array) -> jax.Array:
        return self._reduce_values(index, True, values, jnp.sum, 0)

    def _reduce_values(
        self,
        index: Pattern,
        transpose: bool,
        values: jax.Array,
        reduce: Callable[..., jax.Array],
        empty: float,
    ) -> jax.Array:
        def terms(entries: jax.Array, _: jax.Array) -> jax.Array:
            return take(values, entries)

        return self._reduce(index, transpose, terms, values.shape[1], values.dtype, reduce, empty)

    def _reduce(
        self,
        index: Pattern,
        transpose: bool,
        terms: Callable[[jax.Array, jax.Array], jax.Array],
        width: int,
        dtype: jnp.dtype,
        reduce: Callable[..., jax.Array],
        empty: float,
    ) -> jax.Array:
        """Reduces the terms of each row, or with `transpose` of each column, to `[rows, width]`.

        `terms(entries, sources)` gives `width` numbers for each entry of some tiles. `empty` is the
        identity of `reduce`, and so the result for a row without entries.
        """
        assert index.buckets is not None
        layout: Buckets = index.buckets[transpose]
        (length, tiles), (steps, _, at_once) = layout.entries.shape, layout.merges.shape

        def sum_tiles(table: jax.Array, chunk: Chunk) -> jax.Array:
            entries, sources = chunk.of(layout.entries, 1), chunk.of(layout.sources, 1)
            real = jnp.where((entries < index.nnz)[..., None], terms(entries, sources), empty)
            return lax.dynamic_update_slice_in_dim(table, reduce(real, axis=0), chunk.start, 0)

        def merge(step: jax.Array, table: jax.Array) -> jax.Array:
            merged = reduce(take(table, layout.merges[step]), axis=0)
            return lax.dynamic_update_slice_in_dim(table, merged, tiles + step * at_once, 0)

        # Padding is clamped to the last place, which nothing writes.
        table = jnp.full((tiles + steps * at_once + 1, width), empty, dtype)
        table = self.over_chunks(tiles, length * max(width, self.padded_width), sum_tiles, table)
        return take(lax.fori_loop(0, steps, merge, table) if steps else table, layout.slots)
