"""Computes a model's outputs and link proposals for some nodes of a live graph.

The model runs on the nodes' neighbourhood only, which `blocks` or `subgraphs` cuts from the store.
Nodes are given by their rows in the store; the `Predictor` translates them from and to ids.
"""

from collections.abc import Callable

import jax
import numpy as np
import scipy.sparse

from jax_filler import core
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.corrections import graph_kinds
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads.ranking import Proposals, top_k
from jax_filler.methods.profile import active_screen
from jax_filler.methods.screen import Screen
from jax_filler.params import without_profile
from jax_filler.serving.blocks import LayerBlocks
from jax_filler.serving.live import LiveGraph
from jax_filler.serving.subgraphs import Subgraphs, count_hops

# A larger request is split, but into few parts, since each part may reach most of the graph.
_AT_ONCE, _MOST_PARTS = 2048, 4


def screen_of(params: Params) -> Arrays | None:
    """Returns the arrays of the params' screen, or None if there is none or its strength is 0.

    The screen drops edges that look wrong. It is the only correction of the graph that can be kept
    up to date edge by edge, so params that have another one are refused.
    """
    if others := [name for name in graph_kinds(params) if name != Screen.name]:
        raise InputError(
            f"The correction {others[0]!r} changes the whole graph, which a Predictor cannot "
            "follow. Use `model.apply`."
        )
    return active_screen(params)


class Scorer:
    """Runs a model on neighbourhoods in a live graph. `width` is its number of outputs for a node.

    The screen is taken out of `params`, because the store already leaves out the edges that the
    screen drops.
    """

    def __init__(self, model: Model, params: Params, live: LiveGraph, width: int) -> None:
        params = core.without_graph_corrections(without_profile(params))
        self._model: Model = model
        self._params, self._live, self._width = jax.device_put(params), live, width
        self._around: Callable[..., Graph]
        if hasattr(model, "layers"):
            self._around = LayerBlocks(len(model.layers(core.base_weights(params))))
        else:
            self._around = Subgraphs(count_hops(model, params, live.store))
        # The cache for proposals: the graph's revision, outputs by row, and a mask of known rows.
        self._kept: tuple[int, np.ndarray, np.ndarray] | None = None

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows' outputs, `[*rows.shape, width]`. Raises if one is not finite."""
        distinct, places = np.unique(rows, return_inverse=True)
        outputs = self._computed(distinct)
        if not (finite := np.isfinite(outputs).all(axis=1)).all():
            raise InputError(
                f"The outputs of node {self._live.named(distinct[finite.argmin()])} are not "
                "finite. Check the size of its and its neighbours' features."
            )
        return outputs[places.reshape(rows.shape)]

    def _computed(self, distinct: np.ndarray) -> np.ndarray:
        """Runs the model for these rows, none of which may be repeated."""
        outputs = np.zeros((len(distinct), self._width), np.float32)
        step = max(_AT_ONCE, -(-len(distinct) // _MOST_PARTS))
        for start in range(0, len(distinct), step):
            part = distinct[start : start + step]
            found = core.predict(self._model, self._params, self._around(self._live.store, part))
            outputs[start : start + step] = np.asarray(found)[: len(part)]
        return outputs

    def proposals(self, rows: np.ndarray, k: int) -> Proposals:
        """Returns each row's `k` best new links as `recommend` does, with rows as the targets."""
        store = self._live.store
        kinds = np.zeros(store.num_rows, bool) if store.is_item is None else store.is_item
        found = Proposals(np.full((len(rows), k), -1), np.full((len(rows), k), -np.inf, np.float32))
        for kind in np.unique(kinds[rows]):
            asks = kinds[rows] == kind
            offered = np.flatnonzero(
                store.is_node.values & (store.is_item is None or kinds != kind)
            )
            queries, candidates = self.outputs(rows[asks]), self._kept_outputs(offered)
            is_sound = np.isfinite(candidates).all(axis=1)  # One node must not fail all requests.
            offered, candidates = offered[is_sound], candidates[is_sound]
            best = top_k(queries, candidates, k, self._linked(rows[asks])[:, offered].nonzero())
            found.targets[asks] = np.append(offered, -1)[best.targets]
            found.scores[asks] = best.scores
        return found

    def forget(self) -> None:
        """Frees the cached outputs if the graph has changed since they were computed."""
        if self._kept is not None and self._kept[0] != self._live.revision:
            self._kept = None

    def _kept_outputs(self, rows: np.ndarray) -> np.ndarray:
        """Returns the outputs of these rows, and computes only those that are not in the cache."""
        self.forget()
        if self._kept is None:
            count = self._live.store.num_rows
            empty = np.empty((count, self._width), np.float32), np.zeros(count, bool)
            self._kept = self._live.revision, *empty
        _, outputs, is_known = self._kept
        lacking = rows[~is_known[rows]]
        outputs[lacking] = self._computed(lacking)
        is_known[lacking] = True
        return outputs[rows]

    def _linked(self, rows: np.ndarray) -> scipy.sparse.csr_array:
        """Returns the mask `[len(rows), store.num_rows]` of the targets not to propose to each row.

        They are the node itself, and the nodes that it has an edge with in either direction.
        """
        store = self._live.store
        edges = store.edges_at(np.unique(rows), screened=False)
        ends = store.senders[edges], store.receivers[edges]
        pairs = np.concatenate([*ends, rows]), np.concatenate([*ends[::-1], rows])
        shape = store.num_rows, store.num_rows
        return scipy.sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape)[rows]
