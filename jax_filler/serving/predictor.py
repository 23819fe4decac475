"""The object that a service holds."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, as_arrays, output_width, predict
from jax_filler.core.blocks import InBlocks
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.graph.periods import LaterNodes
from jax_filler.serving.blocks import LayerBlocks
from jax_filler.serving.store import Store
from jax_filler.serving.subgraphs import Subgraphs, count_hops

_MOST_AT_ONCE = 2048


class Predictor:
    """Holds a model and a graph that grows, and scores nodes from their neighbourhoods alone.

    The result is that of `model.apply` on the whole graph. Neighbourhoods are padded to a few
    sizes, so any stream of requests compiles a handful of programs. Threads may share it.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`. How far that looks is measured.
        params: of one seed, with or without corrections.
        graph: one graph, with its features preprocessed as in training. It is copied.
        directed: whether `add` takes edges as they are. Otherwise it adds each one's reverse. By
            default, whether `graph` has an edge without its reverse.

    Example:
        >>> predictor = jf.Predictor(model, params, graph)
        >>> new = predictor.add(data.graph.nodes[:1], edges=[(2000, 3)])
        >>> predictor.predict(new).shape
        (1, 6)
    """

    def __init__(
        self, model: Model, params: Params, graph: GraphLike, *, directed: bool | None = None
    ) -> None:
        graph = prepare(graph)
        if len(graph.whole.n_node) != 1:
            raise InputError("A Predictor takes a single graph, neither batched nor padded.")
        if isinstance(period := graph.whole.globals, LaterNodes):  # new nodes come after it
            directed = period.directed if directed is None else directed
            graph = dataclasses.replace(graph, origin=graph.whole._replace(globals=None))
        self._model: Any = model.model if isinstance(model, InBlocks) else model
        self._params, self._store, self._lock = (
            jax.device_put(as_arrays(params)),
            Store(graph),
            threading.Lock(),
        )
        self._width = output_width(self._model, params, graph)
        store = self._store
        self._around: Callable[[np.ndarray], Graph]
        if hasattr(self._model, "layers"):
            self._around = LayerBlocks(store, len(self._model.layers(params)))
            store.edge_data = None  # a stack of layers reads none
        else:
            self._around = Subgraphs(store, count_hops(model, params, store))
        jax.eval_shape(self._model.apply, params, graph)  # raises if they do not fit
        pairs = np.stack([store.senders, store.receivers], axis=1)
        self._has_repeats = len(np.unique(_codes(pairs))) < len(pairs)
        self.directed = bool(_lacks_reverse(pairs).any()) if directed is None else directed

    @property
    def num_nodes(self) -> int:
        """Also the id of the next new node."""
        return self._store.num_nodes

    def add(
        self,
        nodes: ArrayLike | None = None,
        edges: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        edge_data: chex.ArrayTree | None = None,
    ) -> np.ndarray:
        """Adds nodes and edges, all of them or none. Returns the new nodes' ids.

        Args:
            nodes: `[count, features]`. They are numbered from `num_nodes`.
            edges: `[count, 2]`, as sender and receiver, among old and new nodes. One that is there
                already changes nothing, unless the first graph had repeated edges too.
            weights: `[count]`, if the graph has weights.
            edge_data: their rows of `graph.edges`, if that is there for your model to read.
        """
        with self._lock:
            store = self._store
            rows = _checked_rows(nodes, store.features.width)
            pairs = self._checked_ids("edges", () if edges is None else edges, len(rows))
            if pairs.size and (pairs.ndim != 2 or pairs.shape[1] != 2):
                raise InputError(f"edges must have the shape [count, 2], but has {pairs.shape}.")
            pairs = pairs.reshape(-1, 2)
            values = _checked_weights(weights, len(pairs), store.weights is not None)
            data = _checked_data(edge_data, len(pairs), store.edge_data)
            back = np.flatnonzero(_lacks_reverse(pairs) & (not self.directed))
            both = jax.tree.map(lambda table: np.concatenate([table, table[back]]), (values, data))
            pairs = np.concatenate([pairs, pairs[back, ::-1]])
            new = slice(None) if self._has_repeats else self._new_edges(pairs, both)
            store.append(rows, pairs[new], *jax.tree.map(lambda table: table[new], both))
            return np.arange(self.num_nodes - len(rows), self.num_nodes)

    def predict(self, ids: ArrayLike) -> np.ndarray:
        """The model's outputs for these nodes, `[*ids.shape, width]`."""
        with self._lock:
            ids = self._checked_ids("ids", ids)
            distinct, places = np.unique(ids, return_inverse=True)
            outputs = np.zeros((len(distinct), self._width), np.float32)
            for start in range(0, len(distinct), _MOST_AT_ONCE):
                part = distinct[start : start + _MOST_AT_ONCE]
                found = predict(self._model, self._params, self._around(part))
                outputs[start : start + len(part)] = np.asarray(found)[: len(part)]
        if not (finite := np.isfinite(outputs).all(axis=1)).all():
            raise InputError(
                f"The outputs of node {distinct[finite.argmin()]} are not finite. Check the size "
                "of its and its neighbours' features."
            )
        return outputs[places.reshape(ids.shape)]

    def _new_edges(self, pairs: np.ndarray, values: Any) -> np.ndarray:
        """The positions of those that come for the first time. Repeats must have equal `values`."""
        store, receivers = self._store, np.unique(pairs[:, 1])
        near = store.into.of(receivers[receivers < store.num_nodes])[0]
        known = np.column_stack([store.senders[near], store.receivers[near]])
        _, firsts, which = np.unique(_codes(np.concatenate([known, pairs])), True, True)
        firsts = firsts[which[len(near) :]]
        weights = np.ones(len(near)) if store.weights is None else store.weights[near]
        stored = weights, jax.tree.map(lambda table: table.values[near], store.edge_data)
        for old, new in zip(jax.tree.leaves(stored), jax.tree.leaves(values), strict=True):
            if len(differing := np.argwhere(np.concatenate([old, new])[firsts] != new)):
                raise InputError(
                    f"The edge {pairs[differing[0, 0]].tolist()} is there already, with another "
                    "weight or other data. An edge cannot be changed."
                )
        return np.flatnonzero(firsts == len(near) + np.arange(len(pairs)))

    def _checked_ids(self, name: str, ids: Any, new: int = 0) -> np.ndarray:
        ids = _as_array(name, ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise InputError(f"{name} must hold integer node ids, but holds {ids.dtype}.")
        known = (ids >= 0) & (ids < self.num_nodes + new)
        is_hidden = ~self._store.is_node.values.take(ids.astype(np.int64), mode="clip")
        if (unknown := ~known | (is_hidden & (ids < self.num_nodes))).any():
            raise InputError(
                f"{name} has the unknown node {ids[unknown].flat[0]}. Ids run from 0 to "
                f"{self.num_nodes + new - 1}, without any hidden nodes."
            )
        return ids.astype(np.int64)


def _codes(pairs: np.ndarray) -> np.ndarray:
    return pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1]


def _lacks_reverse(pairs: np.ndarray) -> np.ndarray:
    return ~np.isin(_codes(pairs[:, ::-1]), _codes(pairs))


def _as_array(name: str, values: Any, dtype: Any = None) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def _checked_rows(nodes: Any, width: int) -> np.ndarray:
    rows = _as_array("nodes", np.zeros((0, width)) if nodes is None else nodes, np.float32)
    if rows.ndim != 2 or rows.shape[1] != width:
        raise InputError(f"nodes must have the shape [count, {width}], but has {rows.shape}.")
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise InputError(f"Feature {column} of new node {row} is {rows[row, column]} in float32.")
    return rows


def _checked_weights(weights: Any, count: int, is_weighted: bool) -> np.ndarray:
    if count and is_weighted != (weights is not None):
        raise InputError(f"The graph has {'' if is_weighted else 'no '}weights, so new edges too.")
    values = _as_array("weights", np.ones(count) if weights is None else weights, np.float32)
    if values.shape != (count,) or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"weights must be {count} finite numbers of 0 or more, one for each edge.")
    return values


def _checked_data(data: Any, count: int, stored: Any) -> Any:
    if stored is None or not count:
        return jax.tree.map(lambda table: table.values[:0], stored)
    structure: Any
    leaves, structure = jax.tree.flatten(stored)
    shapes = [(count, *table.values.shape[1:]) for table in leaves]
    given, found = jax.tree.flatten(data)
    if structure != found or list(map(np.shape, given)) != shapes:
        raise InputError(f"edge_data must be like `graph.edges`, with arrays of shape {shapes}.")
    given = [
        _as_array("edge_data", new, table.values.dtype)
        for new, table in zip(given, leaves, strict=True)
    ]
    if not all(np.isfinite(table).all() for table in given):
        raise InputError("edge_data must be finite.")
    return structure.unflatten(given)
