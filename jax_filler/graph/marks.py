"""What a plain tuple knows of its nodes beside their features, in its `globals`."""

import dataclasses
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NodeMarks:
    """The bytes of a `Graph`'s `numbers` and `is_item`. A model that reads globals finds none."""

    numbers: bytes | None = dataclasses.field(default=None, repr=False)
    is_item: bytes | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def of(cls, numbers: Any = None, is_item: Any = None) -> "NodeMarks | None":
        """None if there is nothing to tell."""
        if numbers is not None and np.array_equal(numbers, np.arange(len(numbers))):
            numbers = None
        marks = cls(
            None if numbers is None else np.asarray(numbers, np.int32).tobytes(),
            None if is_item is None else np.asarray(is_item, bool).tobytes(),
        )
        return None if marks == cls() else marks

    def arrays(self) -> dict[str, np.ndarray]:
        """Those that it has, by their names in a `Graph`."""
        types = {"numbers": np.int32, "is_item": np.bool_}
        return {k: np.frombuffer(v, types[k]) for k, v in vars(self).items() if v is not None}
