"""Maps the caller's node ids to rows of the `Store`.

An id is a string or an integer, and stays the same for as long as its node exists. A row is the
node's position in the store's arrays, and changes when the store is compacted. If the caller gave
no ids, the nodes are *numbered*: their ids are their indices in the first graph, and new nodes
count on from there.
"""

import re
from typing import NamedTuple, Self, SupportsInt, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.errors import InputError
from jax_filler.serving.arrays import Growing, Journal

ABSENT = -1


class Naming(NamedTuple):
    """The conventions that a graph's node ids follow.

    Attributes:
        next_number: the id of the next new node if the nodes are numbered, and otherwise None.
        is_text: whether ids are strings rather than integers. An integer in a request then stands
            for the string of its digits.
        are_apart: whether users and items have separate sets of ids, so that a user and an item may
            have the same one.
        is_tidied: whether a string in a request is normalised in the same way as a table's cell.
    """

    next_number: int | None = None
    is_text: bool = False
    are_apart: bool = False
    is_tidied: bool = False

    def typed(self, ids: np.ndarray) -> np.ndarray:
        """Returns `ids` as the caller gets them. Node numbers become int64, so they can index."""
        return ids if self.next_number is None else ids.astype(np.int64)


class Ids:
    """The mapping between ids and rows, in both directions.

    It starts with `ids`, which must be distinct, for the rows from 0.

    Attributes:
        naming: the conventions that the ids follow.
        of_rows: the id of each row, including the rows of removed nodes.
    """

    def __init__(
        self, journal: Journal, naming: Naming, ids: np.ndarray, is_item: np.ndarray | None
    ) -> None:
        self._journal, self.naming = journal, naming
        self.of_rows = Growing(journal, np.empty(0, object))
        self._rows: tuple[dict[str | int, int], ...] = {}, {}
        self.add(ids, is_item)

    def read(self, name: str, given: object) -> np.ndarray:
        """Validates the argument `name`, and returns it as an object array of `str` or `int`.

        The result has the shape that was given.
        """
        ids = as_objects(given)
        read = [self._read(name, one) for one in ids.ravel().tolist()]
        return np.array(read, object).reshape(ids.shape)

    def find(self, ids: np.ndarray, is_item: ArrayLike | None) -> np.ndarray:
        """Returns the row of each id, or `ABSENT`. `is_item` is broadcast against `ids`."""
        if not self.naming.are_apart:
            is_item = False
        elif is_item is None:
            raise InputError("This graph's users and items have ids of their own. Pass is_item=.")
        pairs = zip(*(part.ravel().tolist() for part in np.broadcast_arrays(ids, is_item)))  # noqa: B905
        rows = [self._rows[kind].get(one, ABSENT) for one, kind in pairs]
        return np.array(rows, np.int64).reshape(ids.shape)

    def check_known(
        self, name: str, ids: np.ndarray, rows: np.ndarray, is_item: ArrayLike | None
    ) -> None:
        """Raises for the first id that is absent from `rows`, which is the result of `find`."""
        if (is_absent := rows == ABSENT).any():
            noun = "node"
            if self.naming.are_apart:
                noun = (
                    "item"
                    if np.broadcast_to(np.asarray(is_item), ids.shape)[is_absent][0]
                    else "user"
                )
            raise InputError(
                f"{name} has the unknown {noun} {ids[is_absent][0]!r:.60}. It was never added, is "
                "hidden, or was removed."
            )

    def add(self, ids: np.ndarray, is_item: np.ndarray | None) -> None:
        """Assigns the next rows to `ids`, which must be distinct and not in use."""
        self._point(ids, is_item, len(self.of_rows.values) + np.arange(len(ids)))
        self.of_rows.append(ids)
        if (number := self.naming.next_number) is not None and len(ids):
            if not 0 <= min(ids) <= max(ids) < 2**62:
                raise InputError("The nodes are numbered, so new ids must lie from 0 to 2**62.")
            naming = self.naming._replace(next_number=max(number, max(ids) + 1))
            self._journal.assign(self, naming=naming)

    def remove(self, rows: np.ndarray, is_item: np.ndarray | None) -> None:
        """Forgets the ids of these rows. `is_item` has an entry for every row of the store."""
        kinds = None if is_item is None else is_item[rows]
        self._point(self.of_rows.values[rows], kinds, np.full(len(rows), ABSENT))

    def compacted(self, is_kept: np.ndarray, is_item: np.ndarray | None) -> Self:
        """Returns the mapping for a compacted store. `is_item` has an entry for each kept row."""
        return type(self)(self._journal, self.naming, self.of_rows.values[is_kept], is_item)

    def _point(self, ids: np.ndarray, is_item: np.ndarray | None, rows: np.ndarray) -> None:
        """Makes each id map to its entry of `rows`."""
        kinds = is_item if self.naming.are_apart else np.zeros(len(ids), bool)
        for kind, table in enumerate(self._rows):
            entries = zip(ids[kinds == kind].tolist(), rows[kinds == kind].tolist(), strict=True)
            self._journal.update(table, dict(entries), ABSENT)

    def _read(self, name: str, one: object) -> str | int:
        if self.naming.is_text and isinstance(one, str):
            if text := self._tidied(one) if self.naming.is_tidied else one:
                return str(text)
        elif _is_whole(one):
            return str(int(one)) if self.naming.is_text else int(one)
        wanted = "ids that are texts or integers" if self.naming.is_text else "integer node ids"
        raise InputError(f"{name} must hold {wanted}, but holds {one!r:.60}.")

    def _tidied(self, text: str) -> str:
        """Returns the first spelling of `text` that is a known id, or else the last one tried.

        The text as it stands is tried first, then its normalised form, and then that without a
        final `.0`, because pandas writes 7 as 7.0 in a column that has missing values.
        """
        plain = plain_text(text)
        spellings = text, plain, re.sub(r"^(-?\d+)\.0$", r"\1", plain)
        known = (one for one in spellings if any(one in rows for rows in self._rows))
        return next(known, spellings[-1])


def first_ids(
    given: object, is_node: np.ndarray, is_item: np.ndarray | None
) -> tuple[Naming, np.ndarray]:
    """Returns the naming of a predictor's first graph, and the ids of its present nodes.

    `given`, unless it is None, and the mask `is_node` have an entry for every node of the graph.
    `is_item` has entries for the present nodes only.
    """
    if given is None:
        return Naming(next_number=len(is_node)), np.flatnonzero(is_node).astype(object)
    if (ids := as_objects(given)).shape != is_node.shape:
        raise InputError(f"ids must have one for each of {len(is_node):,} nodes, not {ids.shape}.")
    naming = Naming(None, any(isinstance(one, str) for one in ids), is_item is not None)
    ids = Ids(Journal(), naming, ids[:0], np.zeros(0, bool)).read("ids", ids[is_node])
    check_distinct(ids, is_item)
    return naming, ids


def as_objects(given: object) -> np.ndarray:
    """Returns an object array, since NumPy would turn the integers beside a string into strings."""
    if isinstance(given, set | frozenset | type({}.keys())):
        given = list(given)
    return np.asarray(given, object)


def check_distinct(ids: np.ndarray, is_item: np.ndarray | None) -> None:
    """Raises if an id occurs twice. With `is_item`, a user and an item may share one."""
    keys, seen = ids.tolist(), set()
    for key in keys if is_item is None else zip(keys, is_item.tolist(), strict=True):
        if key in seen:
            twice = key if is_item is None else key[0]
            raise InputError(f"ids has {twice!r:.60} twice. List each node once.")
        seen.add(key)


def _is_whole(value: object) -> TypeGuard[SupportsInt]:
    """Returns whether `value` is an integer, or a float that safely stands for one.

    Floats are accepted because pandas often converts integers to them. From `2**24` on, a float may
    have been rounded to another node's id.
    """
    if isinstance(value, float):
        return value.is_integer() and abs(value) < 2**24
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
