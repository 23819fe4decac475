"""Staging the expected shift on validation nodes, and what each candidate predicts there."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_filler.core import Corrector, Params, corrections_of, predict, with_correction
from jax_filler.core.corrections import KINDS, at_strength
from jax_filler.errors import FitError, InputError
from jax_filler.evaluation import LEVELS, Stage, stage
from jax_filler.evaluation.scenarios import MOST_NEW_NODES
from jax_filler.graph import Graph, receiver_block
from jax_filler.methods.harden.judge import Judge, Picked
from jax_filler.methods.harden.repairs import REPAIRS, Job, Options

# The methods of a candidate, each with its strength. Without any, it is the model as it was.
Candidate = tuple[tuple[str, float], ...]


class Rehearsal(NamedTuple):
    """Its arrays have a row for each level and validation row, in the same order.

    Attributes:
        picked: by candidate, what the judge scores.
        levels: the level of each.
        degrees: of its node, at that level.
        rows: its validation row.
        fits: by method, its last trial fit and what that settled.
        notes: why a method is missing.
    """

    picked: dict[Candidate, Picked]
    levels: np.ndarray
    degrees: np.ndarray
    rows: np.ndarray
    fits: dict[str, tuple[Params, Options]]
    notes: list[str]


def rehearse(job: Job, graph: Graph, judge: Judge, methods: Sequence[str]) -> Rehearsal:
    fits: dict[str, Any] = dict.fromkeys(methods, (None, {}))
    picked: dict[Candidate, list[Picked]] = collections.defaultdict(list)
    notes, traits = [], []
    for drawn in _rounds(job, graph, judge, any(REPAIRS[name].needs_labels for name in methods)):
        for name, (_, settled) in list(fits.items()):
            try:
                fits[name] = REPAIRS[name].fit(job, drawn.training_graph, **settled)
            except (InputError, FitError) as error:
                if len(fits) == 1:
                    raise
                notes.append(f"{name} could not be tried. {error}")
                del fits[name]
        is_scored = drawn.scored[judge.owners]
        rows, owners = judge.rows[is_scored], judge.owners[is_scored]
        for level in LEVELS[job.expect]:
            shifted = drawn.graph_at(level)
            nodes = np.flatnonzero(drawn.scored) if judge.head.is_by_node else None
            for candidate, outputs in _outputs(job, fits, shifted, nodes):
                picked[candidate].append(judge.pick(outputs, rows))
            traits.append((np.full(len(rows), level), np.asarray(shifted.degree)[owners], rows))
    joined = {
        candidate: _join(parts) for candidate, parts in picked.items() if len(parts) == len(traits)
    }
    levels, degrees, rows = _join(traits)
    return Rehearsal(joined, levels, degrees, rows, fits, notes)


def combined(params: Params, fitted: Mapping[str, Params], candidate: Candidate) -> Params:
    """`params` with the candidate's corrections, each from its own fit."""
    for name, strength in candidate:
        kind = REPAIRS[name].kind
        scaled = corrections_of(at_strength(fitted[name], kind, strength), kind)
        params = with_correction(params, kind, scaled)
    return params


def _rounds(job: Job, graph: Graph, judge: Judge, keeps_some: bool) -> Iterator[Stage]:
    """New nodes are hidden a part at a time, so that a graph like the real one remains."""
    nodes, count = judge.rng.permutation(np.unique(judge.owners)), 1
    if job.expect == "new-nodes":
        most = max(int(MOST_NEW_NODES * np.count_nonzero(graph.node_mask)), 1)
        count = max(math.ceil(len(nodes) / most), 1 + keeps_some)
    for part in np.array_split(nodes, count):
        yield stage(job.expect, graph, np.isin(np.arange(graph.num_nodes), part), key=job.key)


def _outputs(
    job: Job, fits: Mapping[str, Any], graph: Graph, nodes: np.ndarray | None
) -> Iterator[tuple[Candidate, np.ndarray]]:
    """Each candidate's outputs, right for the `nodes`. Those at the output share one pass."""
    fitted = {name: params for name, (params, _) in fits.items()}
    options = [(name, strength) for name in fits for strength in REPAIRS[name].strengths]
    last = [name for name in fits if KINDS[REPAIRS[name].kind].at_output]
    nodes = np.arange(graph.num_nodes) if nodes is None else nodes
    padded = np.resize(nodes, len(nodes) + -len(nodes) % 256)  # so that rounds share a program
    for inner in [(), *((option,) for option in options if option[0] not in last)]:
        outputs = predict(job.model, combined(job.params, fitted, inner), graph)
        yield inner, (whole := np.array(outputs))
        for name in last:
            kind, _, strengths, _ = REPAIRS[name]
            alone = with_correction({}, kind, corrections_of(fitted[name], kind))
            found = _finish(kind, alone, np.array(strengths), graph, outputs, padded)
            for strength, rows in zip(strengths, np.asarray(found), strict=True):
                whole[padded] = rows
                yield (*inner, (name, strength)), whole


@jax.jit(static_argnums=0)
def _finish(
    kind: str, params: Params, strengths: Any, graph: Graph, outputs: jax.Array, nodes: jax.Array
) -> jax.Array:
    block = receiver_block(graph, nodes)
    return jax.vmap(
        lambda strength: Corrector(at_strength(params, kind, strength)).finish(
            block, outputs[nodes]
        )
    )(strengths)


def _join(parts: Sequence[Any]) -> Any:
    return tuple(np.concatenate(arrays) for arrays in zip(*parts, strict=True))
