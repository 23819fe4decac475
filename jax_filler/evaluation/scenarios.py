"""The scenarios: ways in which the graph changes between training and test time.

`stage` draws one at random, as a graph to train on and a test graph for each *level*, which says
how far the change has gone. `LEVELS` holds each scenario's default levels.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.graph import Graph, GraphLike, drop_edges, prepare
from jax_filler.graph.periods import heard_on_arrival
from jax_filler.graph.sharding import resident
from jax_filler.graph.wrong_edges import with_room
from jax_filler.ops.bits import key_words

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
    "noise": "wrong edges added",
}
WRONG_EDGES = ("random", "hubs", "aimed")

_MISSING_IN_RESTORATION = 0.4
MOST_NEW_NODES = 0.2
# Both are shares of the nodes. A dense graph gets more hubs, so that each links to a quarter of the
# nodes at most.
_HUBS, _MOST_OF_A_HUB = 0.01, 0.25


class Stage(NamedTuple):
    """One random draw of a scenario: the graph to train on, and the graphs to test on.

    Attributes:
        name: the name of the scenario.
        training_graph: the only graph that training and fitting may see.
        scored: a mask `[nodes]` of the test nodes that are scored.
        graph_at: a function from a level between 0 and 1 to the graph at test time.
    """

    name: str
    training_graph: Graph
    scored: np.ndarray
    graph_at: Callable[[float], Graph]


def stage(
    scenario: str,
    graph: GraphLike,
    test: np.ndarray,
    *,
    key: jax.Array,
    wrong_edges: str = "random",
    classes: ArrayLike | None = None,
) -> Stage:
    """Draws a scenario for the nodes in the mask `test`.

    | Scenario      | Training sees                | A level is the share of             |
    |---------------|------------------------------|-------------------------------------|
    | `removal`     | the whole graph              | edges removed                       |
    | `restoration` | 60% of the edges             | the missing edges put back          |
    | `new-nodes`   | nothing of the scored nodes  | their edges that is missing         |
    | `noise`       | the whole graph              | wrong edges added, to the real ones |

    In `new-nodes` at most a fifth of all nodes is scored, so that a graph remains to train on.

    In `noise`, `wrong_edges` says where edges are added: `"random"` between any two nodes, `"hubs"`
    from a hundredth of the nodes to any others, and `"aimed"` at the scored nodes from nodes of
    another class. Aimed edges need the `classes [nodes]` predicted on the intact graph.

    Example:
        >>> stage = jf.stage("new-nodes", graph, data.split.test, key=key)
        >>> bool(stage.graph_at(1.0).degree[stage.scored].any())
        False
    """
    check_choice("scenario", scenario, LEVELS)
    check_choice("kind of wrong edges", wrong_edges, WRONG_EDGES)
    if wrong_edges != "random" and scenario != "noise":
        raise InputError(f"Only the scenario 'noise' adds wrong edges, and {scenario!r} does not.")
    if (wrong_edges == "aimed") == (classes is None):
        raise InputError("Aimed edges need the model's predicted `classes`, and no others do.")
    whole, scored = prepare(graph), np.asarray(test)
    if scenario == "removal":
        return Stage(scenario, whole, scored, functools.partial(drop_edges, whole, key=key))
    if scenario == "restoration":

        def restored(level: float) -> Graph:
            check_rate("A level", level)
            return drop_edges(whole, _MISSING_IN_RESTORATION * (1 - level), key=key)

        return Stage(scenario, restored(0.0), scored, restored)
    if scenario == "noise":
        touching = _hubs(whole, key) if wrong_edges == "hubs" else None
        touching = scored if wrong_edges == "aimed" else touching
        grown = functools.lru_cache(1)(lambda room: with_room(whole, room, key, touching, classes))

        def noisy(level: float) -> Graph:
            check_positive("A level", level, or_zero=True)
            return grown(max(level, 1))(level)

        return Stage(scenario, whole, scored, noisy)
    new = _new_nodes(scored, int(np.count_nonzero(whole.node_mask)), key)
    cut_off = functools.partial(drop_edges, whole.as_new(new), key=key, touching=new)
    return Stage(scenario, whole.without_nodes(new), new, cut_off)


def as_arrived(graph: GraphLike, new: np.ndarray, *, key: jax.Array) -> Stage | None:
    """Returns the `new-nodes` scenario in which the `new` nodes arrive at their real times.

    `new` is a mask `[nodes]`, and training sees none of those nodes. At test time no message
    reaches a new node from a later time, or along an edge that came after both its ends, and no old
    node gets a message from a new one. So one pass scores each new node on the graph that existed
    when it arrived. A level removes that share of the new nodes' edges as well.

    Returns:
        The stage, or None if the graph has no times.
    """
    whole, new = prepare(graph), np.asarray(new)
    if whole.times is None:
        return None
    if new.shape != (whole.num_nodes,) or new.dtype != bool:
        raise InputError(f"`new` must be a boolean mask over the {whole.num_nodes} nodes.")
    times, *by_slot = resident((whole.times, whole.index.cols, whole.index.rows, whole.link_times))
    heard = heard_on_arrival(times, new, *by_slot)

    def on_arrival(level: float) -> Graph:
        thinned = drop_edges(whole.as_new(new), level, key=key, touching=new)
        return thinned.with_links(resident(thinned.links) & heard)

    return Stage("new-nodes", whole.without_nodes(new), new, on_arrival)


def _hubs(graph: Graph, key: jax.Array) -> np.ndarray:
    """Draws the mask of the nodes at which all wrong edges of the kind `"hubs"` have an end."""
    nodes = np.flatnonzero(graph.node_mask)
    edges_per_node = np.asarray(graph.degree).sum() / 2 / len(nodes)
    count = math.ceil(max(_HUBS * len(nodes), edges_per_node / _MOST_OF_A_HUB))
    hubs = np.random.default_rng(key_words(key)).permutation(nodes)[:count]
    return np.isin(np.arange(graph.num_nodes), hubs)


def _new_nodes(test: np.ndarray, num_nodes: int, key: jax.Array) -> np.ndarray:
    """Draws the mask of the test nodes that count as new, at most `MOST_NEW_NODES` of all nodes."""
    rng = np.random.default_rng(key_words(key))
    new = np.zeros_like(test)
    new[rng.permutation(np.flatnonzero(test))[: max(int(MOST_NEW_NODES * num_nodes), 1)]] = True
    return new
