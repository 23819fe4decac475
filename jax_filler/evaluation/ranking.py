"""Scores a link model's recommendations by Recall@k and NDCG@k, ranking all candidates.

Cold items, which by default are those without an edge, are scored apart from the other, warm items,
and then together with them.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.graph.pairs import are_among, checked_pairs
from jax_filler.heads.links import ends_in_item, links_of
from jax_filler.heads.ranking import best_links, check_count, checked_embeddings

if TYPE_CHECKING:
    import pandas as pd


class Ranked(NamedTuple):
    """Mean Recall@k and NDCG@k over the users with a held-out pair, whom `users` counts.

    Both means are NaN if there is no such user.
    """

    users: int
    recall: float
    ndcg: float


def evaluate_ranking(
    embeddings: ArrayLike,
    graph: GraphLike,
    pairs: ArrayLike,
    *,
    k: int = 20,
    cold: ArrayLike | None = None,
) -> "pd.DataFrame":
    """Scores how well `recommend` finds held-out pairs, in the rows `cold`, `warm` and `both`.

    Each row ranks all the items of its group that a user has no edge with, and is a mean over the
    users that have a pair in that group. Only `both` shows whether cold items get a fair place
    beside warm ones.

    Args:
        embeddings: `[nodes, width]`, a link model's outputs.
        graph: the graph that the embeddings were computed on. Its hidden nodes and their pairs are
            left out.
        pairs: `[count, 2]`, true links that are not edges of the graph. With one kind of node, the
            first of a pair stands for the user.
        k: the length of each user's list.
        cold: a mask `[nodes]` of the cold items. By default they are the nodes without an edge.

    Example:
        >>> pairs, split = jf.datasets.link_split(data.graph, 0)
        >>> seen = graph.without_links(pairs[split.test])
        >>> table = jf.evaluate_ranking(model.apply(params, seen), seen, pairs[split.test])
        >>> list(table.index), list(table.columns)
        (['cold', 'warm', 'both'], ['users', 'recall@20', 'ndcg@20'])
    """
    import pandas as pd

    graph = prepare(graph)
    check_count(k)
    table, pairs = checked_embeddings(embeddings, graph), users_first(pairs, graph)
    is_cold = np.asarray(graph.degree) == 0 if cold is None else np.asarray(cold)
    if is_cold.shape != (graph.num_nodes,) or is_cold.dtype != bool:
        raise InputError(f"`cold` must be a boolean mask over the {graph.num_nodes} nodes.")
    if (is_edge := are_among(pairs[:, 0], pairs[:, 1], links_of(graph))).any():
        raise InputError(
            f"pairs[{is_edge.argmax()}] is an edge of the graph, so it is not held out. Take the "
            "pairs out with `graph.without_links(pairs)`, before training too."
        )
    scores = ranking_scores(table, graph, pairs, is_cold, k)
    return pd.DataFrame(scores.values(), list(scores), ["users", f"recall@{k}", f"ndcg@{k}"])


def users_first(pairs: ArrayLike, graph: Graph) -> np.ndarray:
    """Checks the pairs and, in a graph of users and items, puts the user first in each."""
    pairs = checked_pairs("pairs", pairs, graph.num_nodes)
    if graph.is_item is None:
        return pairs
    return np.where(ends_in_item(pairs, graph)[:, None], pairs, pairs[:, ::-1])


def ranking_scores(
    embeddings: np.ndarray, graph: Graph, pairs: np.ndarray, is_cold: np.ndarray, k: int
) -> dict[str, Ranked]:
    """Does the work of `evaluate_ranking` on checked arguments, whose pairs have the user first."""
    pairs = np.unique(pairs[np.asarray(graph.node_mask)[pairs].all(axis=1)], axis=0)
    users, owners = np.unique(pairs[:, 0], return_inverse=True)
    cold, warm = (best_links(embeddings, graph, users, k, among) for among in (is_cold, ~is_cold))
    targets, scores = (
        np.concatenate([cold.targets, warm.targets], 1),
        np.c_[cold.scores, warm.scores],
    )
    both = np.take_along_axis(targets, np.lexsort((targets, -scores))[:, :k], axis=1)
    wants_cold = is_cold[pairs[:, 1]]
    groups = {
        "cold": (cold.targets, wants_cold),
        "warm": (warm.targets, ~wants_cold),
        "both": (both, np.ones_like(wants_cold)),
    }
    return {
        name: of_lists(lists, owners[counts], pairs[counts, 1])
        for name, (lists, counts) in groups.items()
    }


def of_lists(lists: np.ndarray, owners: np.ndarray, items: np.ndarray) -> Ranked:
    """Scores the recommendations `lists [users, k]` against distinct held-out pairs.

    Pair `i` says that the user of row `owners[i]` has a link to `items[i]`.
    """
    if not len(owners):
        return Ranked(0, np.nan, np.nan)
    hits, discounts = lists[owners] == items[:, None], 1 / np.log2(np.arange(lists.shape[1]) + 2)
    _, users, wanted = np.unique(owners, return_inverse=True, return_counts=True)
    ideal = discounts.cumsum()[np.minimum(wanted, len(discounts)) - 1]
    recall, gain = (np.bincount(users, hits @ worth) for worth in (discounts**0, discounts))
    return Ranked(len(wanted), float((recall / wanted).mean()), float((gain / ideal).mean()))
