"""Distributes one seed's training data over the devices of a partitioned graph.

Each device holds one part of the graph, and gets the labels and masks of that part's nodes.
"""

import numpy as np
from jax.sharding import NamedSharding

from jax_filler.graph import Partitioned
from jax_filler.graph.sharding import place, replicate_on
from jax_filler.heads import Head
from jax_filler.ops.parts import BY_PART
from jax_filler.training.data import ROWS_ROUNDED_TO, TrainingData


def dealt(data: TrainingData, head: Head) -> TrainingData:
    """Returns `data` with its arrays placed on the devices of its partitioned graph.

    The graph is replaced by its `parts`, and each device's `validation_rows` count from the start
    of its own part. The params are replicated. For link prediction, the validation pairs are split
    evenly over the devices, and the two masks become None.
    """
    graph = data.graph
    assert isinstance(graph, Partitioned)
    by_part = NamedSharding(graph.mesh, BY_PART)
    if head.is_by_node:
        rows = [np.flatnonzero(data.validation[nodes]) for nodes in graph.members]
        labels, train, validation = map(
            graph.distribute, (data.labels, data.train, data.validation)
        )
        statistics = replicate_on(data.statistics, graph.mesh)
    else:
        # Pairs belong to no part. The loss finds the training pairs among the graph's edges.
        pairs = np.array_split(graph.rows_of(data.labels[data.validation]), graph.mesh.size)
        rows = [np.arange(len(some)) for some in pairs]
        labels, train, validation = place(_end_to_end(pairs, 0), by_part), None, None
        statistics = graph.distribute_slots(data.statistics)
    listed, params = place(_end_to_end(rows, -1), by_part), replicate_on(data.params, graph.mesh)
    return TrainingData(graph.parts, labels, train, validation, listed, statistics, params)


def _end_to_end(lists: list[np.ndarray], fill: int) -> np.ndarray:
    """Pads the lists to one length with `fill` and concatenates them, one for each device."""
    longest = max(map(len, lists))
    shape = len(lists), longest + -longest % ROWS_ROUNDED_TO, *lists[0].shape[1:]
    table = np.full(shape, fill, np.int32)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return table.reshape(-1, *shape[2:])
