"""Rows cut into tiles of one length, so that summing them takes gathers and no scatter.

A program that reads this layout has the same size for every graph: one loop sums the tiles, and a
second adds up those of long rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

_LONGEST_TILE = 64
_FAN_IN, _MERGES_AT_ONCE = 4, 2048
_NOTHING = np.iinfo(np.int32).max


class Buckets(NamedTuple):
    """The tiles of a matrix. Each tile's sum has a place in a table, and then each merge's.

    The tiles are the last axis, because a TPU pads that one to 128. Padding is `2^31 - 1`.

    Attributes:
      entries: `[length, tiles]`, positions in the index.
      sources: `[length, tiles]`, the columns of those entries.
      merges: `[steps, 4, merges in a step]`, the places that each merge adds up. A step reads only
        what was written before it.
      slots: `[n_rows]`, the place of each row's sum. An empty row's is padding.
    """

    entries: jax.Array
    sources: jax.Array
    merges: jax.Array
    slots: jax.Array

    @classmethod
    def build(
        cls,
        indptr: np.ndarray,
        cols: np.ndarray,
        order: np.ndarray | None = None,
        *,
        by_shape: bool = False,
    ) -> Buckets:
        """Cuts CSR rows on the host. `order` gives the entries' positions, if they are permuted.

        With `by_shape`, the layouts of matrices of one shape can be `padded` to one shape too.
        """
        counts = np.diff(indptr)
        # No longer than the mean row, so that padding less than doubles the entries.
        mean = int(indptr[-1] // max(np.count_nonzero(counts), 1))
        mean = len(cols) // len(counts) if by_shape else mean
        length = min(1 << max(mean.bit_length() - 1, 0), _LONGEST_TILE)
        positions, starts, counts = _cut(indptr[:-1], counts, length)

        def listed(values: np.ndarray) -> np.ndarray:
            return np.append(values, np.int32(_NOTHING)).take(positions, mode="clip")

        slots = np.where(counts > 0, starts, _NOTHING)
        levels, placed = [], positions.shape[1]
        at_once = min(len(counts) // _FAN_IN**2 + 1, _MERGES_AT_ONCE) if by_shape else 0
        while len(long := np.flatnonzero(counts > 1)):
            level, starts, counts[long] = _cut(slots[long], counts[long], _FAN_IN)
            slots[long] = placed + starts
            at_once = at_once or min(-(-level.shape[1] // _FAN_IN), _MERGES_AT_ONCE)
            spare = (0, 0), (0, -level.shape[1] % at_once)
            levels.append(np.pad(level, spare, constant_values=_NOTHING))
            placed += levels[-1].shape[1]
        merges = np.hstack([np.zeros((_FAN_IN, 0), np.int32), *levels])
        merges = merges.reshape(_FAN_IN, -1, at_once or 1).swapaxes(0, 1)
        entries = positions if order is None else listed(order)
        return cls(entries, listed(cols), merges, slots.astype(np.int32))  # type: ignore[arg-type]

    def padded(self, tiles: int, steps: int) -> Buckets:
        """On the host: the same sums, with this many tiles and steps."""
        used = self.entries.shape[1]

        def moved(places: Any) -> Any:
            return places + np.int32(tiles - used) * ((places >= used) & (places < _NOTHING))

        def filled(array: Any, *spare: int) -> Any:
            return np.pad(array, [(0, size) for size in spare], constant_values=_NOTHING)

        return Buckets(
            filled(self.entries, 0, tiles - used),
            filled(self.sources, 0, tiles - used),
            filled(moved(self.merges), steps - len(self.merges), 0, 0),
            moved(self.slots),
        )


def _cut(starts: np.ndarray, counts: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """Cuts runs of places into tiles `[length, tiles]`. Also gives each run's first, and number."""
    tiles = -(-counts // length)
    first = np.cumsum(tiles) - tiles
    run = np.repeat(np.arange(len(counts)), tiles)
    done = ((np.arange(len(run)) - first[run]) * length).astype(np.int32)
    offsets = done + np.arange(length, dtype=np.int32)[:, None]
    places = np.where(offsets < counts[run], starts[run].astype(np.int32) + offsets, _NOTHING)
    return places, first, tiles
