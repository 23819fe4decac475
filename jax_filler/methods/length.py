"""The length of a cold item's embedding, which decides its place among warm ones.

A regression shrinks what it predicts, and a mean of neighbours does too. So without a length of
their own, cold items hardly ever reach a list that is ranked by dot products.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler import core
from jax_filler.core import Arrays, Params, Site, SiteShape
from jax_filler.core.corrections import OUTPUT, has_stored_outputs, stored_on_host
from jax_filler.evaluation.ranking import Ranked, ranking_scores, users_first
from jax_filler.graph import Graph
from jax_filler.heads.links import links_of
from jax_filler.heads.ranking import best_links
from jax_filler.methods.method import Job

LIST_LENGTH = 20
# Of the warm items' mean length: from a half to 16.
_MULTIPLES = (2 ** (np.arange(-16, 65) / 16)).round(2).tolist()
_HIDDEN_SHARE, _FEWEST_COLD_PAIRS, _MOST_USERS = 0.1, 30, 2048


@core.register_kind
class Length(core.Kind):
    """Brings an item's embedding to `length`: wholly if it has no edge, by half at `half_degree`.

    With stored outputs, every new item gets it wholly.
    """

    name, at_output, is_fitted_last = "length", True, True
    settings = ("length", "half_degree")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, (length, half) = site.graph, lax.stop_gradient([arrays[s] for s in self.settings])
        share = half / (half + graph.own(graph.degree)) if site.is_stored is None else 1
        share = jnp.where(graph.own(graph.kinds(self.name)) & (length > 0), share, 0)
        squares = (value**2).sum(axis=1)
        stretch = length * lax.rsqrt(jnp.where(squares > 0, squares, 1))
        return value * (1 - share + share * stretch)[:, None]

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        return arrays.keys() == set(self.settings)

    def describe(self, arrays: Arrays) -> str:
        return f"cold items at length {', '.join(f'{v:.3g}' for v in np.unique(arrays['length']))}"


class Placing(NamedTuple):
    """What a rehearsal of cold items found.

    Attributes:
        multiple: their length, over the warm items' mean; 0 if they are best left as they are.
        before: the scores of the model as it was, for `cold` items, `warm` ones and `both`.
            Without labels no warm pair is held out, so only the first is there.
        after: those of the hardened one.
    """

    multiple: float
    before: dict[str, Ranked]
    after: dict[str, Ranked]


def is_recommender(job: Job) -> bool:
    return job.task == "link" and job.graph.parts.is_item is not None


def with_length(job: Job, params: Params, multiple: float, half_degree: float) -> Params:
    """`params`, with cold items at this multiple of the length of the job's warm ones."""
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
    """By the NDCG of cold and warm items together. `repaired` fits the repair on a graph.

    Without labels, hidden items get as many places in the lists as their own embeddings had.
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
    """The first of the best. Past the warm items' own length, two steps down end the search."""
    found: dict[float, float] = {}
    for multiple in multiples:
        found[multiple] = score(multiple)
        if multiple > 1 and all(np.diff(list(found.values())[-3:]) < 0):
            break
    return max(found, key=found.__getitem__)


def _some_users(users: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.unique(users))[:_MOST_USERS]


def _warm_items(job: Job) -> np.ndarray:
    graph = job.graph
    is_warm = np.asarray(graph.is_item) & (np.asarray(graph.degree) > 0)
    return (
        is_warm & stored_on_host(job.params, graph) if has_stored_outputs(job.params) else is_warm
    )


def _cold_items(job: Job, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Those that validate, or else some warm ones to hide; and the validation pairs."""
    graph, is_warm = job.graph, _warm_items(job)
    pairs = np.zeros((0, 2), int)
    if job.labels is not None and job.split is not None:
        pairs = users_first(job.labels[np.asarray(job.split.validation)], graph)
    is_cold = np.isin(np.arange(graph.num_nodes), pairs[:, 1]) & ~is_warm
    if np.count_nonzero(is_cold[pairs[:, 1]]) < _FEWEST_COLD_PAIRS:
        warm = rng.permutation(np.flatnonzero(is_warm))
        is_cold[warm[: max(int(_HIDDEN_SHARE * len(warm)), 1)]] = True
    return is_cold, pairs
