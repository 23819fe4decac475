"""Holds out some nodes of a side, and scores the embeddings that a fold-in gives them.

The *newcomers* are nodes that the model does not know, if enough of those have edges. Otherwise
they are known nodes that the trial fit does not see: the latest, if there are times. A *trial*
shows the newcomers some of their edges, and asks for the later ones. There are three kinds:

- `NewUsers` ranks the items for each new user.
- `NewItems` ranks the new items in known users' lists. It also serves a graph of one kind.
- `NewStars` predicts the ratings, if that is what the model's scores do.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from jax_filler.core.kinds.fold_in import USERS
from jax_filler.methods.fold_in.report import LIST_LENGTH, Row
from jax_filler.methods.fold_in.side import Edges, Side, some_of
from jax_filler.support import sets

# How many edges a new user shows. All are scored on what came after the last of these.
COUNTS = (0, 1, 3, 10)
FEWEST_NEWCOMERS = 30
_HIDDEN_SHARE = 0.2
# So many newcomers are scored at most, and for new items so many users' lists.
_MOST_NEW_USERS, _MOST_NEW_ITEMS, _MOST_LISTS = 400, 4096, 1500
# While weights are chosen, new users only rank so many of the most popular items.
_SHORTLIST = 2048
_SCORES_AT_ONCE = 2**23

# Some numbers whose sum is to be raised, after the node that each of them is owed to.
Merits = tuple[np.ndarray, np.ndarray]


class Lists(NamedTuple):
    """Some users' ranked lists, as far as NDCG and recall need them.

    Attributes:
        best: `[users, LIST_LENGTH + 1]`, each user's highest scores, in any order.
        owners: `[pairs]`, the user's row for each wanted pair.
        scores: `[pairs]`, the score of each wanted pair.
    """

    best: np.ndarray
    owners: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(
        cls, queries: np.ndarray, candidates: np.ndarray, closed: np.ndarray, wanted: np.ndarray
    ) -> "Lists":
        """Ranks the `candidates` by their dot product with each of the `queries`.

        `closed` and `wanted` are `[2, pairs]`, as rows of the two. A closed pair is not ranked.
        """
        step, best = max(_SCORES_AT_ONCE // max(len(candidates), 1), 1), []
        found = np.zeros(wanted.shape[1], np.float32)
        for start in range(0, max(len(queries), 1), step):
            scores = queries[start : start + step] @ candidates.T
            is_closed, is_wanted = (pairs[0] // step == start // step for pairs in (closed, wanted))
            scores[closed[0, is_closed] - start, closed[1, is_closed]] = -np.inf
            found[is_wanted] = scores[wanted[0, is_wanted] - start, wanted[1, is_wanted]]
            best.append(_highest(scores))
        return cls(np.concatenate(best), wanted[0], found)

    def merged(self, other: "Lists") -> "Lists":
        """Returns the same users' lists over the candidates of both."""
        best = _highest(np.concatenate([self.best, other.best], axis=1))
        return Lists(best, np.r_[self.owners, other.owners], np.r_[self.scores, other.scores])

    def places_beside(self, other: "Lists") -> int:
        """Counts the places that these candidates get in the lists that they share with others."""
        return int((self.best > self.merged(other).best.min(axis=1, keepdims=True)).sum())

    def credits(self) -> np.ndarray:
        """Returns `[2, pairs]`: what each wanted pair adds to its user's NDCG, and to the recall.

        A tie counts as lost.
        """
        ranks = np.maximum((self.best[self.owners] >= self.scores[:, None]).sum(axis=1) - 1, 0)
        discounts = np.append(1 / np.log2(np.arange(LIST_LENGTH) + 2), 0)
        counts = np.bincount(self.owners)[self.owners]
        ideal = discounts.cumsum()[np.minimum(counts, LIST_LENGTH) - 1]
        return np.stack([discounts[ranks] / ideal, (ranks < LIST_LENGTH) / counts])


class Trial(Protocol):
    """Some newcomers with the edges that they show, and a way to score their embeddings.

    Attributes:
        nodes: the newcomers, sorted.
        shown: the edges from which their embeddings are computed.
    """

    nodes: np.ndarray
    shown: Edges

    def merits(self, vectors: np.ndarray) -> Merits:
        """Judges the newcomers' embeddings `[nodes, width]`."""
        ...

    def rows(self, vectors: np.ndarray) -> Iterator[Row]:
        """Yields the report's rows for these embeddings `[nodes, width]`."""
        ...


class _ByCount:
    """Shows each newcomer its first `count` edges, and wants the later ones."""

    def __init__(self, side: Side, edges: Edges, count: int) -> None:
        places, self._side, self._count = edges.places(), side, count
        is_wanted = places >= np.clip(edges.degrees() // 2, count, max(COUNTS))
        is_wanted &= self._can_be_wanted(edges)
        if (is_wanted & edges.is_given).any():
            is_wanted &= edges.is_given
        self.nodes, self._wanted = sets.distinct(edges.nodes[is_wanted]), edges.where(is_wanted)
        self._closed = edges.where(~is_wanted).of(self.nodes)
        shown = edges.where(places < count).of(self.nodes)
        # A given pair may lack a rating, and then counts as the best.
        self.shown = shown._replace(ratings=np.nan_to_num(shown.ratings, nan=np.inf))

    def _can_be_wanted(self, edges: Edges) -> np.ndarray:
        return self._side.are_likes(edges)

    @property
    def _name(self) -> str:
        return f"with {self._count} edge{'s' * (self._count != 1)}"


class NewUsers(_ByCount):
    """The trial in which new users get lists of known items, and are judged by NDCG."""

    def merits(self, vectors: np.ndarray) -> Merits:
        lists = Lists.of(vectors, *self._shortlist)
        return self.nodes[lists.owners], lists.credits()[0]

    def rows(self, vectors: np.ndarray) -> Iterator[Row]:
        items, *pairs = self._among(self._side.others)
        popular = np.ones_like(vectors[:, :1]), self._popularity[self._side.others, None]
        ours, plain = (Lists.of(*both, *pairs) for both in ((vectors, items), popular))
        yield from _ranking_row(self._name, ours, plain, np.ones(len(vectors), bool))

    @functools.cached_property
    def _popularity(self) -> np.ndarray:
        edges = self._side.edges
        is_counted = ~edges.is_given & ~np.isin(edges.nodes, self.nodes)
        likes = edges.neighbours[is_counted & self._side.are_likes(edges)]
        return _counted(likes, len(self._side.vectors))

    @functools.cached_property
    def _shortlist(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        items = self._side.others
        return self._among(np.sort(items[np.argsort(-self._popularity[items])[:_SHORTLIST]]))

    def _among(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns these items' embeddings, and the closed and the wanted pairs among them."""
        closed, wanted = (_cells(e, self.nodes, items) for e in (self._closed, self._wanted))
        return self._side.vectors[items], closed, wanted


class NewStars(_ByCount):
    """The trial in which newcomers' later ratings are predicted, and judged by squared error."""

    def _can_be_wanted(self, edges: Edges) -> np.ndarray:
        return ~np.isnan(edges.ratings)

    def merits(self, vectors: np.ndarray) -> Merits:
        owners = np.searchsorted(self.nodes, self._wanted.nodes)
        return self.nodes, -np.bincount(owners, self._squared_errors(vectors)) / np.bincount(owners)

    def rows(self, vectors: np.ndarray) -> Iterator[Row]:
        mean = np.broadcast_to(self._side.statistics["mean"], vectors.shape)
        ours, plain = (float(self._squared_errors(v).mean()) ** 0.5 for v in (vectors, mean))
        yield Row(self._name, len(self.nodes), {"RMSE": ours}, {"RMSE": plain})

    def _squared_errors(self, vectors: np.ndarray) -> np.ndarray:
        wanted, side = self._wanted, self._side
        own = vectors[np.searchsorted(self.nodes, wanted.nodes)]
        scores = np.einsum("ij,ij->i", own, side.vectors[wanted.neighbours]) + side.star_offset
        return (scores - wanted.ratings) ** 2


class NewItems:
    """The trial in which new items enter known users' lists, which show their `earlier` edges.

    `is_wanted` marks the edges of `side` that the lists should have. With `judges_placing`, those
    to known items are held out as truly as the newcomers' are, so both can be ranked together.
    """

    def __init__(
        self,
        side: Side,
        nodes: np.ndarray,
        earlier: Edges,
        is_wanted: np.ndarray,
        judges_placing: bool,
        rng: np.random.Generator,
    ) -> None:
        edges, self._side, self.judges_placing = side.edges, side, judges_placing
        self._earlier = earlier
        self.nodes, self.shown = nodes, self._earlier.of(nodes)
        self._warm_items = sets.without(side.known, nodes)
        is_offered = np.isin(edges.nodes, np.r_[nodes, self._warm_items])
        self._wanted = edges.where(is_wanted & is_offered & side.are_likes(edges))
        # Users who want a new item tell the most, but only a fair sample can judge the placing.
        keen = some_of(sets.distinct(self._wanted.of(nodes).neighbours), _MOST_LISTS, rng)
        everyone = some_of(sets.distinct(self._wanted.neighbours), _MOST_LISTS, rng)
        self._users = sets.without(sets.distinct(keen, everyone), nodes)
        self._is_typical = np.isin(self._users, everyone)
        self._queries = side.vectors[self._users]
        self._new_pairs, self._warm_pairs = self._pairs(nodes), self._pairs(self._warm_items)

    def merits(self, vectors: np.ndarray) -> Merits:
        # One hit is wanted by many users, so the items are the independent observations.
        new, items = self._lists(vectors), self.nodes[self._new_pairs[1][1]]
        if not self.judges_placing:
            return items, new.credits()[0]
        both, warm_items = new.merged(self._warm), self._warm_items[self._warm_pairs[1][1]]
        among_all = both.credits()[0] * self._is_typical[both.owners]
        return np.r_[items, items, warm_items], np.r_[new.credits()[0], among_all]

    def rows(self, vectors: np.ndarray) -> Iterator[Row]:
        likes = self._earlier.nodes[self._side.are_likes(self._earlier)]
        popularity = _counted(likes, len(self._side.vectors))[:, None]
        ones, new = np.ones_like(self._queries[:, :1]), self._lists(vectors)
        popular = Lists.of(ones, popularity[self.nodes], *self._new_pairs)
        per_node = len(self.shown.nodes) / len(self.nodes)
        name = f"with {per_node:.2g} edges each" if per_node else "with 0 edges"
        yield from _ranking_row(f"{name}, among the new", new, popular, np.ones(len(ones), bool))
        if self.judges_placing:
            warm = Lists.of(ones, popularity[self._warm_items], *self._warm_pairs)
            both = new.merged(self._warm), popular.merged(warm)
            yield from _ranking_row(f"{name}, among all", *both, self._is_typical)

    def places(self, vectors: np.ndarray) -> int:
        """Counts the places that the newcomers get in the lists, beside the known items."""
        return self._lists(vectors).places_beside(self._warm)

    def _lists(self, vectors: np.ndarray) -> Lists:
        return Lists.of(self._queries, vectors, *self._new_pairs)

    @functools.cached_property
    def _warm(self) -> Lists:
        vectors = self._side.vectors[self._warm_items]
        return Lists.of(self._queries, vectors, *self._warm_pairs)

    def _pairs(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the closed and the wanted pairs of a user's row and one of these items' rows."""
        closed, wanted = (
            _cells(e, items, self._users)[::-1] for e in (self._earlier, self._wanted)
        )
        _, *selves = np.intersect1d(self._users, items, return_indices=True)
        return np.c_[closed, np.stack(selves)], wanted


class Validation(NamedTuple):
    """How a side's fold-in is validated.

    Attributes:
        trials: those that have something to score.
        are_hidden: whether the newcomers are known nodes, which the trial fit must not see.
        is_remembered: whether a newcomer's list or stars are scored on edges that the model was
            trained on. Its neighbours' embeddings remember it, so they seem to tell too much.
        description: who the newcomers are and what they are scored on, for the report.
    """

    trials: list[Trial]
    are_hidden: bool
    is_remembered: bool
    description: str


def hidden_nodes(side: Side, rng: np.random.Generator) -> np.ndarray:
    """Returns the known nodes that the trial fit does not see: a fifth, and the latest if dated."""
    edges = side.edges.of_graph()
    first = edges.where(edges.places() == 0).of(side.known)
    order = np.argsort(-first.times) if side.has_times else rng.permutation(len(first.nodes))
    return np.sort(first.nodes[order[: int(np.ceil(_HIDDEN_SHARE * len(order)))]])


def validation_of(
    side: Side, hidden: np.ndarray, uses_edges: bool, rng: np.random.Generator
) -> Validation:
    """Makes the side's trials. Unless the fold-in `uses_edges`, the newcomers show none."""
    is_by_count = side.name == USERS or side.star_offset is not None
    edges = side.edges
    if is_by_count:
        is_later = (edges.degrees() > 1) | edges.is_given
    elif edges.is_given.any():
        is_later = edges.is_given
    else:  # the model cannot have seen what came after the last node that it knows
        is_later = edges.times > (_arrivals(edges, side.known).max() if side.has_times else 0)
    unknown = sets.common(edges.nodes[is_later], side.unknown)
    are_hidden = len(unknown) < FEWEST_NEWCOMERS
    nodes = hidden if are_hidden else unknown
    trials: list[Trial]
    if is_by_count:
        own = edges.of(some_of(nodes, _MOST_NEW_USERS, rng))
        kind = NewUsers if side.star_offset is None else NewStars
        trials = [kind(side, own, count) for count in (COUNTS if uses_edges else COUNTS[:1])]
    else:
        if are_hidden and side.has_times and not edges.is_given.any():
            is_later = edges.times >= _arrivals(edges, hidden).min()
        if not are_hidden:  # those that nobody wants are rivals too
            nodes = sets.distinct(nodes, sets.common(edges.nodes, side.unknown))
        nodes = some_of(nodes, _MOST_NEW_ITEMS, rng)
        trials = list(_item_trials(side, nodes, is_later, uses_edges, rng))
    scored = [trial for trial in trials if len(trial.nodes)]
    is_remembered = is_by_count and are_hidden and not edges.is_given.any()
    return Validation(scored, are_hidden, is_remembered, _description(side, are_hidden))


def placing_trials(
    side: Side, hidden: np.ndarray, uses_edges: bool, rng: np.random.Generator
) -> Iterator[NewItems]:
    """Yields trials of hidden nodes without edges and with half of them, to count their places."""
    nodes = some_of(hidden, _MOST_NEW_ITEMS, rng)
    return _item_trials(side, nodes, ~side.edges.is_given, uses_edges, rng)


def _item_trials(
    side: Side, nodes: np.ndarray, is_later: np.ndarray, uses_edges: bool, rng: np.random.Generator
) -> Iterator[NewItems]:
    """Yields a trial in which the newcomers show no edge, and one with half of the period's.

    Given pairs are always the ones that are wanted, and all of the graph's edges may be shown.
    """
    edges = side.edges
    is_own = np.isin(edges.nodes, nodes)
    has_pairs = int(np.count_nonzero(is_own & edges.is_given)) >= FEWEST_NEWCOMERS
    judges_placing = has_pairs or (side.has_times and not edges.is_given.any())
    if not has_pairs and edges.is_given.any():
        is_later = ~edges.is_given
    times = edges.times[is_own & ~edges.is_given & (is_later | has_pairs)]
    cuts = [times.min(initial=np.inf)]
    if uses_edges and len(times):
        cuts.append(np.inf if has_pairs else np.median(times))
    for cut in cuts:
        is_wanted = edges.is_given if has_pairs else is_later & (edges.times >= cut)
        # Beside given pairs, the known items keep all their edges at every cut.
        is_earlier = ~is_wanted & ((edges.times < cut) | (has_pairs & ~is_own))
        if cut == cuts[0]:
            is_earlier &= ~is_own
        yield NewItems(side, nodes, edges.where(is_earlier), is_wanted, judges_placing, rng)


def _description(side: Side, are_hidden: bool) -> str:
    who = f"{side.name}s that the model does not know"
    if are_hidden:
        who = f"the latest known {side.name}s" if side.has_times else f"known {side.name}s"
    if side.edges.is_given.any():
        return f"{who}, on the given pairs"
    return f"{who}, on their {'later' if side.has_times else 'other'} edges"


def _arrivals(edges: Edges, nodes: np.ndarray) -> np.ndarray:
    """Returns the time of the first edge of each of these nodes that has one."""
    return edges.where(edges.places() == 0).of(nodes).times


def _cells(edges: Edges, nodes: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Returns `[2, edges]`: the edges between two sorted lists of nodes, as places in those."""
    inside = edges.where(np.isin(edges.nodes, nodes) & np.isin(edges.neighbours, neighbours))
    rows = np.searchsorted(nodes, inside.nodes)
    return np.stack([rows, np.searchsorted(neighbours, inside.neighbours)])


def _counted(nodes: np.ndarray, size: int) -> np.ndarray:
    """Counts how often each node occurs, and adds a random fraction that breaks ties."""
    return (np.bincount(nodes, minlength=size) + np.random.default_rng(0).random(size)).astype("f")


def _highest(scores: np.ndarray) -> np.ndarray:
    """Returns the `LIST_LENGTH + 1` highest of each row, which it may reorder."""
    if (lacking := LIST_LENGTH + 1 - scores.shape[1]) >= 0:
        return np.pad(scores, [(0, 0), (0, lacking)], constant_values=-np.inf)
    scores.partition(-lacking, axis=1)
    return scores[:, -lacking:].copy()


def _ranking_row(name: str, ours: Lists, popular: Lists, users: np.ndarray) -> Iterator[Row]:
    """Yields the row that compares two rankings for a mask of `users`, if any wants something."""
    is_counted, titles = users[ours.owners], (f"NDCG@{LIST_LENGTH}", f"Recall@{LIST_LENGTH}")
    if size := len(sets.distinct(ours.owners[is_counted])):
        means = (lists.credits()[:, is_counted].sum(axis=1) / size for lists in (ours, popular))
        scores, baseline = (dict(zip(titles, row.tolist(), strict=True)) for row in means)
        yield Row(name, size, scores, baseline)
