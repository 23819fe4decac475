"""The two interfaces that meet in a forward pass: a model's, and a correction's.

A `Model` calls a hook in place of each aggregation, and shows it the `Site`. A `Kind` of correction
changes the value at a site. So no repair knows an architecture, and no model knows a repair.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from jax_filler.graph import Features, Graph, GraphLike
from jax_filler.graph.features import dense
from jax_filler.params import Arrays, Params

# Where a correction can act, in the order of a pass. The first and the last also name their sites.
GRAPH, AGGREGATION, OUTPUT = "graph", "aggregation", "output"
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
        stored_rows: `[senders, width]`, the rows of that table. Those of other nodes mean nothing.
    """

    name: str
    aggregate: Aggregate
    graph: Graph
    inputs: tuple[Features, ...]
    reads_graph: bool = True
    merged: MergedAggregate | None = None
    is_stored: jax.Array | None = None
    stored_rows: jax.Array | None = None

    @property
    def h(self) -> Features:
        """The layer's input, `[senders, width]`."""
        return self.inputs[-1]

    @property
    def unread(self) -> jax.Array | None:
        """The mask `[senders]` of the nodes that the model cannot read, or None if it reads all.

        A table cannot read the nodes that it lacks. Only their outputs can be corrected, and only a
        correction can let them inform their neighbours.
        """
        return None if self.is_stored is None else ~self.is_stored

    def neighbours_read(self) -> jax.Array:
        """Counts the neighbours that the model's output for each receiver rests on."""
        if self.is_stored is None:
            return self.graph.own(self.graph.degree)
        links = self.graph.link_weights(weighted=False)
        return self.graph.propagate(links, self.is_stored[:, None].astype(links.dtype))[:, 0]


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
    """Returns the site's own aggregation. It is the hook that changes nothing."""
    return site.aggregate(site.graph, site.h)


class Kind:
    """One kind of correction. It says how fitted arrays change a pass of the model.

    Subclass it, and give the class to a `Method` as its `kind`, or to `register_kind`.

    Its arrays must be floats, since a string breaks `jit` and an integer breaks `grad`.

    Attributes:
        name: its key in params and in files. The kinds at one site apply in the order in which they
            were added.
        at_output: whether it changes the model's output, as the site `"output"`, in place of an
            aggregation. That site's input is the features.
        at_graph: whether it changes the graph before the first layer, as the site `"graph"`. Its
            value is then the mask `graph.links`, and all that follows sees the new degrees.
        settings: the names of those scalars among its arrays that must not be trained.
        is_fitted_last: whether it is fitted on top of all other corrections. It then goes when
            one of them is removed or fitted again.
    """

    name: ClassVar[str]
    at_output: ClassVar[bool] = False
    at_graph: ClassVar[bool] = False
    settings: ClassVar[tuple[str, ...]] = ()
    is_fitted_last: ClassVar[bool] = False

    @property
    def place(self) -> str:
        """Where in a pass the correction acts: `"graph"`, `"aggregation"` or `"output"`."""
        return GRAPH if self.at_graph else OUTPUT if self.at_output else AGGREGATION

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        """Returns the corrected `value`, which is `[receivers, width]`, or `[slots]` at the graph.

        It must be a pure function, since it runs under `jit` and `grad`.
        """
        raise NotImplementedError

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        """Whether the arrays have the names and shapes that this site needs."""
        return True

    def describe(self, arrays: Arrays) -> str:
        """Returns a short phrase that `describe_corrections` prints for this correction."""
        return self.name

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        """Returns the arrays of a weaker or stronger correction, by default by scaling them all.

        At strength 0 the correction must change nothing.
        """
        return {name: strength * array for name, array in arrays.items()}

    def as_kernel(self, arrays: Arrays, graph: Graph) -> jax.Array | None:
        """Returns `K` if the correction only adds `h @ K` on this graph, and otherwise None.

        A layer with a skip connection adds `K` to its own kernel, which saves a matrix product.
        """
        return None


class Model(Protocol):
    """Any model that can be hardened. It is a static argument of `jit`, so it must be hashable."""

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        """Returns logits `[nodes, classes]`, with `hook(site)` in place of each aggregation.

        A `key` turns the model's own dropout on. Corrections are left to the hook. A model whose
        attribute `predicts_graphs` is true returns a row for each graph of a batch instead.
        """
        ...

    def apply(self, params: Params, graph: GraphLike, /) -> Any:
        """Returns logits `[nodes, classes]`, with the corrections in `params`."""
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
    """Runs a stack of layers on the graph's features, with `hook` at each aggregation."""
    inputs: tuple[Features, ...] = (graph.nodes,)
    for layer, block in zip(layers, graph.for_layers(len(layers)), strict=True):
        z = hook(Site(layer.name, layer.aggregate, block, inputs, layer.reads_graph, layer.merged))
        inputs += (layer.update(z, inputs[-1]),)
    return dense(inputs[-1])


def in_logits(model: Model) -> Model:
    """Returns the version of a model that gives logits, if it has an `in_logits` method."""
    return getattr(model, "in_logits", lambda: model)()


def at_full_precision(model: Model) -> Model:
    """Returns the version of a model that computes in float32, if it has `full_precision`."""
    return getattr(model, "full_precision", lambda: model)()
