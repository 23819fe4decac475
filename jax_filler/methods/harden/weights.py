"""Fits the blend's weights and the repairs' strengths to a rehearsal, for any task.

The weights are fitted on all entries. They are also fitted once without each of a few folds of the
validation rows, so that a row can be scored by weights which have not seen it.
"""

import functools
import itertools

import numpy as np

from jax_filler.core import Arrays
from jax_filler.core.kinds.blend import CONTRADICTED, blend_arrays, keeping_the_order
from jax_filler.evaluation.statistics import jackknife_groups
from jax_filler.heads import Multiclass, Multilabel
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.methods.harden.convex import Design, Loss, Weights, minimise
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE, Rehearsal, Trials
from jax_filler.ops.host import Array, array_module, beside, finite_rows, numpy_or_jit, widened

_FOLDS = 4
# The standard deviations of the weights' prior. Sources for a softmax are probabilities, which need
# larger weights than the other tasks' sources, which are outputs.
_SOFTMAX_SPREAD, _SPREAD = 7.0, 1.0
# Below this standard deviation a model's logits are flat, as after little training. Its students'
# probabilities are then flat too, and the prior widens in step.
_FLAT_LOGITS = 0.5
# The level at which nodes really arrived weighs as much as so many staged ones.
_REAL_LEVEL = 3.0
# A pair's score is not linear in the weights, so it is linearised anew so many times.
_LINEARISATIONS, _DIFFERENCE = 3, 0.05


class WeightFitter:
    """Holds what all fits in one rehearsal share: the loss, and each entry's weight and fold.

    Args:
        rehearsal: the staged shifts.
        bare: the picked outputs of the model without any repair.
    """

    def __init__(self, rehearsal: Rehearsal, bare: Array) -> None:
        self._rehearsal, self._reference = rehearsal, rehearsal.problem.reference
        self._bare = bare
        self._calibrates = self._reference.has_labels and has_probabilities(self._reference.head)
        entries = rehearsal.entries
        counts = np.where(entries.levels == 0, _REAL_LEVEL if rehearsal.as_arrived else 1.0, 1.0)
        counts[entries.levels == OUT_OF_RANGE] = 0
        # A row's levels are not independent, so together they count as one observation.
        self._counts = counts * len(self._reference.rows) / counts.sum()
        self._folds = jackknife_groups(entries.rows, _FOLDS)

    def strengths(self, plain: Trials, alone: list[Trials]) -> dict[str, float]:
        """Fits each repair's weight as a source, and rounds it to one of its strengths or none.

        The source is the change that the repair makes to the blended outputs. Applying its weight
        as a strength inside the model means that serving still takes one pass.
        """
        is_counted = self._counts > 0
        alone = [trials for trials in alone if finite_rows(trials.outputs())[is_counted].all()]
        if not alone:
            return {}
        without, *repaired = (
            self._judged(trials.outputs(self._fit(trials, [True])[0])) for trials in (plain, *alone)
        )
        changes = array_module(without).stack([outputs - without for outputs in repaired], axis=1)
        design = _ungated(without, changes)
        weights = minimise(design, self._loss, [self._counts], _SPREAD)[0].weights[0]
        methods = {method.name: method for method in self._rehearsal.problem.plan.repairs}
        by_kind = {}
        for place in np.argsort(weights):  # of two that make the same kind, the heavier stays
            ((name, highest),) = alone[place].strengths.items()
            steps = np.array([0.0, *methods[name].strengths])
            if strength := float(steps[abs(steps - weights[place] * highest).argmin()]):
                by_kind[methods[name].correction.name] = name, strength
        return dict(by_kind.values())

    def cross_fit(self, trials: Trials, has_bias: bool = True) -> list[Arrays | None]:
        """Fits the blend's arrays on all entries, and then once without each fold.

        They are None where there is nothing to fit: no student, and no probability to calibrate.
        """
        return self._fit(trials, [True, *(self._folds != k for k in range(_FOLDS))], has_bias)

    def held_out(
        self, trials: Trials, by_fold: list[Arrays | None], edgeless: float, linked: float
    ) -> Array:
        """Returns each entry's outputs under the weights that were fitted without its fold."""
        found = [trials.outputs(at_shares(arrays, edgeless, linked)) for arrays in by_fold]
        return _chosen(self._folds.astype(np.int8), found)

    def _fit(
        self, trials: Trials, masks: list[np.ndarray | bool], has_bias: bool = True
    ) -> list[Arrays | None]:
        """Fits the blend's arrays on the entries of each mask. The first fit starts the rest."""
        evidence, reference = trials.evidence, self._reference
        if evidence.sources.shape[1] == 1 and not self._calibrates:
            return [None] * len(masks)
        if not reference.is_by_node:
            return self._fit_for_pairs(trials, masks)
        # Embeddings keep their origin and their scale, which nothing here could judge.
        sources = evidence.sources
        if reference.head.name == "link":
            sources = sources * (np.arange(sources.shape[1]) > 0)[:, None]
        bias_gate = evidence.bias_gate * (has_bias and self.has_bias(trials))
        design = Design(evidence.outputs, sources, evidence.gates, bias_gate)
        spread = _SPREAD
        if self._loss.form == "softmax":
            size = np.clip(float(_mean_spread(evidence.outputs)) / _FLAT_LOGITS, 0.1, 1)
            spread = _SOFTMAX_SPREAD / size
        fits = minimise(design, self._loss, [self._counts * mask for mask in masks], spread)
        return [self._arrays(trials, found) for found in fits]

    def _fit_for_pairs(self, trials: Trials, masks: list[np.ndarray | bool]) -> list[Arrays | None]:
        """Does `_fit` for links, by the Gauss-Newton method, through any decoder of pairs."""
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
            slopes = (moved - here[:, None]) / _DIFFERENCE
            design = _ungated(here - np.einsum("s,esc->ec", values, slopes), slopes)
            fits = minimise(design, self._loss, [self._counts * mask for mask in masks], _SPREAD)
            values = fits[0].weights[0]
        return [arrays(found.weights) for found in fits]

    def _arrays(self, trials: Trials, found: Weights) -> Arrays:
        weights = found.weights
        if trials.evidence.sources.shape[1] == 1:
            weights = keeping_the_order(self._reference.head, weights)
        fitted = {"weights": weights, "class_bias": found.bias, "centre": trials.centre}
        return blend_arrays(self._reference.head, fitted, self._calibrates)

    def has_bias(self, trials: Trials) -> bool:
        """Returns whether the blend gets a bias. Without students, only uneven classes do."""
        reference = self._reference
        if reference.head.name == "link":
            return False
        has_students = trials.evidence.sources.shape[1] > 1
        return has_students or reference.head.has_uneven_classes(reference.scorer_targets)

    def _judged(self, picked: Array) -> Array:
        """Returns the columns that the loss reads. For a link, those are it and one rival."""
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
        (found,) = minimise(_ungated(0 * scores, terms), self._loss, [intact], _SOFTMAX_SPREAD)
        slope, intercept = found.weights[0]
        return np.array([max(slope, 0.1) / unit, intercept], "f")

    def losses(self, picked: Array, groups: Array) -> np.ndarray:
        """Returns the loss of the picked outputs, in each of the `groups [groups, entries]`."""
        return np.asarray(_total(self._loss, self._judged(picked), self._entry_counts, groups))

    @functools.cached_property
    def _entry_counts(self) -> Array:
        return beside(self._bare, self._counts.astype(np.float32))

    @functools.cached_property
    def _loss(self) -> Loss:
        """The loss that suits the task, for `_judged` outputs."""
        reference, head = self._reference, self._reference.head.judged_as
        places = np.searchsorted(reference.rows, self._rehearsal.entries.rows)
        if reference.predictions is not None:
            by_row = reference.predictions
        elif isinstance(head, Multiclass):
            by_row = reference.scorer_targets[:, None] == np.arange(max(self._bare.shape[1], 2))
        elif head.name == "link":
            return Loss("sigmoid", np.tile(np.array([1, 0], "f"), (len(places), 1)))
        else:
            by_row = reference.scorer_targets
        wanted = _rows_at(*beside(self._bare, (by_row, places)))
        if isinstance(head, Multiclass | Multilabel):
            return Loss("softmax" if isinstance(head, Multiclass) else "sigmoid", wanted)
        spreads = np.nan_to_num(np.ma.masked_invalid(np.float64(by_row)).std(axis=0).filled(0))
        return Loss("squares", wanted, np.where(spreads > 0, spreads, 1).astype("f"))


@numpy_or_jit()
def _rows_at(table: Array, places: Array) -> Array:
    return table.astype(np.float32)[places]


@numpy_or_jit()
def _chosen(choices: Array, candidates: list[Array]) -> Array:
    """Takes each row from the one of the `candidates` that its entry of `choices` names."""
    return array_module(*candidates).stack(candidates)[choices, np.arange(len(choices))]


@numpy_or_jit()
def _mean_spread(logits: Array) -> Array:
    return logits.std(axis=1).mean()


@numpy_or_jit()
def _total(loss: Loss, outputs: Array, counts: Array, groups: Array) -> Array:
    losses, _ = loss(array_module(outputs).where(counts[:, None] > 0, outputs, 0))
    return (groups * widened(counts * losses)).sum(axis=-1)


def _ungated(offset: Array, sources: Array) -> Design:
    """Returns a design that has one weight for each source, and no bias."""
    ones = beside(offset, np.ones((len(offset), 1), np.float32))
    return Design(offset.astype("f"), sources.astype("f"), ones, 0 * ones[:, 0])


def at_shares(arrays: Arrays | None, edgeless: float, linked: float) -> Arrays | None:
    """Returns the blend with its change scaled, for nodes without edges and for the others."""
    shares = {"edgeless_share": np.float32(edgeless), "linked_share": np.float32(linked)}
    return None if arrays is None else {**arrays, **shares}  # type: ignore[dict-item]
