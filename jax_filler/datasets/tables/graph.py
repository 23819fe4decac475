"""Reads a graph from its tables in three steps: open them, infer the schema, and apply it.

The nodes come in one space of ids or in two, the users and the items. Each space has its own table
and its own features. A space without a table has the ids that the edges name.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.names import loose
from jax_filler.datasets.periods import Periods, cut_periods
from jax_filler.datasets.schema import FORCED_KINDS, KINDS, NODE, OPTIONS, Column, Schema
from jax_filler.datasets.splits import strata
from jax_filler.datasets.tables import edges as edge_table
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.dates import read_times
from jax_filler.datasets.tables.edges import EdgeRows
from jax_filler.datasets.tables.encoding import Encoded, encode, side_by_side
from jax_filler.datasets.tables.ids import NodeIds, ids_in_edges, listed_ids
from jax_filler.datasets.tables.inference import check_has_features, infer_features
from jax_filler.datasets.tables.kinds import infer_kinds, read_kinds
from jax_filler.datasets.tables.labels import infer_labels, label_columns, read_labels
from jax_filler.datasets.tables.opening import open_edges, open_nodes
from jax_filler.datasets.tables.parts import read_split
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split


class _Space(NamedTuple):
    """The nodes of one space of ids, and the roles of their table's columns.

    Attributes:
        name: `"node"`, `"user"` or `"item"`.
        ids: the ids, and the table.
        has_table: whether the table is the user's, and not made of the ids in the edges.
        free: the columns that are neither the ids nor ignored.
        labels: the columns of labels.
        splitting: the columns that hold a split or the nodes' times.
        split: the split row by row, if the table gives one.
        periods: the periods row by row, in a split by time.
    """

    name: str
    ids: NodeIds
    has_table: bool
    free: list[int]
    labels: list[int]
    splitting: list[int]
    split: Split | None = None
    periods: Periods | None = None

    @property
    def table(self) -> Table:
        return self.ids.table

    @property
    def past(self) -> np.ndarray:
        """The mask of the rows from before any test period."""
        return (
            np.ones(len(self.ids.order), bool)
            if self.periods is None
            else self.periods.arrival == 0
        )

    def feature_columns(self, schema: Schema) -> list[int]:
        """Returns the columns without another role, and any that the schema has as features."""
        wanted = {loose(column.name) for column in schema.columns_of(self.name)}
        taken = {*self.labels, *self.splitting}
        return [c for c in self.free if c not in taken or loose(self.table.header[c]) in wanted]


def read_graph(
    sources: Mapping[str, object], edge_source: object, asked: Schema, require_labels: bool
) -> RawGraph:
    """Reads the tables by the schema `asked`, in which any field may still be open.

    Args:
        sources: the DataFrame or the path of each space of ids that has a table.
        edge_source: that of the edges.
        asked: the caller's options, with or without an earlier schema.
        require_labels: whether the graph is to be trained on.
    """
    spaces, edges, schema = _open(sources, edge_source, asked, require_labels)
    schema = _infer(spaces, edges, schema, require_labels)
    raw = _apply(spaces, edges, schema, require_labels)
    del spaces, edges
    pa.default_memory_pool().release_unused()
    return replace(raw, has_own_scales=asked.features is None and asked.scale)


def read_pairs(source: object, data: Dataset, notes: list[str]) -> np.ndarray:
    """Reads a further table like the dataset's edges, as `[count, 2]` numbers of its nodes.

    Pairs with an id that the dataset lacks are dropped, which is added to the `notes`.
    """
    schema = data.columns or Schema()
    members = [data.nodes_of_kind(kind if schema.has_two_tables else None) for kind in KINDS]
    names = data.node_ids or [str(node) for node in range(len(data.labels))]
    ids = [listed_ids([names[node] for node in nodes.tolist()], "the graph") for nodes in members]
    finders = edge_table.end_finders(schema, ids, schema.has_two_tables)
    table = open_edges(source, finders, ids, schema, notes)
    columns = edge_table.end_columns(table, finders, schema, ids[0])
    pairs = edge_table.look_up_ends(table, columns, ids, (), drops=True)
    ends = zip(members, ids, (pairs.sources, pairs.targets), strict=True)
    return np.column_stack([nodes[own.order[found]] for nodes, own, found in ends])


def _open(
    sources: Mapping[str, object], edge_source: object, schema: Schema, require_labels: bool
) -> tuple[list[_Space], EdgeRows, Schema]:
    """Opens the tables and finds the columns of ids, labels and splits, which the schema gets."""
    notes: list[str] = []
    given = {name: _open_ids(name, source, schema, notes) for name, source in sources.items()}
    known = [given.get(NODE, given.get(kind)) for kind in KINDS]
    finders = edge_table.end_finders(schema, known, schema.spaces != (NODE,))
    table = open_edges(edge_source, finders, known, schema, notes)
    if not schema.spaces:  # There are only edges, whose header tells what they join.
        schema = replace(schema, spaces=KINDS if edge_table.names_both_kinds(table) else (NODE,))
    if schema.has_two_tables:
        schema = replace(schema, task="link")
    else:
        finders = edge_table.end_finders(schema, known, has_kinds=False)
    ends = edge_table.end_columns(table, finders, schema, given.get(NODE))
    tables = [ids.table for ids in given.values()]
    _check_names(tables, table, schema)

    spaces = []
    for place, name in enumerate(schema.spaces):
        own_ends = ends if name == NODE else [ends[place]]
        ids = given.get(name) or ids_in_edges(table, own_ends)
        spaces.append(_with_roles(name, ids, name in given, schema, require_labels))
        if name != NODE or name not in given:
            notes.append(_origin(spaces[-1], table, own_ends))
    # A name that a node table has too means that table's column, so the edges keep their times.
    ignored = [
        name for name in schema.ignore if not any(roles.called(t.header, name) for t in tables)
    ]
    edges = edge_table.look_up_ends(
        table,
        ends,
        (spaces[0].ids, spaces[-1].ids),
        [column for name in ignored for column in roles.called(table.header, name)],
        schema.drop_unknown_edges,
    )
    for space, own in zip(spaces, (edges.sources, edges.targets), strict=False):
        space.ids.check_last_row([edges.sources, edges.targets] if space.name == NODE else [own])

    headers = {name: given[name].header if name in given else None for name in (NODE, *KINDS)}
    schema = replace(
        schema, id=headers[NODE], user_column=headers["user"], item_column=headers["item"]
    )
    if not (edge_table.is_nameless(table) and ends == [0, 1]):
        schema = replace(schema, source=table.header[ends[0]], target=table.header[ends[1]])
    return spaces, edges, schema


def _infer(spaces: list[_Space], edges: EdgeRows, schema: Schema, require_labels: bool) -> Schema:
    """Fills in the schema's open fields: labels, edge times, kinds and features."""
    first, labels = spaces[0], None
    periods = first.periods and first.periods.in_order(first.ids.order)
    schema = infer_labels(first.table, first.labels, schema, first.past, require_labels)
    schema = replace(schema, edge_time=edge_table.infer_edge_time(edges, schema, periods))
    if first.name == NODE and first.has_table:
        schema = replace(schema, kinds=infer_kinds(first.ids, first.free, edges, schema))
    if schema.features is None:
        labels = read_labels(first.table, first.labels, schema, ~first.past)

    features: list[Column] = []
    left_out = dict(schema.left_out)
    for space in spaces:
        order = space.ids.order
        rows = order if periods is None else order[periods.split.train]
        with _noted_for(space):
            found = infer_features(
                space.table, space.feature_columns(schema), rows, labels, schema, space.name
            )
        if space.name == NODE and space.has_table and require_labels:
            check_has_features(space.table, found)
        if schema.features is None:
            left_out |= {space.table.header[column]: "the split" for column in space.splitting}
            if space.name != NODE or not found.columns:  # The constant marks the kind of node.
                features.append(Column(space.name, "constant", space=space.name))
        features += found.columns
        left_out |= {Column(name, space=space.name).full_name: why for name, why in found.left_out}
    if schema.features is not None:  # A column that was left out may now be forced to be read.
        for name in {c.full_name for c in features} - {c.full_name for c in schema.features}:
            left_out.pop(name, None)
    return replace(schema, features=tuple(features), left_out=tuple(left_out.items()))


def _apply(spaces: list[_Space], edges: EdgeRows, schema: Schema, require_labels: bool) -> RawGraph:
    """Reads the cells as the complete schema says. Nothing is decided here."""
    first, order = spaces[0], spaces[0].ids.order
    labels = read_labels(first.table, first.labels, schema, ~first.past | (not require_labels))
    weights, edge_times = edge_table.read_weights_and_times(edges, schema)
    counts = [len(space.ids.texts) for space in spaces]
    is_item = np.repeat([False, True], counts) if schema.has_two_tables else None
    if schema.kinds is not None:
        is_item = read_kinds(first.ids, edges, schema.kinds)
    features, unfit = side_by_side([_encode(space, schema) for space in spaces])
    return RawGraph(
        features,
        edges.sources,
        edges.targets + sum(counts[:-1]),
        labels=None if labels is None else labels[order],
        splits=[] if first.split is None else [Split(*(mask[order] for mask in first.split))],
        node_ids=tuple(name for space in spaces for name in space.ids.texts.to_pylist()),
        class_names=None if labels is None else schema.classes,
        feature_names=schema.feature_names,
        notes=list(dict.fromkeys(first.table.notes)),
        weights=weights,
        task=schema.task if labels is not None or schema.task == "link" else None,
        schema=schema,
        periods=first.periods and first.periods.in_order(order),
        edge_times=edge_times,
        is_item=is_item,
        unfit=unfit,
    )


def _encode(space: _Space, schema: Schema) -> Encoded:
    if not space.has_table and any(c.kind != "constant" for c in schema.columns_of(space.name)):
        raise InputError(
            f"The model was trained on columns of the {space.name}s. Give their table: "
            f"--{space.name}s FILE."
        )
    with _noted_for(space):
        return encode(
            space.table, space.feature_columns(schema), schema, space.name, space.ids.order
        )


def _open_ids(space: str, source: object, schema: Schema, notes: list[str]) -> NodeIds:
    """Opens a space's table, and reads its ids."""
    role, name = "id" if space == NODE else space, schema.id_column(space) or schema.id
    find = roles.id_finder(schema, space)
    table = open_nodes(source, space, find, name, schema, notes)
    if space == NODE and name is not None:
        roles.named(table, name, "--id-column")
    if (column := roles.only(table, role, find(table.header))) is None:
        raise roles.missing(table, role)
    return NodeIds(table, column, f"--{role}-column")


def _with_roles(
    name: str, ids: NodeIds, has_table: bool, schema: Schema, require_labels: bool
) -> _Space:
    """Finds a table's columns of labels, and reads its split or its times."""
    table = ids.table
    ignored = [column for title in schema.ignore for column in roles.called(table.header, title)]
    free = roles.distinct_columns(table, {ids.column, *ignored})
    if name != NODE or not has_table:
        labels = [column for title in schema.label for column in roles.called(table.header, title)]
        return _Space(name, ids, has_table, free, labels, [])
    space = _Space(name, ids, has_table, free, label_columns(table, schema, require_labels), [])
    if schema.time is not None:
        return _split_by_time(space, schema, require_labels)
    if schema.time_cuts or (schema.edge_time and schema.task != "link"):
        raise InputError("--time-cuts and --edge-time-column need --time-column.")
    if schema.features is not None and not require_labels:
        return space._replace(splitting=[c for c in free if loose(table.header[c]) == "split"])
    split, used = read_split(table, free)
    return space._replace(split=split, splitting=used)


def _split_by_time(space: _Space, schema: Schema, require_labels: bool) -> _Space:
    """Cuts the periods so that each has its share of the labelled nodes."""
    table, unnoted = space.table, replace(space.table, notes=[])
    if used := read_split(unnoted, space.free)[1]:
        table.notes.append(f"Ignored the split in {table.names(used)}: the time decides.")
    of_all_rows = infer_labels(unnoted, space.labels, schema, space.past, require_labels)
    if (labels := read_labels(unnoted, space.labels, of_all_rows, space.past)) is None:
        raise InputError("--time-column splits labelled nodes, so it needs a task with labels.")
    column = roles.named(table, str(schema.time), "--time-column")
    periods = cut_periods(
        read_times(table, column), schema.time_cuts, strata(labels) >= 0, table.notes
    )
    return space._replace(split=periods.split, periods=periods, splitting=[*used, column])


def _check_names(tables: list[Table], edges: Table, schema: Schema) -> None:
    """Raises for a name in an option that no table has, unless an earlier schema knows it."""
    headers = [name for table in tables for name in table.header]
    known = [column.name for column in schema.features or ()]
    known += [name for space in schema.spaces for name in schema.left_out_of(space)]
    present = dict.fromkeys(FORCED_KINDS, headers + known)
    if schema.features is None:
        present |= dict.fromkeys(("id", "label"), headers)
        present |= dict.fromkeys(("ignore", "user_column", "item_column"), headers + edges.header)
        edges.notes += [f"Ignored, as asked: {listed(schema.ignore, 30)}."] * bool(schema.ignore)
    for option in (option for option in OPTIONS if option.name in present):
        value = getattr(schema, option.name) or ()
        names = [value] if isinstance(value, str) else value
        if lacking := [name for name in names if not roles.called(present[option.name], name)]:
            raise InputError(
                f"No table has the column {listed(lacking)} for {option.metadata['flag']}. They "
                f"have {listed(dict.fromkeys(present[option.name]), 30) or 'only edges'}."
            )


def _origin(space: _Space, edges: Table, ends: list[int]) -> str:
    count = counted(len(space.ids.texts), space.name)
    if not space.has_table:
        return f"Took {count} from {edges.names(ends)} of {edges.name}."
    return (
        f"Took {count} from {quoted(space.ids.header)} of {space.table.name}, and their edges "
        f"from {edges.names(ends)} of {edges.name}."
    )


@contextmanager
def _noted_for(space: _Space) -> Iterator[None]:
    """Makes the notes that are added in the block say whether they are about users or items."""
    notes, start = space.table.notes, len(space.table.notes)
    yield
    if space.name != NODE:
        notes[start:] = [f"{space.name.title()}s: {note}" for note in notes[start:]]
