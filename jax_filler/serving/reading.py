"""Converts the caller's tables and raw rows to a saved model's inputs, by the model's schema.

The *schema* records how the training tables' columns became features, and the *preprocessing* is a
rescaling that followed. This module applies both to a whole dataset, for `Predictor.from_saved` and
the `predict` command, and to the rows of a single request. A *raw* row has a table's cells, and not
yet features. `schema.features` is None if the model was not trained on tables.
"""

import dataclasses
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from jax_filler import datasets
from jax_filler.datasets import Dataset, Schema
from jax_filler.datasets.matching import check_read_alike, matching_columns, select_features
from jax_filler.datasets.schema import KINDS, NODE
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.graph import Graph, prepare
from jax_filler.params.layout import WEIGHTED
from jax_filler.serving import checks
from jax_filler.serving.ids import as_objects
from jax_filler.serving.live import Change
from jax_filler.storage import Saved

if TYPE_CHECKING:
    from jax_filler.datasets.tables.table import Table


def read_dataset(
    saved: Saved, dataset: Dataset | str | os.PathLike[str] | None, options: Mapping[str, object]
) -> Dataset:
    """Reads a dataset as in training, or checks that a `Dataset` was read in that way.

    If `dataset` is None, the `options` name the tables. They override the saved model's schema.
    """
    schema = saved.columns or Schema()
    if isinstance(dataset, Dataset):
        if options:
            raise InputError(f"The dataset is read already. Leave out {listed(options)}.")
        data = dataset
        if saved.columns and schema.directed != bool(data.columns and data.columns.directed):
            raise InputError(
                f"The model was trained on {'' if schema.directed else 'un'}directed edges, unlike "
                f"those of {data.name}. Read it with `columns=saved.columns`."
            )
    else:
        if schema.features is None:  # The model can then only take numbers, for one kind of node.
            schema = schema.changed(text=(), tags=(), two_kinds=False)
            if saved.feature_names and options.get("scale") is False:
                schema = schema.changed(features=Schema.of_numbers(saved.feature_names).features)
        read = (
            datasets.from_tables if dataset is None else functools.partial(datasets.load, dataset)
        )
        unlabelled = {"task": "link", "require_labels": False}  # That task reads no labels.
        data = read(**{"columns": schema, **unlabelled, **options})  # type: ignore[arg-type]
    if saved.columns is not None and saved.columns.features is not None:
        check_read_alike(data, saved.columns)
    elif data.has_own_scales or (
        data is not dataset and data.columns and not data.columns.is_plain
    ):
        raise InputError(
            f"{data.name} is made of tables, but the model does not say how to read them. Save it "
            "with `columns=dataset.columns`. If it was trained on these numbers as they are, with "
            "no gaps, dates or categories, pass --no-scale (scale=False)."
        )
    return data


def with_schema_of(saved: Saved, data: Dataset) -> Saved:
    """Gives the model the schema by which `data` was read, so that requests are read alike."""
    if data.columns is not None and data.columns.features is not None:
        return dataclasses.replace(saved, columns=data.columns)
    if saved.feature_names and not (saved.columns and saved.columns.features):
        numbers = Schema.of_numbers(saved.feature_names)
        schema = numbers.changed(directed=saved.directed, weight_column=saved.weight_column)
        return dataclasses.replace(saved, columns=schema)
    return saved


def graph_for(saved: Saved, data: Dataset) -> Graph:
    """Returns the dataset's graph, prepared with the features and weights that the model takes."""
    features = select_features(data, saved.feature_names)
    if saved.preprocessing is not None:
        features = saved.preprocessing(features)
    has_weights = data.graph.edges is not None and _takes_weights(saved)
    return prepare(data.graph._replace(nodes=features), weights=has_weights)


def _takes_weights(saved: Saved) -> bool:
    """Returns whether the model can use weights, and was not trained without them."""
    was_without = saved.columns and not (saved.weight_column or WEIGHTED in saved.params)
    return bool(getattr(saved.model, "uses_weights", False) and not was_without)


def with_stored_rows(graph: Graph, data: Dataset, outputs_for: Dataset | None) -> Graph:
    """Tells a model of stored outputs which of its rows belongs to each node of `graph`.

    One new id in a table shifts the numbers of other nodes, so the nodes of `data` are matched by
    id with those of `outputs_for`, the dataset for which the outputs were stored. The rows go into
    `graph.numbers`, with -1 for a node that has none.
    """
    if data.node_ids is None and outputs_for is None:
        return graph
    if data.node_ids is None or outputs_for is None or outputs_for.node_ids is None:
        raise InputError(
            "The model has a stored row for each node, which is matched by id. Pass as "
            "`outputs_for` the dataset of tables that it was made for."
        )

    def keys(own: Dataset) -> Iterator[tuple[str | None, str]]:
        return zip(own.node_kinds or itertools.repeat(None), own.node_ids or ())  # noqa: B905

    rows = {key: row for row, key in enumerate(keys(outputs_for))}
    numbers = np.array([rows.get(key, -1) for key in keys(data)], np.int32)
    return dataclasses.replace(graph, numbers=numbers)  # type: ignore[arg-type]


def packed_unfit(schema: Schema | None, unfit: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Packs the masks of `Dataset.unfit` into `[count, bytes]`, with a bit for each column.

    A mask marks the nodes whose cell in that column has no feature of its own. The bits follow the
    order of the schema's columns, from the highest bit of the first byte.
    """
    columns = (schema and schema.features) or ()
    bits = np.zeros((count, -(-len(columns) // 8)), np.uint8)
    for place, column in enumerate(columns):
        if column.full_name in unfit:
            bits[unfit[column.full_name], place // 8] |= 128 >> place % 8
    return bits


def read_change(saved: Saved, change: Change, width: int, takes_only_rows: bool) -> Change:
    """Returns the change with features in place of raw rows, and ids in place of other tables.

    `width` is the number of features that the model takes. If `takes_only_rows`, a bare array is
    raw data, which is refused where the schema would have had to encode it.
    """
    schema = saved.columns
    if change.nodes is not None:
        change = _with_features(saved, change, width, takes_only_rows)
    elif change.ids is not None:
        raise InputError("There are ids, but no nodes. Give a row of features for each.")
    if change.edges is None and not (change.weights is None and change.edge_data is None):
        raise InputError("There are weights or edge_data, but no edges.")
    edges, weights = _read_edges(schema, change.edges)
    # A user's own model finds a table's weights in `graph.edges`.
    if not hasattr(saved.model, "layers"):
        change = change if change.edge_data is not None else change._replace(edge_data=weights)
    elif change.weights is None:
        change = change._replace(weights=weights)
    gone = read_ids(schema, change.remove_nodes, change.is_item)
    if as_objects(gone).ndim > 1:
        raise InputError("The nodes to remove must be a list of ids, or rows with named columns.")
    return change._replace(
        edges=edges, remove_nodes=gone, remove_edges=_read_edges(schema, change.remove_edges)[0]
    )


def read_ids(schema: Schema | None, given: object, is_item: object) -> object:
    """Returns the ids in some rows with named columns. Anything else is taken to be ids already.

    A pandas Series is a row if its index names one of the schema's columns.
    """
    own = schema or Schema()
    if getattr(given, "ndim", None) == 1 and hasattr(given, "iloc"):
        known = [*(column.name for column in own.features or ()), *map(own.id_column, own.spaces)]
        if not any(isinstance(name, str) and name in given for name in known):  # type: ignore[operator]
            return given
    if (groups := _as_tables(given, schema)) is None:
        return given
    space = _space_of(own, is_item)
    found = [_ids_in(table, own, space) for table, _ in groups]
    if any(ids is None for ids in found):
        raise InputError("These rows have no column of ids. Give the ids alone, as a list.")
    return np.concatenate([np.empty(0, object), *found])[_order_of(groups)]


def _with_features(saved: Saved, change: Change, width: int, takes_only_rows: bool) -> Change:
    """Replaces the change's nodes with the model's features. Given ids override those in rows."""
    schema = saved.columns
    if schema and schema.features and (groups := _as_tables(change.nodes, schema)) is not None:
        change = _read_rows(schema, saved.feature_names, groups, change, width)
    elif takes_only_rows and schema is not None and not schema.is_plain:
        raise InputError(
            "The model makes its features from a table's columns. Give nodes as a DataFrame, or as "
            "a dict for each row."
        )
    rows = checks.rows(change.nodes, width)
    if saved.preprocessing is not None:
        with np.errstate(over="ignore"):
            rows = checks.rows(saved.preprocessing(rows), width)
    unfit = packed_unfit(schema, {}, rows.shape[0]) if change.unfit is None else change.unfit
    return change._replace(nodes=rows, unfit=unfit)


def _read_rows(
    schema: Schema,
    names: Sequence[str] | None,
    groups: list[tuple["Table", list[int]]],
    change: Change,
    width: int,
) -> Change:
    """Encodes rows of nodes. The model takes the features called `names`, or else all."""
    from jax_filler.datasets.tables.encoding import Encoded, encode, side_by_side  # slow to import

    if not groups:
        return change._replace(nodes=np.zeros((0, width), np.float32), ids=())
    space, features, unfit, ids = _space_of(schema, change.is_item), [], [], []
    nobody = {
        other: Encoded(
            np.zeros((0, sum(c.width for c in schema.columns_of(other))), np.float32), {}
        )
        for other in schema.spaces
    }
    for table, places in groups:
        own = encode(table, list(range(len(table.header))), schema, space, np.arange(len(places)))
        placed = side_by_side(list((nobody | {space: own}).values()))
        features.append(placed.features)
        unfit.append(packed_unfit(schema, placed.unfit, len(places)))
        ids.append(_ids_in(table, schema, space) if change.ids is None else None)
    order = _order_of(groups)
    if any(map(scipy.sparse.issparse, features)):
        rows = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, features)), "csr")[order]
    else:
        rows = np.concatenate(features)[order]
    if names is not None and (len(names) != rows.shape[1] or names != schema.feature_names):
        rows = rows[:, matching_columns("nodes", schema.feature_names, names)]
    if found := [own_ids for own_ids in ids if own_ids is not None]:
        if len(found) < len(ids):
            raise InputError("Some of the rows have an id, and others have none.")
        change = change._replace(ids=np.concatenate(found)[order])
    return change._replace(nodes=rows, unfit=np.concatenate(unfit)[order])


def _read_edges(schema: Schema | None, edges: object) -> tuple[object, np.ndarray | None]:
    """Returns the edges as pairs of ids, and their weights if they came in rows that have any."""
    if schema is None or not schema.features or (groups := _as_tables(edges, schema)) is None:
        return edges, None
    if not groups:
        return (), None
    from jax_filler.datasets.tables import roles  # pandas is slow to import
    from jax_filler.datasets.tables.edges import end_columns, end_finders

    finders, pairs, weights = end_finders(schema, (None, None), schema.has_two_tables), [], []
    for table, _ in groups:
        ends = end_columns(table, finders, schema, None)
        pairs.append(np.column_stack([_id_cells(table, column) for column in ends]))
        found = roles.called(table.header, schema.weight_column) if schema.weight_column else []
        weights += [as_objects(table.cells(column).to_pylist()) for column in found[:1]]
    order = _order_of(groups)
    has_weights = len(weights) == len(groups)
    return np.concatenate(pairs)[order], np.concatenate(weights)[order] if has_weights else None


def _space_of(schema: Schema, is_item: object) -> str:
    """Returns which table a request's rows are like: `"node"`, `"user"` or `"item"`."""
    if not schema.has_two_tables:
        return NODE
    if not isinstance(is_item, bool | np.bool_):
        raise InputError("Users and items have columns of their own. Pass is_item=True or False.")
    return KINDS[bool(is_item)]


def _ids_in(table: "Table", schema: Schema, space: str) -> np.ndarray | None:
    from jax_filler.datasets.tables import roles  # pandas is slow to import

    found = roles.id_finder(schema, space)(table.header)
    column = roles.only(table, "id" if space == NODE else space, found)
    return None if column is None else _id_cells(table, column)


def _id_cells(table: "Table", column: int) -> np.ndarray:
    """Returns a column of ids as objects. Whole floats, which pandas makes, become integers."""
    cells = table.cells(column).to_pylist()
    whole = [
        int(c) if isinstance(c, float) and c.is_integer() and abs(c) < 2**53 else c for c in cells
    ]
    return as_objects(whole)


def _as_tables(rows: object, schema: Schema | None) -> list[tuple["Table", list[int]]] | None:
    """Opens a DataFrame, a Series, a dict or a list of dicts. Returns None for anything else.

    Dicts are grouped by their keys, and each table comes with its rows' places in the request. If
    all were put in one table, a key that one row lacks would pass for a missing value.
    """
    rows = [rows] if isinstance(rows, Mapping) else rows
    are_dicts = isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping)
    if not (are_dicts or hasattr(rows, "iloc")):
        return None
    import pandas as pd

    from jax_filler.datasets.tables.opening import from_frame

    if isinstance(rows, pd.DataFrame):
        frames = [(rows, list(range(len(rows))))] if len(rows) else []
    else:
        dicts = [rows.to_dict()] if isinstance(rows, pd.Series) else list(rows)  # type: ignore[call-overload]
        if not all(isinstance(row, Mapping) for row in dicts):
            raise InputError("Give a dict for every row, or for none.")
        by_keys = defaultdict(list)
        for place, row in enumerate(dicts):
            by_keys[frozenset(row)].append(place)
        frames = [
            (pd.DataFrame([dicts[place] for place in places], dtype=object), places)
            for places in by_keys.values()
        ]
    groups = []
    for frame, places in frames:
        where = "The request" if len(frames) == 1 else f"The request's row {places[0] + 1}"
        table = from_frame(frame, where, [])
        table.rows, table.schema = np.add(places, 1), schema or Schema()
        groups.append((table, places))
    return groups


def _order_of(groups: list[tuple["Table", list[int]]]) -> np.ndarray:
    """Returns the index that puts the rows of `_as_tables` back in the request's order."""
    return np.argsort([place for _, places in groups for place in places])
