"""Validates the arguments of a request to a `Predictor`, and converts them to arrays.

Each function returns the converted value, or raises an `InputError` that names the argument.
"""

from typing import Any

import chex
import jax
import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from jax_filler.errors import InputError
from jax_filler.serving.features import Rows

# The square of a larger feature overflows float32, which would spoil its neighbours' outputs too.
_LARGEST = 1e19


def rows(nodes: object, width: int) -> Rows:
    """Returns `nodes` as finite float32 features `[count, width]`, sparse if they were sparse."""
    found = numbers("nodes", nodes, np.float32)
    if found.ndim != 2 or found.shape[1] != width:
        raise InputError(f"nodes must have the shape [count, {width}], but has {found.shape}.")
    if not (abs(found if isinstance(found, np.ndarray) else found.data) <= _LARGEST).all():
        row, column, value = scipy.sparse.find(scipy.sparse.csr_array(found))
        at = (abs(value) <= _LARGEST).argmin()
        raise InputError(
            f"Feature {column[at]} of new node {row[at]} is {value[at]:g} in float32. Features "
            f"must lie within ±{_LARGEST:g}."
        )
    return found


def kinds(is_item: object, shape: tuple[int, ...], has_items: bool) -> np.ndarray | None:
    """Returns `is_item` as a boolean array of this shape, or None if it was not given."""
    if is_item is None:
        return None
    if not has_items:
        raise InputError("This graph has one kind of node. Leave out is_item.")
    mask = np.asarray(is_item)
    if (mask.dtype != bool and mask.size) or mask.shape not in ((), shape):
        raise InputError("is_item must be True, False, or one of those for each node.")
    return np.broadcast_to(mask.astype(bool), shape)


def pairs(ids: np.ndarray) -> np.ndarray:
    """Returns the node ids of some edges as `[count, 2]`. An empty array may have any shape."""
    if ids.size and (ids.ndim != 2 or ids.shape[1] != 2):
        raise InputError(f"edges must have the shape [count, 2], but has {ids.shape}.")
    return ids.reshape(-1, 2)


def weights(given: object, count: int, is_weighted: bool) -> np.ndarray | None:
    """Returns `[count]` finite, non-negative edge weights, or None for an unweighted graph."""
    if is_weighted != (given is not None):
        raise InputError(f"The graph has {'' if is_weighted else 'no '}weights, so new edges too.")
    if given is None:
        return None
    values = numbers("weights", given, np.float32)
    if values.shape != (count,) or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"weights must be {count} finite numbers of 0 or more, one for each edge.")
    return values


def edge_data(given: object, count: int, stored: object) -> chex.ArrayTree | None:
    """Returns the data of `count` new edges, in the structure and dtypes of the stored data.

    `stored` is a pytree of `Growing` arrays. If the model reads no edge data, it is None, and so is
    the result.
    """
    if stored is None:
        return None
    structure: Any
    columns, structure = jax.tree.flatten(stored)
    shapes = [(count, *column.values.shape[1:]) for column in columns]
    leaves, found = jax.tree.flatten(given)
    if structure != found or list(map(np.shape, leaves)) != shapes:
        raise InputError(f"edge_data must be like `graph.edges`, with arrays of shape {shapes}.")
    leaves = [
        numbers("edge_data", leaf, column.values.dtype)
        for leaf, column in zip(leaves, columns, strict=True)
    ]
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        raise InputError("edge_data must be finite.")
    return structure.unflatten(leaves)


def numbers(name: str, values: object, dtype: DTypeLike) -> Rows:
    """Converts the argument `name` to a NumPy array of `dtype`, or to CSR if it is sparse."""
    try:
        with np.errstate(over="ignore"):
            if not scipy.sparse.issparse(values):
                return np.asarray(values, dtype)
            matrix = scipy.sparse.csr_array(values, dtype=dtype, copy=True)
            matrix.sum_duplicates()
            return matrix
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
