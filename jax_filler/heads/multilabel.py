"""The head for multilabel classification, in which each node has any number of several labels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads.head import (
    ClassWeights,
    Head,
    as_table,
    blend_logits,
    check_weight_count,
    log_of,
    masked_mean,
)
from jax_filler.ops.host import Array, array_module


@dataclasses.dataclass(frozen=True)
class Multilabel(Head):
    """Outputs are a logit for each label. Labels are `[nodes, labels]` of 0 and 1.

    NaN or -1 marks an unknown label. ROC-AUC and average precision are computed over all pairs of a
    node and a label together, which is the micro average.
    """

    name = "multilabel"
    metrics = ("average-precision", "roc-auc", "macro-f1")
    takes_class_weights = True

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        table = as_table(labels, num_nodes, "a row of 0s and 1s")
        table[table == -1] = np.nan
        if (wrong := ~np.isin(table, (0, 1)) & ~np.isnan(table)).any():
            node, column = np.argwhere(wrong)[0]
            raise InputError(
                f"A multilabel task needs 0 or 1, but label {column} of node {node} is "
                f"{table[node, column]:g}."
            )
        return table

    def statistics(
        self, targets: np.ndarray, train: np.ndarray, graph: Graph, width: int
    ) -> ArrayLike | ClassWeights:
        """Returns each label's loss weight for a 1, where a 0 weighs 1, or None if unweighted."""
        if self.class_weights == "balanced":
            zeros, ones = (np.maximum((targets[train] == flag).sum(axis=0), 1) for flag in (0, 1))
            return np.float32(zeros / ones)
        return self.class_weights and check_weight_count(self.class_weights, width, "labels")

    def has_uneven_classes(self, labels: np.ndarray) -> bool:
        return True  # most labels are 0 on most nodes

    def sameness(self, targets: np.ndarray) -> str | None:
        is_mixed = (targets == 0).any() and (targets == 1).any()
        return None if is_mixed else f"has one class only: every label is {np.nanmax(targets):g}"

    def ideal(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.where(targets == 1, 8.0, -8.0)

    def constant(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.log(((targets == 1).sum(axis=0) + 1e-9) / ((targets == 0).sum(axis=0) + 1e-9))

    def loss(
        self, outputs: Array, targets: Array, mask: Array, statistics: jax.Array | np.ndarray | None
    ) -> jax.Array:
        is_one = targets == 1
        losses = softplus(jnp.where(is_one, -outputs, outputs))
        if statistics is not None:
            losses = jnp.where(is_one, statistics * losses, losses)
        return masked_mean(losses, mask[:, None] & ~jnp.isnan(targets))

    def link(self, outputs: Array) -> Array:
        return sigmoid(outputs)

    def unlink(self, predictions: Array, width: int) -> Array:
        return log_of(predictions) - log_of(1 - predictions)

    def blend(self, outputs: jax.Array, predictions: jax.Array, share: jax.Array) -> jax.Array:
        coins = jnp.stack([0 * outputs, outputs], 2), jnp.stack([1 - predictions, predictions], 2)
        return jnp.diff(blend_logits(*coins, share[..., None]))[..., 0]

    def decide(self, outputs: Array) -> Array:
        return outputs > 0

    def counts(self, outputs: Array, targets: Array, mask: Array) -> list[Array]:
        """Counts, for each label, its true positives, its predicted 1s and its true 1s."""
        actual, known = targets == 1, mask[:, None] & (targets == targets)
        decided = self.decide(outputs)
        return [(known & flags).sum(axis=0) for flags in (decided & actual, decided, actual)]

    def ranking(self, outputs: Array, targets: Array, mask: Array) -> tuple[Array, Array, Array]:
        return outputs[None], (targets == 1)[None], (mask[:, None] & (targets == targets))[None]

    def divergence(
        self, first: Array, second: Array, mask: Array, statistics: object = None
    ) -> jax.Array:
        """Returns the KL divergence of Bernoulli distributions, as a mean over labels and nodes."""
        terms = sigmoid(first) * (first - second) + softplus(second) - softplus(first)
        return masked_mean(terms.mean(axis=1), mask)


def sigmoid(logits: Array) -> Array:
    return (1 + array_module(logits).tanh(logits / 2)) / 2


@jax.custom_jvp
def softplus(logits: jax.Array) -> jax.Array:
    """Computes `log(1 + exp(logits))`, with a derivative that is cheaper than JAX's.

    `jax.nn.softplus` takes two exponentials and a logarithm again for its derivative.
    """
    return jnp.maximum(logits, 0) + jnp.log(1 + jnp.exp(-abs(logits)))


softplus.defjvps(lambda tangent, _, logits: tangent * sigmoid(logits))
