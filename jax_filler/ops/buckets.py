"""The layout that the bucketed back end reads: a sparse matrix's rows, cut into equal tiles.

A *tile* is a fixed number of consecutive entries of one row, padded where the row ends. Summing
over rows then takes gathers and no scatter. A program that reads this layout has the same size for
every graph: one loop sums each tile, and a second adds up the tiles of rows that have several.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

_LONGEST_TILE = 64
_FAN_IN, _MERGES_AT_ONCE = 4, 2048
_NOTHING = np.iinfo(np.int32).max


class Buckets(NamedTuple):
    """The tiles of a matrix, and the plan for adding them up into one sum for each row.

    The sums are written to a table, which has a place for each tile and then one for each *merge*.
    A merge adds up four earlier places, so a long row is summed as a tree.

    The tiles are the last axis, because a TPU pads that axis to 128. Padding is `2^31 - 1`.

    Attributes:
      entries: `[length, tiles]`, the positions in the index of each tile's entries.
      sources: `[length, tiles]`, the columns of those entries.
      merges: `[steps, 4, merges in a step]`, the places that each merge adds up. A step reads only
        what was written before it.
      slots: `[n_rows]`, the place of each row's sum, or padding for an empty row.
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
        """Builds the layout of a CSR matrix on the host, with NumPy arrays as its fields.

        Args:
          indptr: `[n_rows + 1]`, where each row starts.
          cols: `[nnz]`, the column of each entry.
          order: `[nnz]`, the position of each entry's value, if the values are in another order.
          by_shape: Whether the tiles' length and the merges in a step depend only on the arrays'
            shapes. The layouts of matrices of one shape can then be `padded` to one shape too.
        """
        counts = np.diff(indptr)
        # A tile is no longer than the mean row, so that padding less than doubles the entries.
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
        """Returns a layout for the same sums, padded on the host to this many tiles and steps."""
        used = self.entries.shape[1]

        def moved(places: jax.Array) -> jax.Array:
            return places + np.int32(tiles - used) * ((places >= used) & (places < _NOTHING))

        def filled(array: jax.Array, *spare: int) -> Any:
            return np.pad(array, [(0, size) for size in spare], constant_values=_NOTHING)

        return Buckets(
            filled(self.entries, 0, tiles - used),
            filled(self.sources, 0, tiles - used),
            filled(moved(self.merges), steps - len(self.merges), 0, 0),
            moved(self.slots),
        )


def _cut(starts: np.ndarray, counts: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """Cuts runs of consecutive places, given by their `starts` and `counts`, into tiles.

    Returns:
      The places `[length, tiles]`, each run's first tile, and each run's number of tiles.
    """
    tiles = -(-counts // length)
    first = np.cumsum(tiles) - tiles
    run = np.repeat(np.arange(len(counts)), tiles)
    done = ((np.arange(len(run)) - first[run]) * length).astype(np.int32)
    offsets = done + np.arange(length, dtype=np.int32)[:, None]
    places = np.where(offsets < counts[run], starts[run].astype(np.int32) + offsets, _NOTHING)
    return places, first, tiles
