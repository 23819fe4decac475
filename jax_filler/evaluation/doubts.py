"""What makes a score look better than the model is."""

import numpy as np

from jax_filler.heads import Head, Multiclass

_VERY_UNEVEN = 0.7


def constant_score(
    head: Head, targets: np.ndarray, rows: np.ndarray, seen: np.ndarray, shape: tuple[int, ...]
) -> float:
    """Of the majority class or the mean of the targets `seen`, given as outputs of this `shape`."""
    output = head.constant(seen, shape[1])
    return head.measure(np.broadcast_to(output, (shape[0], len(output))), targets, rows)


def predicts_one_class(head: Head, outputs: np.ndarray, rows: np.ndarray) -> bool:
    return isinstance(head, Multiclass) and len(rows) > 1 and not np.ptp(head.decide(outputs[rows]))


def uneven_classes(head: Head, labels: np.ndarray) -> str | None:
    """A warning, if accuracy is used where one class has most of these labels."""
    if head.metric.name != "accuracy" or not (known := labels[labels >= 0]).size:
        return None
    if (share := np.bincount(known).max() / len(known)) < _VERY_UNEVEN:
        return None
    better = "roc-auc" if known.max() <= 1 else "balanced-accuracy"
    return (
        f"One class has {share:.0%} of the labels, so accuracy rewards a model that ignores the "
        f"others. Choose the metric {better} (metric=, or --metric)."
    )
