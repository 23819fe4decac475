"""What a method needs from a model. No method knows an architecture."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jax_filler.graph import Features, Graph, GraphLike

Params = Mapping[str, Any]
Aggregate = Callable[[Graph, Features], jax.Array]
MergedAggregate = Callable[[Graph, Features, jax.Array], jax.Array]


class Site(NamedTuple):
    """One aggregation of a forward pass, as a hook sees it.

    Attributes:
        name: the layer's name, and its key in `params["corrections"]`.
        aggregate: `(graph, h) -> z`, with the model's own dropout if it is training. A hook may
            call it any number of times, also on a graph with fewer links.
        graph: the graph of this pass.
        inputs: the input of every layer so far, before dropout. The last is this layer's.
        reads_graph: false for a layer that is not meant to; it gets no correction.
        merged: `(graph, h, kernel) -> aggregate(graph, h) + h @ kernel`, if the layer has a
            product of its own that takes `kernel` in for free.
        is_stored: `[senders]`, at the output of a table of stored outputs: the nodes that it knows.
    """

    name: str
    aggregate: Aggregate
    graph: Graph
    inputs: tuple[Features, ...]
    reads_graph: bool = True
    merged: MergedAggregate | None = None
    is_stored: jax.Array | None = None

    @property
    def h(self) -> Features:
        """The layer's input, `[senders, width]`."""
        return self.inputs[-1]


class SiteShape(NamedTuple):
    """A site that can take a correction.

    Attributes:
        name: the layer's name.
        input_widths: of the inputs of all layers up to this one.
        width: of its output.
        reads_features: whether its input is the graph's own features.
    """

    name: str
    input_widths: tuple[int, ...]
    width: int
    reads_features: bool = False


Hook = Callable[[Site], jax.Array]


def uncorrected(site: Site) -> jax.Array:
    """The hook that changes nothing."""
    return site.aggregate(site.graph, site.h)


class Model(Protocol):
    """Any model that can be hardened. It is a static argument of `jit`, so it must be hashable."""

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        """Logits `[nodes, classes]`, with `hook(site)` in place of each aggregation.

        A `key` turns the model's own dropout on. Corrections are left to the hook.
        """
        ...

    def apply(self, params: Params, graph: GraphLike, /) -> Any:
        """Logits `[nodes, classes]`, with the corrections in `params`."""
        ...

    def __hash__(self) -> int: ...


class Layer(NamedTuple):
    """A layer with its weights bound: `h = update(aggregate(graph, h), h)`."""

    name: str
    aggregate: Aggregate
    update: Callable[[jax.Array, Features], jax.Array]
    reads_graph: bool = True
    merged: MergedAggregate | None = None


class LayeredModel(Model, Protocol):
    """A model that is a plain stack of layers, and so also runs on blocks of a graph."""

    def layers(self, params: Params, key: jax.Array | None = None) -> Sequence[Layer]: ...


def run_layers(layers: Sequence[Layer], graph: Graph, hook: Hook) -> jax.Array:
    """The forward pass of a stack of layers."""
    inputs: tuple[Any, ...] = (graph.nodes,)
    for layer, block in zip(layers, graph.for_layers(len(layers)), strict=True):
        z = hook(Site(layer.name, layer.aggregate, block, inputs, layer.reads_graph, layer.merged))
        inputs += (layer.update(z, inputs[-1]),)
    return inputs[-1]


def in_logits(model: Model) -> Model:
    """The twin of a model that gives probabilities, and offers one through `in_logits`."""
    return getattr(model, "in_logits", lambda: model)()


def at_full_precision(model: Model) -> Model:
    """The float32 twin of a model that offers one through a `full_precision` method."""
    return getattr(model, "full_precision", lambda: model)()
