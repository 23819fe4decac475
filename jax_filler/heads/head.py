"""`Head`, the interface through which training, tuning, evaluation and prediction know a task.

Each task subclasses it in a file of its own. The helpers that they share follow the class.
"""

import dataclasses
from collections.abc import Sized
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.graph.sharding import resident, sum_over_devices
from jax_filler.heads.metrics import Metric, UsersScore
from jax_filler.ops.host import Array, array_module, numpy_or_jit
from jax_filler.ops.rows import map_rows
from jax_filler.support.constants import BEND

_SMALLEST_PROBABILITY = 1e-12
ClassWeights = str | tuple[float, ...] | None


class TrainingRows(Protocol):
    """The fields of a training run's `TrainingData` that `Head.training_loss` reads."""

    @property
    def graph(self) -> Graph: ...
    @property
    def labels(self) -> jax.Array: ...
    @property
    def train(self) -> jax.Array: ...
    @property
    def statistics(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Head:
    """A prediction task: how a model's `outputs [nodes, width]` are trained, scored and read.

    Labels and masks have a *row* for each example, which is a node or, for links, a pair of nodes.
    `checked` converts a user's labels to the head's form, and `targets` turns those into the array
    that `loss` and `score` read. `pick` selects the outputs and targets of some rows for them.

    Attributes:
        name: the name of the task.
        metrics: the names of the metrics that fit the task, the default first.
        forms: what the `predict` command can write for the task, the default first.
        is_by_node: whether the examples are the nodes.
        takes_class_weights: whether the loss can weight classes.
        metric: the metric that `score` computes.
        class_weights: `"balanced"`, a weight for each class, or None for equal weights.
        is_by_graph: whether the model predicts for whole graphs. Each graph of a batch then takes
            the place of a node in all that is said here.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    forms: ClassVar[tuple[str, ...]] = ("labels", "probabilities")
    is_by_node: ClassVar[bool] = True
    takes_class_weights: ClassVar[bool] = False

    metric: Metric
    class_weights: ClassWeights = None
    is_by_graph: bool = dataclasses.field(default=False, repr=False)

    # Labels, on the host

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        """Returns the labels in the head's form, or raises `InputError` if they do not fit it."""
        raise NotImplementedError

    def check_width(self, labels: np.ndarray, width: int) -> None:
        """Raises `InputError` unless a model with this many outputs can give these labels."""
        if labels.shape[1] != width:
            raise InputError(
                f"labels has {labels.shape[1]} columns, but the model has {width} outputs. "
                f"For the task {self.name!r} it needs one for each."
            )

    def known(self, labels: np.ndarray) -> np.ndarray:
        """Returns the mask of the rows that have a label."""
        return np.asarray(~np.isnan(labels).all(axis=1))

    def nodes_of(self, labels: np.ndarray) -> np.ndarray:
        """Returns `[rows, k]` with the nodes that each row is about. The first one owns the row."""
        return np.arange(len(labels))[:, None]

    def nodes_read(self, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the nodes whose outputs `pick` reads for these rows, each once."""
        return rows

    def targets(self, labels: np.ndarray, visible: np.ndarray, graph: Graph) -> np.ndarray:
        """Returns the array that `loss` and `score` read, blank in the rows not in `visible`."""
        return np.where(visible[:, None], labels, np.nan).astype(np.float32)

    def messages(self, graph: Graph, labels: np.ndarray, held_out: ArrayLike) -> Graph:
        """Returns the graph to pass messages on, without edges that reveal the `held_out` rows."""
        return graph

    def statistics(
        self, targets: np.ndarray, train: np.ndarray, graph: Graph, width: int
    ) -> object:
        """Returns what the loss needs to know of all training rows, such as class weights.

        The result is a pytree of arrays, or None. It is passed on to `loss`, `divergence` and
        `units`.
        """
        return None

    def units(self, statistics: object) -> dict[str, object]:
        """Returns entries for a fresh model's params that put its outputs in the labels' units."""
        return {}

    def has_uneven_classes(self, labels: np.ndarray) -> bool:
        """Returns whether one class has so many of these rows that a model may ignore the rest."""
        return False

    def suitable_metric(self, labels: np.ndarray) -> str:
        """Returns the name of the default metric, given the training and validation labels."""
        return self.metrics[0]

    def sameness(self, targets: np.ndarray) -> str | None:
        """Says why these targets are too alike to tell a good model from a bad one, if they are.

        The result is a phrase for an error message, or None if the targets vary enough.
        """
        return None

    def ideal(self, targets: np.ndarray, width: int) -> np.ndarray:
        """Returns the picked outputs of a perfect model for these targets."""
        raise NotImplementedError

    def constant(self, targets: np.ndarray, width: int) -> np.ndarray:
        """Returns the `[width]` output that fits these targets best if every node must share it."""
        raise NotImplementedError

    # Outputs, on the host or under a trace

    def pick(self, outputs: Array, targets: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Returns the outputs, targets and mask that `loss` and `score` take for some rows.

        `rows` lists their positions. It may be padded with -1, and the mask is false there.
        """
        return outputs[rows], targets[rows], rows >= 0

    def pick_traced(
        self, outputs: Array, targets: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """Does `pick` under a trace. If arrays are sharded, each device lists its own `rows`."""
        return map_rows(self.pick, outputs, targets, rows)

    def loss(self, outputs: Array, targets: Array, mask: Array, statistics: Any) -> jax.Array:
        """Returns the mean loss over the rows in `mask`."""
        raise NotImplementedError

    def training_loss(self, outputs: jax.Array, data: TrainingRows, key: jax.Array) -> jax.Array:
        """Returns the loss of a training step, from the outputs `[nodes, width]` of all nodes."""
        return self.loss(outputs, data.labels, data.train, data.statistics)

    def score(self, outputs: Array, targets: Array, mask: Array) -> Array:
        """Returns the head's metric over the rows in `mask`, for arguments from `pick`."""
        return self.metric.score(self, outputs, targets, mask)

    @property
    def judged_as(self) -> "Head":
        """The head that interprets what `pick` returns. It is another if `pick` runs a decoder."""
        return self

    def condensed(self, outputs: np.ndarray) -> np.ndarray:
        """Returns picked outputs in the smallest form that `score` takes, for repeated scoring."""
        return outputs.astype(np.float64)

    def picked(self, outputs: ArrayLike, targets: np.ndarray, rows: np.ndarray) -> Array:
        """Returns the outputs that `pick` gives for some rows, on the device that has them."""
        outputs = resident(outputs)
        if array_module(outputs) is np:
            return self.pick(np.asarray(outputs), targets, rows)[0]
        return _picked(self, outputs, rows if self.is_by_node else targets[rows])

    def scores(self, picked: Array, targets: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Returns the metric of picked outputs in each of the groups `among [groups, rows]`.

        It is computed where the outputs are: in float64 on the host, or in one program on an
        accelerator. A user's own metric always runs on the host.
        """
        if array_module(picked) is jnp and not isinstance(self.metric.score, UsersScore):
            return np.asarray(_scores(self, picked, targets, np.packbits(among, axis=1)), float)
        condensed = self.condensed(np.asarray(picked))
        groups = ((condensed[rows], targets[rows], rows[rows]) for rows in among)
        return np.array([self.score(*group) for group in groups], float)

    def measure(self, outputs: ArrayLike, targets: np.ndarray, rows: np.ndarray) -> float:
        """Returns the metric of a model's outputs `[nodes, width]`, over a list of rows."""
        everyone = np.ones((1, len(rows)), bool)
        return float(self.scores(self.picked(outputs, targets, rows), targets[rows], everyone)[0])

    def ranking(self, outputs: Array, targets: Array, mask: Array) -> tuple[Array, Array, Array]:
        """Returns the binary rankings over which ROC-AUC and average precision are averaged.

        Each of the three arrays has a leading axis over the rankings. They hold the scores, whether
        each entry is a positive, and whether it counts.
        """
        raise NotImplementedError

    def link(self, outputs: Array) -> Array:
        """Applies the link function, which turns outputs such as logits into predictions."""
        return outputs

    def unlink(self, predictions: Array, width: int) -> Array:
        """Inverts `link`: returns `width` outputs for each row that give these predictions."""
        return predictions

    def as_predictions(self, probabilities: Array) -> Array:
        """Converts a user's table of probabilities to the form that `link` gives."""
        return probabilities

    def blend(self, outputs: jax.Array, predictions: jax.Array, share: jax.Array) -> jax.Array:
        """Returns the outputs whose link is `(1 - share) link(outputs) + share predictions`."""
        return (1 - share) * outputs + share * predictions

    def for_users(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels and predictions that a user's own metric is called with."""
        return targets, self.link(outputs)

    def divergence(
        self, first: Array, second: Array, mask: Array, statistics: Any = None
    ) -> jax.Array:
        """Returns the mean divergence of the `second` outputs from the `first`, over `mask`.

        Both are `[nodes, width]`, and gradients flow to both. By default it is the mean squared
        difference.
        """
        return masked_mean(((first - second) ** 2).mean(axis=1), mask)


@numpy_or_jit(0)
def _picked(head: Head, outputs: Array, nodes: Array) -> Array:
    """Picks the outputs of `nodes`, which are the rows themselves or else their targets."""
    if head.is_by_node:
        return outputs[nodes]
    return head.pick(outputs, nodes, jnp.arange(len(nodes)))[0]


@numpy_or_jit(0)
def _scores(head: Head, picked: Array, targets: Array, packed_masks: Array) -> Array:
    def of_group(packed: Array) -> Array:
        return head.score(picked, targets, jnp.unpackbits(packed, count=len(picked)) > 0)

    return jax.lax.map(of_group, packed_masks)


def masked_mean(values: jax.Array, mask: Array, weights: Array = 1) -> jax.Array:
    """Returns the weighted mean of `values` over `mask`, or 0 if the mask is empty.

    Where devices share a batch, the mean is over the whole batch.
    """
    total = sum_over_devices(jnp.where(mask, weights * values, 0).sum())
    count = sum_over_devices(jnp.where(mask, weights, 0).sum(dtype=jnp.float32))
    return total / jnp.where(count > 0, count, 1)


def log_of(probabilities: Array) -> Array:
    """Returns the logarithms, which stay finite even where a probability was rounded to 0."""
    xp = array_module(probabilities)
    return xp.log(xp.maximum(probabilities, _SMALLEST_PROBABILITY))


def positive_shares(shares: jax.Array, classes: int) -> jax.Array:
    """Maps estimates of probabilities, which may be negative, smoothly to positive numbers.

    It is `(s + sqrt(s^2 + 4 b^2)) / 2` with `b = BEND / classes`, which keeps their order and is
    close to `s` well above zero.
    """
    bend = BEND / classes
    larger = (abs(shares) + jnp.sqrt(shares**2 + 4 * bend**2)) / 2
    return jnp.where(shares > 0, larger, bend**2 / larger)


def blend_logits(logits: jax.Array, shares: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns logits for `(1 - weight) softmax(logits) + weight p`, over the last axis.

    `shares` are estimates of probabilities, and may lie outside [0, 1]. `p` is those made positive
    and normalised, which keeps their order.
    """
    positive = positive_shares(shares, shares.shape[-1])
    # The result keeps the logits' own offset, so that a weight of 0 leaves them exactly unchanged.
    level = jax.nn.logsumexp(logits, -1, keepdims=True) - jnp.log(positive.sum(-1, keepdims=True))
    return jnp.logaddexp(logits + jnp.log1p(-weight), jnp.log(positive) + level + jnp.log(weight))


def as_table(labels: ArrayLike, num_nodes: int, what: str) -> np.ndarray:
    """Checks labels and returns them as `[nodes, columns]` in float64. A vector is one column."""
    labels = np.asarray(labels)
    if labels.ndim not in (1, 2) or len(labels) != num_nodes or labels.dtype.kind not in "biuf":
        raise InputError(
            f"labels must hold {what} for each of the {num_nodes} nodes (NaN if unknown), but is "
            f"{labels.dtype} of shape {labels.shape}."
        )
    return labels.reshape(num_nodes, -1).astype(np.float64)


def check_weight_count(weights: Sized, count: int, what: str) -> np.ndarray:
    """Returns the class weights in float32, after checking that there are `count` of them."""
    if len(weights) != count:
        raise InputError(f"There are {len(weights)} class weights, but {count} {what}.")
    return np.asarray(weights, np.float32)
