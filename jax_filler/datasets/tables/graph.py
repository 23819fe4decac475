"""Putting a node table and an edge table together."""

import os
from collections import Counter
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.columns import ColumnTransform
from jax_filler.datasets.names import loose, matching_columns
from jax_filler.datasets.splits import strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.delimited import RowTest, from_text
from jax_filler.datasets.tables.edges import ENDS, read_edges
from jax_filler.datasets.tables.encoding import encode, read_as_fitted
from jax_filler.datasets.tables.fitting import fit_columns
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.labels import label_columns, read_labels
from jax_filler.datasets.tables.parts import read_split
from jax_filler.datasets.tables.periods import Periods, read_periods
from jax_filler.datasets.tables.request import Request
from jax_filler.datasets.tables.table import Table, from_frame, from_parquet
from jax_filler.datasets.tables.vectors import with_vectors_spread
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


def read_graph(node_source: object, edge_source: object, request: Request) -> RawGraph:
    notes: list[str] = []
    nodes = _open(node_source, "node", _has_roles(request, "id"), lambda _: False, notes)
    if not len(nodes.rows):
        raise InputError(f"{nodes.where} has a header but no nodes.")
    limits.check_limit(nodes.where, "nodes", len(nodes.rows), limits.MAX_NODES)
    if (id_column := roles.find(nodes, "id", *request.header_of("id"))) is None:
        raise roles.missing(nodes, "id")
    ids, no_edges = NodeIds(nodes, id_column), np.empty(0, np.int32)
    raw = RawGraph(no_edges, no_edges, no_edges, None, notes=notes)
    headers = {"id": nodes.header[id_column]}

    free = _free_columns(nodes, id_column, request)
    labels = label_columns(nodes, request)
    raw.task, values, raw.class_names = read_labels(nodes, labels, request)
    raw.labels = None if values is None else values[ids.order]
    periods, used = _read_split(raw, nodes, free, values, ids.order, request)

    def is_edge(cells: list[str]) -> bool:
        known = ids.nodes_of(pa.array(cells[:2], pa.large_string())) != UNKNOWN
        return bool(known.all()) or all(cell.isdigit() for cell in cells[:2])

    edges = _open(edge_source, "edge", _has_roles(request, *ENDS), is_edge, notes)
    headers |= read_edges(raw, edges, ids, periods, request)
    del edges
    _check_last_row(raw, nodes, id_column, ids)

    past = ids.order if periods is None else ids.order[periods.split.train[ids.order]]
    _read_features(raw, nodes, free, {*labels, *used}, past, ids.order, headers, request)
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
    else:
        return from_text(path, is_header, is_data, notes)
    table.fetch = lru_cache(1)(table.fetch)
    return table


def _has_roles(request: Request, *wanted: str) -> RowTest:
    return lambda cells: (
        len(cells) > 1 and all(roles.candidates(cells, r, *request.header_of(r)) for r in wanted)
    )


def _free_columns(table: Table, id_column: int, request: Request) -> list[int]:
    ignored = [roles.named(table, name, "--ignore-columns") for name in request.ignore]
    if ignored:
        table.notes.append(f"Ignored, as asked: {listed(request.ignore, 30)}.")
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
    labels: np.ndarray | None,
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
        if labels is None:
            raise InputError("--time-column splits labelled nodes, so it needs a task with labels.")
        if used:
            names = listed(table.header[column] for column in used)
            table.notes[said:] = [f"Ignored the split in {names}: the time decides."]
        used.append(roles.named(table, request.time, "--time-column"))
        periods = read_periods(table, used[-1], request.time_cuts, strata(labels) >= 0)
        split, raw.arrival = periods.split, periods.arrival[order]
    elif request.time_cuts:
        raise InputError("--time-cuts needs --time-column.")
    raw.splits = [] if split is None else [Split(*(mask[order] for mask in split))]
    return periods, used


def _read_features(
    raw: RawGraph,
    table: Table,
    free: list[int],
    taken: set[int],
    past: np.ndarray,
    order: np.ndarray,
    headers: dict[str, str],
    request: Request,
) -> None:
    categories = {roles.named(table, name, "--category-columns") for name in request.categories}
    if request.columns is None:
        table, free = with_vectors_spread(table, [column for column in free if column not in taken])
        fitted, cells = fit_columns(table, free, categories, past, request.scale)
    else:
        table, free = with_vectors_spread(table, free)
        fitted, names = list(request.columns.columns), [table.header[column] for column in free]
        chosen = [
            free[c] for c in matching_columns(table.name, names, [own.name for own in fitted])
        ]
        cells = [read_as_fitted(table, *pair) for pair in zip(chosen, fitted, strict=True)]
        if unused := sorted(set(free) - taken - set(chosen)):
            shown = listed(table.header[column] for column in unused)
            raw.notes.append(f"Ignored the columns that the model was not trained on: {shown}.")
    raw.columns = ColumnTransform(tuple(fitted), headers)
    raw.features = encode(table.where, fitted, cells, order)
    raw.feature_names = raw.columns.feature_names


def _check_last_row(raw: RawGraph, table: Table, id_column: int, ids: NodeIds) -> None:
    node = int(ids.order.argmax())
    name = ids.texts[node].as_py()
    if loose(name).rstrip(":") in _TOTALS and node not in raw.sources and node not in raw.targets:
        problem = (
            f"{quoted(name)} comes last and has no edges, like a row of totals. Delete the row, "
            "or move it up if it is a node."
        )
        raise table.error(len(table.rows) - 1, id_column, problem)
