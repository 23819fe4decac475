"""Rows grouped by length and padded, so that summing them takes gathers and no scatter."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

# Each bucket is a few kernels to compile. At this ratio a graph has about ten, and padding
# less than doubles the entries.
_GROWTH = 2


class Buckets(NamedTuple):
    """The rows of a matrix in groups of equal padded length.

    Attributes:
      entries: For each bucket `[rows in it, length]`, positions in the index. Padding is `nnz`.
      sources: For each bucket the same shape, the columns of those entries. Padding is `2^31 - 1`.
      slots: `[n_rows]`, each row's place when the buckets are laid end to end. Empty rows share
        the place after the last.
    """

    entries: tuple[jax.Array, ...]
    sources: tuple[jax.Array, ...]
    slots: jax.Array

    @classmethod
    def build(cls, indptr: Any, cols: Any, order: Any = None) -> Buckets:
        """Groups CSR rows on the host. `order` gives the entries' positions, if not their own."""
        lengths = np.diff(indptr)
        slots: Any = np.full(len(lengths), np.count_nonzero(lengths), np.int32)
        entries, sources = [], []
        placed, above, up_to = 0, 0, 1
        while above < lengths.max(initial=0):
            members = np.flatnonzero((lengths > above) & (lengths <= up_to))
            if len(members):
                offsets = np.arange(lengths[members].max(), dtype=np.int32)
                real = offsets < lengths[members, None]
                positions = np.where(real, indptr[members, None] + offsets, 0)
                stored = positions if order is None else order[positions]
                entries.append(np.where(real, stored, len(cols)).astype(np.int32))
                sources.append(np.where(real, cols[positions], np.iinfo(np.int32).max))
                slots[members] = placed + np.arange(len(members))
                placed += len(members)
            above, up_to = up_to, up_to * _GROWTH
        return cls(tuple(entries), tuple(sources), slots)  # type: ignore[arg-type]
