"""A graph in Python's containers, which takes the same requests as a predictor."""

import dataclasses

import jax
import jraph
import numpy as np

import jax_filler as jf
from jax_filler.core import predict
from tests import toy

MOST_NODES, MOST_EDGES = 200, 2000


def corrected(model, params, graph, task="multiclass"):
    """With every correction of a layer. FILLER's is the paper's, which reads the mean degree."""
    params = jf.with_zero_buffer(model, jf.with_zero_filler(model, params, graph), graph)
    sites = jax.tree.map(abs, toy.randomised(params["corrections"]))
    return jf.fit_backfill(model, {**params, "corrections": sites}, graph, ridge=1.0, task=task)[0]


def users_model(graph, pools=False):
    """It reads a number on each edge, and out-degrees."""

    def apply(weights, graph):
        h = graph.nodes @ weights

        def spread(h):
            sent = jax.ops.segment_sum(1.0 + 0 * graph.senders, graph.senders, h.shape[0])
            messages = (h / (1 + sent[:, None]))[graph.senders] * graph.edges
            return jax.ops.segment_sum(messages, graph.receivers, h.shape[0])

        h = jf.adapters.site("twice", lambda h: h + spread(spread(h)))(h)
        return h + h.max(axis=0) if pools else h

    return jf.adapters.from_apply(apply, toy.features(6, width=3), graph)


def features_of(groups, rng):
    rows = 2 * np.eye(3, 6)[groups] + rng.normal(0, 0.4, (len(groups), 6))
    return np.float32(rows * (abs(rows) > 0.2))


class Reference:
    """A node's key is `(is_item, id)`. Its first edges join nodes with like features.

    `values` says what an edge's number is: `"weights"`, `"edge_data"` or None.
    """

    def __init__(self, *, named=False, two_kinds=False, directed=False, repeats=False, values=None):
        self.named, self.two_kinds, self.values = named, two_kinds, values
        self.directed, self.repeats = directed, repeats
        self.rng, self.next_number, self.removed = np.random.default_rng(0), 0, []
        keys = [self.new_key(number % 2 == 1) for number in range(84)]
        rows = features_of(np.arange(84) % 3, self.rng)
        self.nodes = {key: (rows[number], number) for number, key in enumerate(keys)}
        self.edges = {}
        while len(self.edges) < 320:
            first, second = self.pair(keys[self.rng.integers(3) :: 3])
            self.put(first, second, [self.value()])
        if repeats:
            self.put(first, second, [self.value(), self.value()])

    def new_key(self, is_item):
        """Named users and items share most of their ids."""
        number, self.next_number = self.next_number, self.next_number + 1
        name = f"n{number // 2 if self.two_kinds else number}" if self.named else number
        key = self.two_kinds and is_item, name
        return self.new_key(is_item) if key in getattr(self, "nodes", ()) else key

    def pair(self, keys=None):
        keys = list(self.nodes) if keys is None else keys
        sides = [[key for key in keys if key[0] == (self.two_kinds and kind)] for kind in (0, 1)]
        return tuple(side[self.rng.integers(len(side))] for side in sides)

    def value(self):
        return np.float32(self.rng.random() if self.values else 1)

    def put(self, first, second, values):
        self.edges[first, second] = values
        if not self.directed:
            self.edges[second, first] = values

    def graph(self, padded=False, **options):
        """With `padded`, every step has the same shapes."""
        place = {key: row for row, key in enumerate(self.nodes)}
        listed = [(place[s], place[r], v) for (s, r), values in self.edges.items() for v in values]
        senders, receivers, values = map(np.array, zip(*listed, strict=True))
        rows, numbers = map(np.array, zip(*self.nodes.values(), strict=True))
        plain = toy.graph_of(senders, receivers, rows)._replace(edges=values[:, None])
        marks = {"numbers": np.int32(numbers), "is_item": np.array([k[0] for k in self.nodes])}
        if padded:
            plain = jraph.pad_with_graphs(plain, MOST_NODES, MOST_EDGES)
            marks = {name: np.resize(mark, MOST_NODES) for name, mark in marks.items()}
        weights = plain.edges if self.values == "weights" else False
        plain = plain if self.values == "edge_data" else plain._replace(edges=None)
        graph = jf.prepare(plain, padded=padded, weights=weights, **options)
        return dataclasses.replace(graph, **marks | ({} if self.two_kinds else {"is_item": None}))

    def predictor(self, model, params, **options):
        ids = [key[1] for key in self.nodes] if self.named else None
        return jf.Predictor(model, params, self.graph(**options), ids=ids)

    def outputs(self, model, params):
        graph = self.graph(padded=True, sparse_features=False)
        return np.asarray(predict(model, params, graph))[: len(self.nodes)]

    def naming(self, keys):
        kinds = np.array([key[0] for key in keys], bool) if self.two_kinds else None
        return [key[1] for key in keys], kinds

    def some_nodes(self, most):
        keys = list(self.nodes)
        return [
            keys[at] for at in self.rng.permutation(len(keys))[: self.rng.integers(1, most + 1)]
        ]

    def some_edges(self, most):
        pairs = list(self.edges)
        chosen = [pairs[at] for at in self.rng.permutation(len(pairs))[:most]]
        return list({frozenset(p): p[::-1] if p[0][0] else p for p in chosen}.values())

    def request(self):
        """Makes a random change, and returns the name and the arguments of the call for it."""
        steps = [self._add_nodes, self._add_edges, self._update, self._remove_edges]
        return [*steps, self._remove_nodes][self.rng.integers(5)]()

    def _add_nodes(self):
        """One may come back, and is then new."""
        keys = [self.new_key(bool(self.rng.integers(2))) for _ in range(self.rng.integers(1, 4))]
        keys += [key for key in self.removed[-1:] if key not in (*self.nodes, *keys)]
        keys = list(dict.fromkeys(keys))
        rows = features_of(self.rng.integers(0, 3, len(keys)), self.rng)
        self.nodes |= {key: (row, -1) for key, row in zip(keys, rows, strict=True)}
        own = [pair for _ in range(200) if set(pair := self.pair()) & set(keys)][:6]
        ids, kinds = self.naming(keys)
        return "add", {"nodes": rows, "ids": ids, "is_item": kinds, **self._added(own)}

    def _add_edges(self):
        """Random ones, which a screen suspects, some that are there, and a loop."""
        loops = [(key, key) for key in self.some_nodes(1) if not self.two_kinds]
        return "add", self._added([self.pair() for _ in range(20)] + self.some_edges(2) + loops)

    def _added(self, pairs):
        pairs = list({frozenset(pair): pair for pair in pairs}.values())
        for pair in pairs:
            if pair not in self.edges or (self.repeats and pair[0] != pair[1]):
                self.put(*pair, [*self.edges.get(pair, ()), self.value()])
        return self._listed(pairs)

    def _listed(self, pairs):
        listed = [(s[1], r[1], value) for s, r in pairs for value in self.edges[s, r]]
        values = np.float32([value for *_, value in listed])
        given = {"weights": values, "edge_data": values[:, None]}
        return {"edges": [row[:2] for row in listed]} | {
            name: given[name] for name in given if name == self.values
        }

    def _update(self):
        gone, keys, pairs = self._remove_edges()[1]["edges"], self.some_nodes(3), self.some_edges(3)
        rows = features_of(self.rng.integers(0, 3, len(keys)), self.rng)
        self.nodes |= {key: (row, self.nodes[key][1]) for key, row in zip(keys, rows, strict=True)}
        for pair in pairs:
            self.put(*pair, [self.value()])
        ids, kinds = self.naming(keys)
        nodes = {"nodes": rows, "ids": ids, "is_item": kinds}
        return "update", {**nodes, **self._listed(pairs), "remove_edges": gone}

    def _remove_edges(self):
        pairs = [*self.some_edges(4), self.pair()]
        for pair in pairs:
            for one in (pair,) if self.directed else (pair, pair[::-1]):
                self.edges.pop(one, None)
        return "remove", {"edges": [(s[1], r[1]) for s, r in pairs]}

    def _remove_nodes(self):
        keys = self.some_nodes(4)
        self.removed += keys
        self.nodes = {key: node for key, node in self.nodes.items() if key not in keys}
        self.edges = {pair: v for pair, v in self.edges.items() if not set(pair) & set(keys)}
        ids, kinds = self.naming(keys)
        return "remove", {"nodes": ids, "is_item": kinds}
