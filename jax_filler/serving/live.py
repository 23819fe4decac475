"""Applies a request to a predictor's graph, under the rules for ids, directions and repeats.

`LiveGraph` sits between the `Predictor` and the `Store`. It translates the caller's ids to rows,
adds reverse edges, works out which nodes and edges are really new, and refuses conflicts, so that
the store gets only valid changes.

An *id* is the caller's name for a node, and a *row* is the node's position in the store's arrays. A
*screen* is the correction that drops edges which look wrong. `kinds` is a mask that is true for
items and false for users, in a graph that has both.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jax_filler.core import Arrays
from jax_filler.datasets.edges import simplify
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.serving import checks
from jax_filler.serving.arrays import Journal
from jax_filler.serving.features import Rows
from jax_filler.serving.ids import ABSENT, Ids, Naming, as_objects, check_distinct, first_ids
from jax_filler.serving.screening import Screening
from jax_filler.serving.store import Contents, EdgeColumns, Store, codes
from jax_filler.support import sets

# The relative tolerance for equal features: a row may round differently alone than in a table.
_ROUNDING = 2.0**-22
# The value of `is_item` for the two ends of an edge.
_USER_THEN_ITEM = False, True


class Change(NamedTuple):
    """The arguments of one call to `Predictor.add`, `update` or `remove`.

    It first holds them as the caller gave them. `reading.read_change` then replaces `nodes` with
    checked features, as `LiveGraph.apply` needs. It also sets `unfit`, the bits that say which of
    each node's cells had no feature of their own, such as a new category. `may_overwrite` is true
    for `update`.
    """

    nodes: Any = None
    ids: object = None
    is_item: ArrayLike | None = None
    edges: object = None
    weights: ArrayLike | None = None
    edge_data: object = None
    remove_nodes: object = None
    remove_edges: object = None
    may_overwrite: bool = False
    unfit: np.ndarray | None = None


class Rules(NamedTuple):
    """How a live graph interprets the edges in a request.

    Attributes:
        directed: whether edges are taken as given. Otherwise each one also gets its reverse.
        has_repeats: whether several edges may join the same two nodes.
        simplifies: whether new edges are cleaned as a table's are: self loops are dropped, and a
            repeated edge keeps its largest weight.
    """

    directed: bool
    has_repeats: bool
    simplifies: bool = False


class Snapshot(NamedTuple):
    """The whole state of a live graph in plain arrays, from which it can be saved or rebuilt.

    Attributes:
        contents: the present nodes and edges.
        ids: `[nodes]`, the id of each node, in an object array.
        naming: the conventions that the ids follow.
        rules: how new edges are interpreted.
    """

    contents: Contents
    ids: np.ndarray
    naming: Naming
    rules: Rules

    def with_unfit(self, unfit: np.ndarray) -> "Snapshot":
        """Returns the snapshot with these bits as `NodeColumns.unfit`."""
        nodes = self.contents.nodes._replace(unfit=unfit)
        return self._replace(contents=self.contents._replace(nodes=nodes))

    @classmethod
    def of(cls, graph: Graph, given_ids: object, directed: bool | None) -> "Snapshot":
        """Copies a prepared graph, and infers the rules from its edges.

        If `directed` is None, the graph counts as directed when some edge lacks its reverse.
        """
        contents = Contents.of(graph)
        naming, ids = first_ids(given_ids, np.asarray(graph.node_mask), contents.nodes.is_item)
        senders, receivers = contents.edges[:2]
        forth, back = np.sort(codes(senders, receivers)), np.sort(codes(receivers, senders))
        if directed is None:
            directed = bool((forth != back).any() and _lacks_reverse(senders, receivers).any())
        return cls(contents, ids, naming, Rules(bool(directed), not np.diff(forth).all()))


class LiveGraph:
    """A `Store` that is addressed by the caller's ids. Only one thread may use it at a time.

    `screen` holds the arrays of the model's screen, if it has one.

    Attributes:
        store: the nodes and edges. Compaction replaces this object, and `ids` with it.
        ids: the mapping between ids and the store's rows.
        rules: how new edges are interpreted.
        revision: the number of requests that have changed the graph, by which caches expire.
    """

    def __init__(self, first: Snapshot, screen: Arrays | None) -> None:
        self._journal, self.rules, self.revision = Journal(), first.rules, 0
        contents, screening = first.contents, None
        if screen is not None:
            screening = Screening(self._journal, screen)
            profiles = screening.profiles(contents.features)
            grades = screening.grades(profiles, *contents.edges[:2])
            screening.count(grades[:0], grades)
            nodes, edges = contents.nodes._replace(profiles=profiles), contents.edges
            contents = contents._replace(nodes=nodes, edges=edges._replace(grades=grades))
        self.store = Store(self._journal, contents, screening)
        self.ids = Ids(self._journal, first.naming, first.ids, contents.nodes.is_item)
        self._journal.commit()

    def restore(self) -> None:
        """Undoes what an unfinished request left behind. Call it before any other method."""
        self._journal.roll_back()

    def apply(self, change: Change) -> np.ndarray:
        """Applies and commits a change, removals first. Returns the ids of `change.nodes`."""
        if change.remove_edges is not None:
            self._remove_edges(change.remove_edges)
        if change.remove_nodes is not None:
            self._remove_nodes(change.remove_nodes, change.is_item)
        ids = np.empty(0, object) if change.nodes is None else self._put_nodes(change)
        if change.edges is not None:
            self._put_edges(change)
        if self.store.is_wasteful:
            store = self.store.compacted()
            kept = self.ids.compacted(self.store.is_node.values, store.is_item)
            self._journal.assign(self, store=store, ids=kept)
        if self._journal.has_changes:
            self._journal.assign(self, revision=self.revision + 1)
        ids = self.ids.naming.typed(ids)
        self._journal.commit()
        return ids

    def snapshot(self) -> Snapshot:
        """Returns a copy of the present graph."""
        ids = self.ids.of_rows.values[self.store.is_node.values]
        return Snapshot(self.store.contents(), ids, self.ids.naming, self.rules)

    def find(
        self, name: str, given: object, is_item: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Validates the ids in the argument `name`. Returns them, and their rows or `ABSENT`."""
        ids, stored = self.ids.read(name, given), self.store.is_item
        kinds = checks.kinds(is_item, ids.shape, stored is not None)
        rows = self.ids.find(ids, kinds)
        if stored is not None and kinds is not None:
            present = rows[rows != ABSENT]
            for row in present[stored[present] != kinds[rows != ABSENT]][:1]:
                kind = "an item" if stored[row] else "a user"
                raise InputError(f"The node {self.named(row)} is {kind}, unlike what is_item says.")
        return ids, rows

    def rows_of(self, given: object, is_item: ArrayLike | None) -> np.ndarray:
        """Returns the row of each given id, and raises if one is unknown."""
        ids, rows = self.find("ids", given, is_item)
        self.ids.check_known("ids", ids, rows, is_item)
        return rows

    def _put_nodes(self, change: Change) -> np.ndarray:
        """Adds the change's new nodes, checks or overwrites the others, and returns all the ids."""
        store, first = self.store, self.ids.naming.next_number
        features = store.features.like(change.nodes)
        count, unfit = features.shape[0], np.asarray(change.unfit)
        if change.ids is not None:
            ids = as_objects(change.ids).reshape(-1)
        elif first is None or change.may_overwrite:
            raise InputError("Say which nodes these rows are: pass ids=, with one for each.")
        else:
            ids = np.arange(first, first + count).astype(object)
        if len(ids) != count:
            raise InputError(f"There are {len(ids):,} ids for {count:,} rows of features.")
        kinds = checks.kinds(change.is_item, (count,), store.is_item is not None)
        ids, rows = self.find("ids", ids, kinds)
        check_distinct(ids, kinds if self.ids.naming.are_apart else None)
        old, new = np.flatnonzero(rows != ABSENT), np.flatnonzero(rows == ABSENT)
        if len(old):
            self._overwrite(rows[old], features[old], change.may_overwrite)
            if change.may_overwrite and (store.nodes.unfit.values[rows[old]] != unfit[old]).any():
                store.nodes.unfit.write(rows[old], unfit[old])
        if len(new):
            if store.is_item is not None and kinds is None:
                raise InputError("The graph has users and items. Pass is_item= for new nodes.")
            kinds = None if kinds is None else kinds[new]
            store.add_nodes(features[new], kinds, unfit[new])
            self.ids.add(ids[new], kinds)
        return ids

    def _overwrite(self, rows: np.ndarray, features: Rows, is_allowed: bool) -> None:
        """Gives existing nodes these features. If that is not allowed, raises where they differ."""
        stored = self.store.features.take(rows)
        with np.errstate(over="ignore"):
            differs = abs(features - stored) > (0 if is_allowed else _ROUNDING) * abs(stored)
        if not len(changed := np.flatnonzero(differs.sum(axis=1))):
            return
        if not is_allowed:
            raise InputError(
                f"The node {self.named(rows[changed[0]])} is there already, with other features. "
                "To change them, call `update`."
            )
        self.store.set_features(rows[changed], features[changed])

    def _remove_nodes(self, given: object, is_item: ArrayLike | None) -> None:
        _, rows = self.find("nodes", given, is_item)
        if len(rows := sets.distinct(rows[rows != ABSENT])):
            self.ids.remove(rows, self.store.is_item)
            self.store.remove_nodes(rows)

    def _remove_edges(self, given: object) -> None:
        pairs = self.ids.find(checks.pairs(self.ids.read("edges", given)), _USER_THEN_ITEM)
        gone = self._between(*pairs[(pairs != ABSENT).all(axis=1)].T)
        # Taking no edges gives an empty list of additions that has the store's columns.
        self.store.change_edges(gone, self.store.edges.take(gone[:0]))

    def _put_edges(self, change: Change) -> None:
        """Adds those of the change's edges that are not there yet.

        If the change may overwrite, its edges replace all others between the same pairs of nodes.
        """
        store, given = self.store, checks.pairs(self.ids.read("edges", change.edges))
        if not len(given):
            return
        rows = self.ids.find(given, _USER_THEN_ITEM)
        self.ids.check_known("edges", given, rows, _USER_THEN_ITEM)
        (senders, receivers), kinds = rows.T, store.is_item
        if kinds is not None and (alike := kinds[senders] == kinds[receivers]).any():
            raise InputError(f"The edge {given[alike][0].tolist()} must join a user and an item.")
        wanted = self._completed(
            EdgeColumns(
                senders,
                receivers,
                checks.weights(change.weights, len(given), store.weights is not None),
                checks.edge_data(change.edge_data, len(given), store.edges.data),
            )
        )
        if not len(present := self._between(senders, receivers)):
            return store.change_edges(present, wanted)
        is_spare, is_new = _unmatched(store.edges.take(present), wanted)
        if change.may_overwrite:
            return store.change_edges(present[is_spare], wanted.take(is_new))
        if is_spare.any() and not self.rules.has_repeats:
            ends = store.senders[present[is_spare]], store.receivers[present[is_spare]]
            if (clashes := sets.are_in(codes(*ends), codes(*wanted[:2]))).any():
                raise InputError(
                    f"The edge {self.named(*(end[clashes][0] for end in ends))} is there already, "
                    "with another weight or other data. To change it, call `update`."
                )
        return store.change_edges(present[:0], wanted.take(is_new))

    def _completed(self, edges: EdgeColumns) -> EdgeColumns:
        """Returns the edges to store: with reverses added and repeats dropped, as the rules say."""
        if self.rules.simplifies:
            are_ratings = self.store.is_item is not None
            senders, receivers, weights, _ = simplify(*edges[:3], self.rules.directed, are_ratings)
            return EdgeColumns(senders, receivers, weights)
        if not self.rules.directed:
            count, back = len(edges.senders), np.flatnonzero(_lacks_reverse(*edges[:2]))
            both = edges.take(np.r_[np.arange(count), back])
            both.senders[count:] = edges.receivers[back]
            both.receivers[count:] = edges.senders[back]
            edges = both
        if self.rules.has_repeats:
            return edges
        edges = edges.take(np.sort(np.unique(_identities(edges), return_index=True)[1]))
        _, firsts, counts = np.unique(codes(*edges[:2]), return_index=True, return_counts=True)
        if len(twice := firsts[counts > 1]):
            raise InputError(
                f"The edge {self.named(edges.senders[twice[0]], edges.receivers[twice[0]])} is "
                "given twice, with different weights or data."
            )
        return edges

    def _between(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """Returns the stored edges that join these pairs, in either direction if undirected."""
        if not self.rules.directed:
            senders, receivers = np.r_[senders, receivers], np.r_[receivers, senders]
        return self.store.edges_between(senders, receivers)

    def named(self, *rows: int) -> str:
        """Formats the ids of these rows for an error message."""
        ids = self.ids.of_rows.values[list(rows)].tolist()
        return f"{ids if len(ids) > 1 else ids[0]!r:.130}"


def _lacks_reverse(senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
    return ~sets.are_in(codes(receivers, senders), codes(senders, receivers))


def _identities(edges: EdgeColumns) -> np.ndarray:
    """Returns a sortable key for each edge: the bytes of its ends, its weight and its data."""
    columns = [codes(*edges[:2]), *jax.tree.leaves((edges.weights, edges.data))]
    flat = (column.reshape(len(column), np.prod(column.shape[1:], dtype=int)) for column in columns)
    table = np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in flat])
    return table.view(f"V{table.shape[1]}").ravel()


def _unmatched(present: EdgeColumns, wanted: EdgeColumns) -> tuple[np.ndarray, np.ndarray]:
    """Pairs off identical edges one to one, and returns a mask of the leftovers on each side.

    The first mask has the `present` edges that are not wanted, and the second the `wanted` edges
    that are not present. An edge that is wanted twice and present once is left over once.
    """
    count = len(present.senders)
    _, kinds = np.unique(np.r_[_identities(present), _identities(wanted)], return_inverse=True)

    def beyond(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        order, copy = np.argsort(own, kind="stable"), np.empty(len(own), int)
        copy[order] = np.arange(len(own)) - np.searchsorted(own[order], own[order])
        return copy >= np.bincount(other, minlength=len(kinds))[own]

    return beyond(kinds[:count], kinds[count:]), beyond(kinds[count:], kinds[:count])
