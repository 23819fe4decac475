"""Sets the length of cold items' embeddings, so that a recommender ranks them among warm ones.

A *cold* item has no edges or no stored embedding, so its embedding is predicted by a regression or
as a mean of neighbours. Both shrink what they predict. Without rescaling, cold items would
therefore hardly ever reach a list that is ranked by dot products. `harden` chooses the length last,
on top of its other corrections.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_filler import core
from jax_filler.core import Params
from jax_filler.core.contract import OUTPUT
from jax_filler.core.kinds import Length
from jax_filler.evaluation.ranking import Ranked, ranking_scores, users_first
from jax_filler.graph import Graph
from jax_filler.heads.links import links_of
from jax_filler.heads.ranking import best_links
from jax_filler.methods.method import Job
from jax_filler.params import StoredTable

LIST_LENGTH = 20
# The lengths that are tried run from a half to 16 times the warm items' mean length.
_MULTIPLES = (2 ** (np.arange(-16, 65) / 16)).round(2).tolist()
_HIDDEN_SHARE, _FEWEST_COLD_PAIRS, _MOST_USERS = 0.1, 30, 2048


class Placing(NamedTuple):
    """The length that was chosen for cold items, and the ranking scores in the trial that chose it.

    Attributes:
        multiple: the cold items' length, as a multiple of the warm items' mean length. It is 0 if
            they are best left as they are.
        before: the original model's scores, for `cold` items, `warm` ones and `both`. Without
            labels no warm pair is held out, so there is only `cold`.
        after: the same scores for the hardened model.
    """

    multiple: float
    before: dict[str, Ranked]
    after: dict[str, Ranked]


def is_recommender(job: Job) -> bool:
    """Returns whether the job predicts links in a graph of users and items."""
    return job.task == "link" and job.graph.parts.is_item is not None


def with_length(job: Job, params: Params, multiple: float, half_degree: float) -> Params:
    """Returns `params` with cold items at `multiple` times the mean length of the warm ones."""
    return _at_length(params, multiple * _warm_length(job), half_degree)


def _warm_length(job: Job) -> float:
    embeddings = np.asarray(core.predict(job.model, job.params, job.graph))
    return np.linalg.norm(embeddings[_warm_items(job)], axis=1).mean()


def _at_length(params: Params, length: float, half_degree: float) -> Params:
    arrays = {"length": np.float32(length), "half_degree": np.float32(half_degree)}
    return core.with_correction(params, Length.name, {OUTPUT: arrays})  # type: ignore[dict-item]


def choose_length(
    job: Job, repaired: Callable[[Graph], Params], half_degree: float, rng: np.random.Generator
) -> Placing:
    """Chooses the cold items' length, in a trial in which some items arrive without any edges.

    `repaired(graph)` fits the other corrections, and is given a graph without those items. With
    labels, the length is the one with the best NDCG of cold and warm items together, on the
    validation pairs. Without labels, it is the least at which the hidden items get as many places
    in the users' lists as they had with their original embeddings.
    """
    is_cold, pairs = _cold_items(job, rng)
    links = users_first(links_of(job.graph), job.graph)
    lost = links[is_cold[links[:, 1]]]
    # Nothing tells who wants the other cold items, so they are no candidates.
    graph = job.graph.without_nodes(np.asarray(job.graph.is_item) & ~_warm_items(job) & ~is_cold)
    staged = graph.without_links(lost).as_new(is_cold)
    params, warm_length = repaired(staged.without_nodes(is_cold)), _warm_length(job)
    if job.labels is None:  # the lost edges are all that can be held out
        graph, pairs = staged, lost
    pairs = pairs[np.isin(pairs[:, 0], _some_users(pairs[:, 0], rng))]

    def embedded(params: Params, graph: Graph = staged) -> np.ndarray:
        return np.asarray(core.predict(job.model, params, graph))

    def scores(embeddings: np.ndarray) -> dict[str, Ranked]:
        found = ranking_scores(embeddings, graph, pairs, is_cold, LIST_LENGTH)
        return {"cold": found["cold"]} if job.labels is None else found

    def cold_places(embeddings: np.ndarray) -> int:
        lists = best_links(embeddings, graph, users, LIST_LENGTH).targets
        return int(is_cold[lists[lists >= 0]].sum())

    def at(multiple: float) -> np.ndarray:
        return embedded(_at_length(params, multiple * warm_length, half_degree))

    if job.labels is None:
        users = _some_users(links[:, 0], rng)
        fair = cold_places(embedded(job.params, job.graph))
        best = _MULTIPLES[
            bisect.bisect_left(_MULTIPLES[:-1], fair, key=lambda m: cold_places(at(m)))
        ]
    else:
        best = _peak([0.0, *_MULTIPLES[::4]], lambda multiple: scores(at(multiple))["both"].ndcg)
    return Placing(best, scores(embedded(job.params)), scores(at(best)))


def _peak(multiples: list[float], score: Callable[[float], float]) -> float:
    """Returns the multiple with the best score, and the first such one in a tie.

    The multiples are tried in order. Above 1, the search ends once the score has fallen twice in a
    row.
    """
    found: dict[float, float] = {}
    for multiple in multiples:
        found[multiple] = score(multiple)
        if multiple > 1 and all(np.diff(list(found.values())[-3:]) < 0):
            break
    return max(found, key=found.__getitem__)


def _some_users(users: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.unique(users))[:_MOST_USERS]


def _warm_items(job: Job) -> np.ndarray:
    """Returns the mask of the items that have an edge and, if outputs are stored, a stored one."""
    graph = job.graph
    is_warm = np.asarray(graph.is_item) & (np.asarray(graph.degree) > 0)
    return (
        is_warm & table.knows_on_host(graph) if (table := StoredTable.of(job.params)) else is_warm
    )


def _cold_items(job: Job, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mask of the items that the trial treats as cold, and the validation pairs.

    These are the cold items of the validation pairs. If they have too few pairs, a random share of
    the warm items is added. The pairs are `[count, 2]`, with the user first.
    """
    graph, is_warm = job.graph, _warm_items(job)
    pairs = np.zeros((0, 2), int)
    if job.labels is not None and job.split is not None:
        pairs = users_first(job.labels[np.asarray(job.split.validation)], graph)
    is_cold = np.isin(np.arange(graph.num_nodes), pairs[:, 1]) & ~is_warm
    if np.count_nonzero(is_cold[pairs[:, 1]]) < _FEWEST_COLD_PAIRS:
        warm = rng.permutation(np.flatnonzero(is_warm))
        is_cold[warm[: max(int(_HIDDEN_SHARE * len(warm)), 1)]] = True
    return is_cold, pairs
