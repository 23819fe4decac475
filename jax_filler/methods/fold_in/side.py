"""One side of a link model's graph: its nodes, their edges, and the regression of their embeddings.

The regression assumes nothing of the system that made the embeddings. It shows each known node's
first few edges, and learns the node's embedding from those of the neighbours at their ends.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from jax_filler.core.kinds import fold_in
from jax_filler.core.kinds.fold_in import ITEMS, NODES, USERS, Neighbourhood
from jax_filler.graph import Graph
from jax_filler.graph.pairs import least_by_pair

SideArrays = dict[str, np.ndarray]

# The regression learns from so many nodes at most, each with so many draws of its degree.
_MOST_NODES, _DRAWS = 4096, 8
_RIDGES = _DRAWS * np.logspace(-1, 3, 5)
# Statistics of the edges are taken from a sample of this size.
_MOST_EDGES = 100_000
# A column or a length that varies by less than this share of its size counts as constant.
_CONSTANT_COLUMN, _CONSTANT_LENGTH = 1e-5, 1e-2
# Scores that leave less than this share of the ratings' variance are taken to predict them.
_UNEXPLAINED_BY_STARS = 0.8


class Edges(NamedTuple):
    """Edges from known neighbours to a side's nodes, sorted by node and then by time.

    Attributes:
        nodes: `[edges]`, the receivers.
        neighbours: the senders.
        ratings: the edges' weights, or NaN where there is none.
        times: their ranks in time. Ties are broken at random, and given pairs come last.
        is_given: true for the caller's validation pairs, which are no edges of the graph.
    """

    nodes: np.ndarray
    neighbours: np.ndarray
    ratings: np.ndarray
    times: np.ndarray
    is_given: np.ndarray

    def where(self, kept: np.ndarray) -> "Edges":
        """Returns the edges that a mask or a list of positions picks."""
        if kept.dtype == bool and kept.all():
            return self
        return Edges(*(column[kept] for column in self))

    def of(self, nodes: np.ndarray) -> "Edges":
        """Returns the edges of these nodes."""
        return self.where(np.isin(self.nodes, nodes))

    def of_graph(self) -> "Edges":
        """Returns the edges without the given pairs."""
        return self.where(~self.is_given)

    def places(self) -> np.ndarray:
        """Returns how many edges of the same node came before each edge."""
        counts = np.bincount(self.nodes)
        return np.arange(len(self.nodes)) - np.repeat(counts.cumsum() - counts, counts)

    def degrees(self) -> np.ndarray:
        """Returns, for each edge, how many edges its node has."""
        return np.bincount(self.nodes)[self.nodes]


@dataclasses.dataclass(frozen=True)
class Side:
    """The users, the items, or all nodes of a graph that has one kind.

    Attributes:
        name: one of the fold-in's `SIDES`.
        vectors: `[nodes, width]`, the embeddings of all nodes of the graph.
        known: the numbers of the side's nodes that have an embedding.
        unknown: those of its other nodes.
        others: those of the known nodes that its nodes can have edges with.
        edges: its nodes' edges from those, and the given pairs.
        has_times: whether the order of the edges is real.
    """

    name: str
    vectors: np.ndarray
    known: np.ndarray
    unknown: np.ndarray
    others: np.ndarray
    edges: Edges
    has_times: bool

    @functools.cached_property
    def statistics(self) -> SideArrays:
        """The arrays of the side's fold-in that follow from the embeddings without any fit."""
        own, others = self.vectors[self.known], self.vectors[self.others]
        mean, varies = own.mean(axis=0, dtype=float), _varies(own)
        centred = (own - np.float32(mean)) * varies
        spread, lengths = _root_mean_square(centred), np.linalg.norm(own, axis=1)
        is_one_length = lengths.std() < _CONSTANT_LENGTH * lengths.mean()
        mean_neighbour = others.mean(axis=0, dtype=float)
        scale = others.shape[1] ** 0.5 / _root_mean_square(others)
        overall = centred @ np.float32(mean_neighbour)  # each node's mean score, less the side's
        arrays = {
            "mean": mean,
            "varies": varies,
            "both_vary": varies & _varies(others),
            "spread": spread,
            "length": lengths.mean() * (is_one_length and not mean[~varies].any()),
            "neighbour_scale": scale,
            "mean_neighbour": mean_neighbour,
            "appeal": overall @ centred / (overall @ overall or 1),
            "popularity": spread * self._towards_popular(others * varies) * varies,
        }
        if len(self._rated.nodes):
            arrays |= self._rating_statistics(mean, scale)
        return {name: np.asarray(value, np.float32) for name, value in arrays.items()}

    @functools.cached_property
    def star_offset(self) -> float | None:
        """What to add to a score to get a rating, or None if the scores predict no ratings."""
        rated = self._rated.of(self.known)
        if not len(rated.nodes):
            return None
        errors = rated.ratings - (self.vectors[rated.nodes] * self.vectors[rated.neighbours]).sum(1)
        are_stars = errors.var() < _UNEXPLAINED_BY_STARS * rated.ratings.var()
        return float(errors.mean()) if are_stars else None

    @property
    def may_be_stars(self) -> bool:
        """Whether nearly all scores of users for items lie well above zero, as stars would."""
        rng = np.random.default_rng(0)
        own, others = (self.vectors[rng.choice(ends, 2000)] for ends in (self.known, self.others))
        scores = (own * others).sum(axis=1)
        return self.name != NODES and bool(scores.mean() > 2 * scores.std())

    @functools.cached_property
    def like_from(self) -> float:
        """The lowest rating that is a like.

        On a scale of stars, the lower half are no likes. Counts, as of plays, crowd at the bottom
        of their range, and among them only 0 is no like.
        """
        if not len(ratings := self._rated.ratings):
            return 0.0
        lowest, highest = ratings.min(), ratings.max()
        are_counts = ratings.mean() <= lowest + (highest - lowest) / 3
        return float(ratings[ratings > 0].min() if are_counts else (lowest + highest) / 2)

    def are_likes(self, edges: Edges) -> np.ndarray:
        """Returns the mask of the edges that have no rating, or one that is high enough."""
        return ~(edges.ratings < self.like_from)

    def hearing(self, nodes: np.ndarray, edges: Edges) -> Neighbourhood:
        """Returns the neighbourhoods that the sorted `nodes` have with only these edges."""
        senders, columns = np.unique(edges.neighbours, return_inverse=True)
        starts = np.append(np.searchsorted(edges.nodes, nodes), len(edges.nodes))

        def propagate(entries: np.ndarray, values: np.ndarray) -> np.ndarray:
            shape = len(nodes), len(senders)
            return scipy.sparse.csr_array((entries, columns, starts), shape) @ values

        links, is_known = np.ones(len(columns), np.float32), np.ones(len(senders), bool)
        given = links, edges.ratings, self.vectors[senders], is_known
        return fold_in.neighbourhood(self.statistics, propagate, *given)

    def regression(self, taught: np.ndarray, rng: np.random.Generator) -> SideArrays:
        """Fits the `kernel` and `bias` from neighbourhoods to embeddings, on the `taught` nodes.

        Each node shows from none to all of its edges, evenly on a log scale and the earliest first.
        """
        nodes = some_of(taught, _MOST_NODES, rng)
        edges = self.edges.of(nodes).of_graph()
        owners, places = np.searchsorted(nodes, edges.nodes), edges.places()
        degree = np.bincount(owners, minlength=len(nodes))

        def draw() -> np.ndarray:
            shown = np.floor((degree + 2) ** rng.random(len(nodes)) - 1)
            heard = self.hearing(nodes, edges.where(places < shown[owners]))
            return np.concatenate(list(fold_in.regressors(heard)), axis=1)

        inputs = np.concatenate([draw() for _ in range(_DRAWS)])
        targets = np.tile(self.vectors[nodes] - self.statistics["mean"], (_DRAWS, 1))
        is_held = np.tile(rng.permutation(len(nodes)) % 5 == 0, _DRAWS)
        return _ridge_regression(inputs, targets, is_held)

    @functools.cached_property
    def _rated(self) -> Edges:
        """A sample of the graph's edges if they have ratings that differ, and otherwise none."""
        rated = np.flatnonzero(~np.isnan(self.edges.ratings) & ~self.edges.is_given)
        differ = len(rated) and np.ptp(self.edges.ratings[rated]) > 0
        return self.edges.where(
            some_of(rated, _MOST_EDGES * bool(differ), np.random.default_rng(0))
        )

    def _rating_statistics(self, mean: np.ndarray, neighbour_scale: float) -> dict[str, object]:
        """Returns which ratings are likes, and what rating an average node gives a neighbour."""
        rated = self._rated
        highest = np.quantile(rated.ratings, 0.99, method="higher")  # counts have outliers
        ratings = np.minimum(rated.ratings, highest)
        scores = self.vectors[rated.neighbours] @ mean
        slope = np.cov(scores, ratings, bias=True)[0, 1] / (scores.var() or 1)
        intercept = ratings.mean() - slope * scores.mean()
        return {
            "like_from": self.like_from,
            "highest_rating": highest,
            "rating_spread": ratings.std() or 1,
            "expected_rating": np.append(slope * mean / neighbour_scale, intercept),
        }

    def _towards_popular(self, others: np.ndarray) -> np.ndarray:
        """Returns the unit vector whose products with the `others` best follow their likes."""
        edges = self.edges.where(self.are_likes(self.edges) & ~self.edges.is_given)
        likes = np.bincount(edges.neighbours, minlength=len(self.vectors))[self.others]
        centred = (others - others.mean(axis=0)) / np.float32(_root_mean_square(others))
        found = np.linalg.lstsq(centred.T @ centred, centred.T @ np.float32(likes), 1e-5)[0]
        return found / (np.linalg.norm(found) or 1)


def sides_of(
    graph: Graph,
    vectors: np.ndarray,
    is_known: np.ndarray,
    pairs: np.ndarray,
    rng: np.random.Generator,
) -> list[Side]:
    """Returns the graph's sides. `pairs [count, 2]` validate, and are none of its links."""
    edges, is_node = _all_edges(graph, pairs, rng), np.asarray(graph.node_mask)
    masks = {NODES: is_node}
    if graph.is_item is not None:
        is_item = np.asarray(graph.is_item)
        masks = {USERS: is_node & ~is_item, ITEMS: is_node & is_item}
    return [
        Side(
            name,
            vectors,
            known=np.flatnonzero(is_member & is_known),
            unknown=np.flatnonzero(is_member & ~is_known),
            others=np.flatnonzero(is_other & is_known),
            edges=edges.where(is_member[edges.nodes] & (is_other & is_known)[edges.neighbours]),
            has_times=graph.times is not None,
        )
        for (name, is_member), is_other in zip(masks.items(), reversed(masks.values()), strict=True)
    ]


def some_of(nodes: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Draws at most so many of the `nodes`, and sorts them."""
    return np.sort(rng.permutation(nodes)[:most])


def _all_edges(graph: Graph, pairs: np.ndarray, rng: np.random.Generator) -> Edges:
    """Returns the graph's links, and the `pairs` in both directions."""
    slots = np.asarray(graph.index.rows), np.asarray(graph.index.cols)
    links, given = np.asarray(graph.links), np.r_[pairs, pairs[:, ::-1]].T.astype(np.int32)
    nodes, neighbours = (np.r_[ends[links], more] for ends, more in zip(slots, given, strict=True))
    count, ratings = np.count_nonzero(links), np.full(len(nodes), np.nan, np.float32)
    if graph.weights is not None:
        weights = np.asarray(graph.weights)
        ratings[:count] = weights[links]
        # A pair that was taken out of the graph has left its rating in its slot.
        ratings[count:] = least_by_pair(
            [ends[~links] for ends in slots], weights[~links], given, np.nan
        )
    times = np.zeros(len(nodes))
    if graph.times is not None:
        times = np.maximum(*(np.asarray(graph.times)[ends] for ends in (nodes, neighbours))) + 0.0
    if graph.link_times is not None:
        times[:count] = np.maximum(times[:count], np.asarray(graph.link_times)[links])
    times[count:] = times.max(initial=0) + 1
    times += rng.random(len(times))
    edges = Edges(nodes, neighbours, ratings, times, np.arange(len(nodes)) >= count)
    return edges.where(np.argsort(nodes + times / (times.max(initial=0) + 1)))


def _ridge_regression(inputs: np.ndarray, targets: np.ndarray, is_held: np.ndarray) -> SideArrays:
    """Fits all rows, with the ridge under which the other rows best predict the held ones."""
    centre, offset = inputs.mean(axis=0, dtype=float), targets.mean(axis=0, dtype=float)

    def moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centred = inputs[rows] - centre
        return centred.T @ centred, centred.T @ (targets[rows] - offset)

    def solved(gram: np.ndarray, right: np.ndarray, ridge: float) -> np.ndarray:
        factor = scipy.linalg.cho_factor(gram + ridge * np.eye(len(gram)))
        return scipy.linalg.cho_solve(factor, right)

    def held_out_error(ridge: float) -> float:
        kernel = solved(gram, right, ridge)
        return (kernel * (held_gram @ kernel - 2 * held_right)).sum()

    (gram, right), (held_gram, held_right) = moments(~is_held), moments(is_held)
    kernel = solved(gram + held_gram, right + held_right, min(_RIDGES, key=held_out_error))
    return {"kernel": kernel.astype("f"), "bias": (offset - centre @ kernel).astype("f")}


def _varies(rows: np.ndarray) -> np.ndarray:
    return np.ptp(rows, axis=0) > _CONSTANT_COLUMN * abs(rows[0])


def _root_mean_square(rows: np.ndarray) -> float:
    """Returns the typical length of a row, or 1 if all are zero."""
    return float(np.einsum("ij,ij->i", rows, rows).mean(dtype=float)) ** 0.5 or 1.0
