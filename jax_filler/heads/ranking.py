"""`recommend`, which finds for each node the unlinked nodes with the highest dot products.

Scores are computed on the device in blocks of queries and candidates, and only a running top `k` is
kept, so the whole matrix of scores never exists.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_not_traced
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.support.sets import ranges

# The product of these two bounds how many scores are in memory at once.
_QUERIES_AT_ONCE, _CANDIDATES_AT_ONCE = 512, 16_384
# For so few queries, the product takes less time than handing the candidates to a program.
_FEW_QUERIES = 4


class Proposals(NamedTuple):
    """The nodes proposed for each query, and their scores. Both are `[nodes, k]`, the best first.

    Where the candidates run out, the targets are -1 and the scores are -inf.
    """

    targets: np.ndarray
    scores: np.ndarray


def recommend(
    embeddings: ArrayLike, graph: GraphLike, nodes: ArrayLike | None = None, *, k: int = 10
) -> Proposals:
    """Proposes for each node the `k` nodes with the highest dot product that it has no edge with.

    In a graph of users and items, users get items and items get users. Among equal scores the lower
    id comes first. The time grows with nodes times candidates, and the memory does not.

    Args:
        embeddings: `[nodes, width]`, a link model's outputs.
        graph: the graph that the embeddings were computed on.
        nodes: the nodes to propose for, by default all: a boolean mask `[nodes]`, or their numbers
            in the graph. A table's own ids are refused, since user "1" need not be node 1.
        k: how many nodes to propose for each.

    Example:
        >>> targets, scores = jf.recommend(model.apply(params, graph), graph, [0, 1], k=5)
        >>> targets.shape
        (2, 5)
    """
    check_not_traced("recommend", "`jax.lax.top_k`", embeddings, graph, nodes)
    graph = prepare(graph)
    rows = np.arange(graph.num_nodes) if nodes is None else _numbers_of(nodes, graph.num_nodes)
    check_count(k)
    return best_links(checked_embeddings(embeddings, graph), graph, rows, k)


def _numbers_of(nodes: ArrayLike, count: int) -> np.ndarray:
    """Returns the numbers of the nodes that a mask marks or a list names, after checking them."""
    given = np.asarray(nodes)
    if given.dtype == object:  # as a column of pandas may be, whatever it holds
        given = np.array(given.tolist())
    if given.dtype == bool:
        if given.shape != (count,):
            raise InputError(
                f"A mask must have an entry for each of the {count:,} nodes, but has the shape "
                f"{given.shape}."
            )
        return np.flatnonzero(given)
    if given.dtype.kind not in "iuf":
        raise InputError(
            f"nodes must list numbers of nodes, but has ids such as {given.ravel()[:1].tolist()}. "
            "A node's number is its place in `data.node_ids`. `Predictor.propose` takes ids."
        )
    if given.ndim != 1 or not ((given >= 0) & (given < count) & (given % 1 == 0)).all():
        raise InputError(f"nodes must list numbers of nodes, from 0 to {count - 1}.")
    return given.astype(int)


def check_count(k: int) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k must be a whole number of 1 or more, but is {k!r}.")


def checked_embeddings(embeddings: ArrayLike, graph: Graph) -> np.ndarray:
    """Returns the embeddings in float32, after checking that each node has a row."""
    table = np.asarray(embeddings, np.float32)
    if table.ndim != 2 or len(table) != graph.num_nodes:
        raise InputError(
            f"embeddings must have a row for each of the {graph.num_nodes} nodes, but has the "
            f"shape {table.shape}."
        )
    return table


def best_links(
    embeddings: np.ndarray, graph: Graph, nodes: np.ndarray, k: int, among: np.ndarray | bool = True
) -> Proposals:
    """Does the work of `recommend` on checked arguments, with candidates in the mask `among`."""
    is_candidate = np.asarray(graph.node_mask) & among
    sides = [(np.ones(len(nodes), bool), is_candidate)]
    if graph.is_item is not None:
        is_item = np.asarray(graph.is_item)
        sides = [
            (is_item[nodes] == kind, is_candidate & (is_item != kind)) for kind in (False, True)
        ]
    found = Proposals(np.full((len(nodes), k), -1), np.full((len(nodes), k), -np.inf, np.float32))
    for asks, is_offered in sides:
        if not (asks.any() and is_offered.any()):
            continue
        asking, offered = nodes[asks], np.flatnonzero(is_offered)
        owners, linked = _linked(graph, asking)
        skipped = owners[is_offered[linked]], np.searchsorted(offered, linked[is_offered[linked]])
        queries, candidates = (_finite(embeddings, graph, ids) for ids in (asking, offered))
        best = top_k(queries, candidates, k, skipped)
        found.targets[asks] = np.where(best.targets < 0, -1, offered[best.targets])
        found.scores[asks] = best.scores
    return found


def _linked(graph: Graph, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists the nodes' neighbours in either direction, and the nodes themselves.

    Returns a place in `nodes` and a node for each such pair. The time follows their number alone.
    """
    index, by_column = graph.index, graph.index.by_column()
    pairs = []
    for indptr, others, order in ((index.indptr, index.cols, None), by_column):
        starts, ends = np.asarray(indptr)[nodes], np.asarray(indptr)[nodes + 1]
        places = ranges(starts, ends - starts)
        slots = places if order is None else np.asarray(order)[places]
        is_edge = np.asarray(graph.links)[slots] | np.asarray(graph.loops)[slots]
        owners = np.repeat(np.arange(len(nodes)), ends - starts)
        pairs.append(np.stack([owners, np.asarray(others)[places]])[:, is_edge])
    owners, linked = np.concatenate(pairs, axis=1)
    return owners, linked


def _finite(embeddings: np.ndarray, graph: Graph, ids: np.ndarray) -> np.ndarray:
    """Returns these nodes' embeddings, and refuses any of a present node that is not finite."""
    is_range = ids[-1] - ids[0] == len(ids) - 1 and (ids[1:] > ids[:-1]).all()
    rows = embeddings[ids[0] : ids[-1] + 1] if is_range else embeddings[ids]  # a range is no copy
    if not np.isfinite(np.vdot(rows, rows)):
        is_wrong = np.asarray(graph.node_mask)[ids] & ~np.isfinite(rows).all(axis=1)
        if is_wrong.any():
            raise InputError(f"The embedding of node {ids[is_wrong.argmax()]} is not finite.")
    return rows


def top_k(
    queries: np.ndarray, candidates: np.ndarray, k: int, excluded: tuple[np.ndarray, np.ndarray]
) -> Proposals:
    """Returns, for each query, the `k` rows of `candidates` that have the highest dot products.

    `excluded` lists the query and the candidate of each pair to skip. Blocks are padded to powers
    of two, so that a few compiled programs serve all sizes.
    """
    count, total, shape = len(queries), len(candidates), (len(queries), k)
    found = Proposals(np.full(shape, -1), np.full(shape, -np.inf, np.float32))
    if not count or not total:
        return found
    if count <= _FEW_QUERIES:
        all_scores = queries @ candidates.T
        all_scores[excluded] = -np.inf
        for row, scores in enumerate(all_scores):
            ids = _highest(scores, k)
            found.targets[row, : len(ids)], found.scores[row, : len(ids)] = ids, scores[ids]
        return found
    height, size = min(_ceiling(count), _QUERIES_AT_ONCE), min(_ceiling(total), _CANDIDATES_AT_ONCE)
    blocks = jax.device_put(_padded(candidates, size).reshape(-1, size, candidates.shape[1]))
    pairs, starts = np.stack(excluded)[:, np.argsort(excluded[0])], range(0, count, height)
    parts = np.split(pairs, np.searchsorted(pairs[0], starts[1:]), axis=1)
    room, most = _ceiling(max(part.shape[1] for part in parts)), min(k, len(blocks) * size)
    for start, part in zip(starts, parts, strict=True):
        rows, skipped = slice(start, start + height), np.full((2, room), height, np.int32)
        skipped[:, : part.shape[1]] = part[0] - start, part[1]
        best = _block_top_k(_padded(queries[rows], height), blocks, total, skipped, most)
        for table, values in zip(found, jax.device_get(best), strict=True):
            table[rows, :most] = values[: count - start]
    return found


def _highest(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns the places of the `k` highest scores above -inf, and among equal ones the first."""
    least = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    places = np.flatnonzero((scores >= least) & (scores > -np.inf))
    return places[np.argsort(-scores[places], kind="stable")[:k]]


@functools.partial(jax.jit, static_argnums=4)
def _block_top_k(
    queries: jax.Array, blocks: jax.Array, total: jax.Array, skipped: jax.Array, k: int
) -> tuple[jax.Array, jax.Array]:
    """Scans `blocks [count, size, width]` of candidates for each query's `k` best ids and scores.

    Only the first `total` candidates are real. `skipped [2, pairs]` lists the excluded pairs of a
    query and a candidate, and is padded with a query that is out of range.
    """
    size, (rows, columns) = blocks.shape[1], skipped

    def merge(best: tuple[jax.Array, jax.Array], number: jax.Array) -> tuple[object, None]:
        first = number * size
        scores = jnp.matmul(queries, blocks[number].T, precision="highest")
        scores = jnp.where(first + jnp.arange(size) < total, scores, -jnp.inf)
        places = jnp.where(columns >= first, columns - first, size)
        scores, places = lax.top_k(scores.at[rows, places].set(-jnp.inf, mode="drop"), min(k, size))
        scores, order = lax.top_k(jnp.concatenate([best[1], scores], axis=1), k)
        targets = jnp.concatenate([best[0], first + places], axis=1)
        return (jnp.take_along_axis(targets, order, axis=1), scores), None

    shape = len(queries), k
    none = jnp.full(shape, -1, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32)
    return lax.scan(merge, none, jnp.arange(len(blocks), dtype=jnp.int32))[0]  # type: ignore[arg-type]


def _ceiling(count: int) -> int:
    """Returns the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(rows.astype(np.float32), [(0, -len(rows) % multiple), (0, 0)])
