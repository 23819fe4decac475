"""The head for link prediction: outputs are embeddings, and a pair's logit is their dot product.

A true link is scored against *rivals*: randomly drawn nodes that its first node has no link to.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph, Partitioned
from jax_filler.graph.pairs import are_among, checked_pairs, codes
from jax_filler.graph.partitioning.parts import Parts
from jax_filler.heads.head import Head, TrainingRows, masked_mean
from jax_filler.heads.metrics import HITS, RIVALS
from jax_filler.heads.multilabel import sigmoid, softplus
from jax_filler.ops import bits, sddmm
from jax_filler.ops.host import Array
from jax_filler.ops.rows import mesh_of_rows, take_rows
from jax_filler.support import sets

_REDRAWS = 50


@dataclasses.dataclass(frozen=True)
class Link(Head):
    """Labels are true links, `[pairs, 2]`. Each is scored against non-links of its first node."""

    name = "link"
    metrics = ("roc-auc", "average-precision", HITS, "mrr")
    forms = ("links", "embeddings")
    is_by_node = False

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        pairs = checked_pairs("For the task 'link', labels", labels, num_nodes)
        if (loops := pairs[:, 0] == pairs[:, 1]).any():
            raise InputError(f"labels[{loops.argmax()}] links a node to itself. Leave it out.")
        if len(sets.distinct(codes(*pairs.T))) < len(pairs):
            raise InputError(
                "labels lists a pair twice, perhaps once in each direction, so a held-out link "
                "could be trained on. List each once, as `datasets.link_split` does."
            )
        return pairs

    def check_width(self, labels: np.ndarray, width: int) -> None:
        """Accepts every width, since embeddings may have any."""

    def known(self, labels: np.ndarray) -> np.ndarray:
        return np.ones(len(labels), bool)

    def nodes_of(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def nodes_read(self, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return sets.distinct(targets[rows])

    def targets(self, labels: np.ndarray, visible: np.ndarray, graph: Graph) -> np.ndarray:
        """Returns `[pairs, 2 + rivals]`, with each visible pair followed by its rivals.

        There are `RIVALS` of them for hits@k and MRR, and otherwise one. Among users and items they
        are of the same kind as the pair's second node. They are drawn with a fixed seed.
        """
        count = RIVALS if self.metric.name.startswith(("hits", "mrr")) else 1
        pairs, nodes = labels[visible], np.flatnonzero(graph.node_mask)
        starts, sizes = np.zeros(len(pairs), int), np.full(len(pairs), len(nodes))
        if graph.is_item is not None:
            is_item, wants_item = np.asarray(graph.is_item), ends_in_item(pairs, graph)
            nodes, users = nodes[np.argsort(is_item[nodes], kind="stable")], (~is_item[nodes]).sum()
            starts, sizes = users * wants_item, np.where(wants_item, len(nodes) - users, users)
        taken = np.r_[pairs, links_of(graph)]
        rng, rivals = np.random.default_rng(0), np.zeros((len(pairs), count), np.int32)
        rows, columns = np.indices(rivals.shape).reshape(2, -1)
        for _ in range(_REDRAWS):
            rivals[rows, columns] = drawn = nodes[starts[rows] + rng.integers(sizes[rows])]
            wrong = (drawn == pairs[rows, 0]) | are_among(pairs[rows, 0], drawn, taken)
            if not wrong.any():
                break  # otherwise a node that is linked to nearly all keeps what it drew
            rows, columns = rows[wrong], columns[wrong]
        targets = np.zeros((len(labels), 2 + count), np.int32)
        targets[visible] = np.c_[pairs, rivals]
        return targets

    def messages(self, graph: Graph, labels: np.ndarray, held_out: ArrayLike) -> Graph:
        return graph.without_links(labels[np.asarray(held_out)])

    def statistics(
        self, targets: np.ndarray, train: np.ndarray, graph: Graph, width: int
    ) -> np.ndarray:
        """Returns the `[slots]` mask of the graph's links that are training pairs."""
        ends = np.asarray(graph.index.rows), np.asarray(graph.index.cols)
        trained = np.asarray(graph.links) & are_among(*ends, targets[train, :2])
        if not trained.any():
            raise InputError(
                "Links are learnt from the training pairs that are edges of the graph, but none is."
            )
        return trained

    def ideal(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.where(np.indices(targets[:, 1:].shape)[1] == 0, 8.0, -8.0)

    def constant(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.zeros(width)

    def pick(self, outputs: Array, targets: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Picks rows, giving as outputs the logits `[rows, 1 + rivals]` of each pair and rival."""
        nodes = targets[rows]
        if isinstance(outputs, jax.Array):
            return (outputs[nodes[:, :1]] * outputs[nodes[:, 1:]]).sum(axis=2), nodes, rows >= 0
        first = outputs[nodes[:, 0]].astype(np.float64)  # a column at a time, to bound the memory
        logits = [np.einsum("ij,ij->i", first, outputs[others]) for others in nodes[:, 1:].T]
        return np.stack(logits, axis=1), nodes, rows >= 0

    def pick_traced(
        self, outputs: Array, targets: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """Does `pick` under a trace. On a partition, `targets` holds only the `rows` already."""
        if mesh_of_rows(outputs) is None:
            return self.pick(outputs, targets, rows)
        ends = take_rows(outputs, targets)
        return (ends[:, :1] * ends[:, 1:]).sum(axis=2), targets, rows >= 0

    def loss(self, outputs: Array, targets: Array, mask: Array, statistics: object) -> jax.Array:
        return (
            masked_mean(softplus(-outputs[:, 0]) + softplus(outputs[:, 1:]).mean(axis=1), mask) / 2
        )

    def training_loss(self, outputs: jax.Array, data: TrainingRows, key: jax.Array) -> jax.Array:
        """Returns the binary cross-entropy of the training links and of one non-link for each.

        The non-link has the same receiver. Its sender is found by shifting the true sender's id
        cyclically, and among users and items it is of the true sender's kind.

        One random shift serves a whole step. Each non-link is still uniform, and their dot products
        have the graph's own sparsity pattern, so the backward pass needs no scatter.
        """
        index, trained, present = data.graph.index, data.statistics, data.graph.node_mask
        key = bits.named_key(key, "non-links")
        if isinstance(data.graph, Parts):
            shifted = _shifter_in_parts(key, data.graph)
        else:
            shifted = _shifter(key, len(outputs), data.graph.is_item)
        true, false = (sddmm(index, outputs, senders) for senders in (outputs, shifted(outputs)))
        others = index.at_cols(shifted(jnp.where(present, jnp.arange(len(outputs)), -1)))
        is_pair = (others >= 0) & (others != index.rows)
        return (
            masked_mean(softplus(-true), trained) + masked_mean(softplus(false), trained & is_pair)
        ) / 2

    def ranking(self, outputs: Array, targets: Array, mask: Array) -> tuple[Array, Array, Array]:
        """Returns one ranking, of all true links together with the first rival of each."""
        counted = mask[:, None] & np.ones(2, bool)
        return outputs[None, :, :2], (counted & np.array([True, False]))[None], counted[None]

    def for_users(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.tile([1, 0], len(outputs)), sigmoid(outputs[:, :2].ravel())


def links_of(graph: Graph) -> np.ndarray:
    """Returns the graph's present links as `[links, 2]` rows of receiver and sender."""
    return np.c_[np.asarray(graph.index.rows), np.asarray(graph.index.cols)][
        np.asarray(graph.links)
    ]


def is_recommender(task: str, graph: Graph) -> bool:
    """Returns whether embeddings rank items for users, so that their products are no logits."""
    return task == Link.name and graph.is_item is not None


def either_kind_first(pairs: np.ndarray, graph: Graph) -> np.ndarray:
    """Puts the user first in every other pair, and the item in the rest.

    A pair is rehearsed with its first node new, and both kinds of node can be. In a graph of one
    kind the pairs stay as they are.
    """
    if graph.is_item is None:
        return pairs
    stays = ends_in_item(pairs, graph) == (np.arange(len(pairs)) % 2 == 1)
    return np.where(stays[:, None], pairs, pairs[:, ::-1])


def ends_in_item(pairs: np.ndarray, graph: Graph) -> np.ndarray:
    """Returns whether each pair's second node is the item, and raises if both are of one kind."""
    kinds = np.asarray(graph.is_item)[pairs]
    if (alike := kinds[:, 0] == kinds[:, 1]).any():
        raise InputError(
            f"The pair {pairs[alike.argmax()].tolist()} joins two nodes of one kind. Give an item "
            "by its number among all nodes, not among the items."
        )
    return kinds[:, 1]


def _shifter(key: jax.Array, count: int, is_item: jax.Array | None) -> Callable[[Array], Array]:
    """Returns a function that shifts an array's rows cyclically by one random distance.

    With `is_item`, users and items are each shifted among their own kind, by separate distances.
    """
    if is_item is None:
        shift = jax.random.randint(key, (), 1, count)
        return lambda rows: jnp.roll(rows, -shift, 0)
    users, kind = (~is_item).sum(), is_item.astype(jnp.int32)
    starts, sizes = jnp.stack([0, users]), jnp.stack([users, count - users])
    ranks = jnp.where(is_item, jnp.cumsum(is_item), jnp.cumsum(~is_item)) - 1
    by_kind = jnp.zeros(count, jnp.int32).at[starts[kind] + ranks].set(jnp.arange(count))
    shifts = jax.random.randint(key, (2,), 1, sizes)
    partners = by_kind[starts[kind] + (ranks + shifts[kind]) % sizes[kind]]
    return lambda rows: rows[partners]


def _shifter_in_parts(key: jax.Array, parts: Parts) -> Callable[[Array], Array]:
    """Returns `_shifter` for a partitioned graph. It pairs the same nodes as in the whole graph."""
    count, ids = parts.whole_size[0], jnp.maximum(parts.sender_ids, 0)
    if parts.is_item is None:
        partners = (ids - count + jax.random.randint(key, (), 1, count)) % count
    else:
        in_order = _shifter(key, count, Partitioned(parts).is_item)(jnp.arange(count))
        partners = take_rows(in_order, ids)
    places = take_rows(parts.places, partners)
    return lambda rows: take_rows(rows, places)
