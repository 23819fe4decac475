"""The user's own graph as `nodes.csv` and `edges.csv`."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.names import loose, natural_order
from jax_filler.datasets.readers.label_columns import LabelColumns
from jax_filler.datasets.readers.numbers import NumberColumns
from jax_filler.datasets.readers.table import Batch, Table, open_table
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.tasks import Wanted, unused_weights
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_SUFFIXES = (".csv", ".tsv", ".txt")
FILE_NAMES = tuple(stem + suffix for stem in ("nodes", "edges") for suffix in _SUFFIXES)
_NODE_HEADINGS = {"id": {"id", "nodeid"}, "label": {"label"}, "split": {"split"}}
_EDGE_HEADINGS = {"source": {"source", "src", "from"}, "target": {"target", "dst", "to"}}
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}
_PARTS = {
    **dict.fromkeys(["train", "training"], 0),
    **dict.fromkeys(["validation", "valid", "val", "dev"], 1),
    **dict.fromkeys(["test", "testing"], 2),
    **dict.fromkeys(["", "none", "na"], -1),
}


def read(path: Path, wanted: Wanted) -> RawGraph:
    """`path` is the folder, or one of its two files.

    Nodes are put in the natural order of their ids, so that the order of rows changes nothing, not
    even a seeded split.
    """
    nodes_path, edges_path = _find(path, "nodes"), _find(path, "edges")
    notes: list[str] = []
    with open_table(nodes_path, _NODE_HEADINGS, ["id"], notes) as nodes:
        raw, row_of = _read_nodes(nodes, LabelColumns(nodes, wanted, notes), notes)
    node_of = {node_id: node for node, node_id in enumerate(raw.node_ids or ())}
    with open_table(edges_path, _EDGE_HEADINGS, list(_EDGE_HEADINGS), notes) as edges:
        weights = _weight_column(edges, wanted.weight_column, notes)
        raw.sources, raw.targets = _read_edges(edges, node_of, nodes_path.name, weights)
        if weights is not None:
            raw.weights = weights.finish(np.arange(len(raw.sources)))[:, 0]

    last_id, last_row = row_of.popitem()
    if loose(last_id).rstrip(":") in _TOTALS and not (
        node_of[last_id] in raw.sources or node_of[last_id] in raw.targets
    ):
        problem = (
            f"{quoted(last_id)} comes last and has no edges, like a row of totals. Delete the row, "
            "or move it up if it is a node."
        )
        raise nodes.error(last_row, nodes.roles["id"], problem)
    return raw


def _find(path: Path, stem: str) -> Path:
    if path.is_file() and path.stem.lower() == stem:
        return path
    folder = path if path.is_dir() else path.parent
    files = {file.name.lower(): file for file in sorted(folder.iterdir())}
    for suffix in _SUFFIXES:
        if stem + suffix in files:
            return files[stem + suffix]
    raise InputError(
        f"{folder} has no {stem}.csv. Your own graph needs nodes.csv and edges.csv. For a "
        "benchmark, give its name as the dataset and this folder as the data folder."
    )


def _read_nodes(
    table: Table, labels: LabelColumns, notes: list[str]
) -> tuple[RawGraph, dict[str, int]]:
    """A graph without edges, and the row of each id."""
    numbers = NumberColumns(table, _feature_columns(table, labels.columns, notes), notes)
    row_of: dict[str, int] = {}
    parts = array("b")
    for batch in table.batches():
        _add_ids(table, batch, row_of)
        limits.check_feature_shape(table.path, len(row_of), len(numbers.columns))
        numbers.add(batch)
        labels.add(batch)
        if "split" in table.roles:
            parts.extend(_parts(table, batch))
    if not row_of:
        raise InputError(f"{table.path} has a header but no nodes.")

    ids = list(row_of)
    order = _natural_argsort(ids)
    node_ids = tuple(ids[row] for row in order.tolist())
    no_edges = np.empty(0, np.int32)
    raw = RawGraph(numbers.finish(order), no_edges, no_edges, None, node_ids=node_ids, notes=notes)
    raw.feature_names = tuple(table.header[column] for column in numbers.columns)
    raw.task, raw.labels, raw.class_names = labels.finish(order)
    if parts:
        raw.splits = [Split(*(np.asarray(parts)[order] == part for part in range(3)))]
    return raw, row_of


def _natural_argsort(ids: Sequence[str]) -> np.ndarray:
    keys = [natural_order(node_id) for node_id in ids]
    return np.array(sorted(range(len(ids)), key=keys.__getitem__))


def _feature_columns(table: Table, labels: list[int], notes: list[str]) -> list[int]:
    column_of: dict[str, int] = {}
    for column in (column for column in table.others if column not in labels):
        name = table.header[column]
        if name.startswith("Unnamed: 0"):
            notes.append(f"Ignored {quoted(name)} in {table.path.name}: it is pandas' row index.")
        elif (first := column_of.setdefault(name, column)) != column:
            problem = f"columns {first + 1} and {column + 1} have the same name. Rename one."
            raise table.error(table.header_row, column, problem)
    if not column_of:
        raise InputError(f"{table.path} has no features. Add at least one column of numbers.")
    return list(column_of.values())


def _add_ids(table: Table, batch: Batch, row_of: dict[str, int]) -> None:
    column = table.roles["id"]
    for row, node_id in zip(batch.rows, map(plain_text, batch.column(column)), strict=True):
        if not node_id:
            raise table.error(row, column, "the cell is empty. Every node needs an id.")
        if (first := row_of.setdefault(node_id, row)) != row:
            problem = f"{quoted(node_id)} is already the id in row {first}. List each node once."
            raise table.error(row, column, problem)


def _parts(table: Table, batch: Batch) -> list[int]:
    column, part_of = table.roles["split"], {}
    cells = batch.column(column)
    for cell in dict.fromkeys(cells):
        if (name := loose(plain_text(cell))) not in _PARTS:
            problem = f"{quoted(cell)} is not train, validation, test or empty."
            raise table.error(batch.rows[cells.index(cell)], column, problem)
        part_of[cell] = _PARTS[name]
    return [part_of[cell] for cell in cells]


def _weight_column(table: Table, name: str | None, notes: list[str]) -> NumberColumns | None:
    """Also notes the columns that are left."""
    others = {column: table.header[column] for column in table.others}
    if name is None:
        chosen = [column for column, own in others.items() if "weight" in own.lower()]
        notes += [unused_weights(others[column]) for column in chosen]
    else:
        chosen = [column for column, own in others.items() if loose(own) == loose(name)]
        if len(chosen) != 1:
            raise InputError(
                f"{table.path} must have one column {name!r} for the weights, but beside its "
                f"source and target it has {listed(others.values()) or 'none'}."
            )
    if ignored := [own for column, own in others.items() if column not in chosen]:
        notes.append(
            f"Ignored {counted(len(ignored), 'column')} of {table.path.name}: {listed(ignored)}."
        )
    return None if name is None else NumberColumns(table, chosen, notes, "weight")


def _read_edges(
    table: Table, node_of: dict[str, int], nodes_file: str, weights: NumberColumns | None
) -> list[np.ndarray]:
    ends = {table.roles[role]: array("i") for role in _EDGE_HEADINGS}
    # Tidying every cell would be slow, and is needless for a cell that is a tidy id as it stands.
    as_written = node_of if all(plain_text(node_id) == node_id for node_id in node_of) else {}
    for batch in table.batches():
        if weights is not None:
            weights.add(batch)
        for column, nodes in ends.items():
            cells = batch.column(column)
            try:
                nodes.fromlist(list(map(as_written.__getitem__, cells)))
            except KeyError:
                for row, node_id in zip(batch.rows, map(plain_text, cells), strict=True):
                    if node_id not in node_of:
                        problem = _unknown_node(node_id, node_of, nodes_file)
                        raise table.error(row, column, problem) from None
                    nodes.append(node_of[node_id])
            limits.check_edge_count(table.path, len(nodes))
    return [np.asarray(nodes) for nodes in ends.values()]


def _unknown_node(node_id: str, node_of: dict[str, int], nodes_file: str) -> str:
    if not node_id:
        return "the cell is empty. Every edge needs a source and a target."

    def essence(text: str) -> str:
        return text.casefold().removesuffix(".0").lstrip("0")

    wanted = essence(node_id)
    similar = next((other for other in node_of if essence(other) == wanted), None)
    advice = (
        f"It has {quoted(similar)}: write ids in the same way in both files."
        if similar
        else "Add the node, or remove the edge."
    )
    return f"{quoted(node_id)} is not an id in {nodes_file}. {advice}"
