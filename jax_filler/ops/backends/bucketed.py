"""Padded gathers over rows of like length: no scatter, and so the same bits on every run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_filler.ops.backends.segment import Segment, take
from jax_filler.ops.buckets import Buckets
from jax_filler.ops.index import SparseIndex


class Bucketed(Segment):
    """Replaces every sum over a row or a column. The rest only gathers already."""

    name = "bucketed"

    @property
    def description(self) -> str:
        return "degree-bucketed gathers"

    def spmm(
        self, index: SparseIndex, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        def sum_row(entries: jax.Array, sources: jax.Array) -> jax.Array:
            terms = take(values, entries)[..., None] * take(x, sources).astype(values.dtype)
            real = (entries < index.nnz)[:, None, None]
            return jnp.sum(jnp.where(real, terms, 0), axis=0).astype(x.dtype)

        return self._each_row(_layout(index, transpose), sum_row, x[0].size, 0)

    def sum_rows(self, index: SparseIndex, values: jax.Array) -> jax.Array:
        return self._reduce(_layout(index, False), values, jnp.sum, 0)

    def max_rows(self, index: SparseIndex, values: jax.Array) -> jax.Array:
        return self._reduce(_layout(index, False), values, jnp.max, -jnp.inf)

    def sum_cols(self, index: SparseIndex, values: jax.Array) -> jax.Array:
        return self._reduce(_layout(index, True), values, jnp.sum, 0)

    def _reduce(
        self, layout: Buckets, values: jax.Array, reduce: Callable[..., jax.Array], identity: float
    ) -> jax.Array:
        def reduce_row(entries: jax.Array, _: jax.Array) -> jax.Array:
            real = (entries < len(values))[:, None]
            return reduce(jnp.where(real, take(values, entries), identity), axis=0)

        return self._each_row(layout, reduce_row, values.shape[1], identity)

    def _each_row(
        self, layout: Buckets, function: Callable[..., jax.Array], width: int, empty: float
    ) -> jax.Array:
        """Applies `function(entries, sources)` to as many rows at once as fit the scratch."""
        parts = []
        for bucket in zip(layout.entries, layout.sources, strict=True):
            n_rows, length = bucket[0].shape
            at_once = max(self.scratch // (length * width), 1)
            if at_once >= n_rows:
                parts.append(jax.vmap(function)(*bucket))
            else:
                parts.append(jax.lax.map(lambda row: function(*row), bucket, batch_size=at_once))
        parts.append(jnp.full((1, *parts[0].shape[1:]), empty, parts[0].dtype))
        return take(jnp.concatenate(parts), layout.slots)


def _layout(index: SparseIndex, transpose: bool) -> Buckets:
    assert index.buckets is not None
    return index.buckets[transpose]
