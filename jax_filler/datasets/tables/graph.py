"""Putting a node table and an edge table together."""

import os
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.matching import matching_columns
from jax_filler.datasets.names import loose
from jax_filler.datasets.splits import strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.delimited import RowTest, from_text, read_utf8
from jax_filler.datasets.tables.edges import ENDS, read_edges
from jax_filler.datasets.tables.encoding import Values, encode, read_as_fitted
from jax_filler.datasets.tables.fitting import fit_columns
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.labels import label_columns, read_labels
from jax_filler.datasets.tables.numbers import is_number
from jax_filler.datasets.tables.parts import read_split
from jax_filler.datasets.tables.periods import Periods, read_periods
from jax_filler.datasets.tables.request import Request
from jax_filler.datasets.tables.table import Table, from_frame, from_parquet
from jax_filler.datasets.tables.vectors import with_vectors_spread
from jax_filler.datasets.tables.workbook import sheet_as_csv
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


def read_graph(node_source: object, edge_source: object, request: Request) -> RawGraph:
    notes: list[str] = []
    nodes = _open(node_source, "node", _has_roles(request, "id"), _is_node(request), notes)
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

    def is_edge(cells: list[str]) -> bool:
        known = ids.nodes_of(pa.array(cells[:2], pa.large_string())) != UNKNOWN
        return bool(known.all()) or all(cell.isdigit() for cell in cells[:2])

    edges = _open(edge_source, "edge", _has_roles(request, *ENDS), is_edge, notes)
    _check_ignored(nodes, edges, request.ignore)
    headers |= read_edges(raw, edges, ids, periods, request)
    del edges
    _check_last_row(raw, nodes, id_column, ids)

    features = [column for column in free if column not in (*labels, *used)]
    if request.columns is None:
        fit_rows = ids.order if periods is None else ids.order[periods.split.train[ids.order]]
        transform, cells = _fit_features(nodes, features, fit_rows, values, request)
    else:
        transform, cells = (
            request.columns,
            _read_as_in_training(nodes, free, features, request.columns),
        )
    if request.wanted.weight_column:
        headers["weight"] = request.wanted.weight_column
    raw.columns = replace(transform, headers=headers, directed=request.directed)
    raw.features = encode(nodes.where, transform, cells, ids.order)
    raw.feature_names = raw.columns.feature_names
    raw.node_ids = tuple(ids.texts.to_pylist())
    pa.default_memory_pool().release_unused()
    return raw


def _open(
    source: object, what: str, is_header: RowTest, is_data: RowTest, notes: list[str]
) -> Table:
    if isinstance(source, pd.DataFrame):
        table = from_frame(source, f"the {what} table", notes)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"{what}s must be a DataFrame or a path, not a {type(source).__name__}.")
    elif (path := Path(source).expanduser()).suffix.lower() in (".parquet", ".pq"):
        table = from_parquet(path, notes)
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        text = sheet_as_csv(path, f"{what}s", is_header, notes)
        return from_text(path, text, is_header, is_data, notes)
    else:
        return from_text(path, read_utf8(path, notes), is_header, is_data, notes)
    table.fetch = lru_cache(1)(table.fetch)
    return table


def _has_roles(request: Request, *wanted: str) -> RowTest:
    def is_header(cells: list[str]) -> bool:
        found = [roles.candidates(cells, role, *request.header_of(role)) for role in wanted]
        if len(cells) < 2 or not all(found):
            return False
        # 1, 2, ... name the columns of a table without a header, and match its data by chance.
        return not all(cells[c].isdigit() and cells[c] != "0" for c, *_ in found)

    return is_header


def _is_node(request: Request) -> RowTest:
    given, former = request.header_of("id")

    def is_node(cells: list[str]) -> bool:
        if given is not None:
            return given.isdigit()
        return (former or "").isdigit() or bool(is_number(pa.array(cells, pa.string())).any())

    return is_node


def _check_ignored(nodes: Table, edges: Table, names: tuple[str, ...]) -> None:
    for name in names:
        if not roles.called(edges.header, name):
            roles.named(nodes, name, "--ignore-columns")
    if names:
        nodes.notes.append(f"Ignored, as asked: {listed(names, 30)}.")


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
        if (
            values := read_labels(replace(table, notes=[]), labels, request, every_row).values
        ) is None:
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


def _read_as_in_training(
    table: Table, free: list[int], features: list[int], trained: FeatureTransform
) -> list[Values]:
    """Any `free` column may be one of the model's, but only `features` are expected to be."""
    names, taken = [column.name for column in trained.columns], set(free) - set(features)
    lists = {loose(name.removesuffix("[0]")) for name in names if name.endswith("[0]")}
    are_lists = {column: loose(table.header[column]) in lists for column in free}
    table, free = with_vectors_spread(table, free, np.arange(len(table.rows)), are_lists)
    chosen = [free[c] for c in matching_columns(table.name, [table.header[c] for c in free], names)]
    if unused := [table.header[column] for column in sorted(set(free) - taken - set(chosen))]:
        if longer := [name for name in unused if loose(name.rpartition("[")[0]) in lists]:
            raise InputError(f"{table.where} has longer lists than training had: {listed(longer)}.")
        table.notes.append(
            f"Ignored the columns that the model was not trained on: {listed(unused)}."
        )
    marks = {column.decimal_mark for column in trained.columns} - {None}
    mark = marks.pop() if len(marks) == 1 else None
    return [
        read_as_fitted(table, *pair, mark) for pair in zip(chosen, trained.columns, strict=True)
    ]


def _check_last_row(raw: RawGraph, table: Table, id_column: int, ids: NodeIds) -> None:
    node = int(ids.order.argmax())
    name = ids.texts[node].as_py()
    if loose(name).rstrip(":") in _TOTALS and node not in raw.sources and node not in raw.targets:
        problem = (
            f"{quoted(name)} comes last and has no edges, like a row of totals. Delete the row, "
            "or move it up if it is a node."
        )
        raise table.error(len(table.rows) - 1, id_column, problem)
