"""Arrays on the host that change in time proportional to the change, and can take it back."""

import operator
from typing import Any

import numpy as np


class Journal:
    """Every change goes through it, and is noted before it is made.

    A request that fails or is interrupted leaves its notes, and whoever comes next undoes them. So
    nothing depends on a handler, which could be interrupted too.
    """

    def __init__(self) -> None:
        self._undo: list[tuple[Any, ...]] = []

    @property
    def has_changes(self) -> bool:
        return bool(self._undo)

    def assign(self, owner: object, **attributes: Any) -> None:
        for name, value in attributes.items():
            self._undo.append((setattr, owner, name, getattr(owner, name)))
            setattr(owner, name, value)

    def write(self, array: np.ndarray, places: np.ndarray, values: Any) -> None:
        self._undo.append((operator.setitem, array, places, array[places]))
        array[places] = values

    def update(self, mapping: dict[Any, int], entries: dict[Any, int], absent: int) -> None:
        self._undo.append((mapping.update, {key: mapping.get(key, absent) for key in entries}))
        mapping.update(entries)

    def commit(self) -> None:
        self._undo = []

    def roll_back(self) -> None:
        """Each step may be taken twice."""
        while self._undo:
            undo, *arguments = self._undo[-1]
            undo(*arguments)
            self._undo.pop()


class Growing:
    """A copy of an array, with room to spare at its end."""

    def __init__(self, journal: Journal, values: Any) -> None:
        self._journal, self._room = journal, _with_room(np.asarray(values), len(values))
        self.values = self._room[: len(values)]

    def append(self, values: Any) -> None:
        start, room = len(self.values), self._room
        if (end := start + len(values)) > len(room):
            room = _with_room(self.values, end)
        room[start:end] = values
        self._journal.assign(self, _room=room, values=room[:end])

    def write(self, places: np.ndarray, values: Any) -> None:
        self._journal.write(self.values, places, values)


class Ragged:
    """A list of entries for each row, in shared `pools`. A row that changes moves to their end.

    So reading costs the same however much has changed.
    """

    def __init__(self, journal: Journal, counts: np.ndarray, *pools: np.ndarray) -> None:
        self._journal, self._counts = journal, Growing(journal, counts.astype(np.int32))
        self._starts = Growing(journal, np.cumsum(counts, dtype=np.int64) - counts)
        self.size = self._end = len(pools[0])
        self.pools = [_with_room(pool, self.size + len(counts)) for pool in pools]

    def of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places in the pools of their entries, row after row, and how many each has."""
        counts = self._counts.values[rows]
        offsets = self._starts.values[rows] - (np.cumsum(counts) - counts)
        return np.repeat(offsets, counts) + np.arange(counts.sum()), counts

    def count(self, rows: np.ndarray) -> int:
        """Their entries in all."""
        return int(self._counts.values[rows].sum())

    def add_empty(self, count: int) -> np.ndarray:
        """Returns the new rows."""
        for column in (self._starts, self._counts):
            column.append(np.zeros(count, int))
        return np.arange(len(self._counts.values) - count, len(self._counts.values))

    def replace(self, rows: np.ndarray, counts: np.ndarray, *entries: np.ndarray) -> None:
        """The `rows` are distinct."""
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
        places, counts = self.of(np.arange(len(self._counts.values)))
        # With room for each row too, or a graph of few edges would be packed at every change.
        pools = [_with_room(pool[places], size + len(counts)) for pool in self.pools]
        starts = Growing(self._journal, np.cumsum(counts, dtype=np.int64) - counts)
        self._journal.assign(self, pools=pools, _starts=starts, _end=len(places))


def _with_room(values: np.ndarray, needed: int) -> np.ndarray:
    room = np.empty((needed + needed // 4 + 1, *values.shape[1:]), values.dtype)
    room[: len(values)] = values
    return room
