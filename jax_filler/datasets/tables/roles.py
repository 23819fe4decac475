"""Which column holds the ids, the labels, or the ends of the edges."""

import re
from collections.abc import Callable, Sequence

from jax_filler.datasets.names import ITEM_WORDS, USER_WORDS, loose
from jax_filler.datasets.tables.numbers import is_empty
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError

Finder = Callable[[list[str]], list[int]]  # the columns of a header that could have some role

# In order of rank: beside a name of an earlier group, one of a later group is an ordinary column.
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


def candidates(
    header: Sequence[str], role: str, given: str | None = None, former: str | None = None
) -> list[int]:
    """The best columns for `role`: that named `given`, or else `former`, or else a usual name."""
    if given is not None:
        return called(header, given)
    if former is not None and (found := called(header, former)):
        return found
    keys = [
        loose(f":{match[1]}" if (match := _NEO4J_ROLE.search(name)) else name.lstrip("#"))
        for name in header
    ]
    for group in _USUAL[role]:
        if found := [column for column, key in enumerate(keys) if key in group.split()]:
            return found
    return []


def finder(role: str, *names: str | None) -> Finder:
    """Looks for these names in turn, and then for the role's usual ones."""

    def find(header: list[str]) -> list[int]:
        found = (called(header, name) for name in names if name is not None)
        return next(filter(None, found), None) or candidates(header, role)

    return find


def find(
    table: Table, role: str, given: str | None = None, former: str | None = None
) -> int | None:
    if given is not None:
        return named(table, given, f"--{role}-column")
    return only(table, role, candidates(table.header, role, None, former))


def only(table: Table, role: str, found: list[int]) -> int | None:
    if len(found) > 1:
        advice = "Rename one." if role == "split" else f"Say which: --{role}-column NAME."
        raise InputError(
            f"{table.where}: the {role} column could be any of {table.names(found)}. {advice}"
        )
    return found[0] if found else None


def named(table: Table, name: str, flag: str) -> int:
    found = called(table.header, name)
    if len(found) != 1:
        raise InputError(
            f"{table.where} must have one column {quoted(name)} for {flag}, but it has "
            f"{_shown_header(table)}."
        )
    return found[0]


def named_columns(table: Table, taken: set[int]) -> list[int]:
    """Those not `taken`. Notes the ones that have cells but no name."""
    columns = [column for column in range(len(table.header)) if column not in taken]
    table.notes += [
        f"Ignored column {column + 1} of {table.name}: it has no name."
        for column in columns
        if not table.header[column] and not is_empty(table, column)
    ]
    return [column for column in columns if table.header[column]]


def missing(table: Table, *roles: str, advice: str = "") -> InputError:
    return InputError(
        f"{table.where}: there is no column {' and '.join(map(repr, roles))}, only "
        f"{_shown_header(table)}. Say which it is: "
        f"{' '.join(f'--{role}-column NAME' for role in roles)}. {advice}".strip()
    )


def called(header: Sequence[str], name: str) -> list[int]:
    """As written; or else in any case and spacing, or before a type as in Neo4j's `age:int`."""
    exact = [column for column, title in enumerate(header) if title == name]
    return exact or [
        column
        for column, title in enumerate(header)
        if loose(name) in (loose(title), loose(title.partition(":")[0]) or None)
    ]


def _shown_header(table: Table) -> str:
    if table.has_header:
        return listed(table.header, 30)
    return f"columns named 1 to {len(table.header)}, for want of a header"
