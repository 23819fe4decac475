"""The user's ids, and the rows of the store that they stand for."""

import re
from typing import Any, NamedTuple, Self

import numpy as np

from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.errors import InputError
from jax_filler.serving.arrays import Growing, Journal

ABSENT = -1


class Naming(NamedTuple):
    """What a graph's ids are like.

    Attributes:
        next_number: that of the next new node, if the nodes are numbered.
        is_text: whether ids are texts, and not integers. An integer then stands for its digits.
        are_apart: whether users and items have ids of their own, so that two may have the same.
        is_tidied: whether a text is read as a table's cell is.
    """

    next_number: int | None = None
    is_text: bool = False
    are_apart: bool = False
    is_tidied: bool = False

    def typed(self, ids: np.ndarray) -> np.ndarray:
        """As the caller gets them back: numbers in an array that can index another."""
        return ids if self.next_number is None else ids.astype(np.int64)


class Ids:
    """`of_rows` has the id of each row. It begins with `ids`, which are distinct."""

    def __init__(
        self, journal: Journal, naming: Naming, ids: np.ndarray, is_item: np.ndarray | None
    ) -> None:
        self._journal, self.naming = journal, naming
        self.of_rows = Growing(journal, np.empty(0, object))
        self._rows: tuple[dict[Any, int], ...] = {}, {}
        self.add(ids, is_item)

    def read(self, name: str, given: Any) -> np.ndarray:
        """An array of Python's `str` or `int`, in the shape that was given."""
        ids = as_objects(given)
        read = [self._read(name, one) for one in ids.ravel().tolist()]
        return np.array(read, object).reshape(ids.shape)

    def find(self, ids: np.ndarray, is_item: Any) -> np.ndarray:
        """The row of each, or `ABSENT`. `is_item` is broadcast."""
        if not self.naming.are_apart:
            is_item = False
        elif is_item is None:
            raise InputError("This graph's users and items have ids of their own. Pass is_item=.")
        pairs = zip(*(part.ravel().tolist() for part in np.broadcast_arrays(ids, is_item)))  # noqa: B905
        rows = [self._rows[kind].get(one, ABSENT) for one, kind in pairs]
        return np.array(rows, np.int64).reshape(ids.shape)

    def check_known(self, name: str, ids: np.ndarray, rows: np.ndarray, is_item: Any) -> None:
        """`rows` is what `find` gave."""
        if (is_absent := rows == ABSENT).any():
            noun = "node"
            if self.naming.are_apart:
                noun = "item" if np.broadcast_to(is_item, ids.shape)[is_absent][0] else "user"
            raise InputError(
                f"{name} has the unknown {noun} {ids[is_absent][0]!r:.60}. It was never added, is "
                "hidden, or was removed."
            )

    def add(self, ids: np.ndarray, is_item: np.ndarray | None) -> None:
        """They are absent and distinct, and get the next rows."""
        self._point(ids, is_item, len(self.of_rows.values) + np.arange(len(ids)))
        self.of_rows.append(ids)
        if (number := self.naming.next_number) is not None and len(ids):
            if not 0 <= min(ids) <= max(ids) < 2**62:
                raise InputError("The nodes are numbered, so new ids must lie from 0 to 2**62.")
            naming = self.naming._replace(next_number=max(number, max(ids) + 1))
            self._journal.assign(self, naming=naming)

    def remove(self, rows: np.ndarray, is_item: np.ndarray | None) -> None:
        """`is_item` is that of all rows."""
        kinds = None if is_item is None else is_item[rows]
        self._point(self.of_rows.values[rows], kinds, np.full(len(rows), ABSENT))

    def compacted(self, is_kept: np.ndarray, is_item: np.ndarray | None) -> Self:
        """`is_item` is that of the kept rows."""
        return type(self)(self._journal, self.naming, self.of_rows.values[is_kept], is_item)

    def _point(self, ids: np.ndarray, is_item: np.ndarray | None, rows: np.ndarray) -> None:
        kinds = is_item if self.naming.are_apart else np.zeros(len(ids), bool)
        for kind, table in enumerate(self._rows):
            entries = zip(ids[kinds == kind].tolist(), rows[kinds == kind].tolist(), strict=True)
            self._journal.update(table, dict(entries), ABSENT)

    def _read(self, name: str, one: Any) -> str | int:
        if self.naming.is_text and isinstance(one, str):
            if text := self._tidied(one) if self.naming.is_tidied else one:
                return str(text)
        elif _is_whole(one):
            return str(int(one)) if self.naming.is_text else int(one)
        wanted = "ids that are texts or integers" if self.naming.is_text else "integer node ids"
        raise InputError(f"{name} must hold {wanted}, but holds {one!r:.60}.")

    def _tidied(self, text: str) -> str:
        """An id as it stands comes first. pandas writes 7 as 7.0 in a column that has gaps."""
        plain = plain_text(text)
        spellings = text, plain, re.sub(r"^(-?\d+)\.0$", r"\1", plain)
        return next((one for one in spellings if any(one in rows for rows in self._rows)), plain)


def first_ids(given: Any, is_node: np.ndarray, is_item: np.ndarray | None) -> tuple[Naming, Any]:
    """The naming, and the ids of the present nodes. `is_item` is for those."""
    if given is None:
        return Naming(next_number=len(is_node)), np.flatnonzero(is_node).astype(object)
    if (ids := as_objects(given)).shape != is_node.shape:
        raise InputError(f"ids must have one for each of {len(is_node):,} nodes, not {ids.shape}.")
    naming = Naming(None, any(isinstance(one, str) for one in ids), is_item is not None)
    ids = Ids(Journal(), naming, ids[:0], np.zeros(0, bool)).read("ids", ids[is_node])
    check_distinct(ids, is_item)
    return naming, ids


def as_objects(given: Any) -> np.ndarray:
    """Without NumPy's habit of making text of the integers beside a text."""
    if isinstance(given, set | frozenset | type({}.keys())):
        given = list(given)
    return np.asarray(given, object)


def check_distinct(ids: np.ndarray, is_item: np.ndarray | None) -> None:
    keys, seen = ids.tolist(), set()
    for key in keys if is_item is None else zip(keys, is_item.tolist(), strict=True):
        if key in seen:
            twice = key if is_item is None else key[0]
            raise InputError(f"ids has {twice!r:.60} twice. List each node once.")
        seen.add(key)


def _is_whole(value: Any) -> bool:
    """pandas makes floats of integers. Past the bound, one may have been rounded to another id."""
    if isinstance(value, float):
        return value.is_integer() and abs(value) < 2**24
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
