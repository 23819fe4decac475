"""What a task is: all that training, tuning, evaluation and prediction need to know of it."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.graph.sharding import sum_over_devices
from jax_filler.heads.metrics import Array, Metric, library_of
from jax_filler.ops.parts import in_each_part

# How much probability, in all, it takes to bend a student's estimates above zero.
BEND = 0.02
_SMALLEST_PROBABILITY = 1e-12
ClassWeights = str | tuple[float, ...] | None


@dataclasses.dataclass(frozen=True)
class Head:
    """A model gives `outputs [nodes, width]`. Labels and masks have a row for each example.

    Attributes:
        name: the task's.
        metrics: those that fit it, the default first.
        forms: what the `predict` command can write for it, the default first.
        is_by_node: whether the examples are the nodes.
        takes_class_weights: whether its loss does.
        metric: the one that is used.
        class_weights: `"balanced"`, or one for each class.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    forms: ClassVar[tuple[str, ...]] = ("labels", "probabilities")
    is_by_node: ClassVar[bool] = True
    takes_class_weights: ClassVar[bool] = False

    metric: Metric
    class_weights: ClassWeights = None

    # Labels, on the host

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        """The labels in the head's own form. Raises `InputError` if they do not fit the task."""
        raise NotImplementedError

    def check_width(self, labels: np.ndarray, width: int) -> None:
        """Raises `InputError` unless a model with this many outputs can give these labels."""
        if labels.shape[1] != width:
            raise InputError(
                f"labels has {labels.shape[1]} columns, but the model has {width} outputs. "
                f"For the task {self.name!r} it needs one for each."
            )

    def known(self, labels: np.ndarray) -> np.ndarray:
        """The rows that have a label."""
        return np.asarray(~np.isnan(labels).all(axis=1))

    def nodes_of(self, labels: np.ndarray) -> np.ndarray:
        """`[rows, k]`: the nodes that each row is about. It belongs to the first of them."""
        return np.arange(len(labels))[:, None]

    def nodes_read(self, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The nodes whose outputs `pick` reads for these rows, each once."""
        return rows

    def targets(self, labels: np.ndarray, visible: np.ndarray, graph: Graph) -> np.ndarray:
        """What `loss` and `score` read. Nothing in it tells of the rows that are not `visible`."""
        return np.where(visible[:, None], labels, np.nan).astype(np.float32)

    def messages(self, graph: Graph, labels: np.ndarray, held_out: ArrayLike) -> Graph:
        """The graph without what would give the `held_out` rows away."""
        return graph

    def statistics(self, targets: np.ndarray, train: np.ndarray, graph: Graph, width: int) -> Any:
        """Arrays that the loss needs of the training rows as a whole."""
        return None

    def units(self, statistics: Any) -> dict[str, Any]:
        """What a fresh model's params get, so that its outputs are in the labels' units."""
        return {}

    def has_uneven_classes(self, labels: np.ndarray) -> bool:
        """Whether one class has so many of these rows that a model may ignore the others."""
        return False

    def suitable_metric(self, labels: np.ndarray) -> str:
        """The default, for these labels of the training and validation rows."""
        return self.metrics[0]

    def sameness(self, targets: np.ndarray) -> str | None:
        """How these rows are too much alike to tell a good model from a bad one, if they are."""
        return None

    def ideal(self, targets: np.ndarray, width: int) -> np.ndarray:
        """What `pick` would give for a perfect model."""
        raise NotImplementedError

    def constant(self, targets: np.ndarray, width: int) -> np.ndarray:
        """`[width]`: the best output for these rows that is the same for every node."""
        raise NotImplementedError

    # Outputs, on the host or under a trace

    def pick(self, outputs: Array, targets: Array, rows: Array) -> tuple[Array, Array, Array]:
        """The arguments of `loss` and `score`, for a list of rows that is padded with -1."""
        return outputs[rows], targets[rows], rows >= 0

    def pick_in_parts(
        self, outputs: Array, targets: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """`pick` under a trace. On a partition, each part lists its own rows."""
        return in_each_part(self.pick, outputs, targets, rows)

    def loss(self, outputs: Array, targets: Array, mask: Array, statistics: Any) -> jax.Array:
        raise NotImplementedError

    def training_loss(self, outputs: jax.Array, data: Any, key: jax.Array) -> jax.Array:
        return self.loss(outputs, data.labels, data.train, data.statistics)

    def score(self, outputs: Array, targets: Array, mask: Array) -> Array:
        return self.metric.score(self, outputs, targets, mask)

    @property
    def judged_as(self) -> "Head":
        """The head whose outputs `pick` gives, which differs where a decoder lies between."""
        return self

    def condensed(self, outputs: np.ndarray) -> np.ndarray:
        """Picked outputs in the smallest form that `score` takes, for scoring them many times."""
        return outputs.astype(np.float64)

    def measure(self, outputs: ArrayLike, targets: np.ndarray, rows: np.ndarray) -> float:
        """The score of a list of rows, on the host and in float64."""
        picked, *rest = self.pick(np.asarray(outputs), targets, rows)
        return float(self.score(np.float64(picked), *rest))

    def ranking(self, outputs: Array, targets: Array, mask: Array) -> tuple[Array, Array, Array]:
        """Scores, whether each should be high, and whether it counts: a row for each ranking."""
        raise NotImplementedError

    def link(self, outputs: Array) -> Array:
        """From outputs to predictions, such as from logits to probabilities."""
        return outputs

    def unlink(self, predictions: Array, width: int) -> Array:
        """`width` outputs whose `link` is these predictions."""
        return predictions

    def as_predictions(self, probabilities: Array) -> Array:
        """A user's table of them, in the form that `link` gives."""
        return probabilities

    def blend(self, outputs: jax.Array, predictions: jax.Array, share: jax.Array) -> jax.Array:
        """The outputs whose link is `(1 - share) link(outputs) + share predictions`."""
        return (1 - share) * outputs + share * predictions

    def for_users(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels and predictions that a user's own metric gets."""
        return targets, self.link(outputs)

    def divergence(
        self, first: Array, second: Array, mask: Array, statistics: Any = None
    ) -> jax.Array:
        """Of the `second` outputs from the `first`, over some nodes. Both pass gradients."""
        return masked_mean(((first - second) ** 2).mean(axis=1), mask)


def masked_mean(values: jax.Array, mask: Array, weights: Array = 1) -> jax.Array:
    """Where devices share a batch, the mean is over all of it."""
    total = sum_over_devices(jnp.where(mask, weights * values, 0).sum())
    count = sum_over_devices(jnp.where(mask, weights, 0).sum(dtype=jnp.float32))
    return total / jnp.where(count > 0, count, 1)


def log_of(probabilities: Array) -> Array:
    """Finite, also where a table has rounded one to 0."""
    xp = library_of(probabilities)
    return xp.log(xp.maximum(probabilities, _SMALLEST_PROBABILITY))


def positive_shares(shares: jax.Array, classes: int) -> jax.Array:
    """Bends estimates of the probabilities of so many `classes` smoothly to stay above zero."""
    bend = BEND / classes
    larger = (abs(shares) + jnp.sqrt(shares**2 + 4 * bend**2)) / 2
    return jnp.where(shares > 0, larger, bend**2 / larger)


def blend_logits(logits: jax.Array, shares: jax.Array, weight: jax.Array) -> jax.Array:
    """Over the last axis. `shares` are estimates, and may leave [0, 1]; their order is kept."""
    positive = positive_shares(shares, shares.shape[-1])
    # At the level of the given logits, which a weight of 0 then leaves exactly as they are.
    level = jax.nn.logsumexp(logits, -1, keepdims=True) - jnp.log(positive.sum(-1, keepdims=True))
    return jnp.logaddexp(logits + jnp.log1p(-weight), jnp.log(positive) + level + jnp.log(weight))


def as_table(labels: ArrayLike, num_nodes: int, what: str) -> np.ndarray:
    """`[nodes, columns]` in float64. A vector is one column."""
    labels = np.asarray(labels)
    if labels.ndim not in (1, 2) or len(labels) != num_nodes or labels.dtype.kind not in "biuf":
        raise InputError(
            f"labels must hold {what} for each of the {num_nodes} nodes (NaN if unknown), but is "
            f"{labels.dtype} of shape {labels.shape}."
        )
    return labels.reshape(num_nodes, -1).astype(np.float64)


def check_weight_count(weights: Any, count: int, what: str) -> np.ndarray:
    if len(weights) != count:
        raise InputError(f"There are {len(weights)} class weights, but {count} {what}.")
    return np.asarray(weights, np.float32)
