"""Putting a node table and an edge table together."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.matrices import dense_if_small
from jax_filler.datasets.names import loose
from jax_filler.datasets.periods import Periods, cut_periods
from jax_filler.datasets.request import Request
from jax_filler.datasets.splits import strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.edges import ENDS, Edges, end_columns, read_edges
from jax_filler.datasets.tables.encoding import encode, read_as_in_training
from jax_filler.datasets.tables.features import free_columns
from jax_filler.datasets.tables.fitting import fit_columns
from jax_filler.datasets.tables.ids import NodeIds
from jax_filler.datasets.tables.kinds import read_kinds
from jax_filler.datasets.tables.labels import label_columns, read_labels
from jax_filler.datasets.tables.opening import open_edges, open_nodes
from jax_filler.datasets.tables.parts import read_split
from jax_filler.datasets.tables.periods import read_times
from jax_filler.datasets.tables.table import Table
from jax_filler.errors import InputError
from jax_filler.graph.split import Split


def read_graph(node_source: object, edge_source: object, request: Request) -> RawGraph:
    notes: list[str] = []
    nodes = open_nodes(node_source, _finder("id", request), *request.header_of("id"), notes)
    if (id_column := roles.find(nodes, "id", *request.header_of("id"))) is None:
        raise roles.missing(nodes, "id")
    ids = NodeIds(nodes, id_column)

    free, to_predict = free_columns(nodes, id_column, request), label_columns(nodes, request)
    split, periods, used = _read_split(nodes, free, to_predict, request)
    past = np.ones(len(nodes.rows), bool) if periods is None else periods.arrival == 0
    task, labels, class_names = read_labels(nodes, to_predict, request, past)
    periods = None if periods is None else periods.in_order(ids.order)
    edges = _read_edges(edge_source, ids, periods, request)
    kinds, is_item = read_kinds(ids, free, edges, request)

    features = [column for column in free if column not in (*to_predict, *used)]
    if (transform := request.columns) is None:
        rows = ids.order if periods is None else ids.order[periods.split.train]
        transform, cells = fit_columns(nodes, features, rows, labels, request)
    else:
        cells = read_as_in_training(nodes, free, features, transform)
    headers = {"id": nodes.header[id_column], **edges.headers}
    transform = replace(transform, headers=headers, directed=request.directed, kinds=kinds)
    raw = RawGraph(
        dense_if_small(encode(nodes.where, transform, cells, ids.order)),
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
        periods=periods,
        edge_times=edges.times,
        is_item=is_item,
    )
    pa.default_memory_pool().release_unused()
    return raw


def _finder(role: str, request: Request) -> roles.Finder:
    return lambda header: roles.candidates(header, role, *request.header_of(role))


def _read_edges(source: object, ids: NodeIds, periods: Periods | None, request: Request) -> Edges:
    finders = [_finder(end, request) for end in ENDS]
    table = open_edges(source, finders, (ids, ids), ids.table.notes, bool(request.source))
    columns = end_columns(table, ids, request)
    return read_edges(table, columns, (ids, ids), [ids.table], periods, request)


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
    times = read_times(table, column)
    periods = cut_periods(times, request.time_cuts, strata(labels) >= 0, table.notes)
    return periods.split, periods, [*used, column]
