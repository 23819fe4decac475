"""Checks and conversions of the masks that say which labelled rows train, validate and test.

A row is one example of a `Head`: a node, or for link prediction a pair of nodes.
"""

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads.head import Head


def check_mask(
    name: str,
    mask: ArrayLike,
    head: Head,
    labels: np.ndarray,
    graph: Graph,
    seeds: tuple[int, ...] = (),
    seed: int = 0,
) -> np.ndarray:
    """Returns one seed's mask, cut down to the labelled rows whose nodes are in the graph.

    `mask` is `[rows]`, or `[*seeds, rows]` if each seed has its own. It raises an error that calls
    the mask `name` if the shape is wrong or no row is left.
    """
    mask, shape = np.asarray(mask), (*seeds, len(labels))
    if mask.dtype != bool or mask.shape not in (shape, shape[-1:]):
        raise InputError(
            f"{name} must be a boolean mask of shape {shape}, but is {mask.dtype} of shape "
            f"{mask.shape}."
        )
    mask = (mask[seed] if mask.ndim > 1 else mask) & present_rows(head, labels, graph)
    if not (known := mask & head.known(labels)).any():
        cause = (
            f"has only nodes without a label, such as {mask.argmax()}" if mask.any() else "is empty"
        )
        raise InputError(f"{name} {cause}. It needs at least one labelled node.")
    return known


def present_rows(head: Head, labels: np.ndarray, graph: Graph) -> np.ndarray:
    """Returns the mask of the rows whose nodes are all present, neither hidden nor padding."""
    is_real = jax.device_get(graph).graph_mask() if head.is_by_graph else graph.node_mask
    return np.asarray(np.asarray(is_real)[head.nodes_of(labels)].all(axis=1))


def nodes_owning(head: Head, labels: np.ndarray, rows: ArrayLike, num_nodes: int) -> np.ndarray:
    """Converts a mask over the rows to a mask of the nodes that own them, a pair's first node."""
    nodes = np.zeros(num_nodes, bool)
    nodes[head.nodes_of(labels)[np.asarray(rows), 0]] = True
    return nodes


def check_varied(name: str, head: Head, targets: np.ndarray) -> None:
    """Raises `InputError` if the targets are too alike for a metric to compare models on."""
    if sameness := head.sameness(targets):
        raise InputError(f"{name} {sameness}, so it cannot tell a good model from a constant one.")
