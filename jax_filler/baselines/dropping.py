"""DropEdge, DropNode and DropMessage: training with random parts of the graph left out.

All three train a model from fresh weights on the task's usual loss. They differ from `train` only
in the forward pass of a training step. Validation runs on the intact graph.
"""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_filler.baselines.messages import with_message_dropout
from jax_filler.core import Hook, Model, Params, Site, corrected
from jax_filler.errors import InputError, check_rate
from jax_filler.graph import Features, Graph, GraphLike, Split, sees_only_the_past, thin_edges
from jax_filler.ops import SparseMatrix, bits
from jax_filler.training import History, LoopOptions, Metrics, TrainingData
from jax_filler.training.supervised import BASE_OPTIONS, ModelObjective


@sees_only_the_past
def train_dropedge(
    model: Model,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    rate: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a model with DropEdge (Rong et al., 2020), in addition to the model's own dropout.

    In each step every edge is dropped with probability `rate`, and the degrees are counted again.
    The other arguments and the results are those of `train`.

    Example:
        >>> problem = graph, data.labels, data.split
        >>> params, history = jf.baselines.train_dropedge(model, *problem, key=key, max_epochs=2)
    """
    check_rate("rate", rate)
    return _DropEdge(model, rate).fit(None, graph, labels, split, key, BASE_OPTIONS | options)


@sees_only_the_past
def train_dropnode(
    model: Model,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    rate: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a model with DropNode (Feng et al., 2020) in place of the model's own dropout.

    Each row of each aggregation's input is zeroed with probability `rate`, and the other rows are
    scaled by `1 / (1 - rate)`. The edges and the degrees do not change. The other arguments and the
    results are those of `train`.

    Example:
        >>> problem = graph, data.labels, data.split
        >>> params, history = jf.baselines.train_dropnode(model, *problem, key=key, max_epochs=2)
    """
    check_rate("rate", rate, below_one=True)
    return _DropNode(model, rate).fit(None, graph, labels, split, key, BASE_OPTIONS | options)


@sees_only_the_past
def train_dropmessage(
    model: Model,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    rate: float = 0.5,
    **options: Unpack[LoopOptions],
) -> tuple[Params, History]:
    """Trains a model with DropMessage (Fang et al., 2023) in place of the model's own dropout.

    Each entry of each edge's message is zeroed with probability `rate`, and the other entries are
    scaled by `1 / (1 - rate)`. This builds an array `[edges, width]`, which no other method does.
    The other arguments and the results are those of `train`.

    Example:
        >>> problem = graph, data.labels, data.split
        >>> params, history = jf.baselines.train_dropmessage(model, *problem, key=key, max_epochs=2)
    """
    check_rate("rate", rate, below_one=True)
    return _DropMessage(model, rate).fit(None, graph, labels, split, key, BASE_OPTIONS | options)


def drop_rows(key: jax.Array, h: Features, rate: float, ids: jax.Array | None = None) -> Features:
    """Applies dropout to whole rows of `h`, with the same result whether it is sparse or dense.

    `ids` are the rows' numbers in the whole graph, which decide the draw. By default they are the
    rows' positions.
    """
    ids = jnp.arange(h.shape[0]) if ids is None else ids
    if isinstance(h, SparseMatrix):
        return h.with_values(bits.dropout(key, h.values, rate, h.index.at_rows(ids)))
    return bits.dropout(key, h, rate, ids[:, None])


@dataclasses.dataclass(frozen=True)
class _Dropping(ModelObjective):
    """The objective that the three methods share: the task's loss on a subclass's `logits`."""

    rate: float

    def __post_init__(self) -> None:
        if not hasattr(self.model, "init"):
            raise InputError(
                "This baseline trains from fresh weights, which the model cannot make."
            )

    def logits(self, params: Params, graph: Graph, key: jax.Array) -> jax.Array:
        """Returns the logits of one training step, with the method's random dropping."""
        raise NotImplementedError

    def loss(
        self, weights: Params, data: TrainingData, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        logits = self.logits(self.merge(weights, data.params), data.graph, key)
        return self.head.training_loss(logits, data, key), {}


class _DropEdge(_Dropping):
    name = "dropedge"

    def logits(self, params: Params, graph: Graph, key: jax.Array) -> jax.Array:
        thinned = thin_edges(graph, self.rate, bits.named_key(key, "edges"))
        return corrected(self.model, params, thinned, key)


class _DropNode(_Dropping):
    name = "dropnode"

    def logits(self, params: Params, graph: Graph, key: jax.Array) -> jax.Array:
        def hook(_: Hook, site: Site) -> jax.Array:
            rate = self.rate if site.reads_graph else 0
            h = drop_rows(bits.named_key(key, site.name), site.h, rate, site.graph.sender_ids)
            return site.aggregate(site.graph, h)

        return corrected(self.model, params, graph, around=hook)


class _DropMessage(_Dropping):
    name = "dropmessage"

    def logits(self, params: Params, graph: Graph, key: jax.Array) -> jax.Array:
        def hook(_: Hook, site: Site) -> jax.Array:
            lossy = with_message_dropout(site.graph, self.rate, bits.named_key(key, site.name))
            return site.aggregate(lossy, site.h)

        return corrected(self.model, params, graph, around=hook)
