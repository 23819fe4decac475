"""The third step of `harden`: fitting the blend's weights, within the bounds.

The weights are fitted on all entries. They are also fitted once without each of a few folds of the
validation rows, and every score and bound reads the outputs that a row gets from the weights which
have not seen it.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_filler import progress
from jax_filler.core import Arrays
from jax_filler.errors import FitError
from jax_filler.heads import Multiclass, Multilabel
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.methods.blend import CONTRADICTED, NO_EDGES, blend_arrays
from jax_filler.methods.harden.bounds import Bounds, Breach
from jax_filler.methods.harden.convex import Design, Loss, Weights, minimise
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Rehearsal, Trials, run_trials
from jax_filler.methods.harden.scores import groups_of

_FOLDS = 4
# The steps by which a blend backs off towards the model.
_SHARES = (1.0, 0.75, 0.5, 0.25, 0.1, 0.03, 0.0)
# A class that loses too much recall gets this added to its logit, so many times in all at most.
_LIFT, _MOST_LIFTS = 0.2, 200
# Of the weights' prior. Sources for a softmax are probabilities, and the others are outputs.
_SOFTMAX_SPREAD, _SPREAD = 7.0, 1.0
# The level at which nodes really arrived weighs as much as so many staged ones.
_REAL_LEVEL = 3.0
# A pair's score is not linear in the weights, so it is linearised anew so many times.
_LINEARISATIONS, _DIFFERENCE = 3, 0.05


class Blended(NamedTuple):
    """A fitted blend.

    Attributes:
        strengths: by name, those of the repairs that the model runs with.
        arrays: the blend's, but for the students'. None if the outputs stay the model's.
        outputs: `[entries, width]`, each from weights that were fitted without its row.
        loss: that of the `outputs`.
        breach: the bound that held the blend back, if one did.
        unbounded: the outputs that it would have given without the bounds.
    """

    strengths: Mapping[str, float]
    arrays: Arrays | None
    outputs: np.ndarray
    loss: float
    breach: Breach | None
    unbounded: np.ndarray

    @property
    def has_students(self) -> bool:
        return self.arrays is not None and self.arrays["weights"].shape[1] > 1


class Fit(NamedTuple):
    """The `blend`, and beside it the picked outputs of the `bare` model and with each repair."""

    blend: Blended
    bare: np.ndarray
    with_repair: dict[tuple[str, float], np.ndarray]


def fit_blend(rehearsal: Rehearsal) -> Fit:
    """Fits the repairs' strengths and the blend's weights, and backs off until the bounds hold."""
    problem, plain = rehearsal.problem, run_trials(rehearsal, {})
    bare = plain.outputs()
    if not np.isfinite(bare[rehearsal.entries.levels != OUT_OF_RANGE]).all():
        raise FitError(
            "The model's outputs are not finite under the shift, as for an edgeless node."
        )
    bounds = Bounds(problem.reference, rehearsal.entries, bare, problem.plan.max_loss_points)
    fitter, alone = _Fitter(rehearsal, bare, bounds), _each_repair_alone(rehearsal)
    with progress.working("fitting the blend"):
        blend = None
        if strengths := fitter.strengths(plain, alone):
            known = (trials for trials in alone if trials.strengths == strengths)
            blend = fitter.within_bounds(next(known, None) or run_trials(rehearsal, strengths))
        if blend is None or blend.breach is not None:  # the repairs may be what is in the way
            blend = _better(blend, fitter.within_bounds(plain))
        if blend.has_students and not bounds.gains(blend.outputs).mean() > 0:
            blend = _better(
                blend._replace(loss=np.inf), fitter.within_bounds(plain.without_students())
            )
    by_repair = {pair: trials.outputs() for trials in alone for pair in trials.strengths.items()}
    return Fit(blend, bare, by_repair)


def _each_repair_alone(rehearsal: Rehearsal) -> list[Trials]:
    """The trials of the model with each repair in turn, at its highest strength."""
    methods = [m for m in rehearsal.problem.plan.repairs if m.name not in rehearsal.left_out]
    return [run_trials(rehearsal, {method.name: max(method.strengths)}) for method in methods]


def _better(first: Blended | None, second: Blended) -> Blended:
    """The one of the lower loss. If a bound held the first back, the result says so."""
    if first is None:
        return second
    if first.loss <= second.loss:
        return first
    if first.breach is None:
        return second
    return second._replace(breach=first.breach, unbounded=first.unbounded)


class _Fitter:
    """Holds what all fits in one rehearsal share: the loss, each entry's weight and its fold."""

    def __init__(self, rehearsal: Rehearsal, bare: np.ndarray, bounds: Bounds) -> None:
        self._rehearsal, self._reference = rehearsal, rehearsal.problem.reference
        self._bare, self._bounds = bare, bounds
        self._calibrates = self._reference.has_labels and has_probabilities(self._reference.head)
        entries = rehearsal.entries
        counts = np.where(entries.levels == 0, _REAL_LEVEL if rehearsal.as_arrived else 1.0, 1.0)
        counts[entries.levels == OUT_OF_RANGE] = 0
        # A row's levels are not independent, so together they count as one observation.
        self._counts = counts * len(self._reference.rows) / counts.sum()
        self._folds = groups_of(entries, _FOLDS)

    def strengths(self, plain: Trials, alone: list[Trials]) -> dict[str, float]:
        """Each repair's weight as a source, rounded to one of its strengths or to none.

        The source is the change that the repair makes to the blended outputs. Applying its weight
        as a strength inside the model means that serving still takes one pass.
        """
        is_counted = self._counts > 0
        alone = [trials for trials in alone if np.isfinite(trials.outputs()[is_counted]).all()]
        if not alone:
            return {}
        without, *repaired = (
            self._judged(trials.outputs(self._fit(trials, [True])[0])) for trials in (plain, *alone)
        )
        changes = np.stack([outputs - without for outputs in repaired], axis=1)
        design = _ungated(without, changes)
        weights = minimise(design, self._loss(without), self._counts, _SPREAD).weights[0]
        methods = {method.name: method for method in self._rehearsal.problem.plan.repairs}
        by_kind = {}
        for place in np.argsort(weights):  # of two that make the same kind, the heavier stays
            ((name, highest),) = alone[place].strengths.items()
            steps = np.array([0.0, *methods[name].strengths])
            if strength := float(steps[abs(steps - weights[place] * highest).argmin()]):
                by_kind[methods[name].kind] = name, strength
        return dict(by_kind.values())

    def within_bounds(self, trials: Trials) -> Blended:
        """The blend of these trials, backed off towards the model if it breaks a bound.

        The bias is what most often costs a class its recall. So the blend is then also tried with
        that class's bias raised again, and with no bias at all.
        """
        masks = [True, *(self._folds != fold for fold in range(_FOLDS))]
        fits = self._fit(trials, masks)
        blend = self._backed_off(trials, fits)
        if blend.breach is None or fits[0] is None or not self._has_bias(trials):
            return blend
        if blend.breach.label is not None and isinstance(self._reference.head, Multiclass):
            lift = self._lift(blend.unbounded)
            lifted = [fit and {**fit, "class_bias": fit["class_bias"] + lift} for fit in fits]
            blend = _better(blend, self._backed_off(trials, lifted))
        return _better(blend, self._backed_off(trials, self._fit(trials, masks, has_bias=False)))

    def _lift(self, outputs: np.ndarray) -> np.ndarray:
        """`[classes]`: what to add to these logits, so that every class keeps its recall."""
        lift = np.zeros(outputs.shape[1], np.float32)
        for _ in range(_MOST_LIFTS):
            if (label := self._bounds.class_with_lower_recall(outputs + lift)) is None:
                break
            lift[label] += _LIFT
        return lift

    def _backed_off(self, trials: Trials, fits: list[Arrays | None]) -> Blended:
        """Scales the blend's change, apart for nodes with and without edges.

        Of the pairs of shares that keep the bounds, it takes the one with the least held-out loss.
        If not even the shares 0 keep them, the repairs are at fault, and the loss is infinite.
        `fits` has the arrays that were fitted on all entries, and then those without each fold.
        """
        (whole, *by_fold), start = fits, trials.outputs()
        change = self._held_out(trials, by_fold, 1.0, 1.0) - start
        is_edgeless = self._rehearsal.entries.degrees == 0
        if self._reference.is_by_node:  # a screen may have taken its last edge
            is_edgeless = trials.evidence.gates[:, NO_EDGES] > 0

        def nearly(edgeless: float, linked: float) -> np.ndarray:
            """Exact for nodes, whereas a pair's score is not linear in the shares."""
            return start + np.where(is_edgeless, edgeless, linked).astype("f")[:, None] * change

        losses = {share: self._losses(nearly(share, share)) for share in _SHARES}
        sums = {k: (v[is_edgeless].sum(), v[~is_edgeless].sum()) for k, v in losses.items()}
        pairs = itertools.product(_SHARES, _SHARES) if whole else [(0.0, 0.0)]
        by_loss = sorted(pairs, key=lambda shares: sums[shares[0]][0] + sums[shares[1]][1])
        unbounded = self._held_out(trials, by_fold, *by_loss[0])
        breach = self._bounds.breach(unbounded)
        for shares in by_loss if breach else by_loss[:1]:
            if breach and self._bounds.breach(nearly(*shares)):
                continue
            outputs = self._held_out(trials, by_fold, *shares) if breach else unbounded
            if breach is None or self._bounds.breach(outputs) is None:
                arrays = _at_shares(whole, *shares) if (outputs != start).any() else None
                loss = float(self._losses(outputs).sum())
                return Blended(trials.strengths, arrays, outputs, loss, breach, unbounded)
        return Blended(trials.strengths, None, start, np.inf, breach, unbounded)

    def _held_out(
        self, trials: Trials, by_fold: list[Arrays | None], edgeless: float, linked: float
    ) -> np.ndarray:
        """Each entry's outputs under the weights that were fitted without its fold."""
        outputs = trials.outputs().copy()
        for fold, arrays in enumerate(by_fold):
            at = self._folds == fold
            outputs[at] = trials.outputs(_at_shares(arrays, edgeless, linked))[at]
        return outputs

    def _fit(
        self, trials: Trials, masks: list[np.ndarray | bool], has_bias: bool = True
    ) -> list[Arrays | None]:
        """The blend's arrays, fitted on the entries of each mask. The first fit starts the rest."""
        evidence, reference = trials.evidence, self._reference
        if evidence.sources.shape[1] == 1 and not self._calibrates:
            return [None] * len(masks)
        if not reference.is_by_node:
            return self._fit_for_pairs(trials, masks)
        # Embeddings keep their origin and their scale, which nothing here could judge.
        sources = evidence.sources
        if reference.head.name == "link":
            sources = sources * (np.arange(sources.shape[1]) > 0)[:, None]
        bias_gate = evidence.bias_gate * (has_bias and self._has_bias(trials))
        design, loss = (
            Design(evidence.outputs, sources, evidence.gates, bias_gate),
            self._loss(evidence.outputs),
        )
        spread = _SOFTMAX_SPREAD if loss.form == "softmax" else _SPREAD
        first = minimise(design, loss, self._counts * masks[0], spread)
        rest = (minimise(design, loss, self._counts * mask, spread, first) for mask in masks[1:])
        return [self._arrays(trials, found) for found in (first, *rest)]

    def _fit_for_pairs(self, trials: Trials, masks: list[np.ndarray | bool]) -> list[Arrays | None]:
        """By Gauss and Newton's method, through whatever decoder gives a pair's score."""
        _, sources, width = trials.evidence.sources.shape
        shape = trials.evidence.gates.shape[1], sources
        # Embeddings keep their scale, so the model's own source has no weight.
        free = list(itertools.product(range(CONTRADICTED), range(1, sources)))

        def arrays(values: np.ndarray) -> Arrays:
            weights = np.zeros(shape)
            weights[*np.transpose(free)] = values.ravel()
            return self._arrays(trials, Weights(weights, np.zeros(width)))

        values = np.zeros(len(free))
        for _ in range(_LINEARISATIONS):
            here = self._judged(trials.outputs(arrays(values)))
            steps = values + _DIFFERENCE * np.eye(len(free))
            moved = np.stack([self._judged(trials.outputs(arrays(step))) for step in steps], axis=1)
            slopes, loss = (moved - here[:, None]) / _DIFFERENCE, self._loss(here)
            design = _ungated(here - np.einsum("s,esc->ec", values, slopes), slopes)
            values = minimise(design, loss, self._counts * masks[0], _SPREAD).weights[0]
        rest = (minimise(design, loss, self._counts * m, _SPREAD).weights for m in masks[1:])
        return [arrays(found) for found in (values, *rest)]

    def _arrays(self, trials: Trials, found: Weights) -> Arrays:
        fitted = {"weights": found.weights, "class_bias": found.bias, "centre": trials.centre}
        return blend_arrays(self._reference.head, fitted, self._calibrates)

    def _has_bias(self, trials: Trials) -> bool:
        """A calibration alone changes no node's class, unless the classes are very uneven."""
        reference = self._reference
        if reference.head.name == "link":
            return False
        has_students = trials.evidence.sources.shape[1] > 1
        return has_students or reference.head.has_uneven_classes(reference.scorer_targets)

    def _judged(self, picked: np.ndarray) -> np.ndarray:
        """The columns that the loss reads: of a link's scores, its own and its first rival's."""
        head = self._reference.head.judged_as
        if isinstance(head, Multiclass):
            return head.logits(picked)
        if head.name != "link" or self._reference.is_by_node:
            return picked
        return self._link_scale[0] * picked[:, :2] + self._link_scale[1]

    @functools.cached_property
    def _link_scale(self) -> np.ndarray:
        """The slope and the intercept that make logits of the bare model's scores for links.

        Links are judged by their rank. Without these, the blend would spend its weights on the
        size of the embeddings.
        """
        scores = self._bare[:, :2]
        unit = scores[self._counts > 0].std() or 1.0
        terms = np.stack([scores / unit, np.ones_like(scores)], axis=1)
        intact = self._counts * (self._rehearsal.entries.levels == 0)
        found = minimise(_ungated(0 * scores, terms), self._loss(scores), intact, _SOFTMAX_SPREAD)
        slope, intercept = found.weights[0]
        return np.array([max(slope, 0.1) / unit, intercept], "f")

    def _losses(self, picked: np.ndarray) -> np.ndarray:
        """`[entries]`, each with its weight."""
        is_counted, judged = self._counts > 0, self._judged(picked)
        losses, _ = self._loss(judged)(np.where(is_counted[:, None], judged, 0))
        return self._counts * losses

    def _loss(self, judged: np.ndarray) -> Loss:
        """For outputs of this shape."""
        reference, head = self._reference, self._reference.head.judged_as
        places = np.searchsorted(reference.rows, self._rehearsal.entries.rows)
        if reference.predictions is not None:
            wanted = reference.predictions[places]
        elif isinstance(head, Multiclass):
            wanted = reference.scorer_targets[places, None] == np.arange(judged.shape[1])
        elif head.name == "link":
            return Loss("sigmoid", np.tile(np.array([1, 0], "f"), (len(judged), 1)))
        else:
            wanted = reference.scorer_targets[places]
        wanted = wanted.astype(np.float32)
        if isinstance(head, Multiclass | Multilabel):
            return Loss("softmax" if isinstance(head, Multiclass) else "sigmoid", wanted)
        spreads = np.nan_to_num(np.ma.masked_invalid(np.float64(wanted)).std(axis=0).filled(0))
        return Loss("squares", wanted, np.where(spreads > 0, spreads, 1).astype("f"))


def _ungated(offset: np.ndarray, sources: np.ndarray) -> Design:
    """One weight for each source, and no bias."""
    ones = np.ones((len(offset), 1), np.float32)
    return Design(offset.astype("f"), sources.astype("f"), ones, 0 * ones[:, 0])


def _at_shares(arrays: Arrays | None, edgeless: float, linked: float) -> Arrays | None:
    shares = {"edgeless_share": np.float32(edgeless), "linked_share": np.float32(linked)}
    return None if arrays is None else {**arrays, **shares}  # type: ignore[dict-item]
