"""Reads a graph from its tables in three steps: open them, infer the schema, and apply it.

The *schema* records every decision about how the tables are read. A field of it that is still None
or empty is *undecided*, and `schema.features` tells the two ways of reading apart:

- In a *first reading* it is None. Each column's encoding and scale are inferred from these tables.
- In a *later reading* it is set, because the schema comes from an earlier dataset or a saved model.
  The columns are then encoded as they were before, so that the model gets the features it knows.

A *space* is a set of ids. There is either one, `"node"`, or there are two, `"user"` and `"item"`,
in which the same id names two different nodes. Each space has its own features and at most one
table. A space without a table has the ids that the edges name. Users and items are the two *kinds
of node*, and can also share the one table of `"node"`. (`Column.kind` is something else, the type
of a column's cells.) Here a "user" is always such a node, and "the caller" is whoever loads data.

A table's *rows* come in the file's order, but a space's *nodes* are numbered in the order of their
ids. Node `i` is in row `ids.order[i]`, so `by_row[ids.order]` is an array by node. In the finished
graph, the items of a second space are numbered after all the users.

A split by time divides the nodes into three *periods*, for training, validation and testing. The
*notes* are sentences that tell the caller what reading did. All tables add to one list of them.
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

    Columns are given by their positions in the table.

    Attributes:
        name: `"node"`, `"user"` or `"item"`.
        ids: the space's ids, with the table that they were read from.
        has_table: whether the caller gave a table. If not, the table is a single column of the ids
            that the edges name.
        free: the named columns, other than the ids and the columns that the schema ignores.
        labels: the columns of labels.
        splitting: the columns that hold a split or the nodes' times.
        split: the masks `[rows]` for training, validation and testing, if the table gives a split
            or times.
        periods: each row's time and period, in a split by time.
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
        """The mask `[rows]` of the rows from before the test period, or of all if there is none.

        `Periods.arrival` ranks the test period's nodes from 1, and is 0 for all earlier nodes.
        """
        return (
            np.ones(len(self.ids.order), bool)
            if self.periods is None
            else self.periods.arrival == 0
        )

    def feature_columns(self, schema: Schema) -> list[int]:
        """Returns the columns that may give features.

        These are the free columns that hold no label, split or time. A column with such a role
        counts too if the schema already reads it as a feature, since the model then needs it.
        """
        wanted = {loose(column.name) for column in schema.columns_of(self.name)}
        taken = {*self.labels, *self.splitting}
        return [c for c in self.free if c not in taken or loose(self.table.header[c]) in wanted]


def read_graph(
    sources: Mapping[str, object], edge_source: object, asked: Schema, require_labels: bool
) -> RawGraph:
    """Reads the tables into a graph, and infers whatever the schema `asked` leaves undecided.

    Args:
        sources: each node table, as a DataFrame or a path, by the name of its space.
        edge_source: the table of edges, as a DataFrame or a path.
        asked: the caller's options, on top of an earlier schema if this is a later reading.
        require_labels: whether the graph is to be trained on, and not only predicted on.
    """
    spaces, edges, schema = _open(sources, edge_source, asked, require_labels)
    schema = _infer(spaces, edges, schema, require_labels)
    raw = _apply(spaces, edges, schema, require_labels)
    # Arrow's allocator keeps freed memory for itself. Hand the tables' memory back to the system,
    # so that NumPy and JAX can use it.
    del spaces, edges
    pa.default_memory_pool().release_unused()
    # Columns of only 0 and 1 are never scaled, so they are read alike in any table.
    could_scale = asked.scale and any(column.kind != "flag" for column in schema.features or ())
    return replace(raw, has_own_scales=asked.features is None and could_scale)


def read_pairs(source: object, data: Dataset, notes: list[str]) -> np.ndarray:
    """Reads a table of node pairs that has the same columns for its ends as the dataset's edges.

    It returns `[pairs, 2]`, the two nodes' numbers in `data`. Pairs with an id that the dataset
    lacks are dropped, and a sentence that says so is added to `notes`.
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
    # `found` counts in the order of the sorted ids, and `order` maps that to a place in `nodes`.
    return np.column_stack([nodes[own.order[found]] for nodes, own, found in ends])


def _open(
    sources: Mapping[str, object], edge_source: object, schema: Schema, require_labels: bool
) -> tuple[list[_Space], EdgeRows, Schema]:
    """Opens the tables, finds the columns that have a role, and looks up the edges' ends.

    It returns the spaces, the edges, and the schema with its spaces and with the headers of the ids
    and of the edges' ends filled in.
    """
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
    # An ignored name that a node table has means only that table's column. Ignoring the nodes'
    # `time` thus leaves the edges' `time` in use.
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
    # A spreadsheet often ends in a row of totals, which would become a node with huge features. It
    # differs from a real node of that name by having no edges, so the check has to wait for those.
    for space, own in zip(spaces, (edges.sources, edges.targets), strict=False):
        space.ids.check_last_row([edges.sources, edges.targets] if space.name == NODE else [own])

    headers = {name: given[name].header if name in given else None for name in (NODE, *KINDS)}
    schema = replace(
        schema, id=headers[NODE], user_column=headers["user"], item_column=headers["item"]
    )
    # The first two columns of a table without a header have no names that later tables would share.
    if not (edge_table.is_nameless(table) and ends == [0, 1]):
        schema = replace(schema, source=table.header[ends[0]], target=table.header[ends[1]])
    return spaces, edges, schema


def _infer(spaces: list[_Space], edges: EdgeRows, schema: Schema, require_labels: bool) -> Schema:
    """Returns the schema with its labels, edge times, kinds of node and features decided.

    Labels and periods come from the first space, since two spaces serve only for predicting links.
    In a split by time, only the training period's rows decide how the features are made. A later
    reading keeps the features that it has, and fits only columns that the caller newly names as
    categories, tags or text.
    """
    first, labels = spaces[0], None
    periods = first.periods and first.periods.in_order(first.ids.order)
    schema = infer_labels(first.table, first.labels, schema, first.past, require_labels)
    schema = replace(schema, edge_time=edge_table.infer_edge_time(edges, schema, periods))
    if first.name == NODE and first.has_table:
        schema = replace(schema, kinds=infer_kinds(first.ids, first.free, edges, schema))
    if schema.features is None:  # A first reading looks for columns that only rename the label.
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
            # A feature that is always 1 tells users from items, or stands in if there is no other.
            if space.name != NODE or not found.columns:
                features.append(Column(space.name, "constant", space=space.name))
        features += found.columns
        left_out |= {Column(name, space=space.name).full_name: why for name, why in found.left_out}
    if schema.features is not None:  # A column that was left out may now be forced to be read.
        for name in {c.full_name for c in features} - {c.full_name for c in schema.features}:
            left_out.pop(name, None)
    return replace(schema, features=tuple(features), left_out=tuple(left_out.items()))


def _apply(spaces: list[_Space], edges: EdgeRows, schema: Schema, require_labels: bool) -> RawGraph:
    """Reads the cells as the complete schema says, and puts the rows in the order of the nodes.

    Nothing is decided here. The result's `unfit` has, for each column, the mask of the nodes whose
    cell has no feature of its own, such as a category that training never met.
    """
    first, order = spaces[0], spaces[0].ids.order
    # A class that the schema lacks is allowed in the test period, and anywhere if nothing is
    # trained.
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
        edges.targets + sum(counts[:-1]),  # With two spaces, the items come after the users.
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
    """Returns one space's features by node, and raises if the schema needs a missing table."""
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
    """Returns the space, with its table's columns of labels found and its split or times read.

    Only a table of `"node"` that the caller gave can hold a split or times.
    """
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
    # A later reading for prediction needs no split, so a `split` column is set aside unread.
    if schema.features is not None and not require_labels:
        return space._replace(splitting=[c for c in free if loose(table.header[c]) == "split"])
    split, used = read_split(table, free)
    return space._replace(split=split, splitting=used)


def _split_by_time(space: _Space, schema: Schema, require_labels: bool) -> _Space:
    """Returns the space with its rows divided into the training, validation and test periods.

    The periods begin at the schema's `time_cuts`, or else so that they hold about 60, 20 and 20% of
    the labelled nodes.
    """
    # The split is only looked for, and the labels are read again later, so the notes of both are
    # dropped.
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
    """Raises if an option names a column that no table has.

    A later reading is more lenient, since its options may date from the training tables. It checks
    only the names of categories, tags and text, and accepts any column that the earlier schema
    knows.
    """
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
    """Returns the note that says from which table and column a space's nodes were taken."""
    count = counted(len(space.ids.texts), space.name)
    if not space.has_table:
        return f"Took {count} from {edges.names(ends)} of {edges.name}."
    return (
        f"Took {count} from {quoted(space.ids.header)} of {space.table.name}, and their edges "
        f"from {edges.names(ends)} of {edges.name}."
    )


@contextmanager
def _noted_for(space: _Space) -> Iterator[None]:
    """Puts "Users: " or "Items: " before each note that is added inside the `with` block."""
    notes, start = space.table.notes, len(space.table.notes)
    yield
    if space.name != NODE:
        notes[start:] = [f"{space.name.title()}s: {note}" for note in notes[start:]]
