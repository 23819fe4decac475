"""Running a model's aggregations over blocks of rows, on one device or several."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jax_filler import unstable
from jax_filler.core.contract import Hook, Layer, Model, Params, Site, at_full_precision
from jax_filler.core.corrections import corrected
from jax_filler.core.settings import as_arrays
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Block, Graph, GraphLike, prepare
from jax_filler.graph.row_blocks import RowBlocks
from jax_filler.graph.sharding import SPLIT, WHOLE, Devices, mesh_of
from jax_filler.ops.hoist import hoist_invariants

Part = TypeVar("Part", Layer, Site)

MAX_SLOTS = 2**20


def in_blocks(
    model: Model, graph: GraphLike, *, devices: Devices | None = None, max_slots: int = MAX_SLOTS
) -> Model:
    """`model`, computing a block of nodes at a time, so that no scratch grows with the edges.

    The result takes the same params and gives the same logits, and goes wherever a model does.
    It serves `graph` and all that `drop_edges` makes of it. Added edges need a new call.

    Args:
        model: a built-in model, or any other stack of layers.
        graph: the graph whose nodes are cut into blocks.
        devices: to share the blocks among. Each holds the whole graph, so `replicate` it first.
        max_slots: the most edges and nodes in a block together. One node's edges stay together.

    Example:
        >>> blocked = jf.in_blocks(model, graph, max_slots=4096)
        >>> np.allclose(blocked.apply(params, graph), model.apply(params, graph), atol=0.05)
        True
    """
    check_layered(model, "in_blocks")
    check_positive("max_slots", max_slots)
    mesh = mesh_of(devices)
    if mesh is not None and mesh.size == 1:
        mesh = None
    indptr = np.asarray(prepare(graph).index.indptr)
    blocks = RowBlocks.cut(indptr, int(max_slots), 1 if mesh is None else mesh.size)
    return InBlocks(model.model if isinstance(model, InBlocks) else model, blocks, mesh)


def check_layered(model: Model, purpose: str) -> None:
    if not callable(getattr(model, "layers", None)):
        raise InputError(
            f"{purpose} needs a model that is a stack of layers, as the built-in ones are. "
            f"{type(model).__name__} is not, and runs on whole graphs only."
        )


@dataclasses.dataclass(frozen=True)
class InBlocks:
    """What `in_blocks` returns. `model` is the original."""

    model: Any
    blocks: RowBlocks = dataclasses.field(repr=False)
    mesh: Mesh | None = dataclasses.field(repr=False)

    @property
    def num_classes(self) -> int:
        return self.model.num_classes

    @property
    def init(self) -> Callable[..., Params]:
        return self.model.init

    def full_precision(self) -> Self:
        return dataclasses.replace(self, model=at_full_precision(self.model))

    def layers(self, params: Params, key: jax.Array | None = None) -> Sequence[Layer]:
        return [self._in_blocks(layer, params, key) for layer in self.model.layers(params, key)]

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        def in_blocks(site: Site) -> jax.Array:
            return hook(self._in_blocks(site, params, key))

        return self.model.forward(params, graph, in_blocks, key)

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        graph = prepare(graph)
        if not isinstance(graph, Block):
            self.blocks.check(graph)
        return _apply(self, as_arrays(params), graph)

    def _in_blocks(self, layer: Part, params: Params, key: jax.Array | None) -> Part:
        if not layer.reads_graph:
            return layer

        def wrapped(field: str) -> Callable[..., jax.Array]:
            # Bound anew for each use: `shard_map` needs the weights as arguments, not in a closure.
            def aggregate(graph: Graph, params: Params, key: Any, *inputs: Any) -> jax.Array:
                (bound,) = (b for b in self.model.layers(params, key) if b.name == layer.name)
                return getattr(bound, field)(graph, *inputs)

            return lambda graph, *inputs: self._over_blocks(aggregate, graph, params, key, *inputs)

        merged = None if layer.merged is None else wrapped("merged")
        return layer._replace(aggregate=wrapped("aggregate"), merged=merged)

    def _over_blocks(self, aggregate: Callable[..., jax.Array], graph: Graph, *rest: Any) -> Any:
        if isinstance(graph, Block):
            return aggregate(graph, *rest)
        blocks = self.blocks
        blocks.check(graph)
        if blocks.count <= 1:
            return aggregate(graph, *rest)

        def over(spans: jax.Array, graph: Graph, rest: Any) -> jax.Array:
            # All blocks have the same senders, so such work as `h @ W` is done once.
            one = hoist_invariants(lambda s: aggregate(blocks.block(graph, s), *rest), spans[0])
            return lax.map(one, spans)

        # Under a `shard_map`, as with a seed on each device, the devices are taken already.
        if self.mesh is None or unstable.is_under_shard_map():
            return blocks.join(graph, over(blocks.spans(), graph, rest))
        specs, whole = (SPLIT, WHOLE, WHOLE), NamedSharding(self.mesh, WHOLE)
        shared = jax.shard_map(over, mesh=self.mesh, in_specs=specs, out_specs=SPLIT)
        parts = lax.with_sharding_constraint(shared(blocks.spans(), graph, rest), whole)
        return lax.with_sharding_constraint(blocks.join(graph, parts), whole)


@jax.jit(static_argnums=0, inline=True)
def _apply(model: InBlocks, params: Params, graph: Graph) -> jax.Array:
    return corrected(model, params, graph)
