"""The fitted map from a user's data to a model's input. It is plain data, so a file can hold it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jax_filler.datasets.blocks import row_blocks
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError, check_choice

FEATURE_TRANSFORMS = ("none", "binarise", "row-normalise", "standardise")
COLUMN_KINDS = ("number", "date", "category")
_FAR = 100


@dataclass(frozen=True)
class Column:
    """All that reading decided about one column of a node table.

    Attributes:
        name: Its header.
        kind: `"number"`, `"date"` (days since 1970) or `"category"`.
        fill: The value that stands in for a gap. None refuses gaps.
        flags_gaps: Whether a last feature is 1 where the cell is empty.
        decimal_mark: `"."` or `","`, if the cells showed which.
        unit: The currency or percent sign of every cell, or `""`. None if that is not known.
        day_first: Whether `01/02/2024` is in February, if the cells showed it.
        categories: Those that have a feature each.
        pools: Whether all other categories share one more feature. If not, they are all zeros.
    """

    name: str
    kind: str = "number"
    fill: float | None = None
    flags_gaps: bool = False
    decimal_mark: str | None = None
    unit: str | None = None
    day_first: bool | None = None
    categories: tuple[str, ...] = ()
    pools: bool = False

    def __post_init__(self) -> None:
        check_choice("kind of column", self.kind, COLUMN_KINDS)
        object.__setattr__(self, "categories", tuple(self.categories))

    @property
    def is_plain(self) -> bool:
        """Whether it gives one feature, which is the number in the cell."""
        return self.kind == "number" and not self.flags_gaps

    @property
    def feature_names(self) -> list[str]:
        names = [f"{self.name}={category}" for category in self.categories]
        return [
            *(names if self.kind == "category" else [self.name]),
            *[f"{self.name} (other)"] * self.pools,
            *[f"{self.name} (missing)"] * self.flags_gaps,
        ]


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """A fitted map to a model's input, which is saved with the model.

    That of a table, `dataset.columns`, first turns `columns` into numbers, and
    `from_tables(columns=...)` repeats all of it. A protocol's has no columns, and is called on
    features.

    Attributes:
        kind: `"none"`; `"binarise"`, which gives 1 where a value is above 0 and 0 elsewhere;
            `"row-normalise"`, which divides each non-zero row by the sum of its magnitudes; or
            `"standardise"`, which gives `(features - mean) / std`.
        mean: `[features]`, for `"standardise"` only.
        std: `[features]`, for `"standardise"` only. It is 1 for a constant column.
        columns: How each column of a table was read, in the order of the features.
        headers: The names that the `id`, `source`, `target` and any `weight` columns had.
        directed: Whether the edges kept their directions.

    Example:
        >>> transform = jf.datasets.FeatureTransform.fit("standardise", [[1.0], [3.0]])
        >>> transform([[4.0]]).tolist()
        [[2.0]]
    """

    kind: str
    mean: np.ndarray | None = field(default=None, repr=False)
    std: np.ndarray | None = field(default=None, repr=False)
    columns: tuple[Column, ...] = field(default=(), repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    directed: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("feature transform", self.kind, FEATURE_TRANSFORMS)
        if self.kind == "standardise" and (self.mean is None or self.std is None):
            raise InputError("Standardising needs a mean and a std: use FeatureTransform.fit.")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FeatureTransform)
            and (self.kind, self.columns) == (other.kind, other.columns)
            and np.array_equal(np.asarray(self.mean), np.asarray(other.mean))
            and np.array_equal(np.asarray(self.std), np.asarray(other.std))
        )

    def __hash__(self) -> int:
        return hash(self.kind)

    @classmethod
    def fit(cls, kind: str, features: ArrayLike, rows: ArrayLike | None = None) -> Self:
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

    @classmethod
    def of_numbers(cls, names: Iterable[str]) -> Self:
        """Takes the columns of these names as they are."""
        return cls("none", columns=tuple(Column(name) for name in names))

    @property
    def feature_names(self) -> "FeatureNames":
        """A name for each feature that the `columns` give."""
        return FeatureNames((name for c in self.columns for name in c.feature_names), self)

    @property
    def is_plain(self) -> bool:
        """Whether the features are the given numbers, unchanged."""
        return self.kind == "none" and all(column.is_plain for column in self.columns)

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
            result[block] = self.of_rows(features[block])
        return result

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """The same for a few rows, in their precision and without checks."""
        match self.kind:
            case "binarise":
                return rows > 0
            case "row-normalise":
                sums = np.abs(rows).sum(axis=1, keepdims=True)
                return rows / np.where(sums > 0, sums, np.float32(1))
            case "standardise":
                return (rows - np.asarray(self.mean)) / np.asarray(self.std)
        return rows


class FeatureNames(tuple[str, ...]):
    """Names that remember how their features were made, so that a model saved with them does."""

    transform: FeatureTransform | None

    def __new__(cls, names: Iterable[str], transform: FeatureTransform | None = None) -> Self:
        self = super().__new__(cls, names)
        self.transform = transform
        return self


def are_far_apart(sizes: ArrayLike) -> bool:
    """Whether the features' largest magnitudes differ so much, or from 1, that learning suffers."""
    sizes = np.asarray(sizes)[np.asarray(sizes) > 0]
    return bool(sizes.size and sizes.max() > _FAR * np.clip(sizes.min(), 0.1, 10))


def _matrix(features: ArrayLike) -> np.ndarray:
    features = np.asarray(features, np.float32)
    if features.ndim != 2:
        raise InputError(f"features must have shape [nodes, features], not {features.shape}.")
    return features
