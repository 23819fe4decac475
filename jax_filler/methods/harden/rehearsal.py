"""Staging the expected shifts on validation nodes, and what each candidate predicts there."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler import core, progress
from jax_filler.core import Model, Params
from jax_filler.core.blocks import InBlocks
from jax_filler.core.corrections import (
    KINDS,
    OUTPUT,
    PLACES,
    STORED,
    at_strength,
    has_stored_outputs,
)
from jax_filler.errors import FitError, InputError
from jax_filler.evaluation import LEVELS, stage
from jax_filler.evaluation.scenarios import MOST_NEW_NODES
from jax_filler.evaluation.scoring import score_under_shift
from jax_filler.graph import Graph, Partitioned, receiver_block
from jax_filler.graph.changes import graph_change
from jax_filler.graph.features import scale_rows
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.method import Fitted, Job, Method

# The methods of a candidate, each with its strength. Without any, it is the model as it was.
Candidate = tuple[tuple[str, float], ...]
# The level at which nodes keep their edges, and have features far outside the training range.
OUT_OF_RANGE = -1.0

_STRETCH = 10
_ROWS_ROUNDED_TO = 256  # so that rounds share a program
# A trial fit that lacks fewer of the nodes is as good as one on the whole graph.
_NEGLIGIBLE_SHARE = 0.1


class _Round(NamedTuple):
    """One draw of the shifts. `nodes` are those whose outputs its validation `rows` need."""

    graphs: dict[tuple[str, float], Graph]  # by shift and level
    fits: dict[str, Fitted]
    rows: np.ndarray
    nodes: np.ndarray


class _Pass(NamedTuple):
    """The outputs for a round's nodes, and the graph that the layers saw."""

    outputs: np.ndarray
    graph: Graph


class Rehearsal:
    """Fits each method for a trial. An *entry* is one validation row at one level of one shift.

    Attributes:
        expect: the shifts. They are staged one at a time, and share the first one's level 0.
        rows: the validation row of each entry.
        shifts: its shift.
        levels: its level.
        degrees: the degree of its node at that level.
        methods: by name, those that could be fitted.
        notes: why a method is missing, or is no candidate.
    """

    def __init__(
        self,
        job: Job,
        reference: Reference,
        methods: Sequence[Method],
        expect: Sequence[str],
        rng: np.random.Generator,
    ) -> None:
        self.job, self.reference, self.expect = job, reference, tuple(expect)
        # A table's outputs can only change for nodes that it does not know.
        self._hides_nodes = "new-nodes" in expect or has_stored_outputs(job.params)
        self.methods = {method.name: method for method in methods}
        self.notes: list[str] = []
        self._rounds: list[_Round] = []
        self._passes: dict[Candidate, list[list[_Pass]]] = {}
        with progress.in_steps("trial fit", list(self._parts(rng))) as parts:
            entries = [entry for scored in parts for entry in self._stage(scored)]
        columns = map(np.concatenate, zip(*entries, strict=True))
        self.rows, self.shifts, self.levels, self.degrees = columns
        self._doubts = {n: f.doubt for r in self._rounds for n, f in r.fits.items() if f.doubt}
        self.notes += [f"{name} was left out. {doubt}" for name, doubt in self._doubts.items()]

    def candidates(self) -> list[Candidate]:
        """Each way to take at most one method at each place, at each strength. No repair first."""
        by_place: dict[str, list[Candidate]] = {place: [()] for place in PLACES}
        for name in (name for name in self.methods if name not in self._doubts):
            by_place[self._place(name)] += [((name, k),) for k in self.methods[name].strengths]
        return [sum(parts, ()) for parts in itertools.product(*by_place.values())]

    def outputs(self, candidate: Candidate) -> np.ndarray:
        """Its picked outputs, `[entries, width]`.

        In the order of `candidates`, a method at the output shares the model's passes before it.
        """
        outer = tuple(option for option in candidate if self._place(option[0]) == OUTPUT)
        passes = self._passes_of(candidate)
        return self._picked(map(partial(self._finish, outer), self._rounds, passes))

    def degrees_under(self, candidate: Candidate) -> np.ndarray:
        """`degrees`, after the candidate has corrected the graph."""
        passes, owners = self._passes_of(candidate), self.reference.owners
        return np.concatenate(
            [
                np.asarray(one.graph.degree)[owners[np.isin(self.reference.rows, part.rows)]]
                for part, by_level in zip(self._rounds, passes, strict=True)
                for one in by_level
            ]
        )

    def final_fits(self, names: Sequence[str]) -> dict[str, Fitted]:
        """Each method's last trial fit; those of these `names` as the whole graph gives them."""
        last = self._rounds[-1]
        hidden = len(np.unique(self.reference.owners[np.isin(self.reference.rows, last.rows)]))
        is_whole = hidden < _NEGLIGIBLE_SHARE * np.count_nonzero(self.job.graph.node_mask)
        fits = dict(last.fits)
        for name in () if is_whole or not self._hides_nodes else names:
            choices = fits[name].choices
            fits[name] = self.methods[name].fit(self.job, **choices)._replace(choices=choices)
        return fits

    def combined(self, params: Params, fits: Mapping[str, Fitted], candidate: Candidate) -> Params:
        """`params` with the candidate's corrections, each from its own fit."""
        for name, strength in candidate:
            params = with_share_of(params, fits[name].params, self._kind(name), strength)
        return params

    @property
    def _is_by_node(self) -> bool:
        return self.reference.head.is_by_node or not self.reference.has_labels

    def _kind(self, name: str) -> str:
        return str(self.methods[name].kind)

    def _place(self, name: str) -> str:
        return KINDS[self._kind(name)].place

    def _parts(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """New nodes are hidden a part at a time, so that a graph like the real one remains."""
        nodes, count, graph = rng.permutation(np.unique(self.reference.owners)), 1, self.job.graph
        if self._hides_nodes:
            most = max(int(MOST_NEW_NODES * np.count_nonzero(graph.node_mask)), 1)
            # A method that trains stops on the validation nodes that are not hidden.
            fewest = 1 + any(method.trains for method in self.methods.values())
            count = max(math.ceil(len(nodes) / most), fewest)
        for part in np.array_split(nodes, count):
            yield np.isin(np.arange(graph.num_nodes), part)

    def _stage(self, scored: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Adds a round for these nodes, and gives its entries level by level."""
        job, reference = self.job, self.reference
        first, seen, intact = self.expect[0], job.graph, job.graph
        if self._hides_nodes:
            new = stage("new-nodes", job.graph, scored, key=job.key)
            seen, scored, intact = new.training_graph, new.scored, job.graph.as_new(new.scored)
        graphs: dict[tuple[str, float], Graph] = {}
        for shift in self.expect:
            drawn = new if shift == "new-nodes" else stage(shift, intact, scored, key=job.key)
            levels = (level for level in LEVELS[shift] if level or shift == first)
            graphs |= {(shift, level): drawn.graph_at(level) for level in levels}
        # Integers may be ids, which have no range to leave.
        if reference.head.name == "regression" and job.graph.feature_type is None:
            graphs[first, OUT_OF_RANGE] = _stretched(graphs[first, 0.0], scored)
        is_scored = scored[reference.owners]
        rows, owners = reference.rows[is_scored], reference.owners[is_scored]
        nodes = np.arange(job.graph.num_nodes)
        if self._is_by_node:
            nodes = np.resize(rows, len(rows) + -len(rows) % _ROWS_ROUNDED_TO)
        self._rounds.append(_Round(graphs, self._fit(seen), rows, nodes))
        for (shift, level), graph in graphs.items():
            shifts, levels_of_rows = np.full(len(rows), shift), np.full(len(rows), level)
            yield rows, shifts, levels_of_rows, np.asarray(graph.degree)[owners]

    def _fit(self, graph: Graph) -> dict[str, Fitted]:
        fits = {}
        for name, method in list(self.methods.items()):
            settled = self._rounds[0].fits[name].choices if self._rounds else {}
            try:
                fitted = method.fit(self.job._replace(graph=graph), **settled)
                fits[name] = fitted._replace(choices={**settled, **fitted.choices})
            except (InputError, FitError) as error:
                if len(self.methods) == 1:
                    raise
                self.notes.append(f"{name} could not be tried. {error}")
                del self.methods[name]
        return fits

    def _passes_of(self, candidate: Candidate) -> list[list[_Pass]]:
        """For each round and level, without the candidate's method at the output."""
        inner = tuple(option for option in candidate if self._place(option[0]) != OUTPUT)
        if inner not in self._passes:
            self._passes.clear()
            self._passes[inner] = [list(self._run(inner, part)) for part in self._rounds]
        return self._passes[inner]

    def _run(self, candidate: Candidate, part: _Round) -> Iterator[_Pass]:
        params = self.combined(self.job.params, part.fits, candidate)
        corrected = [core.with_graph_corrected(params, graph) for graph in part.graphs.values()]
        rest, graphs = corrected[0][0], [graph for _, graph in corrected]
        predictor = {"": lambda graph: core.predict(_model_for(self.job, graph), rest, graph)}
        found = score_under_shift(predictor, lambda graph: graph, graphs, lambda o: o[part.nodes])
        return map(_Pass, found[""], graphs)

    def _finish(self, outer: Candidate, part: _Round, passes: list[_Pass]) -> Iterator[ArrayLike]:
        table = {STORED: self.job.params[STORED]} if has_stored_outputs(self.job.params) else {}
        alone = core.as_arrays(self.combined(table, part.fits, outer))
        for outputs, graph in passes:
            finish = _in_parts if isinstance(graph, Partitioned) else _corrected_outputs
            yield finish(alone, graph, part.nodes, outputs) if outer else outputs

    def _picked(self, outputs: Iterable[Iterable[ArrayLike]]) -> np.ndarray:
        head, targets = self.reference.head, self.reference.targets
        picked = [
            rows[: len(part.rows)] if self._is_by_node else head.pick(rows, targets, part.rows)[0]
            for part, by_level in zip(self._rounds, outputs, strict=True)
            for rows in map(np.asarray, by_level)
        ]
        return np.concatenate(picked)


def with_share_of(params: Params, fitted: Params, kind: str, strength: float) -> Params:
    """`params` with the correction of this kind that `fitted` has, at this strength."""
    scaled = core.corrections_of(at_strength(fitted, kind, strength), kind)
    return core.with_correction(params, kind, scaled)


def _model_for(job: Job, graph: Graph) -> Model:
    """Blocks that were cut for the training graph have no room for added edges."""
    model = job.model
    if not isinstance(model, InBlocks) or graph.index.nnz == job.graph.index.nnz:
        return model
    return core.in_blocks(model, graph, max_slots=model.blocks.slots)


@jax.jit
def _corrected_outputs(
    params: Params, graph: Graph, nodes: jax.Array, outputs: jax.Array
) -> jax.Array:
    return core.Corrector(params).finish(receiver_block(graph, nodes), outputs)


def _in_parts(params: Params, graph: Graph, nodes: np.ndarray, outputs: np.ndarray) -> jax.Array:
    """No device has a block of these nodes, so the corrections run on all."""
    rows = np.zeros((graph.num_nodes, outputs.shape[1]), outputs.dtype)
    rows[nodes] = outputs
    return graph.collect(_corrected_rows(params, graph.parts, graph.distribute(rows)))[nodes]


@jax.jit
def _corrected_rows(params: Params, graph: Graph, outputs: jax.Array) -> jax.Array:
    return core.Corrector(params).finish(graph, outputs)


def _stretched(graph: Graph, nodes: np.ndarray) -> Graph:
    return _scaled(graph, graph.distribute(np.where(nodes, _STRETCH, 1).astype(np.float32)))


@graph_change
def _scaled(graph: Graph, factors: jax.Array) -> Graph:
    return dataclasses.replace(graph, nodes=scale_rows(graph.nodes, factors))
