"""`in_blocks`, which bounds a model's memory by aggregating for some nodes at a time.

A layer's arrays with a row for each edge then exist for only one block of receivers at once. The
blocks themselves are cut in `jax_filler.graph.row_blocks`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import lax

from jax_filler.core.contract import Hook, Layer, Model, Site, at_full_precision
from jax_filler.core.corrections import corrected
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Graph, GraphLike, prepare, takes_graphs
from jax_filler.graph.row_blocks import RowBlocks
from jax_filler.ops.hoist import hoist_invariants
from jax_filler.params import Params
from jax_filler.params.staleness import check_not_stale

LayerOrSite = TypeVar("LayerOrSite", Layer, Site)

MAX_SLOTS = 2**20


def in_blocks(model: Model, graph: GraphLike, *, max_slots: int = MAX_SLOTS) -> Model:
    """Returns a model that computes a block of nodes at a time, so that its memory stays bounded.

    The result takes the same params and gives the same logits, and goes wherever a model does.
    It serves `graph` and all that `drop_edges` makes of it. Added edges need a new call.

    Args:
        model: a built-in model, or any other stack of layers.
        graph: the graph whose nodes are cut into blocks. If it is divided among devices already,
            the model comes back as it is.
        max_slots: the most edges and nodes in a block together. One node's edges stay together.

    Example:
        >>> blocked = jf.in_blocks(model, graph, max_slots=4096)
        >>> np.allclose(blocked.apply(params, graph), model.apply(params, graph), atol=0.05)
        True
    """
    check_layered(model, "in_blocks")
    check_positive("max_slots", max_slots)
    model = model.model if isinstance(model, InBlocks) else model
    if (graph := prepare(graph)).is_divided:
        return model
    return InBlocks(model, RowBlocks.cut(np.asarray(graph.index.indptr), int(max_slots)))


def check_layered(model: Model, purpose: str) -> None:
    """Raises unless the model is a `LayeredModel`. The message says that `purpose` needs one."""
    if not callable(getattr(model, "layers", None)):
        raise InputError(
            f"{purpose} needs a model that is a stack of layers, as the built-in ones are. "
            f"{type(model).__name__} is not, and runs on whole graphs only."
        )


@dataclasses.dataclass(frozen=True)
class InBlocks:
    """The model that `in_blocks` returns.

    Attributes:
        model: the original model, which must be a stack of layers.
        blocks: the rows at which the graph is cut.
    """

    model: Any
    blocks: RowBlocks = dataclasses.field(repr=False)

    @property
    def num_classes(self) -> int:
        return self.model.num_classes

    @property
    def init(self) -> Callable[..., Params]:
        return self.model.init

    def full_precision(self) -> Self:
        return dataclasses.replace(self, model=at_full_precision(self.model))

    def layers(self, params: Params, key: jax.Array | None = None) -> Sequence[Layer]:
        return [self._in_blocks(layer) for layer in self.model.layers(params, key)]

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        return self.model.forward(params, graph, lambda site: hook(self._in_blocks(site)), key)

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        check_not_stale(params)
        graph = prepare(graph)
        if not graph.is_divided:
            self.blocks.check(graph)
        return _apply(self, params, graph)

    def _in_blocks(self, layer: LayerOrSite) -> LayerOrSite:
        """Returns the layer or the site with aggregations that loop over the blocks."""
        if not layer.reads_graph:
            return layer
        merged = layer.merged and functools.partial(self._over_blocks, layer.merged)
        aggregate = functools.partial(self._over_blocks, layer.aggregate)
        return layer._replace(aggregate=aggregate, merged=merged)

    def _over_blocks(
        self, aggregate: Callable[..., jax.Array], graph: Graph, *inputs: object
    ) -> jax.Array:
        """Computes `aggregate(graph, *inputs)` block by block, and joins the results."""
        if graph.is_divided:
            return aggregate(graph, *inputs)
        blocks = self.blocks
        blocks.check(graph)
        if blocks.count <= 1:
            return aggregate(graph, *inputs)
        # All blocks have the same senders, so such work as `h @ W` is done once.
        spans = blocks.spans()
        one = hoist_invariants(lambda span: aggregate(blocks.block(graph, span), *inputs), spans[0])
        return blocks.join(graph, lax.map(one, spans))


@takes_graphs(returns="nodes")
@jax.jit(static_argnums=0, inline=True)
def _apply(model: InBlocks, params: Params, graph: Graph) -> jax.Array:
    return corrected(model, params, graph)
