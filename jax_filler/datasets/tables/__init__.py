"""A graph from a table of nodes and a table of edges."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypedDict

from jax_filler.datasets.assembly import Wanted, assemble, mark_stand_in
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.names import as_names
from jax_filler.datasets.tables.request import Request
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.errors import InputError, check_choice
from jax_filler.heads import HEADS

if TYPE_CHECKING:
    import pandas as pd

TableLike: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"


class TableOptions(TypedDict, total=False):
    """The options of `from_tables` that `load` passes on for a folder."""

    id: str | None
    label: str | Sequence[str] | None
    unlabelled: str | Sequence[object] | None
    source: str | None
    target: str | None
    ignore: str | Sequence[str]
    categories: str | Sequence[str]
    time: str | None
    time_cuts: Sequence[object]
    edge_time: str | None
    drop_unknown_edges: bool
    columns: FeatureTransform | None
    scale: bool


def from_tables(
    nodes: "TableLike | None",
    edges: "TableLike | None",
    *,
    id: str | None = None,
    label: str | Sequence[str] | None = None,
    unlabelled: str | Sequence[object] | None = None,
    source: str | None = None,
    target: str | None = None,
    ignore: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    time: str | None = None,
    time_cuts: Sequence[object] = (),
    edge_time: str | None = None,
    drop_unknown_edges: bool = False,
    columns: FeatureTransform | None = None,
    scale: bool = True,
    require_labels: bool = True,
    task: str | None = None,
    weight_column: str | None = None,
    directed: bool = False,
) -> Dataset:
    """Reads a graph from two tables. The result's `notes` say how each column was read.

    Args:
        nodes: A DataFrame, or a CSV, TSV, Parquet or `.xlsx` file, with a row for each node.
        edges: Another, with a row for each edge.
        id: The column of the nodes' ids, if it has none of the usual names.
        label: The column to predict, or several.
        unlabelled: The words or numbers that mean no label, in place of `NA`, `NULL`, `unknown`
            and the like. An empty cell always does.
        source: The column of `edges` with the node at which an edge starts.
        target: The column of `edges` with the node at which it ends.
        ignore: Columns to leave out, of `nodes` or else of `edges`.
        categories: Columns to read as categories whatever they hold, such as postcodes.
        time: The column of dates or numbers that tells when each node arrived. The earliest nodes
            then train, the next validate and the latest test, and `columns` is fitted on the
            training period alone.
        time_cuts: The times at which validation and testing begin. By default they leave about
            60, 20 and 20% of the labelled nodes.
        edge_time: The column of `edges` that tells when each came, if that is in doubt.
        drop_unknown_edges: Whether to drop edges to ids that `nodes` lacks, and not refuse them.
        columns: The `columns` of an earlier dataset or of a saved model, to use and not fit anew.
            The edges are then directed if they were there.
        scale: If every feature column is full of numbers, they stay as they are unless their sizes
            are far apart. False keeps them as they are even then.
        require_labels: As for `load`.
        task: As for `load`.
        weight_column: As for `load`.
        directed: As for `load`.

    Raises:
        InputError: If a table cannot be read, or can be read in two ways.

    Example:
        >>> import pandas as pd
        >>> nodes = pd.DataFrame({"id": range(6), "label": [*"aaabbb"], "plan": [*"xyxyxy"]})
        >>> edges = pd.DataFrame({"source": [0, 3], "target": [1, 4]})
        >>> jf.datasets.from_tables(nodes, edges).feature_names
        ('plan=x', 'plan=y')
    """
    from jax_filler.datasets.tables.graph import read_graph  # pandas is slow to import

    if nodes is None:
        raise InputError("Without a node table there are no features. Give one: --nodes FILE.")
    if edges is None:
        raise InputError("A graph needs a table of edges too. Give one: --edges FILE.")
    if task is not None:
        check_choice("task", task, HEADS)
    if columns is not None and not columns.columns:
        raise InputError("columns must be those of a table: `dataset.columns` or `saved.columns`.")
    directed = directed or (columns is not None and columns.directed)
    gap_words = None if unlabelled is None else as_names(unlabelled)
    request = Request(
        Wanted(require_labels, task, weight_column, gap_words),
        {"id": id, "source": source, "target": target},
        as_names(label),
        as_names(ignore),
        as_names(categories),
        time,
        tuple(map(str, time_cuts)),
        edge_time,
        drop_unknown_edges,
        columns,
        scale,
        directed,
    )
    raw = read_graph(nodes, edges, request)
    if not isinstance(nodes, str | os.PathLike):
        return assemble(
            "tables", raw, "The tables", require_labels=require_labels, directed=directed
        )
    path = Path(nodes).expanduser()
    stem = path.name.partition(".")[0]
    name = path.parent.resolve().name if stem.lower() == "nodes" else stem
    dataset = assemble(name, raw, path, require_labels=require_labels, directed=directed)
    return mark_stand_in(dataset, path.parent)
