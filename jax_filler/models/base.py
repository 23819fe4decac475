"""`GNN`, the base class of the built-in models and of those that users write with `GraphLayer`.

An architecture only says which layer to stack. This class runs the stack, with dropout on each
layer's input, and applies the corrections that repairs have added to the params.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self, Unpack, cast

import flax.linen as nn
import jax

from jax_filler.core import Corrector, Hook, Layer, Params, run_layers, uncorrected
from jax_filler.errors import InputError, check_choice, check_rate
from jax_filler.graph import Features, Graph, GraphLike, prepare, takes_graphs
from jax_filler.graph.features import dropout
from jax_filler.models.layers import GraphLayer, LayerOptions
from jax_filler.ops.bits import named_key
from jax_filler.ops.relu import relu
from jax_filler.params import check_only_weights
from jax_filler.params.layout import WEIGHTED
from jax_filler.params.staleness import check_not_stale

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": relu,
    "elu": nn.elu,
    "gelu": lambda z: nn.gelu(z, approximate=False),
    "leaky_relu": nn.leaky_relu,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
    "tanh": nn.tanh,
}
DTYPES = ("float32", "bfloat16")
# One key, or a key for each of Flax's named random streams.
Rngs = jax.Array | Mapping[str, jax.Array]


class GNN(nn.Module):
    """A stack of message-passing layers, as a Flax Linen module.

    `model.apply(params, graph)` returns `[nodes, num_classes]`: logits, values or embeddings. With
    `h` the features at first, each layer computes

        z = aggregate(graph, dropout(h)) + corrections
        h = activation(layer_norm(z))

    and the last layer returns its `z`. A subclass defines `make_layer`.

    Attributes:
        hidden: the widths of the hidden layers. The model has one layer more.
        num_classes: the width of the last layer.
        activation: the function after each hidden layer, or its name. Only a name can be saved.
        dropout: the dropout rate on the input of each layer but the first.
        input_dropout: the dropout rate on the features.
        skip: whether each layer adds a bias-free linear map of its input.
        layer_norm: whether LayerNorm comes before each activation.
        dtype: `"bfloat16"` rounds the factors of products. Sums and weights stay float32.

    Example:
        >>> sage = jf.models.SAGE(hidden=(16,), num_classes=6)
        >>> sage.apply(sage.init(key, graph), graph).shape
        (2000, 6)
    """

    # Whether the layers can use edge weights. It is None for a model that reads no edges at all.
    uses_weights: ClassVar[bool | None] = True

    hidden: Sequence[int]
    num_classes: int
    activation: str | Callable[[jax.Array], jax.Array] = "relu"
    dropout: float = 0.5
    input_dropout: float = 0.0
    skip: bool = False
    layer_norm: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, Sequence):
            raise InputError(f"hidden must list the hidden widths, as in ({self.hidden},).")
        self.hidden = tuple(int(width) for width in self.hidden)  # hashable, for `jit`
        self.num_classes = int(self.num_classes)
        if min((*self.hidden, self.num_classes)) < 1:
            raise InputError(
                f"Widths must be 1 or more, but hidden is {self.hidden} and num_classes is "
                f"{self.num_classes}."
            )
        if not callable(self.activation):
            check_choice("activation", self.activation, ACTIVATIONS)
        self.dtype = getattr(self.dtype, "__name__", self.dtype)
        check_choice("dtype", self.dtype, DTYPES)
        check_rate("dropout", self.dropout, below_one=True)
        check_rate("input_dropout", self.input_dropout, below_one=True)
        super().__post_init__()

    @nn.nowrap
    def make_layer(self, is_last: bool, **common: Unpack[LayerOptions]) -> GraphLayer:
        """Returns one layer. `common` holds the attributes of `GraphLayer`, to be passed on."""
        raise NotImplementedError

    @nn.nowrap
    def make_layers(self) -> list[GraphLayer]:
        """Returns all layers in order: one for each hidden width, and the output layer."""
        activation = self.activation if callable(self.activation) else ACTIVATIONS[self.activation]
        make = functools.partial(self.make_layer, skip=self.skip, dtype=self.compute_dtype)
        hidden = [
            make(False, features=width, activation=activation, layer_norm=self.layer_norm)
            for width in self.hidden
        ]
        return [*hidden, make(True, features=self.num_classes)]

    @property
    def compute_dtype(self) -> str | None:
        """The type to which the layers round the factors of products, or None for no rounding."""
        return None if self.dtype == "float32" else self.dtype

    @property
    def is_built_in(self) -> bool:
        """Whether the architecture is one of this package's, and not a user's subclass."""
        return type(self).__module__.startswith(f"{__package__}.")

    def setup(self) -> None:
        self.layer = self.make_layers()

    def __call__(
        self, graph: GraphLike, *, key: jax.Array | None = None, hook: Hook | None = None
    ) -> jax.Array:
        """Returns the outputs `[nodes, num_classes]`, with the corrections in the variables.

        A `key`, or Flax's `rngs={"dropout": key}`, turns dropout on. If a `hook` is given, it is
        called in place of each aggregation, and applying any correction is left to it.
        """
        return takes_graphs(returns="nodes")(self._run)(prepare(graph), key, hook)

    @nn.nowrap
    def _run(self, graph: Graph, key: jax.Array | None, hook: Hook | None) -> jax.Array:
        self._check_width(graph)
        self._check_edge_weights(graph)
        if key is None and self.has_rng("dropout") and not self.is_initializing():
            key = self.make_rng("dropout")
        if hook is not None:
            return run_layers(self._bound_layers(key), graph, hook)
        corrector = Corrector(self.variables)
        graph = corrector.begin(graph)
        return corrector.finish(graph, run_layers(self._bound_layers(key), graph, corrector))

    @nn.nowrap
    def init(self, rngs: Rngs, graph: GraphLike, *args: object, **kwargs: object) -> Params:  # type: ignore[override]
        """Returns random params, as Flax's `init` does, but from one compiled program.

        Outside `jit`, Flax's own would compile a program for each operation.
        """
        if args or kwargs or self.scope is not None:
            return super().init(rngs, graph, *args, **kwargs)  # type: ignore[arg-type]
        return _init(self, rngs, prepare(graph))

    @nn.nowrap
    def apply(self, variables: Params, *args: GraphLike, **kwargs: object) -> jax.Array:
        """Runs the model as Flax's `apply` does. A plain `apply(params, graph)` is compiled.

        Raises:
            InputError: if the corrections in `variables` were fitted for other base weights.
        """
        check_not_stale(variables)
        if len(args) != 1 or kwargs or self.scope is not None:  # a bound module has no hash
            return cast(jax.Array, super().apply(variables, *args, **kwargs))  # type: ignore[arg-type]
        return _apply(self, variables, prepare(args[0]))

    @nn.nowrap
    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        """Returns the outputs with `hook(site)` in place of each aggregation, for the repairs."""
        return self.apply(params, graph, key=key, hook=hook)

    @nn.nowrap
    def layers(self, params: Params, key: jax.Array | None = None) -> list[Layer]:
        """Returns the layers as pure `aggregate` and `update` functions, with these weights.

        Raises:
            InputError: if the params have corrections or units, which the layers alone would leave
                out. Call `apply`, or pass `base_weights(params)` for the model without them.
        """
        check_only_weights(params)
        return self.bind(params)._bound_layers(key)

    @nn.nowrap
    def full_precision(self) -> Self:
        """Returns the same architecture, computing in float32. It takes the same params."""
        return dataclasses.replace(self, dtype="float32")

    @nn.nowrap
    def _bound_layers(self, key: jax.Array | None) -> list[Layer]:
        """Returns this bound module's layers as functions, with dropout if there is a `key`."""
        rates = [self.input_dropout] + [self.dropout] * (len(self.layer) - 1)
        return [_as_layer(layer, rate, key) for layer, rate in zip(self.layer, rates, strict=True)]

    @nn.nowrap
    def _user_code(
        self, params: Params, graph: Graph
    ) -> tuple[Callable[..., jax.Array], object] | None:
        """Returns the part of a training pass that the user wrote, and its argument.

        A checkpoint compares that trace, to notice that the code has changed. The result is None
        for a built-in model whose activation is given by name, since its settings say it all.
        """
        if not self.is_built_in:

            def run(given: tuple[Params, Graph]) -> jax.Array:
                return self.forward(*given, uncorrected, jax.random.key(0))

            return run, (params, graph)
        if not callable(self.activation):
            return None
        return self.activation, jax.ShapeDtypeStruct((2, 2), "float32")

    @nn.nowrap
    def _check_edge_weights(self, graph: Graph) -> None:
        """Raises where edge weights would be ignored or missed without the user's knowledge.

        At `init`, the user must have said whether numbers on the edges are weights. Later, a model
        that was trained with weights needs a graph that has them.
        """
        if not self.is_initializing():
            if self.uses_weights and WEIGHTED in self.variables and graph.weights is None:
                raise InputError(
                    "This model was trained with edge weights, but the graph has none. Pass "
                    "jax_filler.prepare(graph, weights=True), or weights=an array."
                )
        elif self.uses_weights and graph.may_have_weights:
            raise InputError(
                "graph.edges holds a number for each edge. Say whether those are weights: pass "
                "jax_filler.prepare(graph, weights=True), or weights=False to ignore them."
            )
        elif self.uses_weights is False and graph.weights is not None:
            raise InputError(
                f"{type(self).__name__} cannot use edge weights. Leave them out, or choose GCN, "
                "SAGE, SGC or GIN."
            )

    @nn.nowrap
    def _check_width(self, graph: Graph) -> None:
        """Raises if the graph has another number of features than the first layer's kernel."""
        first = self.variables.get("params", {}).get("layer_0", {})
        kernel = first.get(self.layer[0].input_kernel or "")
        if kernel is not None and kernel.ndim == 2 and len(kernel) != graph.nodes.shape[1]:
            raise InputError(
                f"The model was trained on {len(kernel)} features per node, but this graph has "
                f"{graph.nodes.shape[1]}."
            )


# Inlined, so that a training loop can lift a frozen model's products out of its body. Programs
# that apply one model to the same shapes also share its trace.
@takes_graphs(returns="nodes")
@jax.jit(static_argnums=0, inline=True)
def _apply(model: GNN, params: Params, graph: Graph) -> jax.Array:
    return cast(jax.Array, nn.Module.apply(model, params, graph))


@takes_graphs()
@jax.jit(static_argnums=0, inline=True)
def _init(model: GNN, rngs: Rngs, graph: Graph) -> Params:
    return nn.Module.init(model, rngs, graph)  # type: ignore[arg-type]


def _as_layer(layer: GraphLayer, rate: float, key: jax.Array | None) -> Layer:
    """Returns a bound layer's functions. With a `key`, its input gets dropout at this `rate`."""
    name = str(layer.name)
    if key is None:
        merged = layer.aggregate if layer.has_skip else None
        return Layer(name, layer.aggregate, layer.update, layer.reads_graph, merged)

    def aggregate(graph: Graph, h: Features) -> jax.Array:
        h = dropout(named_key(key, f"{name} input"), h, rate, graph.sender_ids)
        return layer.aggregate(graph, h, key=named_key(key, f"{name} attention"))

    return Layer(name, aggregate, layer.update, layer.reads_graph)
