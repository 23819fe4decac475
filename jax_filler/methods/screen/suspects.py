"""`suspect_edges`, which shows users the edges that a fitted screen takes to be wrong.

It grades the graph as a forward pass would, and maps the result back to the user's list of edges.
"""

from typing import NamedTuple

import jax
import numpy as np

from jax_filler import core
from jax_filler.core import Arrays, Params, SiteShape
from jax_filler.core.contract import GRAPH
from jax_filler.core.kinds.screen import Screen, Verdict, judge
from jax_filler.errors import InputError, check_not_traced, check_rate
from jax_filler.graph import Graph, GraphLike, prepare, takes_graphs
from jax_filler.graph.sharding import to_host


class SuspectEdges(NamedTuple):
    """The edges that a screen suspects, with the likeliest to be wrong first.

    Each array has one entry for each suspect edge. An undirected edge is listed in both directions.

    Attributes:
        share: the estimated share of all the graph's edges that are wrong.
        positions: each edge's index in the list of edges that the graph was made from.
        senders: each edge's sender.
        receivers: each edge's receiver.
        probabilities: the probability that the edge is wrong.
        is_dropped: whether the model runs without the edge.
    """

    share: float
    positions: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    probabilities: np.ndarray
    is_dropped: np.ndarray


def suspect_edges(params: Params, graph: GraphLike, *, above: float = 0.5) -> SuspectEdges:
    """Lists the edges that the screen in `params` drops, and any others that are probably wrong.

    Args:
        params: one seed's params, from `fit_screen` or from `harden` with `expect="noise"`.
        graph: the graph as it is now.
        above: an edge whose probability of being wrong exceeds this is listed, even if it is kept.

    Example:
        >>> by_field = data.graph._replace(nodes=np.eye(6, 300)[data.labels])
        >>> screened, _ = jf.fit_screen(model, params, by_field, backfill=0)
        >>> len(jf.suspect_edges(screened, by_field).positions)
        0
        >>> jf.suspect_edges(screened, jf.add_edges(by_field, 1, key=key)).share > 0.4
        True
    """
    check_not_traced("suspect_edges", "`model.apply`", params, graph)
    check_rate("above", above)
    graph = prepare(graph)
    if (arrays := core.corrections_of(params, Screen.name).get(GRAPH)) is None:
        raise InputError(
            "This model has no screen, so it cannot tell wrong edges. Add one with `fit_screen`."
        )
    if not Screen().check(arrays, SiteShape(GRAPH, (graph.num_features,), 1)):
        raise InputError(
            f"The screen's kernel has the shape {list(np.shape(arrays.get('kernel', 0)))}, which "
            f"is not one seed's for {graph.num_features} features."
        )
    tables = graph.whole.slots, graph.links, graph.index.cols, graph.index.rows
    graded, found = _judge(arrays, graph)
    graded, found, (slots, *by_slot) = to_host((graded, found, tables))
    graded, is_link, senders, receivers = (np.asarray(t)[slots] for t in (graded, *by_slot))
    positions = np.flatnonzero(is_link & (found.is_dropped | (found.probabilities > above))[graded])
    order = np.lexsort((-graded[positions], -found.probabilities[graded[positions]]))
    positions, graded = positions[order], graded[positions[order]]
    return SuspectEdges(
        round(float(found.share), 4),
        positions,
        senders[positions],
        receivers[positions],
        found.probabilities[graded],
        found.is_dropped[graded],
    )


@takes_graphs(returns=("slots", "summary"))
@jax.jit
def _judge(arrays: Arrays, graph: Graph) -> tuple[jax.Array, Verdict]:
    return judge(arrays, graph, graph.links)
