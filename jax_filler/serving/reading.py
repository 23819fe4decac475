"""Converts a user's tables and raw rows to a saved model's inputs, in the same way as in training.

A `Saved` model records how its features were made: the encoding of the table's columns, and the
preprocessing after that. This module repeats those steps on a whole dataset, for
`Predictor.from_saved` and the `predict` command, and on the rows of a single request.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_filler import datasets
from jax_filler.datasets import Dataset, FeatureTransform
from jax_filler.datasets.matching import matching_columns
from jax_filler.datasets.transform import KINDS
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.graph import Graph, prepare
from jax_filler.serving import checks
from jax_filler.serving.features import Rows
from jax_filler.serving.ids import as_objects
from jax_filler.serving.live import Change
from jax_filler.storage import Saved

if TYPE_CHECKING:
    import pandas as pd


def reading_options(saved: Saved) -> dict[str, Any]:
    """Returns the options of `load` and `from_tables` that read a graph as in training.

    No labels are read.
    """
    return {
        "task": "link",  # This task reads no labels.
        "require_labels": False,
        "columns": saved.columns,
        "two_kinds": None if saved.columns is not None else False,
        "text": (),  # A model that reads words has them among its columns.
        "weight_column": saved.weight_column,
        "directed": saved.directed,
    }


def read_dataset(
    saved: Saved, dataset: Dataset | str | os.PathLike[str] | None, options: Mapping[str, Any]
) -> Dataset:
    """Returns `dataset` if it is read already, and otherwise reads it as in training.

    If `dataset` is None, the `options` name the tables. They override the saved model's options.
    """
    if isinstance(dataset, Dataset):
        if options:
            raise InputError(f"The dataset is read already. Leave out {listed(options)}.")
        return dataset
    read = datasets.from_tables if dataset is None else functools.partial(datasets.load, dataset)
    data = read(**reading_options(saved) | dict(options))
    check_columns("the saved model", saved, data, "scale=False")
    return data


def check_columns(model: object, saved: Saved, data: Dataset, unscaled: str) -> None:
    """Raises if the table's columns had to be encoded, but the model records no encoding.

    For the message, `model` names the model, and `unscaled` the option that turns scaling off.
    """
    if saved.columns is None and data.columns is not None and not data.columns.is_plain:
        raise InputError(
            f"{data.name} has gaps, categories, dates or columns to scale, but {model} "
            "does not say how to read them. Save it with `columns=dataset.columns`, or pass "
            f"{unscaled} if it was trained on these numbers as they are."
        )


def graph_for(saved: Saved, data: Dataset) -> Graph:
    """Returns the dataset's graph, prepared with the features and weights that the model takes."""
    features = datasets.match_features(data, saved.feature_names)
    if saved.preprocessing is not None:
        features = saved.preprocessing(features)
    is_weighted = data.graph.edges is not None and getattr(saved.model, "uses_weights", False)
    return prepare(data.graph._replace(nodes=features), weights=bool(is_weighted))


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

    def keys(own: Any) -> Iterator[tuple[str | None, str]]:
        return zip(own.node_kinds or itertools.repeat(None), own.node_ids)  # noqa: B905

    rows = {key: row for row, key in enumerate(keys(outputs_for))}
    numbers = np.array([rows.get(key, -1) for key in keys(data)], np.int32)
    return dataclasses.replace(graph, numbers=numbers)  # type: ignore[arg-type]


def read_change(saved: Saved, change: Change, width: int) -> Change:
    """Returns the change with features in place of raw rows, and id pairs in place of edge tables.

    `width` is the number of features that the model takes.
    """
    if change.nodes is not None:
        ids, nodes = _read_nodes(saved, change.nodes, change.ids, change.is_item, width)
        change = change._replace(nodes=nodes, ids=ids)
    elif change.ids is not None:
        raise InputError("There are ids, but no nodes. Give a row of features for each.")
    if change.edges is None and not (change.weights is None and change.edge_data is None):
        raise InputError("There are weights or edge_data, but no edges.")
    edges, weights = _read_edges(saved, change.edges)
    # A user's own model finds a table's weights in `graph.edges`.
    field = "weights" if hasattr(saved.model, "layers") else "edge_data"
    if getattr(change, field) is None:
        change = change._replace(**{field: weights})
    return change._replace(edges=edges, remove_edges=_read_edges(saved, change.remove_edges)[0])


def _read_nodes(
    saved: Saved, nodes: object, ids: object, is_item: object, width: int
) -> tuple[object, Rows]:
    """Returns the nodes' ids and the model's features. Given `ids` override those in the rows."""
    columns = saved.columns
    if columns is not None and (frame := _as_frame(nodes)) is not None:
        if not len(frame):
            return (), np.zeros((0, width), np.float32)
        found, nodes = _read_frame(frame, columns, saved.feature_names, is_item)
        ids = found if ids is None else ids
    elif columns is not None and not columns.is_plain:
        raise InputError(
            "The model makes its features from a table's columns. Give nodes as a DataFrame, or as "
            "a dict for each row."
        )
    rows = checks.rows(nodes, width)
    if saved.preprocessing is None:
        return ids, rows
    with np.errstate(over="ignore"):
        return ids, checks.rows(saved.preprocessing(rows), width)


def _read_edges(saved: Saved, edges: object) -> tuple[object, Any]:
    """Returns the edges as pairs of ids, and their weights if they came in a table that has any."""
    if saved.columns is None or (frame := _as_frame(edges)) is None:
        return edges, None
    if not len(frame):
        return (), None
    from jax_filler.datasets.tables import roles  # pandas is slow to import

    header, former = list(map(str, frame.columns)), saved.columns.headers
    ends = []
    for end, kind in zip(("source", "target"), KINDS, strict=True):
        found = roles.candidates(header, end, None, former.get(end))
        if not found and saved.columns.has_two_tables:
            found = roles.candidates(header, kind, None, former.get(kind))
        if len(found) != 1 or found[0] in ends:
            raise InputError(
                f"edges must have one column {former.get(end, end)!r}, but has {header[:30]}."
            )
        ends += found
    found = roles.called(header, saved.weight_column) if saved.weight_column else []
    weights = frame.iloc[:, found[0]].to_numpy() if found else None
    return np.stack([as_objects(frame.iloc[:, end]) for end in ends], axis=1), weights


def _read_frame(
    frame: "pd.DataFrame", columns: FeatureTransform, names: Any, is_item: object
) -> tuple[list[str] | None, Rows]:
    """Encodes a table of nodes. Returns its ids, if any, and the features called `names`."""
    from jax_filler.datasets.tables.features import read_rows  # pandas is slow to import

    if columns.has_two_tables and not isinstance(is_item, bool | np.bool_):
        raise InputError("Users and items have columns of their own. Pass is_item=True or False.")
    ids, features = read_rows(frame, columns, bool(is_item) if columns.has_two_tables else None)
    if len(names) == columns.width and tuple(names) == columns.feature_names:
        return ids, features
    return ids, features[:, matching_columns("nodes", columns.feature_names, names)]


def _as_frame(rows: Any) -> "pd.DataFrame | None":
    """Converts a DataFrame, a Series, a dict or a list of dicts to a DataFrame.

    Returns None for anything else, whose cells have no column names.
    """
    rows = [rows] if isinstance(rows, Mapping) else rows
    are_dicts = isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping)
    if not (are_dicts or hasattr(rows, "iloc")):
        return None
    import pandas as pd

    if are_dicts and not all(isinstance(row, Mapping) for row in rows):
        raise InputError("Give a dict for every row, or for none.")
    return pd.DataFrame([rows.to_dict()] if isinstance(rows, pd.Series) else rows)
