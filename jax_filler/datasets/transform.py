"""The fitted map from a user's data to a model's input. It is plain data, so a file can hold it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jax_filler.datasets.blocks import row_blocks
from jax_filler.datasets.matrices import SPARSE_BELOW, Matrix, as_matrix
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError, check_choice

FEATURE_TRANSFORMS = ("none", "binarise", "row-normalise", "standardise")
COLUMN_KINDS = ("number", "date", "category", "text", "constant")
KINDS = ("user", "item")
_FAR = 100


@dataclass(frozen=True)
class Column:
    """All that reading decided about one column of a node table.

    Attributes:
        name: Its header.
        kind: `"number"`, `"date"` (days since 1970), `"category"` or `"text"`; or `"constant"`,
            which is in no table and gives 1 for each node of its `table`.
        fill: The value that stands in for a gap. None refuses gaps.
        flags_gaps: Whether a last feature is 1 where the cell is empty.
        decimal_mark: `"."` or `","`, if the cells showed which.
        unit: The currency or percent sign of every cell, or `""`. None if that is not known.
        day_first: Whether `01/02/2024` is in February, if the cells showed it.
        categories: Those that have a feature each.
        pools: Whether all other categories share one more feature. If not, they are all zeros.
        words: Those of a text that have a feature each.
        idf: The weight of each word.
        table: `"user"` or `"item"`, if those have a table each.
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
    words: tuple[str, ...] = field(default=(), repr=False)
    idf: tuple[float, ...] = field(default=(), repr=False)
    table: str | None = None

    def __post_init__(self) -> None:
        check_choice("kind of column", self.kind, COLUMN_KINDS)
        for name in ("categories", "words", "idf"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def is_plain(self) -> bool:
        """Whether it gives one feature, which is the number in the cell."""
        return self.kind == "number" and not self.flags_gaps

    @property
    def width(self) -> int:
        """How many features it gives."""
        has_one = self.kind not in ("category", "text")
        return has_one + len(self.categories) + len(self.words) + self.pools + self.flags_gaps

    @property
    def feature_names(self) -> list[str]:
        name = self.name
        if self.table and self.kind != "constant":
            name = f"{self.table}.{name}"
        return [
            *[name] * (self.kind not in ("category", "text")),
            *(f"{name}={category}" for category in self.categories),
            *(f"{name}: {word}" for word in self.words),
            *[f"{name} (other)"] * self.pools,
            *[f"{name} (missing)"] * self.flags_gaps,
        ]


@dataclass(frozen=True)
class Kinds:
    """What tells users from items.

    Attributes:
        told_by: `"tables"`, one for each; or within one table, the `"values"` or the `"gaps"` of a
            column, the `"prefixes"` of the ids, or only the ends of the `"edges"`.
        column: Its header.
        users: What the users have there.
        items: What the items have.
    """

    told_by: str
    column: str | None = None
    users: Sequence[str] = ()
    items: Sequence[str] = ()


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
        headers: The names that the `id`, `source`, `target` and any `weight` columns had,
            and with two tables those of the `user` and `item` ids.
        directed: Whether the edges kept their directions.
        kinds: What tells users from items, if the graph has those.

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
    kinds: Kinds | None = field(default=None, repr=False)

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

    @classmethod
    def of_numbers(cls, names: Iterable[str]) -> Self:
        """Takes the columns of these names as they are."""
        return cls("none", columns=tuple(Column(name) for name in names))

    @classmethod
    def joined(cls, parts: Sequence["FeatureTransform"]) -> Self:
        """The columns of several tables' transforms, one after another."""
        columns = tuple(column for part in parts for column in part.columns)
        if all(part.kind == "none" for part in parts):
            return cls("none", columns=columns)
        mean, std = np.concatenate([part.scales for part in parts], axis=1)
        return cls("standardise", mean, std, columns)

    def of_kind(self, kind: str) -> "FeatureTransform":
        """The part for the table of the `"user"`s, or of the `"item"`s."""
        columns = tuple(column for column in self.columns if column.table == kind)
        if self.kind == "none":
            return FeatureTransform("none", columns=columns)
        is_own = self.for_features([column.table == kind for column in self.columns])
        mean, std = self.scales[:, is_own]
        return FeatureTransform(self.kind, mean, std, columns)

    def for_features(self, values: Sequence[object]) -> np.ndarray:
        """A value of each column, repeated for each of its features."""
        return np.repeat(np.array(values), [column.width for column in self.columns])

    @property
    def width(self) -> int:
        """How many features the `columns` give."""
        return sum(column.width for column in self.columns)

    @property
    def scales(self) -> np.ndarray:
        """`[2, features]`: the `mean` and the `std`, or without those 0 and 1."""
        if self.mean is None or self.std is None:
            return np.repeat([[0.0], [1.0]], self.width, axis=1)
        return np.stack([self.mean, self.std])

    @property
    def has_two_tables(self) -> bool:
        """Whether users and items came in a table each."""
        return self.kinds is not None and self.kinds.told_by == "tables"

    @property
    def feature_names(self) -> "FeatureNames":
        """A name for each feature that the `columns` give."""
        return FeatureNames((name for c in self.columns for name in c.feature_names), self)

    @property
    def is_plain(self) -> bool:
        """Whether the features are the given numbers, unchanged."""
        return self.kind == "none" and all(column.is_plain for column in self.columns)

    def __call__(self, features: ArrayLike) -> Matrix:
        """`[nodes, features]` float32, sparse if the input is. That is left as it is."""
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

    def _of_sparse(self, features: Any) -> Any:
        if self.kind == "binarise":
            return features > 0
        if self.kind == "row-normalise":
            sums = abs(features).sum(axis=1)
            return scipy.sparse.diags_array(1 / np.where(sums > 0, sums, 1)) @ features
        mean, std = self.scales.astype(np.float32)
        ones = scipy.sparse.csr_array(np.ones((features.shape[0], 1), np.float32))
        centred = features - ones @ scipy.sparse.csr_array(mean[None])
        return centred @ scipy.sparse.diags_array(1 / std)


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


def _matrix(given: ArrayLike) -> Matrix:
    features = as_matrix(given)
    if features.ndim != 2:
        raise InputError(f"features must have shape [nodes, features], not {features.shape}.")
    return features
