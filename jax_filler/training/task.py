"""What a loss is computed on, checked on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, Split, prepare


class Task(NamedTuple):
    """The data of a training run. Test labels are not in it.

    With several seeds the graph and its neighbours are shared; all else has a leading seed axis.

    Attributes:
        graph: the prepared graph.
        labels: `[nodes]`; -1 on every node that neither trains nor validates.
        train: `[nodes]`, the nodes whose labels the loss may read.
        validation: `[nodes]`, the nodes that decide when to stop.
        params: the weights that training starts from or builds on, if any.
        neighbours: the graph's `Neighbours`, if batches are sampled.
        variation: where each seed has a graph of its own, the arrays that differ, by their
            position among the graph's leaves.
    """

    graph: Graph
    labels: Any
    train: Any
    validation: Any
    params: Any = None
    neighbours: Any = None
    variation: Any = None

    def of_one_seed(self) -> Self:
        """With the seed's own graph, once the seed axis is gone."""
        if self.variation is None:
            return self
        leaves, structure = jax.tree.flatten(self.graph)
        own = [self.variation.get(position, leaf) for position, leaf in enumerate(leaves)]
        return self._replace(graph=structure.unflatten(own), variation=None)


def make_task(
    graph: GraphLike | list[GraphLike],
    labels: ArrayLike,
    split: Split,
    seeds: tuple[int, ...],
    params: Params | None = None,
) -> Task:
    """Checks the input of a run. `seeds` is the shape of its keys: `()` or `(count,)`."""
    if len(seeds) > 1 or 0 in seeds:
        raise InputError(f"Pass one key or a list of keys, not an array of shape {seeds}.")
    if isinstance(graph, list) and (len(graph),) != seeds:
        raise InputError(f"A list of {len(graph)} graphs needs a batch of as many keys.")
    graphs = [prepare(own) for own in (graph if isinstance(graph, list) else [graph])]
    variation = _variation(graphs)
    present = np.stack([own.node_mask for own in graphs]) if variation else graphs[0].node_mask
    labels = check_labels(labels, graphs[0].num_nodes)
    train, validation = (
        check_mask(f"split.{name}", getattr(split, name), labels, present, seeds)
        for name in ("train", "validation")
    )
    if seeds and params is not None:
        check_seed_axis(params, seeds[0])
    known = np.where(train | validation, labels, -1)
    if known.max() > np.iinfo(np.int32).max:
        raise InputError(f"labels has the class {known.max()}. Number the classes from 0.")
    return Task(graphs[0], known.astype(np.int32), train, validation, params, None, variation)


def _variation(graphs: Sequence[Graph]) -> dict[int, np.ndarray] | None:
    refusal = InputError(
        "The seeds' graphs must come from one prepared graph, by `drop_edges` or `without_nodes`."
    )
    if len({jax.tree.structure(graph) for graph in graphs}) > 1:
        raise refusal
    differing = {}
    for position, (first, *others) in enumerate(zip(*map(jax.tree.leaves, graphs), strict=True)):
        if all(other is first or np.array_equal(other, first) for other in others):
            continue
        is_index = np.issubdtype(first.dtype, np.integer)
        if is_index or any(other.shape != first.shape for other in others):
            raise refusal
        differing[position] = np.stack([first, *others])
    return differing or None


def check_labels(labels: ArrayLike, num_nodes: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (num_nodes,) or not np.issubdtype(labels.dtype, np.integer):
        raise InputError(
            f"labels must hold an integer class for each of the {num_nodes} nodes (-1 if "
            f"unknown), but is {labels.dtype} of shape {labels.shape}."
        )
    return labels.astype(np.int64)


def check_mask(
    name: str, mask: ArrayLike, labels: np.ndarray, present: ArrayLike, seeds: tuple[int, ...] = ()
) -> np.ndarray:
    """A non-empty mask of labelled nodes that are `present`, with one row per seed."""
    mask, shape = np.asarray(mask), (*seeds, len(labels))
    if mask.dtype != bool or mask.shape not in (shape, shape[-1:]):
        raise InputError(
            f"{name} must be a boolean mask of shape {shape}, but is {mask.dtype} of shape "
            f"{mask.shape}."
        )
    mask = np.broadcast_to(mask & np.asarray(present), shape)
    if not mask.any(axis=-1).all():
        raise InputError(f"{name} is empty. It needs at least one labelled node.")
    if (unlabelled := mask & (labels < 0)).any():
        raise InputError(f"{name} includes node {np.argwhere(unlabelled)[0, -1]}, without a label.")
    return mask


def check_seed_axis(params: Params, count: int) -> None:
    if any(np.shape(leaf)[:1] != (count,) for leaf in jax.tree.leaves(params)):
        raise InputError(
            f"With {count} keys, every array in params needs a leading axis of {count} seeds, "
            "as `train` gives it for the same keys."
        )
