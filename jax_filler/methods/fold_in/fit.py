"""Fits a fold-in for each side of the graph, and chooses its weights.

The weights start as those that best recover hidden nodes' embeddings. That imitates the system,
which may itself be poor for a node with few edges. So a weight then moves wherever that clearly
improves the ranking in validation, or for stars their error.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_filler import core
from jax_filler.core import Params
from jax_filler.core.contract import OUTPUT
from jax_filler.core.kinds import fold_in
from jax_filler.core.kinds.fold_in import GATES, SOURCES, STUDENT, FoldIn, named_for
from jax_filler.errors import FitError, InputError
from jax_filler.graph import Graph
from jax_filler.methods.backfill.fit import FEWEST_NODES, fit_student_to, student_outputs
from jax_filler.methods.fold_in.report import FoldInReport, SideReport
from jax_filler.methods.fold_in.side import Edges, Side, SideArrays, sides_of, some_of
from jax_filler.methods.fold_in.validation import (
    COUNTS,
    FEWEST_NEWCOMERS,
    Merits,
    NewItems,
    Trial,
    hidden_nodes,
    placing_trials,
    validation_of,
)
from jax_filler.methods.method import Job
from jax_filler.models.stored import has_fixed_outputs, without_unknown
from jax_filler.support import progress, sets

# Rows are gates, and columns are sources. The guess counts for as long as the edges are few.
_PLAIN_WEIGHTS = np.array([[1, 1, 1, 0, 0, 0], [1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]], np.float32)
_IMITATING = 3  # the first so many sources are estimates of the embedding itself
_MOST_IMITATED, _PRIOR = 2048, 1.0
# A weight is moved by these shares of the largest one under its gate, and a gate's weights are
# stretched by these factors. The best step is taken if it gains so many standard errors.
_STEPS, _FACTORS, _SWEEPS, _CLEARLY = (-1.0, -0.5, 0.5, 1.0), (0.5, 1.5, 2.0, 4.0, 8.0), 2, 2.0
_USUAL_LENGTHS = 0.95  # a quantile
_FINE_STRETCHES = 2 ** (np.array(sorted(range(-8, 9), key=abs)) / 8)
_STRETCHES = 2 ** (np.arange(41) / 8)


class _Model(NamedTuple):
    """A side's fold-in but for its weights, with its `guess` for any of the side's nodes."""

    side: Side
    arrays: SideArrays
    guess: Callable[[np.ndarray], np.ndarray]

    def shown(self, nodes: np.ndarray, edges: Edges) -> "_Evidence":
        """Returns the gates and sources of these nodes, if they have only these edges."""
        heard = self.side.hearing(nodes, edges)
        sources = fold_in.sources_of(self.arrays, heard, self.guess(nodes))
        return _Evidence(self.arrays, fold_in.gates_of(heard.degree), np.stack(sources))


class _Evidence(NamedTuple):
    """Some nodes' `gates [nodes, gates]` and `sources [sources, nodes, width]`."""

    arrays: SideArrays
    gates: np.ndarray
    sources: np.ndarray

    def embeddings(self, weights: np.ndarray) -> np.ndarray:
        return fold_in.embeddings(self.arrays, np.float32(weights), self.gates, self.sources)


def fit_fold_in(
    job: Job, repaired: Callable[[Graph], Params], rng: np.random.Generator
) -> tuple[Params, FoldInReport]:
    """Returns the job's params with a fold-in, and its report.

    Args:
        job: a link model with its other corrections, and its graph without the held-out pairs.
        repaired: fits those corrections anew on another graph. A table does not need it.
        rng: for the choices of nodes.
    """
    pairs = np.zeros((0, 2), int)
    if job.labels is not None and job.split is not None:
        pairs = job.labels[np.asarray(job.split.validation)]
    sides, arrays, reports = _sides(job, pairs, rng), SideArrays(), {}
    for side in sides:
        with progress.working(f"fitting the fold-in for {side.name}s"):
            hidden = hidden_nodes(side, rng)
            trial = _fitted(job, side, rng, hidden, repaired)
            final = _fitted(job, side, rng)
            report = reports[side.name] = _chosen(job, trial, final, hidden, rng)
        arrays |= named_for(side.name, final.arrays | {"weights": report.weights})
    return _with_fold_in(job.params, arrays), FoldInReport(reports, tuple(_notes(sides[0])))


def repeat_fold_in(report: FoldInReport, job: Job) -> Params:
    """Fits the fold-in for a model that was trained again, and keeps the report's weights."""
    rng, arrays = np.random.default_rng(0), SideArrays()
    for side in _sides(job, np.zeros((0, 2), int), rng):
        weights = report.sides[side.name].weights
        arrays |= named_for(side.name, _fitted(job, side, rng).arrays | {"weights": weights})
    return _with_fold_in(job.params, arrays)


def _with_fold_in(params: Params, arrays: SideArrays) -> Params:
    return core.with_correction(params, FoldIn.name, {OUTPUT: jax.device_put(arrays)})


def _sides(job: Job, pairs: np.ndarray, rng: np.random.Generator) -> list[Side]:
    """Reads the model's embeddings and the graph, and checks that there is enough to fit on."""
    graph = job.graph.on_host()
    is_known = np.asarray(without_unknown(job.params, graph).node_mask)
    if not has_fixed_outputs(job.params):
        is_known = is_known & (np.asarray(graph.degree) > 0)
    elif graph.may_have_weights:
        raise InputError(
            "graph.edges holds a number for each edge. Say whether those are ratings: pass "
            "jax_filler.prepare(graph, weights=True), or weights=False to ignore them."
        )
    vectors = np.asarray(core.predict(job.model, job.params, job.graph), np.float32)
    if not np.isfinite(vectors[is_known]).all():
        raise FitError("The model's outputs are not finite. Check its weights and its input.")
    sides = sides_of(graph, vectors, is_known, pairs, rng)
    for side in sides:
        linked = sets.common(side.edges.nodes[~side.edges.is_given], side.known)
        if len(linked) < FEWEST_NEWCOMERS:
            raise InputError(
                f"A fold-in needs {FEWEST_NEWCOMERS} {side.name}s that have both an embedding and "
                f"an edge to a node with one, but there are {len(linked)}. List the edges among "
                "the known nodes too."
            )
    return sides


def _fitted(
    job: Job,
    side: Side,
    rng: np.random.Generator,
    hidden: np.ndarray | None = None,
    repaired: Callable[[Graph], Params] | None = None,
) -> _Model:
    """Fits the side's regression and its guess, without the `hidden` nodes."""
    taught = side.known if hidden is None else sets.without(side.known, hidden)
    arrays, every = side.statistics | side.regression(taught, rng), np.arange(job.graph.num_nodes)
    if has_fixed_outputs(job.params):
        graph = job.graph.on_host()
        if len(taught) < FEWEST_NODES or not _have_features(graph, side.known):
            return _Model(side, arrays, lambda nodes: np.zeros_like(side.vectors[nodes]))
        seen = graph.without_nodes(~np.isin(every, taught))
        student = fit_student_to(_without_outliers(side), seen)
        del seen  # a copy of the features
        is_asked = np.isin(every, side.unknown) | np.isin(every, sets.without(side.known, taught))
        asked, guesses = every[is_asked], student_outputs(student, graph, is_asked)[is_asked]
        arrays |= named_for(STUDENT, jax.device_get(student))
        return _Model(side, arrays, lambda nodes: guesses[np.searchsorted(asked, nodes)])
    outputs = side.vectors
    if hidden is not None and repaired is not None:
        is_hidden = np.isin(every, hidden)
        seen = job.graph.without_nodes(is_hidden)
        outputs = np.asarray(core.predict(job.model, repaired(seen), job.graph.without_edges()))
    # The model's own output stands for the regression too, as these nodes have no edge.
    arrays |= {name: 0 * arrays[name] for name in ("kernel", "bias")}
    return _Model(side, arrays, lambda nodes: outputs[nodes] - arrays["mean"])


def _without_outliers(side: Side) -> np.ndarray:
    """Returns each embedding's difference from the side's mean, and shortens the longest.

    A few hits are far longer than the rest, and would alone decide what the student learns.
    """
    differences = side.vectors - side.statistics["mean"]
    lengths = np.linalg.norm(differences, axis=1, keepdims=True)
    longest = np.float32(np.quantile(lengths[side.known], _USUAL_LENGTHS) or 1)
    differences *= longest / np.maximum(lengths, longest)
    return differences


def _have_features(graph: Graph, nodes: np.ndarray) -> bool:
    """Returns whether any feature differs between these nodes."""
    rows = graph.features_of(nodes)
    return bool((rows.max(axis=0) != rows.min(axis=0)).sum())


def _chosen(
    job: Job, trial: _Model, final: _Model, hidden: np.ndarray, rng: np.random.Generator
) -> SideReport:
    """Chooses a side's weights and scores them. The `trial` model has not seen the `hidden`."""
    side, uses_edges = trial.side, has_fixed_outputs(job.params)
    weights = _imitating(trial, hidden, rng) if uses_edges else _PLAIN_WEIGHTS
    validation = validation_of(side, hidden, uses_edges, rng)
    model = trial if validation.are_hidden else final
    trials = [(one, model.shown(one.nodes, one.shown)) for one in validation.trials]
    is_real_mix = side.edges.is_given.any() and not validation.are_hidden
    # A ranking could pull predicted stars anywhere, so without their ratings nothing judges them.
    if side.star_offset is not None or not side.may_be_stars:
        weights = _improved(
            weights, trials, _cautious_steps if validation.is_remembered else _steps
        )
        if any(isinstance(one, NewItems) and not one.judges_placing for one, _ in trials):
            weights = _with_fair_share(weights, trial, hidden, uses_edges, rng)
        elif is_real_mix and trials and isinstance(trials[0][0], NewItems):
            weights = _best_placed(weights, trials[0])
    rows = (row for one, evidence in trials for row in one.rows(evidence.embeddings(weights)))
    return SideReport(tuple(rows), validation.description, validation.are_hidden, weights)


def _imitating(model: _Model, hidden: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the weights that best recover the hidden nodes' embeddings, by least squares.

    The plain weights are a prior that counts as much as a few nodes would.
    """
    side, nodes = model.side, some_of(hidden, _MOST_IMITATED, rng)
    edges = side.edges.of(nodes).of_graph()
    size = len(GATES) * _IMITATING
    gram, right = np.zeros((size, size)), np.zeros(size)
    for count in COUNTS:
        _, gates, sources = evidence = model.shown(nodes, edges.where(edges.places() < count))
        terms = np.einsum("ng,snc->gsnc", gates, sources[:_IMITATING]).reshape(size, -1)
        errors = (side.vectors[nodes] - evidence.embeddings(_PLAIN_WEIGHTS)).ravel()
        gram, right = gram + terms @ terms.T, right + terms @ errors
    prior = _PRIOR * float(side.statistics["spread"]) ** 2 * np.eye(size)
    weights = _PLAIN_WEIGHTS.copy()
    weights[:, :_IMITATING] += np.linalg.solve(gram + prior, right).reshape(len(GATES), -1)
    return weights


def _improved(
    weights: np.ndarray,
    trials: Sequence[tuple[Trial, _Evidence]],
    steps: Callable[[np.ndarray, int, int | None], Iterator[np.ndarray]],
) -> np.ndarray:
    """Moves one weight, or stretches one gate, at a time, wherever the trials clearly gain."""
    for _ in range(_SWEEPS):
        before = weights
        for gate in range(len(GATES)):
            judges = [trial for trial in trials if _judges(trial[1], gate)]
            present = _merits(judges, weights)
            for source in [*range(len(SOURCES)), None] if judges else ():
                if source is not None and not any(e.sources[source].any() for _, e in judges):
                    continue
                tried = [(moved, _merits(judges, moved)) for moved in steps(weights, gate, source)]
                gains = [_clear_gain(present, merits) for _, merits in tried]
                if any(gains):
                    weights, present = tried[np.argmax(gains)]
        if weights is before:
            break
    return weights


def _merits(trials: Sequence[tuple[Trial, _Evidence]], weights: np.ndarray) -> list[Merits]:
    return [trial.merits(evidence.embeddings(weights)) for trial, evidence in trials]


def _judges(evidence: _Evidence, gate: int) -> bool:
    """Returns whether a trial judges a gate. That for no edges is left to a trial without any."""
    has_edges = bool(evidence.gates[:, 1:].any())
    return has_edges == (gate > 0)


def _steps(weights: np.ndarray, gate: int, source: int | None) -> Iterator[np.ndarray]:
    """Yields the weights with one of them moved or, if `source` is None, the gate stretched."""
    if source is None:
        yield from (_stretched(weights, gate, factor) for factor in _FACTORS)
        return
    for step in _STEPS:
        moved = weights.copy()
        moved[gate, source] += step * abs(weights[gate]).max()
        yield moved


def _cautious_steps(weights: np.ndarray, gate: int, source: int | None) -> Iterator[np.ndarray]:
    """Yields only the steps towards the mean or what is popular, which no memory can favour."""
    if source is None:
        yield _stretched(weights, gate, min(_FACTORS))
    elif SOURCES[source] == "popularity":
        yield from (w for w in _steps(weights, gate, source) if (w >= weights).all())


def _stretched(weights: np.ndarray, gate: int, factor: float) -> np.ndarray:
    """Scales the differences from the mean under one gate.

    Without edges the regression is the same for all nodes, so it is no difference between them.
    """
    stretched = weights.copy()
    stretched[gate, int(gate == 0) :] *= factor
    return stretched


def _clear_gain(before: Sequence[Merits], after: Sequence[Merits]) -> float:
    """Returns the total gain in merit if chance hardly explains it, and otherwise 0.

    A node's trials are not independent, so its gains count as one observation.
    """
    nodes = np.concatenate([nodes for nodes, _ in before])
    gains = np.concatenate([new - old for (_, old), (_, new) in zip(before, after, strict=True)])
    by_node = np.bincount(np.unique(nodes, return_inverse=True)[1], gains)
    return by_node.sum() if by_node.sum() > _CLEARLY * np.linalg.norm(by_node) else 0.0


def _best_placed(weights: np.ndarray, edgeless: tuple[Trial, _Evidence]) -> np.ndarray:
    """Settles how far items without edges are stretched, more finely than a clear gain could.

    That one number decides how many places they get, and pairs with cold items measure it well.
    """
    tried = [_stretched(weights, 0, factor) for factor in _FINE_STRETCHES]
    return max(tried, key=lambda stretched: _merits([edgeless], stretched)[0][1].sum())


def _with_fair_share(
    weights: np.ndarray,
    model: _Model,
    hidden: np.ndarray,
    uses_edges: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Stretches new items until the hidden ones get as many places as their own embeddings had.

    A regression shrinks what it predicts, so its items would hardly reach a list of known ones.
    This stands in for validation pairs, without which nothing tells how many places they deserve.
    """
    side = model.side
    if side.statistics["length"]:
        return weights
    for gate, trial in enumerate(placing_trials(side, hidden, uses_edges, rng)):
        evidence = model.shown(trial.nodes, trial.shown)
        fair, best = trial.places(side.vectors[trial.nodes]), (-1, weights)
        for factor in _STRETCHES:
            tried = _stretched(weights, gate, factor)
            if (places := trial.places(evidence.embeddings(tried))) > best[0]:
                best = places, tried
            if places >= fair:
                break
        weights = best[1]
    return weights


def _notes(side: Side) -> Iterator[str]:
    """Yields how the ratings and the scores were understood."""
    if side.star_offset is not None:
        yield "The scores predict the ratings, so the weights were chosen by their error."
    elif side.may_be_stars:
        yield (
            "Nearly all scores lie well above zero, as predicted stars do, so new embeddings only "
            "imitate the known ones. If they are stars, give the ratings as the edges' weights."
        )
    elif side.like_from:
        yield f"A rating below {side.like_from:g} counts as seen, but not liked."
