"""The steps that a protocol applies to a loaded dataset."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from jax_filler.datasets.assembly import usable_splits
from jax_filler.datasets.blocks import row_blocks
from jax_filler.datasets.dataset import Dataset, graph_arrays, single_graph
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError, check_choice
from jax_filler.graph.split import Split

FEATURE_TRANSFORMS = ("none", "binarise", "row-normalise", "standardise")


def largest_component(dataset: Dataset) -> Dataset:
    """Keeps the largest connected component, with its nodes in their order.

    Nodes that had no ids get their former row numbers as ids. A connected dataset comes back as
    it is.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    features, senders, receivers = graph_arrays(dataset.graph)
    shape = (len(features), len(features))
    adjacency = coo_array((np.ones(len(senders), bool), (receivers, senders)), shape=shape)
    _, component = connected_components(adjacency, directed=False)
    kept = component == np.bincount(component).argmax()
    if kept.all():
        return dataset

    position = (np.cumsum(kept) - 1).astype(np.int32)
    inside, rows = kept[receivers], np.flatnonzero(kept).tolist()
    labels, ids = dataset.labels[kept], dataset.node_ids
    weights = None if dataset.graph.edges is None else np.asarray(dataset.graph.edges)[inside]
    split, *given = (
        Split(*(mask[kept] for mask in own)) for own in (dataset.split, *dataset.own_splits)
    )
    split, own_splits, split_notes = (
        (split, (), []) if dataset.task == "link" else usable_splits(given, labels)
    )
    note = f"Kept the largest component: {kept.sum():,} of {counted(len(kept), 'node')}."
    return replace(
        dataset,
        graph=single_graph(
            features[kept], position[senders[inside]], position[receivers[inside]], weights
        ),
        labels=labels,
        split=split,
        own_splits=own_splits,
        arrival=None if dataset.arrival is None else dataset.arrival[kept],
        node_ids=tuple(str(row) if ids is None else ids[row] for row in rows),
        notes=tuple(dict.fromkeys([*dataset.notes, note, *split_notes])),
    )


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """A map from features as published to a model's input. It is saved with the model.

    Attributes:
        kind: `"none"`; `"binarise"`, which gives 1 where a value is above 0 and 0 elsewhere;
            `"row-normalise"`, which divides each non-zero row by the sum of its magnitudes; or
            `"standardise"`, which gives `(features - mean) / std`.
        mean: `[features]`, for `"standardise"` only.
        std: `[features]`, for `"standardise"` only. It is 1 for a constant column.
    """

    kind: str
    mean: np.ndarray | None = None
    std: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_choice("feature transform", self.kind, FEATURE_TRANSFORMS)
        if self.kind == "standardise" and (self.mean is None or self.std is None):
            raise InputError("Standardising needs a mean and a std: use FeatureTransform.fit.")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FeatureTransform)
            and self.kind == other.kind
            and np.array_equal(np.asarray(self.mean), np.asarray(other.mean))
            and np.array_equal(np.asarray(self.std), np.asarray(other.std))
        )

    def __hash__(self) -> int:
        return hash(self.kind)

    @classmethod
    def fit(
        cls, kind: str, features: ArrayLike, rows: ArrayLike | None = None
    ) -> "FeatureTransform":
        """Takes the statistics that `kind` needs from the nodes in the boolean mask `rows`."""
        if kind != "standardise":
            return cls(kind)
        features = _matrix(features)
        rows = np.ones(len(features), bool) if rows is None else np.asarray(rows)
        if rows.dtype != bool or rows.shape != (len(features),) or not rows.any():
            raise InputError(
                f"rows must be a boolean mask over the {len(features):,} nodes that selects some."
            )
        # Measured from a real row, a constant column sums to exactly 0 and an offset costs nothing.
        origin = features[rows.argmax()].astype(np.float64)
        total, squares = np.zeros((2, features.shape[1]))
        for block in row_blocks(features):
            shifted = features[block][rows[block]] - origin
            total += shifted.sum(axis=0)
            squares += np.einsum("ij,ij->j", shifted, shifted)
        shift = total / rows.sum()
        std = np.sqrt(np.maximum(squares / rows.sum() - shift**2, 0)).astype(np.float32)
        return cls(kind, (origin + shift).astype(np.float32), np.where(std > 0, std, np.float32(1)))

    def __call__(self, features: ArrayLike) -> np.ndarray:
        """`[nodes, features]` float32. The input is left as it is."""
        features = _matrix(features)
        if self.kind == "none":
            return features
        if self.mean is not None and len(self.mean) != features.shape[1]:
            raise InputError(
                f"The transform was fitted on {counted(len(self.mean), 'feature')}, "
                f"but the graph has {features.shape[1]:,}."
            )
        result = np.empty(features.shape, np.float32)
        for block in row_blocks(features):
            result[block] = self._transform(features[block])
        return result

    def _transform(self, rows: np.ndarray) -> np.ndarray:
        if self.kind == "binarise":
            return rows > 0
        if self.kind == "row-normalise":
            sums = np.abs(rows).sum(axis=1, keepdims=True)
            return rows / np.where(sums > 0, sums, np.float32(1))
        return (rows - np.asarray(self.mean)) / np.asarray(self.std)


def _matrix(features: ArrayLike) -> np.ndarray:
    features = np.asarray(features, np.float32)
    if features.ndim != 2:
        raise InputError(f"features must have shape [nodes, features], not {features.shape}.")
    return features
