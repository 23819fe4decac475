"""What the caller of `from_tables` asked for."""

from collections.abc import Mapping
from typing import NamedTuple

from jax_filler.datasets.assembly import Wanted
from jax_filler.datasets.transform import FeatureTransform


class Request(NamedTuple):
    """Its arguments. `headers` has those for the id, the source and the target."""

    wanted: Wanted
    headers: Mapping[str, str | None]
    labels: tuple[str, ...]
    ignore: tuple[str, ...]
    categories: tuple[str, ...]
    time: str | None
    time_cuts: tuple[str, ...]
    edge_time: str | None
    drop_unknown_edges: bool
    columns: FeatureTransform | None
    scale: bool
    directed: bool

    def header_of(self, role: str) -> tuple[str | None, str | None]:
        """The name that was given, and the one that the column had in training."""
        return self.headers[role], self.columns.headers.get(role) if self.columns else None
