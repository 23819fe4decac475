"""The `Predictor`, which a service keeps in memory to update a graph and score its nodes.

This module holds the public methods and the locking. `LiveGraph` applies the changes, and `Scorer`
runs the model.
"""

import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import chex
import jax
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jax_filler import storage
from jax_filler.core import Model, Params, check_node_outputs, output_width
from jax_filler.core.blocks import InBlocks
from jax_filler.datasets import Dataset, Schema
from jax_filler.datasets.schema import NODE, from_token
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.graph.periods import LaterNodes
from jax_filler.heads import recorded_task
from jax_filler.heads.ranking import Proposals, check_count
from jax_filler.params import StoredTable, schema_of
from jax_filler.params.staleness import check_not_stale
from jax_filler.serving import reading, saving
from jax_filler.serving.drifting import Drift, checked_profile, compare, with_unfit
from jax_filler.serving.live import Change, LiveGraph, Snapshot
from jax_filler.serving.scoring import Scorer, screen_of
from jax_filler.storage import Saved
from jax_filler.support.pyg_modules import is_from_torch

if TYPE_CHECKING:
    import pandas as pd

Ids: TypeAlias = ArrayLike | str | Iterable[object]
Rows: TypeAlias = "Ids | scipy.sparse.sparray | pd.DataFrame | Mapping[str, object]"


class Predictor:
    """Holds a model and a graph that changes, and scores nodes from their neighbourhoods alone.

    The outputs are those that `model.apply` gives on the whole graph. Several threads may share a
    predictor. Each call takes effect completely or not at all, even if it is interrupted, and
    repeating a call changes nothing.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`. For the latter, the predictor
            measures how many hops its output depends on.
        params: the params of one seed, with or without corrections.
        graph: a single graph, with its features preprocessed as in training. It is copied.
        directed: whether edges are taken as given. Otherwise each one also stands for its reverse.
            By default this is true if `graph` has an edge without its reverse.
        ids: a string or an integer for each node. By default a node's id is its number. If `ids`
            are given for a graph of users and items, each kind has its own set of ids: calls say
            which kind they mean with `is_item`, and an edge is `(user, item)`.

    Example:
        >>> predictor = jf.Predictor(model, params, graph, ids=[f"n{k}" for k in range(2000)])
        >>> new = predictor.add(data.graph.nodes[:1], edges=[("ann", "n3")], ids=["ann"])
        >>> predictor.remove(["n7"])
        >>> predictor.predict(["ann", "n3"]).shape
        (2, 6)
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        graph: GraphLike,
        *,
        directed: bool | None = None,
        ids: Ids | None = None,
    ) -> None:
        _refuse_torch(model, params)
        _check_not_forked()
        graph = prepare(graph)
        schema = _fitting_schema(params, graph)
        if directed is None and schema is not None and schema.directed:
            directed = True
        graph, first = _first_graph(graph, ids, directed)
        if first.rules.directed:
            schema = (schema or Schema()).changed(directed=True)
        saved = Saved(None, params, None, None, None, recorded_task(params), schema)
        self._start(_with_model(saved, model), graph, first)

    @classmethod
    def from_saved(
        cls,
        saved: Saved | str | os.PathLike[str],
        dataset: Dataset | str | os.PathLike[str] | None = None,
        *,
        model: Model | None = None,
        outputs_for: Dataset | None = None,
        **options: object,
    ) -> Self:
        """Builds a predictor that takes the dataset's own ids, and raw rows for new nodes.

        It turns the rows into features in the same way as in training.

        Args:
            saved: the path of a saved model, or the result of `jax_filler.load`.
            dataset: a name or path that `datasets.load` takes, or a dataset that was read with
                `columns=saved.columns`.
            model: your own model, if the file holds no architecture.
            outputs_for: the dataset for whose nodes the outputs were stored. It is needed for a
                model of stored outputs when the graph comes from tables.
            **options: options of `datasets.load`. Without a `dataset`, they are options of
                `from_tables`, such as `nodes` and `edges`.
        """
        _check_not_forked()
        saved = _with_model(saved if isinstance(saved, Saved) else storage.load(saved), model)
        data = reading.read_dataset(saved, dataset, options)
        graph = reading.graph_for(saved, data)
        if StoredTable.of(saved.params):
            graph = reading.with_stored_rows(graph, data, outputs_for)
        graph, first = _first_graph(graph, data.node_ids, saved.directed or None)
        are_apart = first.naming.are_apart and bool(data.columns and data.columns.has_two_tables)
        naming = first.naming._replace(
            are_apart=are_apart, is_tidied=bool(data.columns and data.columns.features)
        )
        reads_data = first.contents.edges.data is not None and not hasattr(saved.model, "layers")
        rules = first.rules._replace(simplifies=not reads_data)
        saved = reading.with_schema_of(saved, data)
        first = first.with_unfit(reading.packed_unfit(saved.columns, data.unfit, len(first.ids)))
        return cls._started(saved, graph, first._replace(naming=naming, rules=rules))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, model: Model | None = None, like: object = None
    ) -> Self:
        """Reads a predictor that `save` wrote. No code in the file is run.

        Args:
            path: the file to read.
            model: your own model, attached again with the same sites.
            like: params of the same structure, if `jax_filler.load` would need them as a template.
        """
        _check_not_forked()
        saved, first = saving.read(Path(path).expanduser(), like)
        return cls._started(_with_model(saved, model), first.contents.as_graph(), first)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model and the present graph as one file, atomically."""
        with self._saving:  # Otherwise an older snapshot could overwrite a newer one.
            with self._lock:
                snapshot = self._present().snapshot()
            saving.write(Path(path).expanduser(), self._saved, snapshot)

    @property
    def directed(self) -> bool:
        """Whether edges are taken as given, without adding their reverses."""
        return self._live.rules.directed

    @property
    def num_nodes(self) -> int:
        """The number that the next new node gets, or `len(self)` if the nodes have `ids`.

        The number of a removed node is not handed out again, so this can exceed `len(self)`.
        """
        with self._lock:
            live = self._present()
            return live.ids.naming.next_number or live.store.num_nodes

    def __len__(self) -> int:
        with self._lock:
            return self._present().store.num_nodes

    def __bool__(self) -> bool:
        return True

    def has(self, ids: "Rows", *, is_item: ArrayLike | None = None) -> np.ndarray:
        """Returns, for each id, whether the graph has that node."""
        asked = reading.read_ids(self._saved.columns, ids, is_item)
        with self._lock:
            return self._present().find("ids", asked, is_item)[1] >= 0

    def graph(self) -> tuple[Graph, np.ndarray]:
        """Returns a copy of the present graph, and the id of each of its nodes.

        Use it to harden the model again, or to list suspect edges.
        """
        _check_not_forked()
        with self._lock:
            snapshot = self._present().snapshot()
        graph = dataclasses.replace(
            snapshot.contents.as_graph(), schema=schema_of(self._saved.params)
        )
        return graph, snapshot.naming.typed(snapshot.ids)

    def add(
        self,
        nodes: "Rows | None" = None,
        edges: "Rows | None" = None,
        *,
        ids: Ids | None = None,
        is_item: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        edge_data: chex.ArrayTree | None = None,
    ) -> np.ndarray:
        """Adds the nodes and edges that are not there yet. Returns the ids of `nodes`.

        The call is refused if a node or an edge is there already with other features, another
        weight or other data. Use `update` to change those.

        Args:
            nodes: `[count, features]`, dense or sparse. If the model was trained on tables, they
                may be raw rows: a DataFrame or a dict for each row, with the training table's
                columns. After `from_saved` they must be, unless the features are plain numbers.
            edges: `[count, 2]`, the ids of each edge's sender and receiver, which may be old or new
                nodes. They may also be rows like those of the training graph's table of edges.
            ids: the ids of `nodes`, unless one of their columns has them. Numbered nodes get the
                next numbers by default, so passing the same rows again then adds new nodes again.
            is_item: in a graph of users and items, whether `nodes` are items. Give one value for
                all of them, or one for each.
            weights: `[count]`, the weights of `edges`, if the graph has weights.
            edge_data: the rows of `graph.edges` for the new edges, if the graph has such data for
                your model to read.
        """
        return self._apply(Change(nodes, ids, is_item, edges, weights, edge_data))

    def update(
        self,
        nodes: "Rows | None" = None,
        edges: "Rows | None" = None,
        *,
        ids: Ids | None = None,
        is_item: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        edge_data: chex.ArrayTree | None = None,
        remove_edges: "Rows | None" = None,
    ) -> np.ndarray:
        """Adds nodes and edges as `add` does, but overwrites those that are there already.

        The edges in `remove_edges` are removed first, in the same atomic step.
        """
        change = Change(nodes, ids, is_item, edges, weights, edge_data, may_overwrite=True)
        return self._apply(change._replace(remove_edges=remove_edges))

    def remove(
        self,
        nodes: "Rows | None" = None,
        edges: "Rows | None" = None,
        *,
        is_item: ArrayLike | None = None,
    ) -> None:
        """Removes these `edges`, and these `nodes` together with all their edges.

        The nodes are given by their ids, or as rows with a column of ids, as in `predict` and
        `has`. Nodes and edges that are not in the graph are ignored.
        """
        self._apply(Change(is_item=is_item, remove_nodes=nodes, remove_edges=edges))

    def predict(self, ids: "Rows", *, is_item: ArrayLike | None = None) -> np.ndarray:
        """Returns the model's outputs for these nodes, `[*ids.shape, width]`."""
        _check_not_forked()
        asked = reading.read_ids(self._saved.columns, ids, is_item)
        with self._lock:
            return self._scorer.outputs(self._present().rows_of(asked, is_item))

    def propose(self, ids: "Rows", k: int = 10, *, is_item: ArrayLike | None = None) -> Proposals:
        """Returns the `k` likeliest new links of each node, for a link prediction model.

        The result is what `recommend` gives on the whole graph, but with ids as the `targets`.
        Where the candidates run out, a target is None, or -1 if the nodes are numbered. The first
        call after a change computes the embeddings of all candidates.
        """
        check_count(k)
        _check_not_forked()
        asked = reading.read_ids(self._saved.columns, ids, is_item)
        if (task := recorded_task(self._saved.params)) not in (None, "link"):
            raise InputError(f"Only a link model proposes links, but this one is for {task!r}.")
        with self._lock:
            live = self._present()
            rows = live.rows_of(asked, is_item)
            targets, scores = self._scorer.proposals(rows.ravel(), k)
            named = live.ids.of_rows.values[targets]
            named[targets < 0] = None if live.ids.naming.next_number is None else -1
            shape = *rows.shape, k
            return Proposals(live.ids.naming.typed(named).reshape(shape), scores.reshape(shape))

    def drift(self) -> Drift:
        """Returns what `jax_filler.drift` reports for the present graph.

        It also counts the *unfit* cells of rows from tables: those with no feature of their own,
        such as a category that training never met.
        """
        profile = checked_profile(self._saved.params)
        with self._lock:
            store = self._present().store
            present = np.flatnonzero(store.is_node.values)
            rows, unfit = store.features.take(present), store.nodes.unfit.values[present]
            items = 0 if store.is_item is None else int(store.is_item[present].sum())
            degree = store.unscreened_degree()
            share = None if store.screening is None else store.screening.share
        names = self._saved.feature_names or (self._saved.columns or Schema()).feature_names
        found = compare(profile, degree, rows, share, names)
        sizes = {NODE: len(present), "user": len(present) - items, "item": items}
        return with_unfit(found, self._saved.columns, unfit, sizes)

    @classmethod
    def _started(cls, saved: Saved, graph: Graph, first: Snapshot) -> Self:
        """Builds a predictor from a ready snapshot, without going through `__init__`."""
        predictor = cls.__new__(cls)
        predictor._start(saved, graph, first)
        return predictor

    def _start(self, saved: Saved, graph: Graph, first: Snapshot) -> None:
        """Checks that the model, the params and the graph fit together, and sets up the state."""
        check_not_stale(saved.params)
        model: Any = saved.model.model if isinstance(saved.model, InBlocks) else saved.model
        check_node_outputs(model, "A Predictor")
        width = output_width(model, saved.params, graph)
        jax.eval_shape(model.apply, saved.params, graph)  # This raises if they do not fit.
        if hasattr(model, "layers"):  # A stack of layers reads neither edge data nor globals.
            edges = first.contents.edges._replace(data=None)
            first = first._replace(contents=first.contents._replace(edges=edges, globals=None))
        if saved.columns and first.contents.edges.weights is first.contents.edges.data is None:
            unweighted = dataclasses.replace(saved.columns, weight_column=None)
            saved = dataclasses.replace(saved, columns=unweighted)
        if first.contents.nodes.unfit is None:
            first = first.with_unfit(reading.packed_unfit(saved.columns, {}, len(first.ids)))
        self._saved = dataclasses.replace(saved, model=model)
        self._live = LiveGraph(first, screen_of(saved.params))
        self._scorer = Scorer(model, saved.params, self._live, width)
        self._num_features = graph.nodes.shape[1]
        self._takes_only_rows = first.naming.is_tidied
        self._make_locks()
        _PREDICTORS.add(self)
        _STARTED.set()

    def _make_locks(self) -> None:
        self._lock, self._saving = threading.Lock(), threading.Lock()

    def _present(self) -> LiveGraph:
        """Returns the live graph with any unfinished request undone. The caller holds the lock."""
        self._live.restore()
        return self._live

    def _apply(self, change: Change) -> np.ndarray:
        change = reading.read_change(self._saved, change, self._num_features, self._takes_only_rows)
        with self._lock:
            ids = self._present().apply(change)
            self._scorer.forget()
            return ids


_PREDICTORS: "weakref.WeakSet[Predictor]" = weakref.WeakSet()
_STARTED, _FORKED = threading.Event(), threading.Event()


def _after_fork() -> None:
    """Runs in a forked child, which has none of the parent's threads, and so none of JAX's.

    Another thread may have held a predictor's lock. The journal undoes whatever it left unfinished.
    """
    for predictor in _PREDICTORS:
        predictor._make_locks()
    if _STARTED.is_set():
        _FORKED.set()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_after_fork)


def _check_not_forked() -> None:
    if _FORKED.is_set():
        raise InputError(
            "This process was forked after a Predictor had started JAX, which would hang here. "
            "Load the Predictor after the fork, as gunicorn does without --preload, or start "
            "workers with multiprocessing's 'spawn'."
        )


def _fitting_schema(params: Params, graph: Graph) -> Schema | None:
    """Returns the schema of the params or else of the graph, if it has the graph's width."""
    schema = from_token(schema_of(params) or graph.schema)
    return schema if schema and schema.width in (0, graph.nodes.shape[1]) else None


def _first_graph(
    graph: GraphLike, ids: Ids | None, directed: bool | None
) -> tuple[Graph, Snapshot]:
    """Returns the graph that a predictor starts from, prepared and in one piece, and its copy."""
    graph = prepare(graph).on_host()
    if len(graph.whole.n_node) != 1:
        raise InputError("A Predictor takes a single graph, neither batched nor padded.")
    if isinstance(period := graph.whole.globals, LaterNodes):  # New nodes come after this period.
        directed = period.directed if directed is None else directed
        graph = dataclasses.replace(graph, origin=graph.whole._replace(globals=None))
    return graph, Snapshot.of(graph, ids, directed)


def _refuse_torch(*given: object) -> None:
    if any(map(is_from_torch, given)):
        raise InputError(
            "A Predictor runs JAX models, not a PyTorch module or its state dict. Serve a hardened "
            "module by calling it, and watch its graph with `jax_filler.drift(module, data)`. For "
            "a Predictor, bring the original module to JAX with `jax_filler.adapters.from_pyg`, "
            "or its outputs with `from_outputs`, and harden that."
        )


def _with_model(saved: Saved, model: Any) -> Saved:
    _refuse_torch(model)
    if model is None and saved.model is None:
        raise InputError("The file has weights but no architecture. Pass your own as `model`.")
    return saved if model is None else dataclasses.replace(saved, model=model)
