"""The fold-in: the correction that gives embeddings to the nodes that a link model does not know.

Users and items need not share a space or a scale, so each *side* of the graph has arrays of its
own. A graph with one kind of node has one side. A new node's embedding is

    mean + sum over gates g and sources s of  weights[g, s] gate_g source_s

`mean` is that of the side's known embeddings. The *sources* are differences from it, `[width]`:

- `regression`: a linear map from the sums of the known neighbours' embeddings, and their number.
- `appeal`: of a *guess* from the node's features, the part that tells how high it scores overall.
- `taste`: the rest of that guess, which tells with whom it scores high.
- `direction`: the taste, brought to one length for all nodes.
- `neighbours`: the direction of the sum of the liked neighbours' embeddings.
- `popularity`: the embedding whose scores best follow the degrees of the other side.

The *gates* are whether the node has no known neighbour, and otherwise `w` and `1 - w` with
`w = 3 / (3 + degree)`. Every source is zero in a column that is constant, such as the 1 beside a
bias. If all of a side's embeddings have one length, new ones get it too.

The functions here take NumPy's arrays as well as JAX's, so that the fit runs the same equations.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.core.kinds.backfill import for_senders
from jax_filler.core.kinds.blend import HALF_DEGREE
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.ops.host import Array, array_module
from jax_filler.params import Arrays

USERS, ITEMS, NODES = SIDES = "user", "item", "node"
SOURCES = ("regression", "appeal", "taste", "direction", "neighbours", "popularity")
GATES = ("no edges", "few edges", "many edges")
STUDENT = "student"
# These describe the known embeddings and the ratings, so weight decay must not reach them.
_STATISTICS = (
    *("mean", "varies", "both_vary", "spread", "length", "neighbour_scale", "mean_neighbour"),
    *("appeal", "like_from", "highest_rating", "rating_spread", "expected_rating"),
)


class Neighbourhood(NamedTuple):
    """What some nodes hear from their known neighbours.

    The sums are over the neighbours' scaled embeddings, each with a 1 appended.

    Attributes:
        degree: `[nodes, 1]`, the number of known neighbours.
        liked: `[nodes, width + 1]`, the sum over those whose edge is a like.
        surprise: the sum over all, each times its rating less the one that an average node would
            give. It is None without ratings.
    """

    degree: Array
    liked: Array
    surprise: Array | None


class FoldIn(Kind):
    """The correction that computes new nodes' embeddings. Each array's name starts with its side.

    A table of stored outputs says which nodes are new, and a *student*, which is a regression on
    the features, makes the guess. For a model that reads features itself, the new nodes are those
    without an edge, and its own output is the guess.
    """

    name = "fold-in"
    at_output = is_fitted_last = True
    settings = tuple(f"{side}_{name}" for side in SIDES for name in _STATISTICS)

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, arrays, result = site.graph, lax.stop_gradient(arrays), value
        is_new = graph.degree == 0 if site.unread is None else site.unread
        for name in sides_in(arrays):
            side, is_served = arrays_of(name, arrays), is_new & members(name, graph)
            if site.stored_rows is None:
                heard, guess = without_neighbours(side, value), value - side["mean"]
            else:
                heard, guess = _heard(side, site, ~is_new), jnp.zeros_like(value)
            if student := arrays_of(STUDENT, side):
                guess = graph.own(for_senders(student, site.h, graph, is_served))
            sources = sources_of(side, heard, guess)
            found = embeddings(side, side["weights"], gates_of(heard.degree), sources)
            result = jnp.where((graph.own(is_served) & graph.node_mask)[:, None], found, result)
        return result

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        def fits(side: Arrays) -> bool:
            student = arrays_of(STUDENT, side)
            takes_features = not student or jnp.shape(student["scales"]) == site.input_widths[-1:]
            return takes_features and jnp.shape(side["mean"]) == (site.width,)

        sides = [arrays_of(name, arrays) for name in sides_in(arrays)]
        return bool(sides) and all(map(fits, sides))

    def describe(self, arrays: Arrays) -> str:
        return f"fold-in for new {' and '.join(f'{name}s' for name in sides_in(arrays))}"


def sides_in(arrays: Arrays) -> list[str]:
    """Returns the names of the sides that a fold-in serves."""
    return [name for name in SIDES if f"{name}_mean" in arrays]


def arrays_of(owner: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the arrays of one side, or of a side's student, without the prefix of their names."""
    prefix = f"{owner}_"
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def named_for(owner: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Gives the names the prefix by which `arrays_of` finds them again."""
    return {f"{owner}_{name}": array for name, array in arrays.items()}


def members(side: str, graph: Graph) -> Array:
    """Returns the mask `[senders]` of a side's nodes, or True if that is all of them."""
    return True if side == NODES else graph.kinds(FoldIn.name) == (side == ITEMS)


def neighbourhood(
    side: Mapping[str, Array],
    propagate: Callable[[Array, Array], Array],
    links: Array,
    ratings: Array | None,
    vectors: Array,
    is_known: Array,
) -> Neighbourhood:
    """Sums the known neighbours' embeddings.

    Args:
        side: the arrays of the side that receives.
        propagate: `(entries, values) -> A @ values`, for the adjacency matrix with those entries.
        links: `[edges]`, 1 for each edge that is present, and otherwise 0.
        ratings: `[edges]`. They are only read if the side was fitted with ratings.
        vectors: `[senders, width]`, the embeddings.
        is_known: `[senders]`, false for the nodes whose embedding means nothing.
    """
    xp = array_module(vectors)
    rows = xp.pad(side["neighbour_scale"] * vectors, [(0, 0), (0, 1)], constant_values=1)
    rows = xp.where(is_known[:, None], rows, 0)
    if "like_from" not in side:
        total = propagate(links, rows)
        return Neighbourhood(total[:, -1:], total, None)
    if ratings is None:
        raise InputError(
            "This model's fold-in was fitted with ratings, but the graph has none. Pass "
            "jax_filler.prepare(graph, weights=True), or weights=an array."
        )
    expected = (rows * side["expected_rating"]).sum(axis=1, keepdims=True)
    rated = propagate(links * xp.minimum(ratings, side["highest_rating"]), rows)
    return Neighbourhood(
        degree=propagate(links, rows[:, -1:]),
        liked=propagate(links * (ratings >= side["like_from"]), rows),
        surprise=(rated - propagate(links, expected * rows)) / side["rating_spread"],
    )


def without_neighbours(side: Mapping[str, Array], like: Array) -> Neighbourhood:
    """Returns the neighbourhood of edgeless nodes, one for each row of `like [nodes, width]`."""
    xp = array_module(like)
    zeros = xp.zeros((like.shape[0], like.shape[1] + 1), xp.float32)
    return Neighbourhood(zeros[:, :1], zeros, zeros if "like_from" in side else None)


def _heard(side: Arrays, site: Site, is_known: jax.Array) -> Neighbourhood:
    graph = site.graph
    links = graph.link_weights(weighted=False)
    return neighbourhood(side, graph.propagate, links, graph.weights, site.stored_rows, is_known)


def regressors(heard: Neighbourhood) -> Iterator[Array]:
    """Yields the regression's input in blocks of columns, each `[nodes, columns]`.

    A system may average its neighbours, shrink that average, or let it grow with their number. So
    each sum enters under three such scalings, and the regression finds the mixture.
    """
    xp, degree = array_module(heard.degree), heard.degree
    sums = [heard.liked] if heard.surprise is None else [heard.liked, heard.surprise]
    for total, divisor in itertools.product(
        sums, (1 + degree, 8 + degree, 4 * (1 + degree) ** 0.5)
    ):
        yield total / divisor
    yield xp.log1p(degree) / 3


def sources_of(side: Mapping[str, Array], heard: Neighbourhood, guess: Array) -> list[Array]:
    """Returns the `SOURCES`, each `[nodes, width]`. `guess` is a difference from the mean."""
    regressed, start = side["bias"], 0
    for block in regressors(heard):  # one block at a time, which spares a wide copy of them all
        regressed = regressed + block @ side["kernel"][start : start + block.shape[1]]
        start += block.shape[1]
    guess = guess * side["varies"]
    appeal = (guess * side["mean_neighbour"]).sum(axis=1, keepdims=True) * side["appeal"]
    return [
        regressed * side["varies"],
        appeal,
        guess - appeal,
        side["spread"] * _unit(guess - appeal),
        side["spread"] * _unit(heard.liked[:, :-1] * side["both_vary"]),
        array_module(guess).broadcast_to(side["popularity"], guess.shape),
    ]


def gates_of(degree: Array) -> Array:
    """Returns `[nodes, gates]` for a `degree [nodes, 1]`. Each row adds up to 1."""
    few = HALF_DEGREE / (HALF_DEGREE + degree)
    return array_module(degree).concatenate(
        [few * (degree == 0), few * (degree > 0), 1 - few], axis=1
    )


def embeddings(
    side: Mapping[str, Array], weights: Array, gates: Array, sources: Iterable[Array]
) -> Array:
    """Returns `[nodes, width]`, the side's mean plus the sources under these `weights`."""
    factors = (gates[:, :, None] * weights).sum(axis=1)
    found = side["mean"] + sum(factors[:, k, None] * source for k, source in enumerate(sources))
    return array_module(found).where(side["length"] > 0, side["length"] * _unit(found), found)


def _unit(rows: Array) -> Array:
    squares = (rows**2).sum(axis=1, keepdims=True)
    return rows / array_module(rows).where(squares > 0, squares, 1) ** 0.5
