"""Working through a large array a block at a time, so that temporaries stay in the CPU's cache."""

from collections.abc import Iterator
from math import prod

import numpy as np

BLOCK_VALUES = 1 << 18


def row_blocks(array: np.ndarray, at_least: int = 1) -> Iterator[slice]:
    """Slices that cover the first axis, of `at_least` rows."""
    rows = max(at_least, BLOCK_VALUES // max(1, prod(array.shape[1:])))
    return (slice(start, start + rows) for start in range(0, len(array), rows))
