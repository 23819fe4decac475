"""Putting a node table and an edge table together."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.names import loose
from jax_filler.datasets.splits import strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.edges import read_edges
from jax_filler.datasets.tables.encoding import Values, encode, read_as_in_training
from jax_filler.datasets.tables.fitting import fit_columns
from jax_filler.datasets.tables.ids import NodeIds
from jax_filler.datasets.tables.labels import label_columns, read_labels
from jax_filler.datasets.tables.opening import open_edges, open_nodes
from jax_filler.datasets.tables.parts import read_split
from jax_filler.datasets.tables.periods import Periods, read_periods
from jax_filler.datasets.tables.request import Request
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.tables.vectors import with_vectors_spread
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import listed, quoted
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
    ids, no_edges = NodeIds(nodes, id_column), np.empty(0, np.int32)
    raw = RawGraph(no_edges, no_edges, no_edges, None, notes=notes)
    headers = {"id": nodes.header[id_column]}

    free, labels = _free_columns(nodes, id_column, request), label_columns(nodes, request)
    periods, used = _read_split(raw, nodes, free, labels, ids.order, request)
    past = np.ones(len(nodes.rows), bool) if periods is None else periods.arrival == 0
    raw.task, values, raw.class_names = read_labels(nodes, labels, request, past)
    raw.labels = None if values is None else values[ids.order]

    edges = open_edges(edge_source, request, ids, notes)
    ignored = _ignored_edge_columns(nodes, edges, request.ignore)
    headers |= read_edges(raw, edges, ignored, ids, periods, request)
    del edges
    _check_last_row(raw, nodes, id_column, ids)

    features = [column for column in free if column not in (*labels, *used)]
    if request.columns is None:
        fit_rows = ids.order if periods is None else ids.order[periods.split.train[ids.order]]
        transform, cells = _fit_features(nodes, features, fit_rows, values, request)
    else:
        transform = request.columns
        cells = read_as_in_training(nodes, free, features, transform)
    if request.wanted.weight_column:
        headers["weight"] = request.wanted.weight_column
    raw.columns = replace(transform, headers=headers, directed=request.directed)
    raw.features = encode(nodes.where, transform, cells, ids.order)
    raw.feature_names = raw.columns.feature_names
    raw.node_ids = tuple(ids.texts.to_pylist())
    pa.default_memory_pool().release_unused()
    return raw


def _ignored_edge_columns(nodes: Table, edges: Table, names: tuple[str, ...]) -> list[int]:
    """A name that both tables have means the nodes' column, so the edges' times are not lost."""
    columns = []
    for name in names:
        if roles.called(nodes.header, name) or not roles.called(edges.header, name):
            roles.named(nodes, name, "--ignore-columns")
        else:
            columns += roles.called(edges.header, name)
    if names:
        nodes.notes.append(f"Ignored, as asked: {listed(names, 30)}.")
    return columns


def _free_columns(table: Table, id_column: int, request: Request) -> list[int]:
    ignored = [column for name in request.ignore for column in roles.called(table.header, name)]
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
    raw: RawGraph,
    table: Table,
    free: list[int],
    labels: list[int],
    order: np.ndarray,
    request: Request,
) -> tuple[Periods | None, list[int]]:
    """The periods, if there is a time, and the columns that are used up."""
    if request.columns and not request.wanted.labels and request.time is None:
        return None, [column for column in free if loose(table.header[column]) == "split"]
    said = len(table.notes)
    split, used = read_split(table, free)
    periods = None
    if request.time is not None:
        every_row = np.ones(len(table.rows), bool)
        values = read_labels(replace(table, notes=[]), labels, request, every_row).values
        if values is None:
            raise InputError("--time-column splits labelled nodes, so it needs a task with labels.")
        if used:
            names = listed(table.header[column] for column in used)
            table.notes[said:] = [f"Ignored the split in {names}: the time decides."]
        used.append(roles.named(table, request.time, "--time-column"))
        periods = read_periods(table, used[-1], request.time_cuts, strata(values) >= 0)
        split, raw.arrival = periods.split, periods.arrival[order]
    elif request.time_cuts or request.edge_time:
        raise InputError("--time-cuts and --edge-time-column need --time-column.")
    raw.splits = [] if split is None else [Split(*(mask[order] for mask in split))]
    return periods, used


def _fit_features(
    table: Table, columns: list[int], rows: np.ndarray, labels: np.ndarray | None, request: Request
) -> tuple[FeatureTransform, list[Values]]:
    categories = {roles.named(table, name, "--category-columns") for name in request.categories}
    table, columns = with_vectors_spread(table, columns, rows, dict.fromkeys(categories, False))
    labels = np.full(len(table.rows), UNLABELLED) if labels is None else labels
    return fit_columns(table, columns, categories, rows, labels, request.scale)


def _check_last_row(raw: RawGraph, table: Table, id_column: int, ids: NodeIds) -> None:
    node = int(ids.order.argmax())
    name = ids.texts[node].as_py()
    if loose(name).rstrip(":") in _TOTALS and node not in raw.sources and node not in raw.targets:
        problem = (
            f"{quoted(name)} comes last and has no edges, like a row of totals. Delete the row, "
            "or move it up if it is a node."
        )
        raise table.error(len(table.rows) - 1, id_column, problem)
