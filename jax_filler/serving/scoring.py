"""Running a model on the neighbourhoods of some nodes of a store."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jax_filler import core
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.corrections import graph_kinds, without_profile
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads.ranking import Proposals, top_k
from jax_filler.methods.profile import active_screen
from jax_filler.methods.screen import Screen
from jax_filler.serving.blocks import LayerBlocks
from jax_filler.serving.live import LiveGraph
from jax_filler.serving.subgraphs import Subgraphs, count_hops

# More nodes than this go in parts, but in a few only, since each may reach most of the graph.
_AT_ONCE, _MOST_PARTS = 2048, 4


def screen_of(params: Params) -> Arrays | None:
    """The one correction of the graph that can follow it edge by edge."""
    if others := [name for name in graph_kinds(params) if name != Screen.name]:
        raise InputError(
            f"The correction {others[0]!r} changes the whole graph, which a Predictor cannot "
            "follow. Use `model.apply`."
        )
    return active_screen(params)


class Scorer:
    """It leaves the screen in `params` to the store."""

    def __init__(self, model: Any, params: Params, live: LiveGraph, width: int) -> None:
        params = core.without_graph_corrections(without_profile(params))
        self._model: Model = model
        self._params, self._live, self._width = jax.device_put(core.as_arrays(params)), live, width
        self._around: Callable[..., Graph]
        if hasattr(model, "layers"):
            self._around = LayerBlocks(len(model.layers(core.base_weights(params))))
        else:
            self._around = Subgraphs(count_hops(model, params, live.store))
        # For proposals: a revision of the graph, outputs by row, and which of those are known.
        self._kept: tuple[int, np.ndarray, np.ndarray] | None = None

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """`[*rows.shape, width]`."""
        distinct, places = np.unique(rows, return_inverse=True)
        outputs = np.zeros((len(distinct), self._width), np.float32)
        step = max(_AT_ONCE, -(-len(distinct) // _MOST_PARTS))
        for start in range(0, len(distinct), step):
            part = distinct[start : start + step]
            found = core.predict(self._model, self._params, self._around(self._live.store, part))
            outputs[start : start + step] = np.asarray(found)[: len(part)]
        if not (finite := np.isfinite(outputs).all(axis=1)).all():
            raise InputError(
                f"The outputs of node {self._live.named(distinct[finite.argmin()])} are not "
                "finite. Check the size of its and its neighbours' features."
            )
        return outputs[places.reshape(rows.shape)]

    def proposals(self, rows: np.ndarray, k: int) -> Proposals:
        """As `recommend`, with rows as the targets."""
        store = self._live.store
        kinds = np.zeros(store.num_rows, bool) if store.is_item is None else store.is_item
        found = Proposals(np.full((len(rows), k), -1), np.full((len(rows), k), -np.inf, np.float32))
        for kind in np.unique(kinds[rows]):
            asks = kinds[rows] == kind
            offered = np.flatnonzero(
                store.is_node.values & (store.is_item is None or kinds != kind)
            )
            queries, candidates = self.outputs(rows[asks]), self._kept_outputs(offered)
            best = top_k(queries, candidates, k, self._linked(rows[asks])[:, offered])
            found.targets[asks] = np.append(offered, -1)[best.targets]
            found.scores[asks] = best.scores
        return found

    def forget(self) -> None:
        """Frees what was kept of an earlier revision."""
        if self._kept is not None and self._kept[0] != self._live.revision:
            self._kept = None

    def _kept_outputs(self, rows: np.ndarray) -> np.ndarray:
        self.forget()
        if self._kept is None:
            count = self._live.store.num_rows
            empty = np.empty((count, self._width), np.float32), np.zeros(count, bool)
            self._kept = self._live.revision, *empty
        _, outputs, is_known = self._kept
        lacking = rows[~is_known[rows]]
        outputs[lacking] = self.outputs(lacking)
        is_known[lacking] = True
        return outputs[rows]

    def _linked(self, rows: np.ndarray) -> scipy.sparse.csr_array:
        """`[len(rows), all rows]`: themselves, and the nodes that they have an edge with."""
        store = self._live.store
        edges = store.edges_at(np.unique(rows), screened=False)
        ends = store.senders[edges], store.receivers[edges]
        pairs = np.concatenate([*ends, rows]), np.concatenate([*ends[::-1], rows])
        shape = store.num_rows, store.num_rows
        return scipy.sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape)[rows]
