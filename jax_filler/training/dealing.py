"""One seed's data for a partitioned graph: each device gets the labels of its own nodes."""

import numpy as np
from jax.sharding import NamedSharding

from jax_filler.graph import Partitioned
from jax_filler.graph.sharding import place, replicate_on
from jax_filler.heads import Head
from jax_filler.ops.parts import BY_PART
from jax_filler.training.data import ROWS_ROUNDED_TO, TrainingData


def dealt(data: TrainingData, head: Head) -> TrainingData:
    """Its graph becomes the `parts`, and `validation_rows` count from the start of each part."""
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
        # Pairs belong to no part. The loss finds those that train among the slots.
        pairs = np.array_split(graph.rows_of(data.labels[data.validation]), graph.mesh.size)
        rows = [np.arange(len(some)) for some in pairs]
        labels, train, validation = place(_end_to_end(pairs, 0), by_part), None, None
        statistics = graph.distribute_slots(data.statistics)
    listed, params = place(_end_to_end(rows, -1), by_part), replicate_on(data.params, graph.mesh)
    return TrainingData(graph.parts, labels, train, validation, listed, statistics, params)


def _end_to_end(lists: list[np.ndarray], fill: int) -> np.ndarray:
    longest = max(map(len, lists))
    shape = len(lists), longest + -longest % ROWS_ROUNDED_TO, *lists[0].shape[1:]
    table = np.full(shape, fill, np.int32)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return table.reshape(-1, *shape[2:])
