"""Optional steps between loading and training: keeping one component, and scaling features.

An experiment's *protocol* is its choice of such steps.
"""

from dataclasses import replace

import numpy as np

from jax_filler.datasets.dataset import Dataset, graph_arrays, single_graph
from jax_filler.datasets.matrices import as_dense, as_matrix
from jax_filler.datasets.schema import NODE
from jax_filler.datasets.splits import usable_splits
from jax_filler.datasets.transform import FeatureTransform, are_far_apart
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError
from jax_filler.graph.marks import NodeMarks
from jax_filler.graph.split import Split


def largest_component(dataset: Dataset) -> Dataset:
    """Keeps the largest connected component, with its nodes in their order.

    Nodes that had no ids get their former row numbers as ids. A connected dataset comes back as
    it is.

    Example:
        >>> jf.datasets.largest_component(data) is data
        True
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    features, senders, receivers = graph_arrays(dataset.graph)
    shape = (features.shape[0],) * 2
    adjacency = coo_array((np.ones(len(senders), bool), (receivers, senders)), shape=shape)
    _, component = connected_components(adjacency, directed=False)
    kept = component == np.bincount(component).argmax()
    if kept.all():
        return dataset
    if dataset.arrival is not None:
        raise InputError("In a split by time, later edges would decide the largest component.")

    position = (np.cumsum(kept) - 1).astype(np.int32)
    inside, rows = kept[receivers], np.flatnonzero(kept).tolist()
    labels, ids = dataset.labels[kept], dataset.node_ids
    weights = None if dataset.graph.edges is None else np.asarray(dataset.graph.edges)[inside]
    is_item = None if dataset.is_item is None else dataset.is_item[kept]
    marks = NodeMarks.of(is_item=is_item, schema=NodeMarks.among(dataset.graph.globals).schema)
    split, *given = (
        Split(*(mask[kept] for mask in masks)) for masks in (dataset.split, *dataset.own_splits)
    )
    split, own_splits, split_notes = (
        (split, (), []) if dataset.task == "link" else usable_splits(given, labels)
    )
    note = f"Kept the largest component: {kept.sum():,} of {counted(len(kept), 'node')}."
    return replace(
        dataset,
        graph=single_graph(
            features[kept], position[senders[inside]], position[receivers[inside]], weights, marks
        ),
        labels=labels,
        split=split,
        own_splits=own_splits,
        unfit={name: mask[kept] for name, mask in dataset.unfit.items()},
        node_ids=tuple(str(row) if ids is None else ids[row] for row in rows),
        notes=tuple(dict.fromkeys([*dataset.notes, note, *split_notes])),
    )


def needs_scaling(dataset: Dataset) -> bool:
    """Returns whether features that came as arrays differ so much in size that they need scaling.

    For features from tables it is false, since reading has already decided how to scale those. In a
    split by time, only the nodes from before the test period, whose `arrival` is 0, are measured.
    """
    if dataset.columns is not None and dataset.columns.features is not None:
        return False
    features = np.asarray(dataset.graph.nodes)
    if dataset.arrival is not None:
        features = features[dataset.arrival == 0]
    return are_far_apart(np.maximum(features.max(axis=0), -features.min(axis=0)))


def fit_preprocessing(
    dataset: Dataset, kind: str, seen: np.ndarray | None = None
) -> FeatureTransform:
    """Fits the `FeatureTransform` of this `kind` to `dataset.graph.nodes`.

    Only the nodes in the mask `seen` set its scales. Reading a table takes scales from all nodes,
    so for the kind `"none"` the columns that reading scaled are standardised again, on the `seen`
    nodes. In a split by time, the training period alone sets the scales of both steps.
    """
    features = as_matrix(dataset.graph.nodes)
    if dataset.arrival is not None:
        return FeatureTransform.fit(kind, features, dataset.split.train)
    read = dataset.columns
    scaled = [column for column in (read and read.features) or () if column.is_scaled]
    if kind != "none" or seen is None or read is None or not scaled:
        return FeatureTransform.fit(kind, features, seen)
    names = read.feature_names
    mean, std = np.zeros(len(names), np.float32), np.ones(len(names), np.float32)
    for space in read.spaces:
        own = np.isin(names, [column.full_name for column in scaled if column.space == space])
        rows = seen if space == NODE else seen & (dataset.is_item == (space == "item"))
        if own.any():
            refitted = FeatureTransform.fit("standardise", as_dense(features[:, own]), rows)
            mean[own], std[own] = refitted.scales
    return FeatureTransform("standardise", mean, std)
