"""The mark by which a graph that is split by time carries its test period to every fit."""

import dataclasses

import jax
import numpy as np


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LaterNodes:
    """The `globals` of such a graph. It has no leaves, so a model that reads globals finds none.

    Attributes:
        bits: a bit for each node, which is set for those of the test period.
        directed: whether the edges have directions other than that of time.
    """

    bits: bytes = dataclasses.field(repr=False)
    directed: bool

    @classmethod
    def of(cls, is_later: np.ndarray, directed: bool) -> "LaterNodes":
        return cls(np.packbits(is_later).tobytes(), directed)

    def mask(self, num_nodes: int) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=num_nodes).astype(bool)
