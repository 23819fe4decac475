"""How the columns of a node table became features. It is plain data, so a file can hold it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from jax_filler.errors import check_choice

KINDS = ("number", "date", "category")


@dataclass(frozen=True)
class Column:
    """One column of the table.

    Attributes:
        name: Its header.
        kind: `"number"`, `"date"` (days since 1970) or `"category"`.
        mean: A number or a date becomes `(value - mean) / std`.
        std: See `mean`.
        fill: The value that stands in for a gap. None refuses gaps.
        categories: Those that have a feature of their own.
        pools: Whether all other categories share one more feature. If not, they are all zeros.
        flags_gaps: Whether a last feature is 1 where the cell is empty.
    """

    name: str
    kind: str = "number"
    mean: float = 0.0
    std: float = 1.0
    fill: float | None = None
    categories: tuple[str, ...] = ()
    pools: bool = False
    flags_gaps: bool = False

    def __post_init__(self) -> None:
        check_choice("kind of column", self.kind, KINDS)

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.std) != (0, 1)

    @property
    def feature_names(self) -> list[str]:
        names = [f"{self.name}={category}" for category in self.categories]
        return [
            *(names if self.kind == "category" else [self.name]),
            *[f"{self.name} (other)"] * self.pools,
            *[f"{self.name} (missing)"] * self.flags_gaps,
        ]


@dataclass(frozen=True)
class ColumnTransform:
    """The fitted map from a node table to features, which `from_tables(columns=...)` repeats.

    Attributes:
        columns: In the order of their features.
        headers: The names that the `id`, `source` and `target` columns had.
    """

    columns: tuple[Column, ...] = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def of_numbers(cls, names: Sequence[str]) -> "ColumnTransform":
        """Takes these columns as they are."""
        return cls(tuple(Column(name) for name in names))

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in column.feature_names)

    @property
    def is_plain(self) -> bool:
        """Whether the features are the table's own numbers."""
        return all(
            column.kind == "number" and not (column.is_scaled or column.flags_gaps)
            for column in self.columns
        )

    def to_json(self) -> dict[str, Any]:
        return {"columns": [asdict(own) for own in self.columns], "headers": dict(self.headers)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ColumnTransform":
        fields = (own | {"categories": tuple(own["categories"])} for own in stored["columns"])
        return cls(tuple(Column(**own) for own in fields), stored["headers"])
