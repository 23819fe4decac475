"""The second step of `harden`: staging the expected shifts on the validation nodes.

The result is plain arrays. An *entry* is one validation row at one level of one shift, and
`Trials` holds the blend's evidence for every entry. An entry's *picked* outputs are what its metric
reads: a node's outputs, or the scores of a link and of its rivals. On an accelerator, the evidence
and the outputs for nodes stay there. Those for links come to the host, where any decoder can run.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import core
from jax_filler.core import Arrays, Params
from jax_filler.core.corrections import at_strength, output_site
from jax_filler.core.kinds.backfill import for_senders
from jax_filler.core.kinds.blend import Evidence, blended, gather_evidence
from jax_filler.errors import FitError, InputError
from jax_filler.evaluation import LEVELS, Stage, stage
from jax_filler.evaluation.scenarios import MOST_NEW_NODES, as_arrived
from jax_filler.graph import Graph, takes_graphs
from jax_filler.graph.changes import graph_change
from jax_filler.graph.features import scale_rows
from jax_filler.graph.sharding import resident, to_host
from jax_filler.graph.wrong_edges import with_room
from jax_filler.heads import Head, Multiclass, head_named
from jax_filler.methods.backfill import Backfill
from jax_filler.methods.backfill.fit import fit_students, regression_for
from jax_filler.methods.backfill.regressions import Regression
from jax_filler.methods.harden.problem import Predict, Problem, model_for, training_labels
from jax_filler.methods.method import Fitted, Job
from jax_filler.models.stored import without_unknown
from jax_filler.ops.host import Array, array_module, numpy_or_jit, widened
from jax_filler.support import progress
from jax_filler.support.sets import distinct

# With `"noise"`, each validation node also gets so many wrong edges of its own, on average.
AIMED, AIMED_EDGES = "aimed", (2.0, 5.0)
# The level at which nodes keep their edges, and have features far outside the training range.
OUT_OF_RANGE = -1.0

_STRETCH = 10
_ROWS_ROUNDED_TO = 256  # so that rounds share a program
# A trial fit that lacks a smaller share of the nodes is as good as one on the whole graph.
_NEGLIGIBLE_SHARE = 0.1

_blended = numpy_or_jit()(blended)


class Round(NamedTuple):
    """One part of the validation rows, with the fits that have not seen them.

    Attributes:
        graphs: the graph at each level of each shift.
        fits: by name, each repair's trial fit, and under `"backfill"` the students'.
        rows: the validation rows.
        nodes: the nodes whose outputs those rows are scored by.
        hidden: how many nodes were kept out of the fits.
    """

    graphs: dict[tuple[str, float], Graph]
    fits: dict[str, Fitted]
    rows: np.ndarray
    nodes: np.ndarray
    hidden: int


class Entries(NamedTuple):
    """The validation row, the shift, the level and the node's degree of each entry.

    `real_degrees` are from before the rehearsal took any edge away or added one.
    """

    rows: np.ndarray
    shifts: np.ndarray
    levels: np.ndarray
    degrees: np.ndarray
    real_degrees: np.ndarray

    def count_rows(self, mask: np.ndarray) -> int:
        """Counts the validation rows that have an entry in the mask."""
        return len(distinct(self.rows[mask]))

    def by_shift(self) -> dict[str, dict[float, np.ndarray]]:
        """Returns a mask for each level of each shift. All share the intact graph as level 0."""
        is_shifted = self.levels > 0
        return {
            str(shift): {0.0: self.levels == 0}
            | {
                float(level): (self.shifts == shift) & (self.levels == level)
                for level in distinct(self.levels[is_shifted & (self.shifts == shift)])
            }
            for shift in dict.fromkeys(self.shifts[is_shifted].tolist())
        }


class Rehearsal(NamedTuple):
    """The staged shifts and the trial fits.

    Attributes:
        problem: what is rehearsed.
        rounds: together they score each validation row once at every level.
        entries: in the order of the rounds, and within each of its graphs.
        as_arrived: whether the validation nodes come in the order of their real times.
        left_out: by name, why a method is no source of the blend.
    """

    problem: Problem
    rounds: list[Round]
    entries: Entries
    as_arrived: bool
    left_out: dict[str, str]

    def outputs(self, predict: Predict) -> Array:
        """Runs any other model on all graphs, and returns its picked outputs `[entries, width]`."""
        found: list[Array] = [
            cast(Array, resident(predict(graph)))[part.nodes]
            for part in self.rounds
            for graph in part.graphs.values()
        ]
        return self.picked(array_module(*found).concatenate(found))

    def picked(self, outputs: Array) -> Array:
        """Returns `[entries, width]`, from the outputs of each round's `nodes` on its graphs."""
        reference, count = self.problem.reference, self.problem.job.graph.num_nodes
        if reference.is_by_node:
            return outputs
        rest, picked = np.asarray(outputs), []
        for part in (one for one in self.rounds for _ in one.graphs):
            whole = np.zeros((count, rest.shape[1]), rest.dtype)
            whole[part.nodes], rest = np.split(rest, [len(part.nodes)])
            picked.append(reference.head.picked(whole, reference.targets, part.rows))
        return np.concatenate(picked)


class Trials(NamedTuple):
    """The blend's evidence in a rehearsal, for the model with some repairs.

    Attributes:
        rehearsal: where it comes from.
        strengths: by name, those of the repairs that the model ran with.
        evidence: for the `nodes` of each round on each of its graphs in turn.
        centre: the mean output, which has been taken from the first source.
    """

    rehearsal: Rehearsal
    strengths: Mapping[str, float]
    evidence: Evidence
    centre: np.ndarray

    def outputs(self, blend: Arrays | None = None) -> Array:
        """Returns the picked outputs `[entries, width]`, with this blend or without any."""
        outputs = self.evidence.outputs if blend is None else _blended(blend, self.evidence)
        return self.rehearsal.picked(outputs)

    def without_students(self) -> "Trials":
        """Returns the same trials with the model as the only source."""
        return self._replace(evidence=self.evidence._replace(sources=self.evidence.sources[:, :1]))


def rehearse(problem: Problem) -> Rehearsal:
    """Stages the shifts, and fits each method without the nodes that it will be scored on."""
    arrivals = problem.arrivals()
    if problem.plan.has_students:
        problem = problem._replace(regression=regression_of(problem.job))
    rounds: list[Round] = []
    left_out: dict[str, str] = {}
    with progress.in_steps("trial fit", _parts(problem, arrivals)) as parts:
        for nodes in parts:
            new = _new_nodes(problem, nodes, is_by_time=arrivals is not None)
            seen = problem.job.graph if new is None else new.training_graph
            fits = _trial_fits(problem, seen, rounds[0].fits if rounds else {}, left_out)
            rounds.append(_round(problem, nodes, new, fits))
    return Rehearsal(problem, rounds, _entries(problem, rounds), arrivals is not None, left_out)


def run_trials(rehearsal: Rehearsal, strengths: Mapping[str, float]) -> Trials:
    """Runs the model with the repairs at these strengths, on every graph of the rehearsal."""
    found = [one for part in rehearsal.rounds for one in _evidence(rehearsal, part, strengths)]
    reference = rehearsal.problem.reference
    counts = tuple(len(part.nodes) for part in rehearsal.rounds for _ in part.graphs)
    found = resident(found) if reference.is_by_node else to_host(found)
    evidence, centre = _joined(counts, not isinstance(reference.head, Multiclass), found)
    return Trials(rehearsal, strengths, evidence, np.asarray(centre))


@numpy_or_jit(0, 1)
def _joined(
    counts: tuple[int, ...], is_centred: bool, pieces: list[Evidence]
) -> tuple[Evidence, Array]:
    """Joins the first `counts` rows of the pieces. Returns them, and the `Trials.centre`."""
    xp = array_module(pieces[0].outputs)
    outputs, sources, gates = (
        xp.concatenate([rows[:count] for rows, count in zip(arrays, counts, strict=True)])
        for arrays in zip(*pieces, strict=True)
    )
    if not is_centred:
        return Evidence(outputs, sources, gates), xp.zeros_like(outputs[0])
    centre = widened(outputs[: counts[0]]).mean(axis=0).astype(np.float32)
    is_models = np.arange(sources.shape[1])[:, None] == 0
    return Evidence(outputs, sources - is_models * centre, gates), centre


def final_fits(rehearsal: Rehearsal, names: Iterable[str]) -> dict[str, Fitted]:
    """Returns each method's last trial fit. Those in `names` are fitted on the whole graph."""
    problem, last = rehearsal.problem, rehearsal.rounds[-1]
    graph, fits = problem.job.graph, dict(last.fits)
    if last.hidden >= _NEGLIGIBLE_SHARE * np.count_nonzero(graph.node_mask):
        fits |= {name: fit_method(problem, name, graph, fits[name].choices) for name in names}
    return fits


def with_repairs(
    problem: Problem, fits: Mapping[str, Fitted], strengths: Mapping[str, float]
) -> Params:
    """Returns the bare params with these repairs, each from its own fit and at its strength."""
    params, kinds = problem.job.params, {m.name: m.correction.name for m in problem.plan.repairs}
    for name, strength in strengths.items():
        params = with_share_of(params, fits[name].params, kinds[name], strength)
    return params


def with_share_of(params: Params, fitted: Params, kind: str, strength: float) -> Params:
    """Returns `params` with the correction of this kind that `fitted` has, at this strength."""
    scaled = core.corrections_of(at_strength(fitted, kind, strength), kind)
    return core.with_correction(params, kind, scaled)


def regression_of(job: Job) -> Regression:
    """Does the students' work on the features, which all trial fits and the final one share."""
    return regression_for(without_unknown(job.params, job.graph))


def students_for(
    job: Job,
    regression: Regression,
    labels: np.ndarray | None,
    is_stacked: bool = False,
    ridge: float | None = None,
) -> Fitted:
    """Fits the students on the job's graph. The result's `params` are their arrays alone."""
    given = job.model, job.params, without_unknown(job.params, job.graph), head_named(job.task)
    arrays, report = fit_students(*given, regression, ridge, labels, is_stacked)
    return Fitted(arrays, {"ridge": report.ridge}, report=report)


def fit_method(problem: Problem, name: str, graph: Graph, choices: Mapping[str, float]) -> Fitted:
    """Fits a repair or the students on this graph, with the options that are already settled."""
    job = problem.job._replace(graph=graph)
    if name == Backfill.name:
        is_validation = job.split is not None and np.asarray(job.split.validation)
        labels = training_labels(job, problem.reference.head, is_validation)
        assert problem.regression is not None
        return students_for(
            job, problem.regression, labels, problem.is_stacked, choices.get("ridge")
        )
    (method,) = (method for method in problem.plan.repairs if method.name == name)
    fitted = method.fit(job, **choices)
    return fitted._replace(choices={**choices, **fitted.choices})


def _trial_fits(
    problem: Problem, graph: Graph, first: Mapping[str, Fitted], left_out: dict[str, str]
) -> dict[str, Fitted]:
    """Fits every method for one round, with the options that the `first` round settled.

    A repair that fails, or doubts its own use, is added to `left_out` with the reason.
    """
    names = [method.name for method in problem.plan.repairs]
    names += [Backfill.name] * problem.plan.has_students
    fits = {}
    for name in names:
        try:
            fits[name] = fit_method(
                problem, name, graph, first[name].choices if name in first else {}
            )
        except (InputError, FitError) as error:
            if len(names) == 1 or name == Backfill.name:
                raise
            left_out[name] = f"{name} could not be tried. {error}"
        else:
            if doubt := fits[name].doubt:
                left_out[name] = f"{name} was left out. {doubt}"
    return fits


def _parts(problem: Problem, arrivals: np.ndarray | None) -> list[np.ndarray]:
    """Returns the mask of each round's nodes. Few are hidden at once, to keep the graph alike."""
    if arrivals is not None:
        return [arrivals]
    graph, count = problem.job.graph, 1
    nodes = problem.rng.permutation(distinct(problem.reference.owners))
    if problem.hides_nodes:
        most = max(int(MOST_NEW_NODES * np.count_nonzero(graph.node_mask)), 1)
        # A method that trains stops on the validation nodes that are not hidden.
        fewest = 1 + any(method.trains for method in problem.plan.repairs)
        count = max(math.ceil(len(nodes) / most), fewest)
    return [np.isin(np.arange(graph.num_nodes), part) for part in np.array_split(nodes, count)]


def _new_nodes(problem: Problem, nodes: np.ndarray, is_by_time: bool) -> Stage | None:
    """Returns the stage on which these nodes arrive, or None if no node is to be hidden."""
    graph, key = problem.job.graph, problem.job.key
    if is_by_time:
        return as_arrived(graph, nodes, key=key)
    return stage("new-nodes", graph, nodes, key=key) if problem.hides_nodes else None


def _round(
    problem: Problem, nodes: np.ndarray, new: Stage | None, fits: dict[str, Fitted]
) -> Round:
    """Builds the graph at each level of each shift, for one round's validation nodes."""
    job, reference, shifts = problem.job, problem.reference, problem.plan.shifts
    scored, intact = (nodes, job.graph) if new is None else (new.scored, new.graph_at(0.0))
    graphs = {(shifts[0], 0.0): intact}
    for shift in shifts:
        drawn = new if new and shift == "new-nodes" else stage(shift, intact, scored, key=job.key)
        graphs |= {(shift, level): drawn.graph_at(level) for level in LEVELS[shift] if level}
    if "noise" in shifts:
        with contextlib.suppress(InputError):  # a tiny graph has too few unlinked pairs
            graphs |= _aimed_at(problem, intact, scored)
    # Integers may be ids, which have no range to leave.
    if reference.head.name == "regression" and job.graph.feature_type is None:
        factors = np.where(scored, _STRETCH, 1).astype(np.float32)
        graphs[shifts[0], OUT_OF_RANGE] = _scaled(intact, factors)
    rows = reference.rows[scored[reference.owners]]
    read = rows if reference.is_by_node else reference.head.nodes_read(reference.targets, rows)
    return Round(graphs, fits, rows, read, 0 if new is None else int(np.count_nonzero(scored)))


def _aimed_at(problem: Problem, graph: Graph, scored: np.ndarray) -> dict[tuple[str, float], Graph]:
    """Returns graphs with wrong edges at the `scored` nodes, each one's from one other class."""
    job, head, classes = problem.job, problem.reference.head, None
    if isinstance(head, Multiclass):
        classes = head.decide(resident(core.predict(job.model, job.params, graph)))
    share = np.count_nonzero(scored) / max(np.count_nonzero(graph.links) / 2, 1)
    # With as much room as the random edges have, the two share compiled programs.
    room = max(share * max(AIMED_EDGES), 1)
    at_share = with_room(graph, room, job.key, scored, classes, is_concerted=classes is not None)
    return {(AIMED, count): at_share(share * count) for count in AIMED_EDGES}


@takes_graphs(by_node=("factors",), returns="graph")
@graph_change
def _scaled(graph: Graph, factors: Array) -> Graph:
    return dataclasses.replace(graph, nodes=scale_rows(graph.nodes, factors))


def _entries(problem: Problem, rounds: list[Round]) -> Entries:
    reference, found = problem.reference, []
    for part in rounds:
        owners = reference.owners[np.searchsorted(reference.rows, part.rows)]
        degrees = [np.asarray(resident(graph.degree)[owners]) for graph in part.graphs.values()]
        for (shift, level), degree in zip(part.graphs, degrees, strict=True):
            shifts, levels = np.full(len(owners), shift), np.full(len(owners), level)
            found.append((part.rows, shifts, levels, degree, degrees[0]))
    return Entries(*map(np.concatenate, zip(*found, strict=True)))


def _evidence(
    rehearsal: Rehearsal, part: Round, strengths: Mapping[str, float]
) -> Iterator[Evidence]:
    """Yields the evidence for the round's nodes on each of its graphs, with padding after them."""
    problem, job, hops = rehearsal.problem, rehearsal.problem.job, rehearsal.problem.hops
    params, head = with_repairs(problem, part.fits, strengths), head_named(job.task)
    students = part.fits[Backfill.name].params if problem.plan.has_students else {}
    # Of the params, the output site only reads a table. Other weights would multiply the programs.
    table = job.params if problem.plan.only_new_nodes else {}
    ranges = {name: students[name] for name in ("low", "high") if name in students}
    count, last, predictions = len(part.nodes), None, None
    padded = np.resize(part.nodes, count + -count % _ROWS_ROUNDED_TO)
    for (shift, _), shifted in part.graphs.items():
        # Aimed edges stand for an attack on a few nodes, which a screen's share would not show.
        active = core.without_graph_corrections(params) if shift == AIMED else params
        rest, graph = core.with_graph_corrected(active, shifted)
        outputs = core.predict_for_program(model_for(job, graph), rest, graph)
        # No edge changes what the students say.
        if students and (last is None or not shifted.has_features_of(last)):
            last, predictions = shifted, _predictions(students, table, shifted, outputs)
        yield _evidence_at(head, hops, ranges, table, graph, outputs, predictions, padded)


@takes_graphs(returns="intermediate")
@jax.jit
def _predictions(students: Arrays, params: Params, graph: Graph, outputs: jax.Array) -> jax.Array:
    return for_senders(students, graph.nodes, graph, output_site(params, graph, outputs).unread)


@takes_graphs(node_ids=("rows",), returns="intermediate")
@functools.partial(jax.jit, static_argnums=(0, 1))
def _evidence_at(
    head: Head,
    hops: int,
    ranges: Arrays,
    params: Params,
    graph: Graph,
    outputs: jax.Array,
    predictions: jax.Array | None,
    rows: jax.Array,
) -> Evidence:
    site, arrays = output_site(params, graph, outputs), {**ranges, "centre": jnp.float32(0)}
    return gather_evidence(head, arrays, site, outputs, predictions, hops, rows)
