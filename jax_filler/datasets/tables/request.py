"""What the caller of `from_tables` asked for."""

from collections.abc import Mapping
from typing import NamedTuple

from jax_filler.datasets.columns import ColumnTransform
from jax_filler.datasets.tasks import Wanted

FAR_APART = "Warning: the columns' sizes are far apart"


class Request(NamedTuple):
    """Its arguments. `headers` has those for the id, the source and the target."""

    wanted: Wanted
    headers: Mapping[str, str | None]
    labels: tuple[str, ...]
    ignore: tuple[str, ...]
    categories: tuple[str, ...]
    time: str | None
    time_cuts: tuple[str, ...]
    drop_unknown_edges: bool
    columns: ColumnTransform | None
    scale: bool

    def header_of(self, role: str) -> tuple[str | None, str | None]:
        """The name that was given, and the one that the column had in training."""
        return self.headers[role], self.columns.headers.get(role) if self.columns else None
