"""The third step of `harden`: fitting the blend, and backing off until it keeps the bounds.

Every score and bound here reads held-out outputs: each validation row gets them from weights that
were fitted without it.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_filler.core import Arrays
from jax_filler.core.kinds.blend import NO_EDGES
from jax_filler.errors import FitError
from jax_filler.heads import Multiclass
from jax_filler.methods.harden.bounds import Bounds, Breach
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Rehearsal, Trials, run_trials
from jax_filler.methods.harden.weights import WeightFitter, at_shares
from jax_filler.ops.host import Array, array_module, beside, finite_rows, numpy_or_jit
from jax_filler.support import progress

# The steps by which a blend backs off towards the model.
_SHARES = (1.0, 0.75, 0.5, 0.25, 0.1, 0.03, 0.0)
# A class that loses too much recall gets this added to its logit, so many times in all at most.
_LIFT, _MOST_LIFTS = 0.2, 200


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
    outputs: Array
    loss: float
    breach: Breach | None
    unbounded: Array

    @property
    def has_students(self) -> bool:
        return self.arrays is not None and self.arrays["weights"].shape[1] > 1


class Fit(NamedTuple):
    """The fitted `blend`, beside the outputs of the `bare` model and of each repair alone."""

    blend: Blended
    bare: Array
    with_repair: dict[tuple[str, float], Array]


def fit_blend(rehearsal: Rehearsal) -> Fit:
    """Fits the repairs' strengths and the blend's weights, and backs off until the bounds hold."""
    problem, plain = rehearsal.problem, run_trials(rehearsal, {})
    bare = plain.outputs()
    if not finite_rows(bare)[rehearsal.entries.levels != OUT_OF_RANGE].all():
        raise FitError(
            "The model's outputs are not finite under the shift, as for an edgeless node."
        )
    bounds = Bounds(problem.reference, rehearsal.entries, bare, problem.plan.max_loss_points)
    fitter, alone = WeightFitter(rehearsal, bare), _each_repair_alone(rehearsal)
    within_bounds = functools.partial(_within_bounds, fitter, bounds)
    with progress.working("fitting the blend"):
        blend = None
        if strengths := fitter.strengths(plain, alone):
            known = (trials for trials in alone if trials.strengths == strengths)
            blend = within_bounds(next(known, None) or run_trials(rehearsal, strengths))
        if blend is None or blend.breach is not None:  # the repairs may be what is in the way
            blend = _better(blend, within_bounds(plain))
        if blend.has_students and not bounds.gains(blend.outputs).mean() > 0:
            calibration = within_bounds(plain.without_students())
            blend = _better(blend._replace(loss=np.inf), calibration)
    by_repair = {pair: trials.outputs() for trials in alone for pair in trials.strengths.items()}
    return Fit(blend, bare, by_repair)


def _each_repair_alone(rehearsal: Rehearsal) -> list[Trials]:
    """Runs the trials of the model with each repair in turn, at its highest strength."""
    methods = [m for m in rehearsal.problem.plan.repairs if m.name not in rehearsal.left_out]
    return [run_trials(rehearsal, {method.name: max(method.strengths)}) for method in methods]


def _better(first: Blended | None, second: Blended) -> Blended:
    """Returns the blend with the lower loss, and keeps note of a bound that held the first back."""
    if first is None:
        return second
    if first.loss <= second.loss:
        return first
    if first.breach is None:
        return second
    return second._replace(breach=first.breach, unbounded=first.unbounded)


def _within_bounds(fitter: WeightFitter, bounds: Bounds, trials: Trials) -> Blended:
    """Fits the blend of these trials, and backs off towards the model if it breaks a bound.

    The bias is what most often costs a class its recall. So the blend is then also tried with
    that class's bias raised again, and with no bias at all.
    """
    fits = fitter.cross_fit(trials)
    blend = _backed_off(fitter, bounds, trials, fits)
    if blend.breach is None or fits[0] is None or not fitter.has_bias(trials):
        return blend
    if blend.breach.label is not None and isinstance(
        trials.rehearsal.problem.reference.head, Multiclass
    ):
        lift = _lift(bounds, blend.unbounded)
        lifted = [fit and {**fit, "class_bias": fit["class_bias"] + lift} for fit in fits]
        blend = _better(blend, _backed_off(fitter, bounds, trials, lifted))
    return _better(
        blend, _backed_off(fitter, bounds, trials, fitter.cross_fit(trials, has_bias=False))
    )


def _lift(bounds: Bounds, outputs: Array) -> np.ndarray:
    """Returns `[classes]`: what to add to these logits, so that every class keeps its recall."""
    lift = np.zeros(outputs.shape[1], np.float32)
    for _ in range(_MOST_LIFTS):
        if (label := bounds.class_with_lower_recall(outputs + lift)) is None:
            break
        lift[label] += _LIFT
    return lift


def _backed_off(
    fitter: WeightFitter, bounds: Bounds, trials: Trials, fits: list[Arrays | None]
) -> Blended:
    """Scales the blend's change, apart for nodes with and without edges.

    Of the pairs of shares that keep the bounds, it takes the one with the least held-out loss.
    If not even the shares 0 keep them, the repairs are at fault, and the loss is infinite.
    `fits` has the arrays that were fitted on all entries, and then those without each fold.
    """
    (whole, *by_fold), start = fits, trials.outputs()
    change = fitter.held_out(trials, by_fold, 1.0, 1.0) - start
    is_by_node = trials.rehearsal.problem.reference.is_by_node
    is_edgeless = trials.rehearsal.entries.degrees == 0
    if is_by_node:  # a screen may have taken its last edge
        is_edgeless = trials.evidence.gates[:, NO_EDGES] > 0
    # For nodes these are the outputs at some shares. For pairs they are a linear estimate.
    nearly = functools.partial(_at_shares, start, change, is_edgeless)
    exactly = nearly if is_by_node else functools.partial(fitter.held_out, trials, by_fold)
    groups = beside(start, np.asarray(is_edgeless) == np.array([[True], [False]]))
    sums = {share: fitter.losses(nearly(share, share), groups) for share in _SHARES}
    pairs = itertools.product(_SHARES, _SHARES) if whole else [(0.0, 0.0)]
    by_loss = sorted(pairs, key=lambda shares: sums[shares[0]][0] + sums[shares[1]][1])
    unbounded = exactly(*by_loss[0])
    breach = bounds.breach(unbounded)
    for shares in by_loss if breach else by_loss[:1]:
        if breach and bounds.breach(nearly(*shares)):
            continue
        outputs = exactly(*shares) if breach else unbounded
        if breach is None or is_by_node or bounds.breach(outputs) is None:
            arrays = at_shares(whole, *shares) if _differ(outputs, start) else None
            loss = float(fitter.losses(outputs, groups).sum())
            return Blended(trials.strengths, arrays, outputs, loss, breach, unbounded)
    return Blended(trials.strengths, None, start, np.inf, breach, unbounded)


@numpy_or_jit()
def _at_shares(
    start: Array, change: Array, is_edgeless: Array, edgeless: float, linked: float
) -> Array:
    shares = array_module(start).where(is_edgeless, edgeless, linked).astype(np.float32)
    return start + shares[:, None] * change


@numpy_or_jit()
def _differ(first: Array, second: Array) -> Array:
    return (first != second).any()
