"""Staging the expected shift on validation nodes, and what each candidate predicts there."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler import core, progress
from jax_filler.core import Params
from jax_filler.core.corrections import KINDS, STORED, at_strength, has_stored_outputs
from jax_filler.errors import FitError, InputError
from jax_filler.evaluation import LEVELS, stage
from jax_filler.evaluation.scenarios import MOST_NEW_NODES
from jax_filler.evaluation.scoring import score_under_shift
from jax_filler.graph import Graph, receiver_block
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.method import Fitted, Job, Method
from jax_filler.ops import SparseMatrix

# The methods of a candidate, each with its strength. Without any, it is the model as it was.
Candidate = tuple[tuple[str, float], ...]
# The level at which nodes keep their edges, and have features far outside the training range.
OUT_OF_RANGE = -1.0

_STRETCH = 10
_ROWS_ROUNDED_TO = 256  # so that rounds share a program
# A trial fit that lacks fewer of the nodes is as good as one on the whole graph.
_NEGLIGIBLE_SHARE = 0.1


class _Round(NamedTuple):
    """One draw of the shift. `nodes` are those whose outputs its validation `rows` need."""

    graphs: dict[float, Graph]
    fits: dict[str, Fitted]
    rows: np.ndarray
    nodes: np.ndarray


class Rehearsal:
    """Fits each method for a trial. An *entry* is one validation row at one level of the shift.

    Attributes:
        rows: the validation row of each entry.
        levels: its level.
        degrees: the degree of its node at that level.
        methods: by name, those that could be fitted.
        notes: why a method is missing.
    """

    def __init__(
        self, job: Job, reference: Reference, methods: Sequence[Method], rng: np.random.Generator
    ) -> None:
        self.job, self.reference = job, reference
        self.methods = {method.name: method for method in methods}
        self.notes: list[str] = []
        self._rounds: list[_Round] = []
        self._passes: dict[Candidate, list[list[np.ndarray]]] = {}
        with progress.in_steps("trial fit", list(self._parts(rng))) as parts:
            entries = [entry for scored in parts for entry in self._stage(scored)]
        self.rows, self.levels, self.degrees = map(np.concatenate, zip(*entries, strict=True))

    def candidates(self) -> list[Candidate]:
        """No repair, each method at each strength, and each pair of an inner and an outer one."""
        options = [(m.name, strength) for m in self.methods.values() for strength in m.strengths]
        outer = [(option,) for option in options if self._is_at_output(option[0])]
        inner = [(option,) for option in options if not self._is_at_output(option[0])]
        return [(*first, *second) for first in [(), *inner] for second in [(), *outer]]

    def outputs(self, candidate: Candidate) -> np.ndarray:
        """Its picked outputs, `[entries, width]`.

        In the order of `candidates`, a method at the output shares the model's passes before it.
        """
        inner = tuple(option for option in candidate if not self._is_at_output(option[0]))
        if inner not in self._passes:
            self._passes.clear()
            self._passes[inner] = [self._run(inner, part) for part in self._rounds]
        if not (outer := candidate[len(inner) :]):
            return self._picked(self._passes[inner])
        return self._picked(map(partial(self._finish, outer), self._rounds, self._passes[inner]))

    def final_fits(self, names: Sequence[str]) -> dict[str, Fitted]:
        """Each method's last trial fit; those of these `names` as the whole graph gives them."""
        last = self._rounds[-1]
        hidden = len(np.unique(self.reference.owners[np.isin(self.reference.rows, last.rows)]))
        is_whole = hidden < _NEGLIGIBLE_SHARE * np.count_nonzero(self.job.graph.node_mask)
        fits = dict(last.fits)
        for name in () if is_whole or self.job.expect != "new-nodes" else names:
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

    def _is_at_output(self, name: str) -> bool:
        return KINDS[self._kind(name)].at_output

    def _parts(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """New nodes are hidden a part at a time, so that a graph like the real one remains."""
        nodes, count, graph = rng.permutation(np.unique(self.reference.owners)), 1, self.job.graph
        if self.job.expect == "new-nodes":
            most = max(int(MOST_NEW_NODES * np.count_nonzero(graph.node_mask)), 1)
            # A method that trains stops on the validation nodes that are not hidden.
            fewest = 1 + any(method.trains for method in self.methods.values())
            count = max(math.ceil(len(nodes) / most), fewest)
        for part in np.array_split(nodes, count):
            yield np.isin(np.arange(graph.num_nodes), part)

    def _stage(self, scored: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Adds a round for these nodes, and gives its entries level by level."""
        job, reference = self.job, self.reference
        drawn = stage(job.expect, job.graph, scored, key=job.key)
        graphs = {level: drawn.graph_at(level) for level in LEVELS[job.expect]}
        # Integers may be ids, which have no range to leave.
        if reference.head.name == "regression" and job.graph.feature_type is None:
            graphs[OUT_OF_RANGE] = _stretched(graphs[0.0], drawn.scored)
        is_scored = drawn.scored[reference.owners]
        rows, owners = reference.rows[is_scored], reference.owners[is_scored]
        nodes = np.arange(job.graph.num_nodes)
        if self._is_by_node:
            nodes = np.resize(rows, len(rows) + -len(rows) % _ROWS_ROUNDED_TO)
        self._rounds.append(_Round(graphs, self._fit(drawn.training_graph), rows, nodes))
        for level, graph in graphs.items():
            yield rows, np.full(len(rows), level), np.asarray(graph.degree)[owners]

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

    def _run(self, candidate: Candidate, part: _Round) -> list[np.ndarray]:
        """The outputs for the round's nodes, at each of its levels."""
        params = self.combined(self.job.params, part.fits, candidate)
        predictor = {"": lambda graph: core.predict(self.job.model, params, graph)}
        return score_under_shift(
            predictor, part.graphs.__getitem__, part.graphs, lambda outputs: outputs[part.nodes]
        )[""]

    def _finish(
        self, outer: Candidate, part: _Round, outputs: list[np.ndarray]
    ) -> Iterator[jax.Array]:
        table = {STORED: self.job.params[STORED]} if has_stored_outputs(self.job.params) else {}
        alone = core.as_arrays(self.combined(table, part.fits, outer))
        for graph, rows in zip(part.graphs.values(), outputs, strict=True):
            yield _corrected_outputs(alone, graph, part.nodes, rows)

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


@jax.jit
def _corrected_outputs(
    params: Params, graph: Graph, nodes: jax.Array, outputs: jax.Array
) -> jax.Array:
    return core.Corrector(params).finish(receiver_block(graph, nodes), outputs)


def _stretched(graph: Graph, nodes: np.ndarray) -> Graph:
    h, factors = graph.nodes, np.where(nodes, _STRETCH, 1).astype(np.float32)
    if isinstance(h, SparseMatrix):
        h = h.with_values(jax.device_put(np.asarray(h.values) * factors[np.asarray(h.index.rows)]))
    else:
        h = jax.device_put(np.asarray(h) * factors[:, None])
    return dataclasses.replace(graph, nodes=h)
