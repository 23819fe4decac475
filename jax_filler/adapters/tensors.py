"""Converts the arrays of PyTorch, SciPy and others to NumPy's, without importing PyTorch."""

from typing import Any

import numpy as np
import scipy.sparse


def to_numpy(values: Any) -> np.ndarray:
    """Returns `values` as a dense NumPy array on the host.

    A torch tensor is copied, since an optimiser may later write to it in place. One with floats of
    fewer than 32 bits becomes float32.
    """
    if scipy.sparse.issparse(values):
        return values.toarray()
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        is_half = values.is_floating_point() and values.element_size() < 4
        return (values.float() if is_half else values).numpy().copy()
    return np.asarray(values)
