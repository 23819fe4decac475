"""How the graph changes between training and test time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jax_filler.errors import check_choice, check_rate
from jax_filler.graph import Graph, GraphLike, add_edges, drop_edges, prepare
from jax_filler.ops.bits import as_key

LEVELS: dict[str, tuple[float, ...]] = {
    "removal": (0.0, 0.25, 0.5, 0.75, 1.0),
    "restoration": (0.0, 0.5, 1.0),
    "new-nodes": (0.0, 0.5, 1.0),
    "noise": (0.0, 0.25, 0.5, 1.0),
}
LEVEL_MEANINGS = {
    "removal": "edges removed",
    "restoration": "missing edges put back",
    "new-nodes": "new nodes' edges missing",
    "noise": "random edges added",
}

_MISSING_IN_RESTORATION = 0.4
MOST_NEW_NODES = 0.2


class Stage(NamedTuple):
    """One random draw of a scenario.

    Attributes:
        name: the scenario's.
        training_graph: all that training and fitting may see.
        scored: `[nodes]`, the test nodes that count.
        graph_at: the graph at test time, for a level between 0 and 1.
    """

    name: str
    training_graph: Graph
    scored: np.ndarray
    graph_at: Callable[[float], Graph]


def stage(scenario: str, graph: GraphLike, test: np.ndarray, *, key: jax.Array) -> Stage:
    """Draws a scenario for the nodes in the mask `test`.

    | Scenario      | Training sees                | A level is the share of             |
    |---------------|------------------------------|-------------------------------------|
    | `removal`     | the whole graph              | edges removed                       |
    | `restoration` | 60% of the edges             | the missing edges put back          |
    | `new-nodes`   | nothing of the scored nodes  | their edges that is missing         |
    | `noise`       | the whole graph              | random edges added, to the real ones|

    In `new-nodes` at most a fifth of all nodes is scored, so that a graph remains to train on.

    Example:
        >>> stage = jf.stage("new-nodes", graph, data.split.test, key=key)
        >>> bool(stage.graph_at(1.0).degree[stage.scored].any())
        False
    """
    check_choice("scenario", scenario, LEVELS)
    whole, scored = prepare(graph), np.asarray(test)
    if scenario == "removal":
        return Stage(scenario, whole, scored, functools.partial(drop_edges, whole, key=key))
    if scenario == "restoration":

        def restored(level: float) -> Graph:
            check_rate("A level", level)
            return drop_edges(whole, _MISSING_IN_RESTORATION * (1 - level), key=key)

        return Stage(scenario, restored(0.0), scored, restored)
    if scenario == "noise":
        return Stage(scenario, whole, scored, functools.partial(add_edges, whole, key=key, room=1))
    new = _new_nodes(scored, int(np.count_nonzero(whole.node_mask)), key)
    cut_off = functools.partial(drop_edges, whole.as_new(new), key=key, touching=new)
    return Stage(scenario, whole.without_nodes(new), new, cut_off)


def arrivals(graph: GraphLike, arrival: np.ndarray, *, key: jax.Array) -> Stage:
    """The `new-nodes` scenario for a split by time, where `arrival` is the dataset's.

    Training sees none of the new nodes. At test time messages pass only from earlier nodes to later
    ones, or within one time, so that one pass scores each node without those that came after it.
    """
    whole, new = prepare(graph), arrival > 0
    forwards = arrival[np.asarray(whole.index.cols)] <= arrival[np.asarray(whole.index.rows)]

    def on_arrival(level: float) -> Graph:
        thinned = drop_edges(whole.as_new(new), level, key=key, touching=new)
        return thinned.with_links(np.asarray(thinned.links) & forwards)

    return Stage("new-nodes", whole.without_nodes(new), new, on_arrival)


def _new_nodes(test: np.ndarray, num_nodes: int, key: jax.Array) -> np.ndarray:
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    new = np.zeros_like(test)
    new[rng.permutation(np.flatnonzero(test))[: max(int(MOST_NEW_NODES * num_nodes), 1)]] = True
    return new
