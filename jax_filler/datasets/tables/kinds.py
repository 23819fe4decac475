"""Tells users from items, the two *kinds* of node, when they share one table.

Two kinds are recognised by the edges, all of which then join a user and an item. A column that
agrees with the edges gives nodes without edges their kind too. The result is a `Kinds`, which the
schema keeps for later tables. Below, `ends` is `[2, edges]`, the edges' sources and targets as node
numbers.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets.schema import Kinds, Schema
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.categories import category_codes, folded
from jax_filler.datasets.tables.edges import EdgeRows
from jax_filler.datasets.tables.ids import NodeIds
from jax_filler.datasets.tables.table import Table, is_text, to_numpy
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError
from jax_filler.graph.pairs import codes
from jax_filler.support import sets

_USER, _ITEM, _UNKNOWN = 0, 1, -1
# Any tree is bipartite. Each further edge closes a cycle, and halves the odds that a graph is
# bipartite by chance.
_FEWEST_CYCLES = 20
_MOST_VALUES = 20
_SAMPLE = 1000


def infer_kinds(ids: NodeIds, free: list[int], edges: EdgeRows, schema: Schema) -> Kinds | None:
    """Returns what tells users from items in one table, or None if its nodes are of one kind."""
    if schema.two_kinds is False:
        return None
    may_find = schema.task == "link" and schema.features is None
    if schema.kinds is not None or not (may_find or schema.two_kinds):
        return schema.kinds
    kinds = _find(ids, free, ends := _ends(edges))
    if kinds is None and schema.two_kinds:
        raise InputError(
            f"Nothing in {ids.table.name} tells users from items such that each edge joins the "
            "two. Add a column for the kind, or give the tables as --users and --items."
        )
    return kinds if kinds and (schema.two_kinds or _is_beyond_chance(ends)) else None


def read_kinds(ids: NodeIds, edges: EdgeRows, kinds: Kinds) -> np.ndarray:
    """Returns the mask of the nodes that are items."""
    is_item = _sides(ids, kinds, _ends(edges)) == _ITEM
    if is_item.all() or not is_item.any():
        raise InputError(
            f"All nodes of {ids.table.name} are of one kind, but the model links users with items. "
            "List both, or pass --no-two-kinds."
        )
    ids.table.notes.append(
        f"Every edge joins one of {counted(np.sum(~is_item), 'user')} and one of "
        f"{counted(is_item.sum(), 'item')}{_told(kinds)}, so only such links are scored and "
        "proposed. If they are of one kind: --no-two-kinds."
    )
    return is_item


def _ends(edges: EdgeRows) -> np.ndarray:
    """Returns `[2, edges]`, the sources and the targets without self loops."""
    return np.stack([edges.sources, edges.targets])[:, edges.sources != edges.targets]


def _find(ids: NodeIds, free: list[int], ends: np.ndarray) -> Kinds | None:
    """Returns the rule that agrees with the edges and tells the most nodes' kinds, or None.

    If no column agrees, the edges' directions serve, provided that no node is both a source and a
    target.
    """
    if not ends.size:
        return None
    found = []
    for told_by, column in _candidates(ids, free):
        values, places = _values(ids, told_by, column)
        if len(values) > _MOST_VALUES or np.equal(*places[ends[:, :_SAMPLE]]).any():
            continue
        starting, ending = (np.bincount(places[end], minlength=len(values)) for end in ends)
        is_mixed = ((starting > 0) & (ending > 0)).any()
        is_linked = starting + ending > 0
        if is_mixed and (is_linked.sum() != 2 or np.equal(*places[ends]).any()):
            continue
        is_user = np.arange(len(values)) == starting.argmax() if is_mixed else starting > 0
        users, items = (tuple(sorted(values[side])) for side in (is_user, is_linked & ~is_user))
        rank = np.sum(~is_linked[places]), told_by == "gaps", len(values)
        found.append((rank, Kinds(told_by, ids.table.header[column], users, items)))
    if found:
        return min(found, key=lambda ranked: ranked[0])[1]
    return None if np.isin(*ends, kind="table").any() else Kinds("edges")


def _candidates(ids: NodeIds, free: list[int]) -> Iterator[tuple[str, int]]:
    """Yields each way in which a column might tell the kinds apart, with that column."""
    for column in free:
        cells = ids.table.cells(column)
        if not pa.types.is_nested(cells.type) and len(cells[:_SAMPLE].unique()) <= _MOST_VALUES:
            yield "values", column
        if _gaps(ids.table, column).any():
            yield "gaps", column
    yield "prefixes", ids.column


def _gaps(table: Table, column: int) -> np.ndarray:
    """Returns the mask `[rows]` of the cells in this column that have no value."""
    cells = table.cells(column)
    return (
        table.has_no_value(cells) if is_text(cells) else to_numpy(cells.is_null(nan_is_null=True))
    )


def _values(ids: NodeIds, told_by: str, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values that might tell the kinds, and each node's index among them."""
    if told_by == "gaps":
        return np.array(["filled", "empty"], object), _gaps(ids.table, column)[ids.order] * 1
    if told_by == "prefixes":
        texts, places = pc.replace_substring_regex(ids.texts, r"(?s)\PL.*", ""), slice(None)
    else:
        texts, rows = category_codes(ids.table, column)
        places = rows[ids.order]
    coded = folded(texts).dictionary_encode()
    return to_numpy(coded.dictionary), coded.indices.to_numpy()[places]


def _is_beyond_chance(ends: np.ndarray) -> bool:
    """Returns whether the graph has too many cycles to be bipartite by chance."""
    return len(sets.distinct(codes(*ends))) >= len(sets.distinct(ends)) + _FEWEST_CYCLES


def _sides(ids: NodeIds, kinds: Kinds, ends: np.ndarray) -> np.ndarray:
    """Returns `_USER` or `_ITEM` for each node, and raises if an edge joins two of one kind.

    The column in `kinds` decides first. A node that it does not tell is the opposite of a neighbour
    that it does tell, or else a user if it is a source and an item if it is a target. Any node left
    is an item.
    """
    sides = np.full(len(ids.texts), _UNKNOWN)
    columns = roles.called(ids.table.header, kinds.column) if kinds.column else []
    for column in [ids.column] if kinds.told_by == "prefixes" else columns[:1]:
        values, places = _values(ids, kinds.told_by, column)
        choices = [np.isin(values, side) for side in (kinds.users, kinds.items)]
        sides = np.select(choices, [_USER, _ITEM], _UNKNOWN)[places]
    for near, far in (ends, ends[::-1]):
        is_told = (sides[near] == _UNKNOWN) & (sides[far] != _UNKNOWN)
        sides[near[is_told]] = 1 - sides[far[is_told]]
    for side, nodes in enumerate(ends):
        sides[nodes[sides[nodes] == _UNKNOWN]] = side
    if (alike := np.equal(*sides[ends])).any():
        first, second = (quoted(ids.texts[node].as_py()) for node in ends[:, alike.argmax()])
        raise InputError(
            f"An edge joins {first} and {second}, which are of one kind{_told(kinds)}. In "
            "training, every edge joined a user and an item. Mend it, or pass --no-two-kinds."
        )
    if len(unknown := np.flatnonzero(sides == _UNKNOWN)):
        ids.table.notes.append(
            f"Took {counted(len(unknown), 'node')} without edges for items, as no column tells "
            f"their kind: {listed(ids.texts.take(unknown[:5]).to_pylist())}."
        )
    return np.where(sides == _UNKNOWN, _ITEM, sides)


def _told(kinds: Kinds) -> str:
    """Returns the words in a message that say how the kinds are told apart."""
    if kinds.column is None:
        return " (the users are the edges' sources)"
    where = "ids begin with" if kinds.told_by == "prefixes" else f"{quoted(kinds.column)} is"
    return f" (the users' {where} {listed(kinds.users)})"
