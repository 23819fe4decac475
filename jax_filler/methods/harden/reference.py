"""What repairs are scored against: validation labels, or the model's intact predictions."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jax_filler.core import predict
from jax_filler.core.corrections import has_stored_outputs, stored_on_host
from jax_filler.errors import InputError
from jax_filler.evaluation.scenarios import MOST_NEW_NODES
from jax_filler.heads import Head, Multiclass, head_named
from jax_filler.heads.masks import check_mask, check_varied
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.methods.harden.report import Estimate
from jax_filler.methods.length import is_recommender
from jax_filler.methods.method import Job

FEWEST_ROWS = 30
# More would hardly narrow an estimate, and a ranking metric sorts them many times.
MOST_ROWS = 10_000


class Reference(NamedTuple):
    """The validation rows, and the right answer for each.

    Attributes:
        head: of the model's task.
        rows: the validation rows, in order.
        owners: the node that each of them belongs to.
        targets: `head`'s: the labels, or else the model's intact decisions or outputs.
        scorer: gives the metric. It is `head`, or scores agreement.
        scorer_targets: what `scorer` compares with, for each of the `rows`.
        has_labels: false where agreement is scored.
        only_ranks: whether the outputs rank items for users, and so are no logits.
    """

    head: Head
    rows: np.ndarray
    owners: np.ndarray
    targets: np.ndarray
    scorer: Head
    scorer_targets: np.ndarray
    has_labels: bool
    only_ranks: bool = False

    def for_scorer(self, picked: np.ndarray) -> np.ndarray:
        """All that `score` needs of picked outputs, which for accuracy is one class for each."""
        if self.scorer.name != self.head.name:
            return np.asarray(self.head.link(np.float64(picked)))
        return self.scorer.condensed(picked)

    def score(self, condensed: np.ndarray, rows: np.ndarray) -> float:
        """NaN where the metric is not defined, as a ranking is on one class."""
        targets = self.scorer_targets[np.searchsorted(self.rows, rows)]
        if self.scorer.metric.name != "accuracy" and self.scorer.sameness(targets):
            return np.nan
        return float(self.scorer.score(condensed, targets, np.ones(len(rows), bool)))


def by_labels(job: Job, head: Head, width: int, rng: np.random.Generator) -> Reference:
    assert job.labels is not None
    assert job.split is not None
    mask = check_mask("split.validation", job.split.validation, head, job.labels, job.graph)
    head.check_width(job.labels[mask], width)
    rows, targets = _some(mask, MOST_ROWS, rng), head.targets(job.labels, mask, job.graph)
    check_varied("split.validation", head, targets[rows])
    owners = head.nodes_of(job.labels)[rows, 0]
    return Reference(head, rows, owners, targets, head, targets[rows], True, is_recommender(job))


def by_agreement(job: Job, head: Head, rng: np.random.Generator) -> Reference:
    """The share of nodes that keep their class; for other tasks, R² against the predictions."""
    mask = np.asarray(job.graph.node_mask)
    if has_stored_outputs(job.params):
        mask = mask & stored_on_host(job.params, job.graph)
    most = max(int(MOST_NEW_NODES * mask.sum()), FEWEST_ROWS)
    if job.split is not None:
        chosen = np.asarray(job.split.validation)
        if chosen.shape != mask.shape or chosen.dtype != bool:
            raise InputError(f"split.validation must be a boolean mask over the {len(mask)} nodes.")
        mask, most = mask & chosen, len(mask)
    # What the model says of a node without edges is no standard to hold a repair to.
    rows = _some(mask & (np.asarray(job.graph.degree) > 0), min(most, MOST_ROWS), rng)
    check_enough(rows, "linked")
    outputs = np.asarray(predict(job.model, job.params, job.graph))
    targets = head.decide(outputs) if has_probabilities(head) else outputs  # type: ignore[attr-defined]
    if type(head) is Multiclass:
        scorer = _titled(head_named(head.name), "agreement")
        return Reference(head, rows, rows, targets, scorer, targets[rows], False)
    predictions = np.asarray(head.link(np.float64(outputs[rows])))
    if not (varies := np.ptp(predictions, axis=0) > 0).any():
        raise InputError("The model gives every node the same output, so there is none to keep.")
    scorer = _titled(head_named("regression"), "agreement (R²)")
    return Reference(
        head, rows, rows, targets, scorer, np.where(varies, predictions, np.nan), False
    )


def beside_table(
    job: Job, reference: Reference, by_shift: dict[str, dict[float, Estimate]]
) -> list[str]:
    """For stored outputs, a note on what is lost for want of the model."""
    if not has_stored_outputs(job.params):
        return []
    note = (
        "These nodes' stored rows were blanked, and 'before' is the mean of their neighbours'. "
        "Known nodes keep their rows."
    )
    metric, found = reference.scorer.metric, next(iter(by_shift.values()))[0.0].after
    if not (reference.has_labels and stored_on_host(job.params, job.graph)[reference.owners].all()):
        return [note]
    outputs = np.asarray(predict(job.model, job.params, job.graph))
    picked = reference.head.pick(outputs, reference.targets, reference.rows)[0]
    own = reference.score(reference.for_scorer(picked), reference.rows)
    lost, unit = metric.points_lost(own, found), " points" if metric.is_share else "%"
    return [
        f"{note} With all its edges, a new node scores {abs(lost):.1f}{unit} "
        f"{'behind' if lost > 0 else 'ahead of'} what the table's own model gave."
    ]


def check_enough(rows: np.ndarray, which: str) -> None:
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"harden needs {FEWEST_ROWS} {which} validation nodes or more to tell repairs apart, "
            f"but there are {len(rows)}. Give it more, or call fit_backfill or fit_filler, which "
            "choose nothing."
        )


def _titled(head: Head, title: str) -> Head:
    return dataclasses.replace(head, metric=dataclasses.replace(head.metric, title=title))


def _some(mask: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(np.flatnonzero(mask))[:most])
