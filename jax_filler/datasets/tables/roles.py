"""Finds the columns that have a role, by their headers.

A *role* is a use other than giving features: `"id"`, `"label"`, `"split"`, an edge's `"source"` or
`"target"`, or the ids of a `"user"` or an `"item"`. Columns are returned as positions in the
header.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from jax_filler.datasets.names import ITEM_WORDS, USER_WORDS, loose
from jax_filler.datasets.schema import NODE, Schema
from jax_filler.datasets.tables.numbers import is_empty
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError

# A finder takes a header, and returns the columns that could have some role.
Finder = Callable[[list[str]], list[int]]

# Each role's usual names, in groups from best to worst, with spaces between the names of a group.
# Only the first group that matches any column counts.
_USUAL = {
    "id": ("id", "nodeid", ":id", "node vertex vertexid ~id"),
    "label": ("label", ":label"),
    "split": ("split",),
    "source": (
        "source",
        "src from",
        ":startid srcid sourceid fromid fromnodeid sourcenode ~from",
        "start node1 id1",
    ),
    "target": (
        "target",
        "dst to",
        ":endid dstid targetid toid tonodeid targetnode destination ~to",
        "end node2 id2",
    ),
    "user": ("userid", " ".join(f"{word}id" for word in USER_WORDS), "id", " ".join(USER_WORDS)),
    "item": ("itemid", " ".join(f"{word}id" for word in ITEM_WORDS), "id", " ".join(ITEM_WORDS)),
}
_NEO4J_ROLE = re.compile(r":(ID|START_ID|END_ID|LABEL)(\(.*\))?(\{.*\})?$")


def candidates(header: Sequence[str], role: str, given: str | None = None) -> list[int]:
    """Returns the columns called `given`, or without it, those with a usual name for `role`."""
    if given is not None:
        return called(header, given)
    keys = list(map(_usual_spelling, header))
    for group in _USUAL[role]:
        if found := [column for column, key in enumerate(keys) if key in group.split()]:
            return found
    return []


def finder(role: str, *names: str | None) -> Finder:
    """Returns a finder that looks for these names in turn, and then for the role's usual ones."""

    def find(header: list[str]) -> list[int]:
        found = (called(header, name) for name in names if name is not None)
        return next(filter(None, found), None) or candidates(header, role)

    return find


def id_finder(schema: Schema, space: str) -> Finder:
    """Returns the finder of the column of ids in the table of the nodes, the users or the items.

    `--user-column` and `--item-column` may name a column of the edges alone, so the finder for
    those tables goes on to other names if the given one is absent.
    """
    if space == NODE:
        return lambda header: candidates(header, "id", schema.id)
    return finder(space, schema.id_column(space), schema.id)


def find(table: Table, role: str) -> int | None:
    """Returns the column that has a usual name for `role`, if one has."""
    return only(table, role, candidates(table.header, role))


def only(table: Table, role: str, found: list[int]) -> int | None:
    """Returns the one column that was found, or None. Raises if there are several."""
    if len(found) > 1:
        advice = "Rename one." if role == "split" else f"Say which: --{role}-column NAME."
        raise InputError(
            f"{table.where}: the {role} column could be any of {table.names(found)}. {advice}"
        )
    return found[0] if found else None


def named(table: Table, name: str, flag: str) -> int:
    """Returns the one column called `name`, or raises an error that mentions the option `flag`."""
    found = called(table.header, name)
    if len(found) != 1:
        raise InputError(
            f"{table.where} must have one column {quoted(name)} for {flag}, but it has "
            f"{_shown_header(table)}."
        )
    return found[0]


def named_columns(table: Table, taken: set[int]) -> list[int]:
    """Returns the columns that have a name and are not `taken`. It notes those without a name."""
    columns = [column for column in range(len(table.header)) if column not in taken]
    table.notes += [
        f"Ignored column {column + 1} of {table.name}: it has no name."
        for column in columns
        if not table.header[column] and not is_empty(table, column)
    ]
    return [column for column in columns if table.header[column]]


def distinct_columns(table: Table, taken: set[int]) -> list[int]:
    """Returns `named_columns`, and raises if two of them have the same name."""
    columns = named_columns(table, taken)
    for name, times in Counter(table.header[column] for column in columns).most_common(1):
        if times > 1:
            first, second = [column + 1 for column in columns if table.header[column] == name][:2]
            raise InputError(
                f"{table.where}: columns {first} and {second} have the same name, {quoted(name)}. "
                "Rename one."
            )
    return columns


def missing(table: Table, *roles: str, advice: str = "") -> InputError:
    """Returns the error for a table in which no column was found for these roles."""
    return InputError(
        f"{table.where}: there is no column {' and '.join(map(repr, roles))}, only "
        f"{_shown_header(table)}. Say which it is: "
        f"{' '.join(f'--{role}-column NAME' for role in roles)}. {advice}".strip()
    )


def called(header: Sequence[str], name: str) -> list[int]:
    """Returns the columns called `name`.

    If none is spelled exactly so, letter case, spaces, `_` and `-` are disregarded, and so is a
    type after a colon, as in Neo4j's `age:int`.
    """
    exact = [column for column, title in enumerate(header) if title == name]
    return exact or [
        column
        for column, title in enumerate(header)
        if loose(name) in (loose(title), loose(title.partition(":")[0]) or None)
    ]


def _usual_spelling(name: str) -> str:
    """Returns a header as `_USUAL` has it, without the marks that Neo4j, RecBole and SNAP add."""
    if role := _NEO4J_ROLE.search(name):
        return loose(f":{role[1]}")
    return loose(name.lstrip("#").removesuffix(":token"))


def _shown_header(table: Table) -> str:
    if table.has_header:
        return listed(table.header, 30)
    return f"columns named 1 to {len(table.header)}, for want of a header"
