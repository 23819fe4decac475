"""The data that a loss is computed on, and the checks of a user's labels and split.

`make_training_data` runs on the host, once before training. Its result is the pytree that the
compiled loop passes to every method of an `Objective`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, Split, prepare
from jax_filler.heads import DEFAULT_HEAD, Head
from jax_filler.heads.masks import check_mask, check_varied

# Lists of rows are padded to a multiple of this, so that splits of similar size share a program.
ROWS_ROUNDED_TO = 64


class TrainingData(NamedTuple):
    """The data of a training run. Test labels are not in it.

    With several seeds, `graph` and `neighbours` are shared, and all else has a leading seed axis. A
    row is a node, or a pair of nodes in link prediction.

    Attributes:
        graph: the prepared graph.
        labels: the targets in the form that the task's head uses. They are blank on every row that
            neither trains nor validates.
        train: `[rows]`, the mask of the rows whose labels the loss may read.
        validation: `[rows]`, the mask of the rows that decide when to stop.
        validation_rows: the indices of the validation rows, padded with -1.
        statistics: what the head's loss needs to know of the training rows as a whole.
        params: the weights that training starts from or builds on, if any.
        variation: set if each seed has a graph of its own. It maps a position among the graph's
            leaves to that leaf's values for all seeds, for the leaves that differ. For graphs
            that are divided among devices, it is a tuple of the graphs themselves.
        neighbours: the graph's `Neighbours`, if batches are sampled.
    """

    graph: Graph
    labels: Any
    train: Any
    validation: Any
    validation_rows: Any
    statistics: Any
    params: Any = None
    variation: Any = None
    neighbours: Any = None

    def of_one_seed(self) -> Self:
        """Puts a seed's own arrays into the graph. The seed axis must already be gone."""
        if self.variation is None:
            return self
        leaves, structure = jax.tree.flatten(self.graph)
        leaves = [self.variation.get(position, leaf) for position, leaf in enumerate(leaves)]
        return self._replace(graph=jax.tree.unflatten(structure, leaves), variation=None)


def make_training_data(
    graph: GraphLike | list[GraphLike],
    labels: ArrayLike,
    split: Split,
    seeds: tuple[int, ...],
    params: Params | None = None,
    head: Head = DEFAULT_HEAD,
    width: int = 0,
) -> TrainingData:
    """Checks a run's graph, labels and split, and returns them as `TrainingData`.

    `seeds` is the shape of the run's keys: `()` or `(count,)`. `width` is the number of the model's
    outputs, against which the labels are checked unless it is 0. For link prediction, all pairs
    that do not train are removed from the graph's edges.
    """
    check_seed_axis(params, seeds)
    if isinstance(graph, list) and (len(graph),) != seeds:
        raise InputError(f"A list of {len(graph)} graphs needs a batch of as many keys.")
    count = seeds[0] if seeds else 1
    graphs = list(map(prepare, graph)) if isinstance(graph, list) else [prepare(graph)] * count
    count = len(graphs[0].whole.n_node) if head.is_by_graph else graphs[0].num_nodes
    labels, rows = head.checked(labels, count), []
    for seed, seen in enumerate(graphs):
        train, validation = (
            check_mask(f"split.{name}", getattr(split, name), head, labels, seen, seeds, seed)
            for name in ("train", "validation")
        )
        if width:
            head.check_width(labels[train | validation], width)
        seen = graphs[seed] = head.messages(seen, labels, ~train)
        targets = head.targets(labels, train | validation, seen)
        check_varied("split.validation", head, targets[validation])
        rows.append((targets, train, validation, head.statistics(targets, train, seen, width)))
    longest = max(validation.sum() for _, _, validation, _ in rows)
    size, tasks = longest + -longest % ROWS_ROUNDED_TO, []
    for targets, train, validation, statistics in rows:
        listed = np.r_[np.flatnonzero(validation), np.full(size, -1)][:size].astype(np.int32)
        tasks.append((targets, train, validation, listed, statistics))
    parts = jax.tree.map(lambda *leaves: np.stack(leaves), *tasks) if seeds else tasks[0]
    return TrainingData(graphs[0], *parts)._replace(params=params, variation=_variation(graphs))


def _variation(graphs: Sequence[Graph]) -> dict[int, np.ndarray] | tuple[Graph, ...] | None:
    """Returns `TrainingData.variation` for the seeds' graphs, or None if they are all the same.

    The graphs must share their shapes and index arrays, since all seeds run in one program.
    """
    refusal = InputError(
        "The seeds' graphs must come from one prepared graph, by `drop_edges` or `without_nodes`."
    )
    if len({jax.tree.structure(graph) for graph in graphs}) > 1:
        raise refusal
    if graphs[0].is_divided:  # their seeds run in turn
        return tuple(graphs) if len(set(graphs)) > 1 else None
    differing = {}
    for position, (first, *others) in enumerate(zip(*map(jax.tree.leaves, graphs), strict=True)):
        if all(other is first or np.array_equal(other, first) for other in others):
            continue
        is_index = np.issubdtype(first.dtype, np.integer)
        if is_index or any(other.shape != first.shape for other in others):
            raise refusal
        differing[position] = np.stack([first, *others])
    return differing or None


def check_seed_axis(params: Params | None, seeds: tuple[int, ...]) -> None:
    """Raises unless `seeds` is `()` or `(count,)`, and every array's shape starts with it."""
    if len(seeds) > 1 or 0 in seeds:
        raise InputError(f"Pass one key or a list of keys, not an array of shape {seeds}.")
    if any(np.shape(leaf)[: len(seeds)] != seeds for leaf in jax.tree.leaves(params)):
        raise InputError(
            f"With {seeds[0]} keys, every array in params needs a leading axis of {seeds[0]} "
            "seeds, as `train` gives it for the same keys."
        )
