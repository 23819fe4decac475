"""The ends, weights and times of the rows of an edge table."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.names import ITEM_WORDS, USER_WORDS, as_names, words_of
from jax_filler.datasets.periods import Periods, Times
from jax_filler.datasets.request import Request
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import is_number, read_numbers
from jax_filler.datasets.tables.periods import edge_time_column, read_times
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import counted, listed, quoted, unused_weights
from jax_filler.errors import InputError

ENDS = ("source", "target")
_TWO_TABLES = "For users and items, each with their own ids, give --users or --items, not --nodes."
# Beside the ids' own name, these mean another node of the same table.
_RELATIVES = """friend follow parent child neighb contact cit ref target source dest src dst to from
other next prev manager peer partner adj link relat connect similar recipient receiver sender"""


class Edges(NamedTuple):
    """`headers` has the names of the columns that were used, by role."""

    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None
    headers: dict[str, str]
    times: Times | None


def read_edges(
    table: Table,
    columns: list[int],
    ids: tuple[NodeIds, NodeIds],
    nodes: Sequence[Table],
    periods: Periods | None,
    request: Request,
) -> Edges:
    """`columns` and `ids` are those of the sources and of the targets."""
    ignored = _ignored_columns(nodes, table, as_names(request.ignore))
    limits.check_limit(table.where, "edges", len(table.rows), limits.MAX_EDGES)
    owners = dict(zip(columns, ids, strict=True))
    ends = {column: owner.nodes_of(table.cells(column)) for column, owner in owners.items()}
    sources, targets = ends.values()
    kept = (sources != UNKNOWN) & (targets != UNKNOWN)
    if not kept.all():
        if not request.drop_unknown_edges:
            lacking = ids[0] if UNKNOWN in sources else ids[1]
            raise lacking.refuse_unknown(table, {c: ends[c] for c in ends if owners[c] is lacking})
        table.notes.append(f"Dropped {counted(np.sum(~kept), 'edge')} to unknown nodes.")
    for owner in ids:
        owner.check_last_row([ends[column] for column in ends if owners[column] is owner])
    others = roles.named_columns(table, {*columns, *ignored})
    weights = _weights(table, others, request.weight_column)
    rows, times = slice(None) if kept.all() else kept, None
    if periods is not None:
        earliest = periods.earliest(sources, targets)
        if (dated := edge_time_column(table, others, periods, earliest, request)) is not None:
            times = read_times(table, dated)
            times = times._replace(values=times.values[rows])
            others = [column for column in others if column != dated]
    if others:
        count = counted(len(others), "column")
        table.notes.append(f"Ignored {count} of {table.name}: {table.names(others)}.")
    headers = {role: table.header[column] for role, column in zip(ENDS, columns, strict=True)}
    if request.weight_column:
        headers["weight"] = request.weight_column
    weights = None if weights is None else weights[rows]
    return Edges(sources[rows], targets[rows], weights, headers, times)


def _ignored_columns(nodes: Sequence[Table], edges: Table, names: tuple[str, ...]) -> list[int]:
    """A name that both tables have means the nodes' column, so the edges' times are not lost."""
    columns = []
    for name in names:
        owners = [table for table in nodes if roles.called(table.header, name)]
        if owners or not roles.called(edges.header, name):
            roles.named((owners or nodes)[0], name, "--ignore-columns")
        else:
            columns += roles.called(edges.header, name)
    if names:
        edges.notes.append(f"Ignored, as asked: {listed(names, 30)}.")
    return columns


def end_columns(table: Table, ids: NodeIds, request: Request) -> list[int]:
    """Those of the sources and the targets, which are nodes of one table."""
    found = [roles.find(table, role, *request.header_of(role)) for role in ENDS]
    named = [column for column, name in enumerate(table.header) if name]
    is_nameless = table.header[:2] in (["0", "1"], ["1", "2"])
    if found == [None, None] and (len(named) == 2 or is_nameless):
        source, target = (quoted(table.header[column]) for column in named[:2])
        if _name_two_things(table, named[:2], ids):
            flags = [
                f"--{e}-column {shlex.quote(table.header[c])}"
                for e, c in zip(ENDS, named, strict=False)
            ]
            raise InputError(
                f"{table.where}: {source} and {target} seem to number different things. "
                f"{_TWO_TABLES} If both are nodes of {ids.table.name}: {' '.join(flags)}."
            )
        table.notes.append(f"Read the edges of {table.name} from column {source} to {target}.")
        return named[:2]
    if lacking := [role for role, column in zip(ENDS, found, strict=True) if column is None]:
        has_both = all(roles.candidates(table.header, kind) for kind in ("user", "item"))
        raise roles.missing(table, *lacking, advice=_TWO_TABLES * has_both)
    if found[0] == found[1]:
        raise InputError("--source-column and --target-column must name different columns.")
    return [column for column in found if column is not None]


def _name_two_things(table: Table, columns: list[int], ids: NodeIds) -> bool:
    """Whether a number in one column could be taken for the node of that number in the other."""
    if not is_number(ids.texts[:16]).all():
        return False
    first, second, own = (
        {word for word in words_of(name) if word not in ("id", "node") and not word.isdigit()}
        for name in (*(table.header[column] for column in columns), ids.header)
    )
    for named, other in ((first, second), (second, first)):
        is_relative = any(word.startswith((*own, *_RELATIVES.split())) for word in other)
        if own and named == own and other and not is_relative:
            return True
        if named & set(USER_WORDS) and other & set(ITEM_WORDS) and not named & other:
            sources, targets = (ids.nodes_of(table.cells(column)) for column in columns)
            return bool((np.intersect1d(sources, targets) != UNKNOWN).any())
    return False


def _weights(table: Table, others: list[int], name: str | None) -> np.ndarray | None:
    """Takes the columns of weights out of `others`, whether they are used or not."""
    if name is None:
        for column in [column for column in others if "weight" in table.header[column].lower()]:
            table.notes.append(unused_weights(table.header[column]))
            others.remove(column)
        return None
    chosen = [column for column in roles.called(table.header, name) if column in others]
    if len(chosen) != 1:
        raise InputError(
            f"{table.where} must have one column {name!r} for the weights, but beside its source "
            f"and target it has {table.names(others) or 'none'}."
        )
    others.remove(chosen[0])
    advice = "Every edge needs a number as its weight."
    weights = read_numbers(table, chosen[0], advice).values
    table.refuse(np.isnan(weights), chosen[0], f"the cell is empty. {advice}")
    return weights
