"""Putting a node table and an edge table together."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.names import as_names, loose
from jax_filler.datasets.request import Request
from jax_filler.datasets.splits import strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.edges import Edges, read_edges
from jax_filler.datasets.tables.encoding import encode, read_as_in_training
from jax_filler.datasets.tables.fitting import fit_columns
from jax_filler.datasets.tables.ids import NodeIds
from jax_filler.datasets.tables.labels import label_columns, read_labels
from jax_filler.datasets.tables.opening import open_edges, open_nodes
from jax_filler.datasets.tables.parts import read_split
from jax_filler.datasets.tables.periods import Periods, read_periods
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


def read_graph(node_source: object, edge_source: object, request: Request) -> RawGraph:
    notes: list[str] = []
    nodes = open_nodes(node_source, request, notes)
    if not len(nodes.rows):
        raise InputError(f"{nodes.where} has a header but no nodes.")
    limits.check_limit(nodes.where, "nodes", len(nodes.rows), limits.MAX_NODES)
    if (id_column := roles.find(nodes, "id", *request.header_of("id"))) is None:
        raise roles.missing(nodes, "id")
    ids = NodeIds(nodes, id_column)

    free, to_predict = _free_columns(nodes, id_column, request), label_columns(nodes, request)
    split, periods, used = _read_split(nodes, free, to_predict, request)
    past = np.ones(len(nodes.rows), bool) if periods is None else periods.arrival == 0
    task, labels, class_names = read_labels(nodes, to_predict, request, past)
    edges = read_edges(open_edges(edge_source, request, ids, notes), nodes, ids, periods, request)
    _check_last_row(nodes, id_column, ids, edges)

    features = [column for column in free if column not in (*to_predict, *used)]
    if (transform := request.columns) is None:
        rows = ids.order if periods is None else ids.order[periods.split.train[ids.order]]
        transform, cells = fit_columns(nodes, features, rows, labels, request)
    else:
        cells = read_as_in_training(nodes, free, features, transform)
    headers = {"id": nodes.header[id_column], **edges.headers}
    transform = replace(transform, headers=headers, directed=request.directed)
    raw = RawGraph(
        encode(nodes.where, transform, cells, ids.order),
        edges.sources,
        edges.targets,
        labels=None if labels is None else labels[ids.order],
        splits=[] if split is None else [Split(*(mask[ids.order] for mask in split))],
        node_ids=tuple(ids.texts.to_pylist()),
        class_names=class_names,
        feature_names=transform.feature_names,
        notes=notes,
        weights=edges.weights,
        task=task,
        columns=transform,
        arrival=None if periods is None else periods.arrival[ids.order],
    )
    pa.default_memory_pool().release_unused()
    return raw


def _free_columns(table: Table, id_column: int, request: Request) -> list[int]:
    ignored = [c for name in as_names(request.ignore) for c in roles.called(table.header, name)]
    free = roles.named_columns(table, {id_column, *ignored})
    for name, times in Counter(table.header[column] for column in free).most_common(1):
        if times > 1:
            first, second = [column + 1 for column in free if table.header[column] == name][:2]
            raise InputError(
                f"{table.where}: columns {first} and {second} have the same name, {quoted(name)}. "
                "Rename one."
            )
    return free


def _read_split(
    table: Table, free: list[int], to_predict: list[int], request: Request
) -> tuple[Split | None, Periods | None, list[int]]:
    """The split row by row, the periods if there is a time, and the columns that are used up."""
    if request.time is None:
        if request.columns and not request.require_labels:
            return None, None, [c for c in free if loose(table.header[c]) == "split"]
        if len(request.time_cuts) or request.edge_time:
            raise InputError("--time-cuts and --edge-time-column need --time-column.")
        split, used = read_split(table, free)
        return split, None, used
    unnoted = replace(table, notes=[])
    if used := read_split(unnoted, free)[1]:
        table.notes.append(f"Ignored the split in {table.names(used)}: the time decides.")
    labels = read_labels(unnoted, to_predict, request, np.ones(len(table.rows), bool)).values
    if labels is None:
        raise InputError("--time-column splits labelled nodes, so it needs a task with labels.")
    column = roles.named(table, request.time, "--time-column")
    cuts = tuple(map(str, request.time_cuts))
    periods = read_periods(table, column, cuts, strata(labels) >= 0)
    return periods.split, periods, [*used, column]


def _check_last_row(table: Table, id_column: int, ids: NodeIds, edges: Edges) -> None:
    node = int(ids.order.argmax())
    name = ids.texts[node].as_py()
    is_total = loose(name).rstrip(":") in _TOTALS
    if is_total and node not in edges.sources and node not in edges.targets:
        problem = (
            f"{quoted(name)} comes last and has no edges, like a row of totals. Delete the row, "
            "or move it up if it is a node."
        )
        raise table.error(len(table.rows) - 1, id_column, problem)
