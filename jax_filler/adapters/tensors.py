"""Arrays of other libraries as NumPy's, without importing those libraries."""

from typing import Any

import numpy as np
import scipy.sparse


def to_numpy(values: Any) -> np.ndarray:
    """A dense array on the host. One from torch is a copy, as an optimiser writes in place."""
    if scipy.sparse.issparse(values):
        return values.toarray()
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        is_half = values.is_floating_point() and values.element_size() < 4
        return (values.float() if is_half else values).numpy().copy()
    return np.asarray(values)
