"""Defines what `harden` scores a repair against: validation labels, or the intact model."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jax_filler.core import predict
from jax_filler.core.kinds.blend import link_width
from jax_filler.errors import InputError
from jax_filler.evaluation.scenarios import MOST_NEW_NODES
from jax_filler.graph.sharding import resident
from jax_filler.heads import Head, Multiclass, head_named
from jax_filler.heads.links import is_recommender
from jax_filler.heads.masks import check_mask, check_varied
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.methods.method import Job
from jax_filler.models.stored import without_unknown
from jax_filler.ops.host import Array, widened

FEWEST_ROWS = 30
# More would hardly narrow an estimate, and a ranking metric sorts them many times.
MOST_ROWS = 10_000
# With very many outputs fewer rows are taken, since the blend holds several sources for each.
_MOST_OUTPUTS, _ENOUGH_ROWS = 2_000_000, 1000


class Reference(NamedTuple):
    """The validation rows, and the right answer for each.

    Attributes:
        head: the head of the model's task.
        rows: the validation rows, in order.
        owners: the node that each of them belongs to.
        targets: the labels as `head` takes them, or else the model's intact decisions or outputs.
        scorer: gives the metric. It is `head`, or scores agreement.
        scorer_targets: what `scorer` compares with, for each of the `rows`.
        has_labels: false where agreement is scored.
        predictions: `[rows, width]`, what a perfect model would predict: the labels as
            probabilities or values, or else the model's intact predictions. None for pairs.
        only_ranks: whether the outputs' products only rank a recommender's lists, as no logits.
    """

    head: Head
    rows: np.ndarray
    owners: np.ndarray
    targets: np.ndarray
    scorer: Head
    scorer_targets: np.ndarray
    has_labels: bool
    predictions: np.ndarray | None
    only_ranks: bool = False

    @property
    def is_by_node(self) -> bool:
        """Whether each row is a node. Without labels that holds for embeddings too."""
        return self.predictions is not None

    def scores(self, picked: Array, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Scores the picked outputs of these `rows`, in each of the groups `among [groups, rows]`.

        A score is NaN where the metric is undefined, as on one class.
        """
        scorer, targets = self.scorer, self.scorer_targets[np.searchsorted(self.rows, rows)]
        if scorer.name != self.head.name:
            picked = self.head.link(widened(picked))
        if scorer.metric.name == "accuracy":
            return scorer.scores(picked, targets, among)
        is_defined = np.array([not scorer.sameness(targets[group]) for group in among])
        # A user's metric may raise on such a group, so all rows are scored in its place.
        scores = scorer.scores(picked, targets, among | ~is_defined[:, None])
        return np.where(is_defined, scores, np.nan)

    def score(self, picked: Array) -> float:
        """Scores outputs that were picked for each of the validation rows."""
        return float(self.scores(picked, self.rows, np.ones((1, len(self.rows)), bool))[0])


def by_labels(job: Job, head: Head, width: int, rng: np.random.Generator) -> Reference:
    """Returns the reference that scores outputs against the validation labels."""
    assert job.labels is not None
    assert job.split is not None
    mask = check_mask("split.validation", job.split.validation, head, job.labels, job.graph)
    head.check_width(job.labels[mask], width)
    rows, targets = _some(mask, _most_rows(width), rng), head.targets(job.labels, mask, job.graph)
    check_varied("split.validation", head, targets[rows])
    owners = head.nodes_of(job.labels)[rows, 0]
    wanted = targets[rows] if head.is_by_node else None
    if isinstance(head, Multiclass):
        wanted = targets[rows, None] == np.arange(link_width(head, width))
    given = targets, head, targets[rows], True, wanted, is_recommender(job.task, job.graph)
    return Reference(head, rows, owners, *given)


def by_agreement(job: Job, head: Head, width: int, rng: np.random.Generator) -> Reference:
    """Returns the reference that scores outputs against the model's own on the intact graph.

    The score is the share of nodes that keep their class, or for other tasks R².
    """
    mask = np.asarray(without_unknown(job.params, job.graph).node_mask)
    most = max(int(MOST_NEW_NODES * mask.sum()), FEWEST_ROWS)
    if job.split is not None:
        chosen = np.asarray(job.split.validation)
        if chosen.shape != mask.shape or chosen.dtype != bool:
            raise InputError(f"split.validation must be a boolean mask over the {len(mask)} nodes.")
        mask, most = mask & chosen, len(mask)
    # What the model says of a node without edges is no standard to hold a repair to.
    rows = _some(mask & (np.asarray(job.graph.degree) > 0), min(most, _most_rows(width)), rng)
    check_enough(rows, "linked")
    outputs = resident(predict(job.model, job.params, job.graph))
    targets = np.asarray(head.decide(outputs) if has_probabilities(head) else outputs)  # type: ignore[attr-defined]
    predictions = np.asarray(head.link(np.asarray(outputs[rows], np.float64)))
    if type(head) is Multiclass:
        scorer = _titled(head_named(head.name), "agreement")
        return Reference(head, rows, rows, targets, scorer, targets[rows], False, predictions)
    if not (varies := np.ptp(predictions, axis=0) > 0).any():
        raise InputError("The model gives every node the same output, so there is none to keep.")
    scorer = _titled(head_named("regression"), "agreement (R²)")
    varying = np.where(varies, predictions, np.nan)
    return Reference(head, rows, rows, targets, scorer, varying, False, predictions)


def check_enough(rows: np.ndarray, which: str) -> None:
    """Raises if there are too few validation rows. `which` describes them in the message."""
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"harden needs {FEWEST_ROWS} {which} validation nodes or more to fit its blend, "
            f"but there are {len(rows)}. Give it more, or call fit_backfill or fit_filler, which "
            "choose nothing."
        )


def _titled(head: Head, title: str) -> Head:
    return dataclasses.replace(head, metric=dataclasses.replace(head.metric, title=title))


def _most_rows(width: int) -> int:
    return min(MOST_ROWS, max(_MOST_OUTPUTS // width, _ENOUGH_ROWS))


def _some(mask: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(np.flatnonzero(mask))[:most])
