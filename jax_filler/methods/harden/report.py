"""The last step of `harden`: a report of what it fitted, and of what to expect from that."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_filler.core import Arrays, predict
from jax_filler.core.kinds.blend import TAUGHT, source_names
from jax_filler.core.kinds.fold_in import FoldIn
from jax_filler.evaluation.scenarios import LEVEL_MEANINGS
from jax_filler.heads import Metric
from jax_filler.heads.probabilities import Reliability, has_answers, reliabilities
from jax_filler.methods.backfill import Backfill
from jax_filler.methods.fold_in import FoldInReport
from jax_filler.methods.harden.fit import Fit
from jax_filler.methods.harden.problem import Problem, class_shares
from jax_filler.methods.harden.rehearsal import AIMED, OUT_OF_RANGE, Rehearsal
from jax_filler.methods.harden.scores import Comparison, Estimate, scores_by_level
from jax_filler.methods.method import Fitted
from jax_filler.models.stored import without_unknown

# Keys of `by_degree`, for nodes that never had an edge and for those that the rehearsal cut off.
EDGELESS, CUT_OFF = "edgeless", "0"
_DEGREES = {"1-2": (1, 2), "3-5": (3, 5), "6-10": (6, 10), "11+": (11, np.inf)}
_DEGREE_TITLES = {EDGELESS: "0, really without edges", CUT_OFF: "0, cut off in rehearsal"}
_SHIFT_TITLES = {**LEVEL_MEANINGS, AIMED: "wrong edges at each node"}
_FEWEST_TO_SHOW = 20
_BARE, _BLEND, _UNBOUNDED = "no repair", "the blend", "the blend without bounds"

ByLevel = dict[float, Estimate]
Reliabilities = dict[float, tuple[Reliability, Reliability]]


class HeldBack(NamedTuple):
    """A bound that made the blend stay closer to the model.

    Attributes:
        bound: what the full blend did not keep, in words.
        label: the class or label, if that was a recall.
        gain: the points that lifting the bounds would add, on average over the levels. For a score
            with a unit they are percent.
    """

    bound: str
    label: int | None
    gain: float


@dataclasses.dataclass(frozen=True, repr=False)
class HardeningReport:
    """What `harden` applied, and how the result scores. Print it, or let a notebook show it.

    Each validation node is scored by students and weights that were fitted without its label.

    Attributes:
        chosen: the strength of each method that was applied. That of `"backfill"` is the share of
            the blend that nodes with edges get, or else those without. Empty if nothing helps.
        expect: the shift that was rehearsed, or several.
        task: the task that the outputs were read for.
        metric: the metric of the scores.
        used_labels: false if the scores are agreement with the model's own intact predictions.
        by_shift: for each shift, an estimate for each of its levels; 0 is the intact graph.
            `by_level` has those of the first. `"noise"` brings `"aimed"` with it, whose levels
            count the wrong edges at each node.
        by_degree: estimates by the degree that a node has after the shift. `"edgeless"` has the
            nodes that really have no edge, and `"0"` those that the rehearsal cut off.
        candidates: the score at each level of each shift in turn: of the bare model, of each repair
            alone, and of the blend.
        notes: what else to know, such as why a method was left out.
        reliability_by_shift: for each level, the log loss and the calibration error, before and
            after. Empty without labels, and for regression. `reliability` has the first shift's.
        ruled_out: what the blend without bounds did not keep, if anything. See `held_back`.
        options: for each method that was applied, what its fit settled, such as the ridge.
        calibration: the `blend`, if it calibrates the probabilities.
        fold_in: the `FoldInReport`, if new nodes' embeddings got a fold-in. For a table of
            embeddings it is all there is to report, and `by_shift` is empty.
        blend: the arrays of the blend, but for its students', if one was applied.
        sources: the name of each column of the blend's `weights`.
        held_back: the bound that kept the blend closer to the model, if one did.
        as_arrived: whether level 0 of `"new-nodes"` is the validation nodes as they really came.
        class_shares: each class's share of the training labels, if each node has one class.
        deployed: for a model that was hardened before, `by_shift` with that model as `before`.
    """

    chosen: dict[str, float]
    expect: str | tuple[str, ...]
    task: str
    metric: Metric
    used_labels: bool
    by_shift: dict[str, ByLevel] = dataclasses.field(default_factory=dict)
    by_degree: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    candidates: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    reliability_by_shift: dict[str, Reliabilities] = dataclasses.field(default_factory=dict)
    ruled_out: dict[str, str] = dataclasses.field(default_factory=dict)
    options: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    calibration: Arrays | None = None
    fold_in: FoldInReport | None = None
    blend: Arrays | None = None
    sources: tuple[str, ...] = ()
    held_back: HeldBack | None = None
    as_arrived: bool = False
    class_shares: np.ndarray | None = None
    deployed: dict[str, ByLevel] | None = None

    @property
    def repairs(self) -> dict[str, float]:
        """The part of `chosen` that acts inside the model, without the students and the fold-in."""
        outside = Backfill.name, FoldIn.name
        return {name: k for name, k in self.chosen.items() if name not in outside}

    @property
    def by_level(self) -> ByLevel:
        """The estimate for each level of the first shift."""
        return next(iter(self.by_shift.values()), {})

    @property
    def reliability(self) -> Reliabilities:
        """The log loss and calibration error before and after, by level of the first shift."""
        return next(iter(self.reliability_by_shift.values()), {})

    def __repr__(self) -> str:
        parts = [] if self.fold_in is None else [repr(self.fold_in)]
        return "\n\n".join([*parts, self._of_blend()] if self.by_shift else parts)

    def _of_blend(self) -> str:
        heading = (
            f"{self._verdict()} Task: {self.task}. Validation {self.metric.title}"
            f"{' in %' * self.metric.is_share}; ± is the range for as many other nodes, at 95%."
        )
        degrees = {_DEGREE_TITLES.get(name, name): row for name, row in self.by_degree.items()}
        tables = (
            *(self._level_table(shift) for shift in self.by_shift),
            *([self._table("degree after the shift", degrees)] if degrees else []),
            *(self._deployed_table(shift) for shift in self.deployed or ()),
            *map(self._reliability_table, self.reliability_by_shift),
        )
        remarks = self._held_back(), _RANGE if self.used_labels else _WITHOUT_LABELS, *self.notes
        paragraphs = [textwrap.fill(text, 80) for text in (heading, *remarks) if text]
        return "\n\n".join(
            [paragraphs[0], *("\n".join(table) for table in tables), *paragraphs[1:]]
        )

    def _verdict(self) -> str:
        is_calibrated = self.calibration is not None
        parts = [f"Applied {describe(self.repairs)}."] * bool(self.repairs)
        if Backfill.name in self.chosen:
            students = "two students" if TAUGHT in self.sources else "a student"
            parts += [f"Blended the model with {students}{', and calibrated' * is_calibrated}."]
        elif self.repairs and is_calibrated:
            parts += ["Calibrated the probabilities."]
        if self.fold_in is not None:
            parts += ["The tables below are from before the fold-in."]
        reason = "The bounds allow no repair" if self.held_back else "Nothing helps"
        state = "only calibrated" if is_calibrated else "unchanged"
        return " ".join(parts) or f"{reason}, so the model is {state}."

    def _held_back(self) -> str:
        if self.held_back is None:
            return ""
        gain = f"{self.held_back.gain:+z.1f}{' points' if self.metric.is_share else '%'}"
        return (
            f"To keep {self.held_back.bound}, the blend stays closer to the model. A larger "
            f"max_loss_points lifts that bound, which would give {gain} on average over the levels."
        )

    def _level_name(self, shift: str, level: float) -> str:
        if self.as_arrived and not level:
            return "as they arrived"
        return f"{level:g}" if shift == AIMED else f"{level:.0%}"

    def _level_table(self, shift: str) -> Iterator[str]:
        rows = {self._level_name(shift, k): row for k, row in self.by_shift[shift].items()}
        return self._table(_SHIFT_TITLES[shift], rows)

    def _table(self, title: str, rows: Mapping[str, Estimate]) -> Iterator[str]:
        yield f"{title:<25}{'nodes':>7}{'before':>10}{'after':>19}{'gain':>19}"
        for name, row in rows.items():
            after = f"{self._shown(row.after)} ± {self._shown(row.margin)}"
            before, gain = self._shown(row.before), self._gain(row)
            yield f"{name:<25}{row.size:>7,}{before:>10}{after:>19}{gain:>19}"

    def _deployed_table(self, shift: str) -> Iterator[str]:
        assert self.deployed is not None
        titles = "".join(f"{title:>11}" for title in ("bare", "deployed", "refreshed"))
        yield f"{_SHIFT_TITLES[shift]:<25}{titles}{'gain by refreshing':>22}"
        for level, row in self.deployed[shift].items():
            scores = self.by_shift[shift][level].before, row.before, row.after
            cells = "".join(f"{self._shown(score):>11}" for score in scores)
            yield f"{self._level_name(shift, level):<25}{cells}{self._gain(row):>22}"

    def _reliability_table(self, shift: str) -> Iterator[str]:
        yield f"{_SHIFT_TITLES[shift]:<25}{'log loss':>24}{'calibration error in %':>31}"
        for level, (before, after) in self.reliability_by_shift[shift].items():
            losses = f"{before.log_loss:.3f} -> {after.log_loss:.3f}"
            errors = f"{100 * before.calibration_error:.1f} -> {100 * after.calibration_error:4.1f}"
            yield f"{self._level_name(shift, level):<25}{losses:>24}{errors:>31}"

    def _gain(self, row: Estimate) -> str:
        gain = self._shown(self.metric.sign * (row.after - row.before), "+")
        return f"{gain} ± {self._shown(row.gain_margin)}"

    def _shown(self, score: float, sign: str = "") -> str:
        return f"{100 * score:{sign}z.1f}" if self.metric.is_share else f"{score:{sign}z.3g}"


_RANGE = (
    "The ranges cover chance alone. They cannot know how later nodes will differ from these: in "
    "their classes, their features, or why they lack edges. Nodes that really have no edge are "
    "often harder than those that the rehearsal cut off."
)
_WITHOUT_LABELS = (
    "No labels were given, so this is agreement with the model's own predictions on the intact "
    "graph. It does not show whether those are right, and counts every change to them as a loss."
)


def describe(chosen: Mapping[str, float]) -> str:
    """Returns the methods with their strengths, in words."""
    return " and ".join(f"{name} at strength {k:g}" for name, k in chosen.items()) or _BARE


def blank_report(problem: Problem) -> HardeningReport:
    """Returns the report of a problem for which nothing was rehearsed or blended."""
    reference, shifts = problem.reference, problem.plan.shifts
    return HardeningReport(
        chosen={},
        expect=shifts if shifts[1:] else shifts[0],
        task=problem.job.task,
        metric=reference.scorer.metric,
        used_labels=reference.has_labels,
    )


def report_of(rehearsal: Rehearsal, fit: Fit, fits: Mapping[str, Fitted]) -> HardeningReport:
    """Scores the held-out outputs of a `fit`. `fits` are those of the methods that it applies."""
    problem, entries, blend = rehearsal.problem, rehearsal.entries, fit.blend
    reference, shifts, arrays = problem.reference, problem.plan.shifts, blend.arrays
    chosen = dict(blend.strengths)
    if arrays is not None and blend.has_students:
        chosen[Backfill.name] = round(float(arrays["linked_share"] or arrays["edgeless_share"]), 4)
    tried = {_BARE: fit.bare} | {describe(dict([k])): v for k, v in fit.with_repair.items()}
    tried |= {_BLEND: blend.outputs} if chosen else {}
    tried |= {_UNBOUNDED: blend.unbounded} if blend.breach else {}
    comparison, deployed = Comparison(reference, entries, fit.bare, blend.outputs), None
    if problem.deployed is not None:
        outputs = rehearsal.outputs(problem.deployed)
        deployed = Comparison(reference, entries, outputs, blend.outputs).by_shift()
    by_shift = comparison.by_shift()
    intact = by_shift[shifts[0]][0.0]
    notes = (*_beside_constant(rehearsal, intact), *_beside_table(rehearsal, intact))
    return dataclasses.replace(
        blank_report(problem),
        chosen=chosen,
        by_shift=by_shift,
        by_degree=_by_degree(rehearsal, comparison),
        candidates={name: scores_by_level(reference, entries, o) for name, o in tried.items()},
        notes=(*rehearsal.left_out.values(), *notes),
        reliability_by_shift=_reliability(rehearsal, fit),
        ruled_out={_UNBOUNDED: blend.breach.bound} if blend.breach else {},
        options={name: dict(fits[name].choices) for name in chosen},
        calibration=arrays if arrays is not None and arrays["is_calibrated"] else None,
        blend=arrays,
        sources=() if arrays is None else source_names(arrays["weights"].shape[1], problem.hops),
        held_back=_held_back(rehearsal, fit),
        as_arrived=rehearsal.as_arrived,
        class_shares=class_shares(problem.job, reference.head),
        deployed=deployed,
    )


def _by_degree(rehearsal: Rehearsal, comparison: Comparison) -> dict[str, Estimate]:
    """Returns an estimate for each range of degrees that enough nodes have."""
    entries = rehearsal.entries
    _, _, levels, degrees, real_degrees = entries
    groups = {
        EDGELESS: (real_degrees == 0) & (levels == 0),
        CUT_OFF: (real_degrees > 0) & (degrees == 0),
        **{name: (low <= degrees) & (degrees <= high) for name, (low, high) in _DEGREES.items()},
    }
    shown = {name: at for name, at in groups.items() if entries.count_rows(at) >= _FEWEST_TO_SHOW}
    found = comparison.estimates({k: at & (levels != OUT_OF_RANGE) for k, at in shown.items()})
    return {name: estimate for name, estimate in found.items() if np.isfinite(estimate.after)}


def _reliability(rehearsal: Rehearsal, fit: Fit) -> dict[str, Reliabilities]:
    """Measures the probabilities before and after, if there are labels and probabilities."""
    reference, entries = rehearsal.problem.reference, rehearsal.entries
    if not (reference.has_labels and has_answers(reference.head)):
        return {}
    targets, found = reference.targets[entries.rows], {}
    for shift, levels in entries.by_shift().items():
        before, after = (
            reliabilities(reference.head, outputs, targets, np.array(list(levels.values())))
            for outputs in (fit.bare, fit.blend.outputs)
        )
        found[shift] = dict(zip(levels, zip(before, after, strict=True), strict=True))
    return found


def _held_back(rehearsal: Rehearsal, fit: Fit) -> HeldBack | None:
    """Returns the bound that held the blend back, with what lifting it would gain."""
    reference, blend = rehearsal.problem.reference, fit.blend
    if blend.breach is None:
        return None
    kept, lifted = (
        scores_by_level(reference, rehearsal.entries, outputs)
        for outputs in (blend.outputs, blend.unbounded)
    )
    return HeldBack(*blend.breach, -float(reference.scorer.metric.points_lost(kept, lifted).mean()))


def _beside_constant(rehearsal: Rehearsal, intact: Estimate) -> Iterator[str]:
    """Yields a warning if the intact model does no better than one answer for all nodes."""
    reference = rehearsal.problem.reference
    if not (reference.has_labels and reference.head.is_by_node):
        return
    assert reference.predictions is not None
    output = reference.head.constant(reference.scorer_targets, reference.predictions.shape[1])
    outputs = np.tile(output, (len(reference.rows), 1))
    constant, metric = reference.score(outputs), reference.scorer.metric
    if metric.points_lost(constant, intact.before) >= 0:
        shown = f"{constant:.1%}" if metric.is_share else f"{constant:.3g}"
        yield (
            f"Warning: the model does no better than a constant, which scores {shown}. Check that "
            "the labels belong to these nodes, and that the model was trained."
        )


def _beside_table(rehearsal: Rehearsal, intact: Estimate) -> Iterator[str]:
    """Yields, for a table that stands in for a model, what is lost for want of that model."""
    job, reference = rehearsal.problem.job, rehearsal.problem.reference
    if not rehearsal.problem.plan.only_new_nodes:
        return
    is_known = np.asarray(without_unknown(job.params, job.graph).node_mask)
    note = (
        "These nodes' stored rows were blanked, and 'before' is the mean of their neighbours'. "
        "Known nodes keep their rows."
    )
    if reference.has_labels and is_known[reference.owners].all():
        outputs, metric = predict(job.model, job.params, job.graph), reference.scorer.metric
        own = reference.score(reference.head.picked(outputs, reference.targets, reference.rows))
        lost, unit = metric.points_lost(own, intact.after), " points" if metric.is_share else "%"
        note += (
            f" With all its edges, a new node scores {abs(lost):.1f}{unit} "
            f"{'behind' if lost > 0 else 'ahead of'} what the table's own model gave."
        )
    yield note
