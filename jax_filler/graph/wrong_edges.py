"""Adding wrong edges between unlinked nodes, to test a model on a noisy graph.

The arrays grow, so all of it runs on the host. The index is built once with room for the most edges
that will be added, and each smaller share only masks some of them.
"""

import dataclasses
from collections.abc import Callable

import jax
import jraph
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_positive
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.pairs import codes
from jax_filler.graph.preparation import prepare
from jax_filler.ops import bits
from jax_filler.support.sets import are_in, distinct, without


def add_edges(
    graph: GraphLike,
    share: float,
    *,
    key: jax.Array,
    touching: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    room: float = 0.0,
) -> Graph:
    """Adds undirected edges between random unlinked nodes, `share` times as many as there are.

    The new edges come last, with zero edge features. In a weighted graph they have the mean weight.
    In a graph of users and items, each joins a user and an item. It cannot be jitted.

    Args:
        graph: a single graph, neither batched nor padded.
        share: the number of new edges over the number of present ones, 0 or more.
        key: the random key that decides which edges are added.
        touching: a mask `[nodes]`. If it is given, each new edge has an end at such a node.
        classes: `[nodes]`. If it is given, the two ends of each new edge have different classes.
        room: a share to make room for. With the same key, all shares up to it give graphs of one
            shape, which share compiled programs. A higher share adds the same edges and more.

    Example:
        >>> noisy = jf.add_edges(graph, 0.5, key=key)
        >>> round(float(noisy.mean_degree) / float(graph.mean_degree), 2)
        1.5
    """
    check_positive("The share of edges to add", share, or_zero=True)
    if bits.as_key(key).ndim:
        raise InputError("add_edges takes one key, since each draws other edges. Call it for each.")
    check_positive("room", room, or_zero=True)
    return with_room(prepare(graph), max(share, room), key, touching, classes)(share)


def with_room(
    graph: Graph,
    room: float,
    key: jax.Array,
    touching: ArrayLike | None,
    classes: ArrayLike | None,
    is_concerted: bool = False,
) -> Callable[[float], Graph]:
    """Returns a function from a share, up to `room`, to the graph with that share of edges added.

    The other arguments are those of `add_edges`. All the graphs share one index. With
    `is_concerted`, the `touching` nodes get their edges in turn, and all that one of them gets come
    from a single other class, as in an attack that wants it taken for that class.
    """
    were_present = np.asarray(graph.links)[np.asarray(graph.whole.slots)]
    real = np.count_nonzero(were_present) / 2
    draw = round(room * real), key, touching, classes, is_concerted
    grown = graph.rebuilt(lambda whole: _with_more_edges(whole, *draw))
    slots = np.asarray(grown.whole.slots)
    pairs = (len(slots) - len(were_present)) // 2

    def at_share(share: float) -> Graph:
        if (count := round(share * real)) > pairs:
            raise InputError(f"Cannot add {count} edges: only {pairs} such pairs are unlinked.")
        present, is_added = np.zeros(len(slots) + grown.num_nodes, bool), np.arange(pairs) < count
        present[slots] = np.concatenate([were_present, is_added, is_added])
        return grown.with_links(present)

    return at_share


def _with_more_edges(
    graph: Graph,
    count: int,
    key: jax.Array,
    touching: ArrayLike | None,
    classes: ArrayLike | None,
    is_concerted: bool,
) -> Graph:
    """Returns the graph with all its own edges, followed by `count` new pairs in each direction."""
    if len(graph.whole.n_node) != 1:
        raise InputError("add_edges takes a single graph, neither batched nor padded.")
    slots, rows, cols = map(np.asarray, (graph.whole.slots, graph.index.rows, graph.index.cols))
    # Dropped edges keep their slots, so that none is drawn again as a wrong edge.
    bare = dataclasses.replace(
        graph.with_features(np.zeros((graph.num_nodes, 0), np.float32)), is_item=None
    )
    plain = bare.with_links(rows != cols).to_graphs_tuple()
    rng, pairs = np.random.default_rng(bits.key_words(key)), _Pairs.of(graph, touching, classes)
    low, high = (pairs.draw_concerted if is_concerted else pairs.draw)(rng, plain, count)
    added, weights = 2 * len(low), None
    if graph.weights is not None:
        weights = np.asarray(graph.weights)[slots]
        mean = weights[graph.given_edges()].mean() if added else 0
        weights = np.pad(weights, (0, added), constant_values=mean)
    grown = prepare(
        plain._replace(
            senders=np.concatenate([plain.senders, low, high]),
            receivers=np.concatenate([plain.receivers, high, low]),
            edges=jax.tree.map(lambda values: _append_zeros(values, added), plain.edges),
            n_edge=plain.n_edge + added,
        ),
        backend=graph.index.backend,
        weights=weights,
    )
    names = "nodes node_mask numbers is_item feature_type may_have_weights came_sparse schema"
    return dataclasses.replace(grown, **{name: getattr(graph, name) for name in names.split()})


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """The pairs of nodes that may get a new edge.

    Both ends must be in the mask `nodes`, at least one must be in the mask `touching`, and they
    must differ in every row of `traits`, which holds their classes and whether they are items.
    """

    nodes: np.ndarray
    touching: np.ndarray
    traits: np.ndarray  # [traits, nodes]

    @classmethod
    def of(cls, graph: Graph, touching: ArrayLike | None, classes: ArrayLike | None) -> "_Pairs":
        nodes = np.asarray(graph.node_mask)
        touching = nodes if touching is None else np.asarray(touching)
        if touching.shape != nodes.shape or touching.dtype != bool:
            raise InputError(f"`touching` must be a boolean mask over the {len(nodes)} nodes.")
        if classes is not None and np.shape(classes) != nodes.shape:
            raise InputError(f"`classes` must have one for each of the {len(nodes)} nodes.")
        given = (np.asarray(trait) for trait in (graph.is_item, classes) if trait is not None)
        traits = [np.unique(trait, return_inverse=True)[1] for trait in given]
        return cls(nodes, touching & nodes, np.array(traits, int).reshape(-1, len(nodes)))

    def allow(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns whether each pair meets the conditions. It does not rule out a self loop."""
        are_unlike = (self.traits[:, first] != self.traits[:, second]).all(axis=0)
        are_nodes = self.nodes[first] & self.nodes[second]
        return are_nodes & are_unlike & (self.touching[first] | self.touching[second])

    def count(self) -> int:
        """Counts the allowed pairs of different nodes, linked or not, by groups of alike nodes."""
        table = np.vstack([self.nodes, self.touching, self.traits])
        names = np.ravel_multi_index(tuple(table), table.max(axis=1) + 1)
        _, examples, sizes = np.unique(names, return_index=True, return_counts=True)
        allowed = self.allow(examples[:, None], examples[None])
        return int(sizes @ allowed @ sizes - sizes @ allowed.diagonal()) // 2

    def draw(
        self, rng: np.random.Generator, graph: jraph.GraphsTuple, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ends of `most` unlinked pairs in random order, or of all if fewer exist."""

        def encode(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return codes(first, second)[(first != second) & self.allow(first, second)]

        taken = distinct(encode(graph.senders, graph.receivers))
        chosen, count = np.zeros(0, np.int64), min(most, self.count() - len(taken))
        while len(chosen) < count:
            ends = (rng.choice(np.flatnonzero(m), 2 * count) for m in (self.touching, self.nodes))
            drawn = encode(*ends)
            chosen = distinct(chosen, without(drawn, taken))
        return np.divmod(rng.permutation(chosen)[:count], 1 << 32)

    def draw_concerted(
        self, rng: np.random.Generator, graph: jraph.GraphsTuple, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ends of `most` pairs, each from a `touching` node to its one decoy class.

        There are fewer where the unlinked pairs run out.
        """
        victims, nodes = rng.permutation(np.flatnonzero(self.touching)), np.flatnonzero(self.nodes)
        classes = self.traits[-1]
        by_class, sizes = (
            nodes[np.argsort(classes[nodes], kind="stable")],
            np.bincount(classes[nodes]),
        )
        starts, own = np.cumsum(sizes) - sizes, classes[victims]
        # A decoy is the class of a random node outside the victim's own class.
        others = (
            starts[own] + rng.integers(sizes[own], np.maximum(len(nodes), sizes[own] + 1))
        ) % len(nodes)
        tries = 3 * most  # some pairs are linked already, or drawn twice
        first, decoys = np.resize(victims, tries), np.resize(classes[by_class[others]], tries)
        second = by_class[starts[decoys] + rng.integers(sizes[decoys])]
        drawn = codes(first, second)[self.allow(first, second)]
        drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
        drawn = drawn[~are_in(drawn, codes(graph.senders, graph.receivers))]
        return np.divmod(drawn[:most], 1 << 32)


def _append_zeros(values: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([values, np.zeros((count, *values.shape[1:]), values.dtype)])
