"""Rescales a whole matrix of features, as an experiment may ask before training.

The transform is plain data, so that it can be saved with a model and applied to later features.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jax_filler.datasets.matrices import SPARSE_BELOW, Matrix, as_matrix, row_blocks
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError, check_choice

FEATURE_TRANSFORMS = ("none", "binarise", "row-normalise", "standardise")
_FAR = 100


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """A fitted rescaling of a graph's features, which is saved with a model as its `preprocessing`.

    It is called on features, after any `Schema` has made them of a table's columns.

    Attributes:
        kind: `"none"`; `"binarise"`, which gives 1 where a value is above 0 and 0 elsewhere;
            `"row-normalise"`, which divides each non-zero row by the sum of its magnitudes; or
            `"standardise"`, which gives `(features - mean) / std`.
        mean: `[features]`, for `"standardise"` only.
        std: `[features]`, for `"standardise"` only. It is 1 for a constant column.

    Example:
        >>> transform = jf.datasets.FeatureTransform.fit("standardise", [[1.0], [3.0]])
        >>> transform([[4.0]]).tolist()
        [[2.0]]
    """

    kind: str
    mean: np.ndarray | None = field(default=None, repr=False)
    std: np.ndarray | None = field(default=None, repr=False)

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
    def fit(cls, kind: str, features: ArrayLike, rows: ArrayLike | None = None) -> Self:
        """Takes the statistics that `kind` needs from the nodes in the boolean mask `rows`.

        Of a SciPy matrix, only the columns that are a fifth full are standardised.
        """
        if kind != "standardise":
            return cls(kind)
        features = _matrix(features)
        count, width = features.shape
        rows = np.ones(count, bool) if rows is None else np.asarray(rows)
        if rows.dtype != bool or rows.shape != (count,) or not rows.any():
            raise InputError(
                f"rows must be a boolean mask over the {count:,} nodes that selects some."
            )
        if not isinstance(features, np.ndarray):
            entries = np.bincount(features[rows].indices, minlength=width)
            is_full = entries >= SPARSE_BELOW * rows.sum()
            mean, std = np.zeros(width, np.float32), np.ones(width, np.float32)
            mean[is_full], std[is_full] = cls.fit(kind, features[:, is_full].toarray(), rows).scales
            return cls(kind, mean, std)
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

    @property
    def scales(self) -> np.ndarray:
        """`[2, features]`, the `mean` and the `std` of a transform that standardises."""
        return np.stack([np.asarray(self.mean), np.asarray(self.std)])

    def __call__(self, features: ArrayLike) -> Matrix:
        """Returns new `[nodes, features]` in float32, which are sparse if the given ones are."""
        features = _matrix(features)
        if self.kind == "none":
            return features
        if self.mean is not None and len(self.mean) != features.shape[1]:
            raise InputError(
                f"The transform was fitted on {counted(len(self.mean), 'feature')}, "
                f"but the graph has {features.shape[1]:,}."
            )
        if not isinstance(features, np.ndarray):
            return as_matrix(self._of_sparse(features))
        result = np.empty(features.shape, np.float32)
        for block in row_blocks(features):
            result[block] = self.of_rows(features[block])
        return result

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """Transforms a few dense rows, in their own precision and without checks."""
        match self.kind:
            case "binarise":
                return rows > 0
            case "row-normalise":
                sums = np.abs(rows).sum(axis=1, keepdims=True)
                return rows / np.where(sums > 0, sums, np.float32(1))
            case "standardise":
                return (rows - np.asarray(self.mean)) / np.asarray(self.std)
        return rows

    def _of_sparse(self, features: scipy.sparse.csr_array) -> scipy.sparse.sparray:
        if self.kind == "binarise":
            return features > 0
        if self.kind == "row-normalise":
            sums = abs(features).sum(axis=1)
            return scipy.sparse.diags_array(1 / np.where(sums > 0, sums, 1)) @ features
        mean, std = self.scales.astype(np.float32)
        ones = scipy.sparse.csr_array(np.ones((features.shape[0], 1), np.float32))
        centred = features - ones @ scipy.sparse.csr_array(mean[None])
        return centred @ scipy.sparse.diags_array(1 / std)


def are_far_apart(sizes: ArrayLike) -> bool:
    """Returns whether the features' largest magnitudes are too far from each other or from 1.

    `sizes` has each feature's largest magnitude. The test is whether the greatest is over 100 times
    the least that is not zero, after that least has been clipped to between 0.1 and 10.
    """
    sizes = np.asarray(sizes)[np.asarray(sizes) > 0]
    return bool(sizes.size and sizes.max() > _FAR * np.clip(sizes.min(), 0.1, 10))


def _matrix(given: ArrayLike) -> Matrix:
    features = as_matrix(given)
    if features.ndim != 2:
        raise InputError(f"features must have shape [nodes, features], not {features.shape}.")
    return features
