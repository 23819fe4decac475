"""`Split`, the masks that say which nodes are for training, for validation and for testing."""

from typing import NamedTuple

import jax
import numpy as np


class Split(NamedTuple):
    """Boolean masks over the nodes, each `[nodes]`, or `[seeds, nodes]` for a split per seed."""

    train: np.ndarray | jax.Array
    validation: np.ndarray | jax.Array
    test: np.ndarray | jax.Array
