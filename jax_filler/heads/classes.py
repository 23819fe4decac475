"""The heads for classification, in which each node has one of several classes, or one of two."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads.head import (
    ClassWeights,
    Head,
    blend_logits,
    check_weight_count,
    log_of,
    masked_mean,
)
from jax_filler.ops.classes import negative_log_likelihood
from jax_filler.ops.host import Array, array_module, tally

_VERY_UNEVEN = 0.7
_NEVER = 35.0  # in logits: a probability of 1e-15


@dataclasses.dataclass(frozen=True)
class Multiclass(Head):
    """Outputs are logits, one for each class. Labels are integers from 0, and -1 if unknown."""

    name = "multiclass"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "balanced-accuracy", "macro-f1", "roc-auc")
    takes_class_weights = True

    def logits(self, outputs: Array) -> Array:
        """Returns a logit for each class. A single output `z`, for class 1, becomes `[0, z]`."""
        if outputs.shape[1] > 1:
            return outputs
        return array_module(outputs).concatenate([0 * outputs, outputs], axis=1)

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        given = np.asarray(labels)
        if given.shape in ((num_nodes,), (num_nodes, 1)) and given.dtype.kind in "biuf":
            labels = (
                np.nan_to_num(given.ravel(), nan=-1) if given.dtype.kind == "f" else given.ravel()
            )
            if labels.max(initial=0) > np.iinfo(np.int32).max:
                raise InputError(f"labels has the class {labels.max()}. Number the classes from 0.")
            if given.dtype.kind != "f" or (labels == np.rint(labels)).all():
                return np.maximum(labels.astype(np.int64), -1)
        raise InputError(
            f"labels must hold an integer class for each of the {num_nodes} nodes (-1 if "
            f"unknown), but is {given.dtype} of shape {given.shape}."
        )

    def check_width(self, labels: np.ndarray, width: int) -> None:
        if labels.max() >= width:
            raise InputError(
                f"labels has the class {labels.max()}, but the model has {width} classes, "
                "numbered from 0."
            )

    def known(self, labels: np.ndarray) -> np.ndarray:
        return labels >= 0

    def targets(self, labels: np.ndarray, visible: np.ndarray, graph: Graph) -> np.ndarray:
        return np.where(visible, labels, -1).astype(np.int32)

    def statistics(
        self, targets: np.ndarray, train: np.ndarray, graph: Graph, width: int
    ) -> ArrayLike | ClassWeights:
        """Returns the weight of each class in the loss, or None if they count alike."""
        sizes = np.bincount(targets[train], minlength=max(width, 2))
        if self.class_weights == "balanced":
            return np.float32(sizes.sum() / np.count_nonzero(sizes) / np.maximum(sizes, 1))
        return self.class_weights and check_weight_count(self.class_weights, len(sizes), "classes")

    def has_uneven_classes(self, labels: np.ndarray) -> bool:
        sizes = np.unique_counts(labels[labels >= 0]).counts
        return len(sizes) > 1 and bool(sizes.max() >= _VERY_UNEVEN * sizes.sum())

    def suitable_metric(self, labels: np.ndarray) -> str:
        return "roc-auc" if self.has_uneven_classes(labels) else self.metrics[0]

    def sameness(self, targets: np.ndarray) -> str | None:
        return None if np.ptp(targets) else f"has nodes of one class only (class {targets[0]})"

    def ideal(self, targets: np.ndarray, width: int) -> np.ndarray:
        return 8.0 * (targets[:, None] == np.arange(max(width, targets.max() + 1, 2)))

    def constant(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.log(np.bincount(targets, minlength=max(width, 2)) + 1e-9)

    def picked(self, outputs: ArrayLike, targets: np.ndarray, rows: np.ndarray) -> Array:
        """Picks rows, and adds logits for classes that the model has no output for.

        Such a class only appeared after training. Its logit is never the highest.
        """
        picked, classes = super().picked(outputs, targets, rows), targets[rows].max(initial=0) + 1
        if classes <= max(picked.shape[1], 2):
            return picked
        logits, xp = self.logits(picked), array_module(picked)
        unseen = logits.min(axis=1, keepdims=True) - _NEVER
        return xp.c_[logits, xp.repeat(unseen, classes - logits.shape[1], axis=1)]

    def loss(
        self, outputs: Array, targets: Array, mask: Array, statistics: ArrayLike | None
    ) -> jax.Array:
        weights = 1 if statistics is None else jnp.asarray(statistics)[targets]
        return masked_mean(negative_log_likelihood(self.logits(outputs), targets), mask, weights)

    def link(self, outputs: Array) -> Array:
        logits = self.logits(outputs)
        shares = array_module(logits).exp(logits - logits.max(axis=1, keepdims=True))
        return shares / shares.sum(axis=1, keepdims=True)

    def unlink(self, predictions: Array, width: int) -> Array:
        logits = log_of(predictions)
        return logits if width > 1 else logits[:, 1:] - logits[:, :1]

    def as_predictions(self, probabilities: Array) -> Array:
        """Reads a single column as the probability of class 1, and adds that of class 0."""
        if probabilities.shape[1] > 1:
            return probabilities
        return array_module(probabilities).concatenate([1 - probabilities, probabilities], axis=1)

    def blend(self, outputs: jax.Array, predictions: jax.Array, share: jax.Array) -> jax.Array:
        logits = blend_logits(self.logits(outputs), predictions, share)
        return logits if outputs.shape[1] > 1 else logits[:, 1:] - logits[:, :1]

    def decide(self, outputs: Array) -> Array:
        """Returns each row's most probable class. A vector holds classes already, and is kept."""
        return outputs if outputs.ndim == 1 else self.logits(outputs).argmax(axis=1)

    def condensed(self, outputs: np.ndarray) -> np.ndarray:
        """Returns only the predicted classes, if the metric needs no more than those."""
        return self.decide(outputs) if self.metric.reads_decisions else super().condensed(outputs)

    def counts(self, outputs: Array, targets: Array, mask: Array) -> list[Array]:
        """Counts, for each class, its true positives, its predictions and its true members."""
        decided = self.decide(outputs)
        size = (
            self.logits(outputs).shape[1]
            if outputs.ndim > 1
            else np.max([decided, targets], initial=0) + 1
        )
        parts = (decided, mask & (decided == targets)), (decided, mask), (targets * mask, mask)
        return [tally(ids, counted, size) for ids, counted in parts]

    def ranking(self, outputs: Array, targets: Array, mask: Array) -> tuple[Array, Array, Array]:
        """Returns a ranking for each class against the rest, scored by its log-probability."""
        logs = self.log_probabilities(outputs).T
        is_member = targets == np.arange(len(logs))[:, None]
        return logs, is_member, array_module(mask).broadcast_to(mask, logs.shape)

    def log_probabilities(self, outputs: Array) -> Array:
        logits, xp = self.logits(outputs), array_module(outputs)
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))

    def divergence(
        self, first: Array, second: Array, mask: Array, statistics: object = None
    ) -> jax.Array:
        """Returns the mean of `KL(softmax(first) || softmax(second))` over the nodes in `mask`."""
        log_first, log_second = (jax.nn.log_softmax(self.logits(z)) for z in (first, second))
        return masked_mean((jnp.exp(log_first) * (log_first - log_second)).sum(axis=1), mask)


@dataclasses.dataclass(frozen=True)
class Binary(Multiclass):
    """Classes are 0 and 1. Outputs are two logits, or the logit of class 1 alone."""

    name = "binary"
    metrics = ("roc-auc", "average-precision", "accuracy", "balanced-accuracy", "macro-f1")

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        labels = super().checked(labels, num_nodes)
        if labels.max(initial=0) > 1:
            raise InputError(
                f"A binary task has the classes 0 and 1, but labels has {labels.max()}."
            )
        if labels.max(initial=0) == 1 and labels.min() == -1 and not (labels == 0).any():
            raise InputError(
                "labels has -1 and 1, but -1 means unknown. Number the classes 0 and 1."
            )
        return labels

    def check_width(self, labels: np.ndarray, width: int) -> None:
        if width > 2:
            raise InputError(f"A binary task needs one output or two, but the model has {width}.")

    def ranking(self, outputs: Array, targets: Array, mask: Array) -> tuple[Array, Array, Array]:
        logits = self.logits(outputs)
        return (logits[:, 1] - logits[:, 0])[None], (targets == 1)[None], mask[None]

    def for_users(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return targets, self.link(outputs)[:, 1]


def for_classes(head: Head, method: str) -> Multiclass:
    """Returns the head if it has one class for each node, or raises that `method` needs that."""
    if not isinstance(head, Multiclass):
        raise InputError(f"{method} needs one class for each node, but the task is {head.name!r}.")
    return head
