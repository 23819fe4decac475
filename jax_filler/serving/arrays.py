"""Host arrays that can grow and change in place, with an undo log.

The `Store` is built from these. A change takes amortised time proportional to its own size, not to
the graph's, and the `Journal` can undo it if the request that made it does not finish.
"""

import operator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jax_filler.support.sets import ranges

Key = TypeVar("Key")


class Journal:
    """An undo log that makes each request atomic. It records how to undo a change before making it.

    A request that fails or is interrupted leaves its records behind, and the next request rolls
    them back. So atomicity does not depend on an exception handler, which could itself be
    interrupted.
    """

    def __init__(self) -> None:
        self._undo: list[tuple[Any, ...]] = []

    @property
    def has_changes(self) -> bool:
        return bool(self._undo)

    def assign(self, owner: object, **attributes: object) -> None:
        """Sets attributes of `owner`, and records their old values."""
        for name, value in attributes.items():
            self._undo.append((setattr, owner, name, getattr(owner, name)))
            setattr(owner, name, value)

    def write(self, array: np.ndarray, places: np.ndarray, values: ArrayLike) -> None:
        """Does `array[places] = values`, and records the old values."""
        self._undo.append((operator.setitem, array, places, array[places]))
        array[places] = values

    def update(self, mapping: dict[Key, int], entries: dict[Key, int], absent: int) -> None:
        """Adds `entries` to `mapping`. On a rollback, keys that were new get the value `absent`."""
        self._undo.append((mapping.update, {key: mapping.get(key, absent) for key in entries}))
        mapping.update(entries)

    def commit(self) -> None:
        """Makes the recorded changes permanent by forgetting how to undo them."""
        self._undo = []

    def roll_back(self) -> None:
        """Undoes all uncommitted changes, the latest first.

        Each step is idempotent, so a rollback that is interrupted can safely be run again.
        """
        while self._undo:
            undo, *arguments = self._undo[-1]
            undo(*arguments)
            self._undo.pop()


class Growing:
    """A copy of an array with spare capacity along its first axis, so that appending is cheap.

    Attributes:
        values: a view of the rows that are in use. `append` replaces this view.
    """

    def __init__(self, journal: Journal, values: np.ndarray) -> None:
        self._journal, self._room = journal, _with_room(np.asarray(values), len(values))
        self.values = self._room[: len(values)]

    def append(self, values: np.ndarray) -> None:
        start, room = len(self.values), self._room
        if (end := start + len(values)) > len(room):
            room = _with_room(self.values, end)
        room[start:end] = values
        self._journal.assign(self, _room=room, values=room[:end])

    def write(self, places: np.ndarray, values: ArrayLike) -> None:
        self._journal.write(self.values, places, values)


class Ragged:
    """A list of entries for each row, like a CSR matrix whose rows can be replaced one by one.

    The entries lie in `pools`, which are parallel arrays such as a sparse matrix's values and
    columns. A row that changes is written anew after the last entry, and the gaps are closed when
    the pools are full. Each row stays contiguous, so reading it costs the same however much has
    changed.

    Attributes:
        pools: the parallel arrays, including their gaps and spare capacity.
        size: the number of entries that belong to some row.
    """

    def __init__(self, journal: Journal, counts: np.ndarray, *pools: np.ndarray) -> None:
        self._journal, self._counts = journal, Growing(journal, counts.astype(np.int32))
        self._starts = Growing(journal, np.cumsum(counts, dtype=np.int64) - counts)
        self.size = self._end = len(pools[0])
        self.pools = [_with_room(pool, self.size + len(counts)) for pool in pools]

    def of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where these rows' entries lie in the pools, in order, and each row's length."""
        counts = self._counts.values[rows]
        return ranges(self._starts.values[rows], counts), counts

    def count(self, rows: np.ndarray) -> int:
        """Returns the total number of entries in these rows."""
        return int(self._counts.values[rows].sum())

    def add_empty(self, count: int) -> np.ndarray:
        """Appends `count` rows without entries, and returns their indices."""
        for column in (self._starts, self._counts):
            column.append(np.zeros(count, int))
        return np.arange(len(self._counts.values) - count, len(self._counts.values))

    def replace(self, rows: np.ndarray, counts: np.ndarray, *entries: np.ndarray) -> None:
        """Replaces the entries of `rows`, which must be distinct.

        `counts` has the new length of each row. `entries` has one array for each pool, with the new
        entries row after row.
        """
        added = len(entries[0])
        size = self.size + added - self.count(rows)
        if self._end + added > len(self.pools[0]):
            self._counts.write(rows, 0)
            self._pack(size)
        for pool, values in zip(self.pools, entries, strict=True):
            pool[self._end : self._end + added] = values
        self._starts.write(rows, self._end + np.cumsum(counts) - counts)
        self._counts.write(rows, counts)
        self._journal.assign(self, _end=self._end + added, size=size)

    def _pack(self, size: int) -> None:
        """Copies the entries to new pools without gaps, with room for at least `size` entries."""
        places, counts = self.of(np.arange(len(self._counts.values)))
        # Each row adds a spare entry, or a graph with few edges would be repacked at every change.
        pools = [_with_room(pool[places], size + len(counts)) for pool in self.pools]
        starts = Growing(self._journal, np.cumsum(counts, dtype=np.int64) - counts)
        self._journal.assign(self, pools=pools, _starts=starts, _end=len(places))


def _with_room(values: np.ndarray, needed: int) -> np.ndarray:
    """Copies `values` to the start of a new array that has a quarter more rows than `needed`."""
    room = np.empty((needed + needed // 4 + 1, *values.shape[1:]), values.dtype)
    room[: len(values)] = values
    return room
