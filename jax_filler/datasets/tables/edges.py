"""Finds the columns of an edge table, and reads the edges' ends, weights and times.

An edge's two *ends* are its source and its target. A *finder* is a function that looks for one
column in a header. With two *kinds* of node, users and items, the source is the user. A *space* is
a set of ids, of which users and items may each have their own.
"""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.periods import Periods, Times
from jax_filler.datasets.schema import KINDS, Schema
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.dates import has_dates, read_times
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import is_number, maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import counted, quoted, unused_weights
from jax_filler.errors import InputError

ENDS = ("source", "target")
_TWO_TABLES = "For users and items, each with their own ids, give --users or --items, not --nodes."
_TIME_NAMES = ("time", "timestamp", "date", "datetime")
_TIME_WORDS = {
    *(*_TIME_NAMES, "t", "ts", "timestep", "step", "epoch", "dt"),
    *("day", "week", "month", "quarter", "year", "period", "when", "since", "at", "created"),
}
# The ranges of years, of dates such as 20240131, and of Unix times from seconds to nanoseconds.
_CALENDARS = ((1900, 2100), (19e6, 21e6), *((3e8 * 1e3**k, 4e9 * 1e3**k) for k in range(4)))


class EdgeRows(NamedTuple):
    """An edge table whose ends have been looked up.

    Attributes:
        table: the table.
        others: its columns that are neither ends nor ignored.
        kept: the mask of the rows that are edges, or a slice if all are. The other rows name an
            unknown node, and were dropped.
        sources: for each kept row, the node at which it starts, numbered within its space of ids.
        targets: for each kept row, the node at which it ends, numbered in the same way.
    """

    table: Table
    others: list[int]
    kept: np.ndarray | slice
    sources: np.ndarray
    targets: np.ndarray


def end_finders(
    schema: Schema, ids: Sequence[NodeIds | None], has_kinds: bool
) -> list[roles.Finder]:
    """Returns the finders of the source and of the target column.

    With `has_kinds`, the source is the user and the target the item. Their columns may then also be
    named as the ids are in the tables that `ids` come from.
    """

    def finder(end: str, kind: str, own: NodeIds | None) -> roles.Finder:
        if (given := getattr(schema, end)) is not None or not has_kinds:
            return lambda header: roles.candidates(header, end, given)
        is_telling = own is not None and own.table.has_header and loose(own.header) != "id"
        by_kind = roles.finder(
            kind, schema.id_column(kind), own.header if own and is_telling else None
        )

        def find(header: list[str]) -> list[int]:
            unnumbered = ["" if loose(name) == "id" else name for name in header]  # the edges' own
            return by_kind(unnumbered) or roles.candidates(header, end)

        return find

    return [finder(*each) for each in zip(ENDS, KINDS, ids, strict=True)]


def end_columns(
    table: Table, finders: list[roles.Finder], schema: Schema, shared: NodeIds | None
) -> list[int]:
    """Returns the positions of the source and of the target column.

    `shared` has the ids of the node table, if one table holds the nodes of both ends. If the header
    names neither end, a table of just two columns, or one without a header, is read by position.
    """
    for end in ENDS:
        if (name := getattr(schema, end)) is not None:
            roles.named(table, name, f"--{end}-column")
    names = KINDS if schema.has_two_tables else ENDS
    found = [
        roles.only(table, n, find(table.header)) for n, find in zip(names, finders, strict=True)
    ]
    named = [column for column, name in enumerate(table.header) if name]
    may_go_by_place = schema.has_two_tables or found == [None, None]
    if None in found and may_go_by_place and (len(named) == 2 or is_nameless(table)):
        if not (schema.has_two_tables or is_nameless(table)):
            _check_one_space(table, named, shared)
        spare = (column for column in named if column not in found)
        found = [next(spare) if column is None else column for column in found]
        source, target = (quoted(table.header[column or 0]) for column in found)
        table.notes.append(f"Read the edges of {table.name} from column {source} to {target}.")
    if lacking := [name for name, column in zip(names, found, strict=True) if column is None]:
        is_of_kinds = not schema.has_two_tables and names_both_kinds(table)
        raise roles.missing(table, *lacking, advice=_TWO_TABLES * is_of_kinds)
    if found[0] == found[1]:
        raise InputError(
            f"{table.where}: {quoted(table.header[found[0] or 0])} cannot hold both ends of the "
            "edges. Name their columns: --source-column NAME --target-column NAME."
        )
    return [column for column in found if column is not None]


def is_nameless(table: Table) -> bool:
    """Returns whether the columns are only numbered, for want of a header or by pandas."""
    return table.header[:2] in (["0", "1"], ["1", "2"])


def names_both_kinds(table: Table) -> bool:
    """Returns whether the header has a usual name for users, and another for items."""
    header = ["" if loose(name) == "id" else name for name in table.header]
    return all(roles.candidates(header, kind) for kind in KINDS)


def look_up_ends(
    table: Table, columns: list[int], ids: Sequence[NodeIds], ignored: Sequence[int], drops: bool
) -> EdgeRows:
    """Finds each end among its `ids`. An unknown one is refused, unless `drops` is true."""
    owners = dict(zip(columns, ids, strict=True))
    ends = {column: owner.nodes_of(table.cells(column)) for column, owner in owners.items()}
    sources, targets = ends.values()
    table.forget(columns[-1])
    is_kept = (sources != UNKNOWN) & (targets != UNKNOWN)
    if not is_kept.all():
        if not drops:
            lacking = ids[0] if UNKNOWN in sources else ids[1]
            raise lacking.refuse_unknown(table, {c: ends[c] for c in ends if owners[c] is lacking})
        table.notes.append(f"Dropped {counted(np.sum(~is_kept), 'edge')} to unknown nodes.")
    kept = slice(None) if is_kept.all() else is_kept
    others = roles.named_columns(table, {*columns, *ignored})
    return EdgeRows(table, others, kept, sources[kept], targets[kept])


def infer_edge_time(edges: EdgeRows, schema: Schema, periods: Periods | None) -> str | None:
    """Returns the name of the column that dates the edges, if there is one.

    In a split by time, an edge from the future would give answers away. So any column that might be
    a time must then be named or ignored.
    """
    table = edges.table
    if schema.edge_time is not None:
        is_optional = periods is None and schema.features is not None
        is_absent = is_optional and not roles.called(table.header, schema.edge_time)
        return None if is_absent else schema.edge_time
    weights = roles.called(table.header, schema.weight_column) if schema.weight_column else []
    others = [
        c for c in edges.others if c not in weights and "weight" not in table.header[c].lower()
    ]
    if periods is None:
        named = [c for name in _TIME_NAMES for c in roles.called(table.header, name) if c in others]
        if schema.has_two_tables and schema.features is None and len(named) == 1:
            with suppress(InputError):  # The column is then reported as ignored.
                read_times(table, named[0])
                return table.header[named[0]]
        return None
    if same := [c for c in roles.called(table.header, str(schema.time)) if c in others]:
        return table.header[same[0]]
    numbers = {column: maybe_numbers(table, column) for column in others}
    dates = [column for column in others if numbers[column] is None and has_dates(table, column)]
    doubtful = [
        column
        for column, values in numbers.items()
        if column in dates
        or _TIME_WORDS & set(words_of(table.header[column]))
        or (values is not None and _may_be_times(values[edges.kept], edges, periods))
    ]
    if periods.times.are_dates and len(doubtful) == 1 and dates:
        return table.header[dates[0]]
    if doubtful:
        raise InputError(
            f"{table.where} may date its edges in {table.names(doubtful)}, and "
            "edges from the future would give answers away. Name the column in "
            "--edge-time-column, or in --ignore-columns if it is no time."
        )
    return None


def read_weights_and_times(
    edges: EdgeRows, schema: Schema
) -> tuple[np.ndarray | None, Times | None]:
    """Returns the kept edges' weights and times, each None unless the schema names its column.

    All other columns are noted as ignored.
    """
    table, others, weights, times = edges.table, list(edges.others), None, None
    if (name := schema.weight_column) is not None:
        chosen = [column for column in roles.called(table.header, name) if column in others]
        if len(chosen) != 1:
            raise InputError(
                f"{table.where} must have one column {name!r} for the weights, but beside its "
                f"source and target it has {table.names(others) or 'none'}."
            )
        others.remove(chosen[0])
        advice = "Every edge needs a number as its weight."
        weights = read_numbers(table, chosen[0], advice)
        table.refuse(np.isnan(weights), chosen[0], f"the cell is empty. {advice}")
        weights = weights[edges.kept]
    else:
        for column in [column for column in others if "weight" in table.header[column].lower()]:
            table.notes.append(unused_weights(table.header[column]))
            others.remove(column)
    if schema.edge_time is not None:
        dated = roles.named(table, schema.edge_time, "--edge-time-column")
        times = read_times(table, dated)
        times = times._replace(values=times.values[edges.kept])
        table.notes.append(f"Took the edges' times from {times.name}.")
        others = [column for column in others if column != dated]
    if others:
        count = counted(len(others), "column")
        table.notes.append(f"Ignored {count} of {table.name}: {table.names(others)}.")
    return weights, times


def _check_one_space(table: Table, columns: list[int], ids: NodeIds | None) -> None:
    """Refuses two columns of numbers unless their names share a word, as `user_a` and `user_b` do.

    Under names such as `viewer` and `film`, the number 5 may stand for two different things, and
    nothing in the cells would show it.
    """
    first, second = (set(words_of(table.header[c])) - {"id"} for c in columns)
    sample = table.cells(columns[0])[:16] if ids is None else ids.texts[:16]
    if any(not word.isdigit() for word in first & second) or not is_number(sample).all():
        return
    names = [table.header[column] for column in columns]
    flags = [f"--{end}-column {shlex.quote(name)}" for end, name in zip(ENDS, names, strict=True)]
    raise InputError(
        f"{table.where}: {quoted(names[0])} and {quoted(names[1])} may number different things. "
        f"{_TWO_TABLES if ids else 'If they do: --two-kinds.'} If both are the same nodes: "
        f"{' '.join(flags)}."
    )


def _may_be_times(values: np.ndarray, edges: EdgeRows, periods: Periods) -> bool:
    """Returns whether numbers follow their nodes' times, or lie where a calendar's numbers do."""
    earliest = periods.earliest(edges.sources, edges.targets)
    latest = periods.times.values.max() + np.ptp(periods.times.values)
    follows = np.count_nonzero((values >= earliest) & (values <= latest)) > len(values) / 4
    inside = (np.count_nonzero((values >= low) & (values <= high)) for low, high in _CALENDARS)
    return bool(follows or max(inside) > 0.9 * len(values))
