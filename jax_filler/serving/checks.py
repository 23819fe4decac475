"""The parts of a request as arrays, or an error that names the part."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from jax_filler.errors import InputError
from jax_filler.serving.features import Rows


def rows(nodes: Any, width: int) -> Rows:
    found = numbers("nodes", nodes, np.float32)
    if found.ndim != 2 or found.shape[1] != width:
        raise InputError(f"nodes must have the shape [count, {width}], but has {found.shape}.")
    if not np.isfinite(found.data if scipy.sparse.issparse(found) else found).all():
        row, column, value = scipy.sparse.find(scipy.sparse.csr_array(found))
        at = np.isfinite(value).argmin()
        raise InputError(f"Feature {column[at]} of new node {row[at]} is {value[at]} in float32.")
    return found


def kinds(is_item: Any, shape: tuple[int, ...], has_items: bool) -> np.ndarray | None:
    if is_item is None:
        return None
    if not has_items:
        raise InputError("This graph has one kind of node. Leave out is_item.")
    mask = np.asarray(is_item)
    if (mask.dtype != bool and mask.size) or mask.shape not in ((), shape):
        raise InputError("is_item must be True, False, or one of those for each node.")
    return np.broadcast_to(mask.astype(bool), shape)


def pairs(ids: np.ndarray) -> np.ndarray:
    if ids.size and (ids.ndim != 2 or ids.shape[1] != 2):
        raise InputError(f"edges must have the shape [count, 2], but has {ids.shape}.")
    return ids.reshape(-1, 2)


def weights(given: Any, count: int, is_weighted: bool) -> np.ndarray | None:
    if is_weighted != (given is not None):
        raise InputError(f"The graph has {'' if is_weighted else 'no '}weights, so new edges too.")
    if given is None:
        return None
    values = numbers("weights", given, np.float32)
    if values.shape != (count,) or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"weights must be {count} finite numbers of 0 or more, one for each edge.")
    return values


def edge_data(given: Any, count: int, stored: Any) -> Any:
    """`stored` is a pytree of `Growing` arrays, or None where the model reads none."""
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


def numbers(name: str, values: Any, dtype: Any) -> Any:
    """SciPy's matrices stay sparse."""
    try:
        with np.errstate(over="ignore"):
            if not scipy.sparse.issparse(values):
                return np.asarray(values, dtype)
            matrix = scipy.sparse.csr_array(values, dtype=dtype, copy=True)
            matrix.sum_duplicates()
            return matrix
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
