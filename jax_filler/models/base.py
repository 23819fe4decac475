"""What the built-in models share: a stack of layers, dropout, and the corrections."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax

from jax_filler.core import Corrector, Hook, Layer, Params, run_layers
from jax_filler.errors import InputError, check_choice, check_rate
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import dropout
from jax_filler.graph.sharding import off_the_mesh
from jax_filler.models.layers import GraphLayer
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


class GNN(nn.Module):
    """`model.apply(params, graph)` gives `[nodes, num_classes]`: logits, values or embeddings.

    Attributes:
        hidden: the widths of the hidden layers. The model has one layer more.
        num_classes: the width of the last layer.
        activation: after each hidden layer; a function, or a name, which can also be saved.
        dropout: the rate on the input of each layer but the first.
        input_dropout: the rate on the features.
        skip: whether each layer adds a bias-free linear map of its input.
        layer_norm: whether LayerNorm comes before each activation.
        dtype: `"bfloat16"` rounds the factors of products. Sums and weights stay float32.

    Example:
        >>> sage = jf.models.SAGE(hidden=(16,), num_classes=6)
        >>> sage.apply(sage.init(key, graph), graph).shape
        (2000, 6)
    """

    uses_weights: ClassVar[bool | None] = True  # of edges. None for a model that reads no edges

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
    def make_layer(self, is_last: bool, **common: Any) -> GraphLayer:
        raise NotImplementedError

    @nn.nowrap
    def make_layers(self) -> list[GraphLayer]:
        activation = self.activation if callable(self.activation) else ACTIVATIONS[self.activation]
        common = {"skip": self.skip, "dtype": self.compute_dtype}
        hidden = {"activation": activation, "layer_norm": self.layer_norm, **common}
        return [
            *(self.make_layer(False, features=width, **hidden) for width in self.hidden),
            self.make_layer(True, features=self.num_classes, **common),
        ]

    @property
    def compute_dtype(self) -> str | None:
        return None if self.dtype == "float32" else self.dtype

    def setup(self) -> None:
        self.layer = self.make_layers()

    def __call__(
        self, graph: GraphLike, *, key: jax.Array | None = None, hook: Hook | None = None
    ) -> jax.Array:
        """A `key`, or Flax's `rngs={"dropout": key}`, turns dropout on.

        A `hook` takes over each aggregation, and all corrections.
        """
        graph = prepare(graph)
        if graph.parts is not graph:
            return graph.collect(self(graph.parts, key=key, hook=hook))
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
    def init(self, rngs: Any, graph: GraphLike, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        # Flax would run each operation as a program. So would its `apply`.
        if args or kwargs or self.scope is not None:
            return super().init(rngs, graph, *args, **kwargs)
        return off_the_mesh(_init(self, rngs, prepare(graph).parts))

    @nn.nowrap
    def apply(self, variables: Params, *args: Any, **kwargs: Any) -> Any:
        check_not_stale(variables)
        if len(args) != 1 or kwargs or self.scope is not None:  # a bound module has no hash
            return super().apply(variables, *args, **kwargs)
        graph = prepare(args[0])
        return graph.collect(_apply(self, variables, graph.parts))

    @nn.nowrap
    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> Any:
        return self.apply(params, graph, key=key, hook=hook)

    @nn.nowrap
    def layers(self, params: Params, key: jax.Array | None = None) -> list[Layer]:
        """The layers as pure `aggregate` and `update` functions, with these weights.

        Raises:
            InputError: if the params have corrections or units, which the layers alone would leave
                out. Call `apply`, or pass `base_weights(params)` for the model without them.
        """
        check_only_weights(params)
        return self.bind(params)._bound_layers(key)

    @nn.nowrap
    def full_precision(self) -> Self:
        return dataclasses.replace(self, dtype="float32")

    @nn.nowrap
    def _bound_layers(self, key: jax.Array | None) -> list[Layer]:
        rates = [self.input_dropout] + [self.dropout] * (len(self.layer) - 1)
        return [_as_layer(layer, rate, key) for layer, rate in zip(self.layer, rates, strict=True)]

    @nn.nowrap
    def _user_code(self, params: Params, graph: Graph) -> tuple[Callable[..., Any], Any] | None:
        """The user's code in a pass, and its argument. It tells two models apart."""
        if not callable(self.activation):
            return None
        return self.activation, jax.ShapeDtypeStruct((2, 2), "float32")

    @nn.nowrap
    def _check_edge_weights(self, graph: Graph) -> None:
        """Whether they count is settled when a model is made, and must not change by oversight."""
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
        first = self.variables.get("params", {}).get("layer_0", {})
        kernel = first.get("kernel", first.get("kernel_0"))
        if kernel is not None and kernel.ndim == 2 and len(kernel) != graph.nodes.shape[1]:
            raise InputError(
                f"The model was trained on {len(kernel)} features per node, but this graph has "
                f"{graph.nodes.shape[1]}."
            )


# Inlined, so that a training loop can lift a frozen model's products out of its body. Programs
# that apply one model to the same shapes also share its trace.
@jax.jit(static_argnums=0, inline=True)
def _apply(model: GNN, params: Params, graph: Graph) -> Any:
    return nn.Module.apply(model, params, graph)


@jax.jit(static_argnums=0, inline=True)
def _init(model: GNN, rngs: Any, graph: Graph) -> Params:
    return nn.Module.init(model, rngs, graph)


def _as_layer(layer: GraphLayer, rate: float, key: jax.Array | None) -> Layer:
    name = str(layer.name)
    if key is None:
        merged = layer.aggregate if layer.has_skip else None
        return Layer(name, layer.aggregate, layer.update, layer.reads_graph, merged)

    def aggregate(graph: Graph, h: Features) -> jax.Array:
        h = dropout(named_key(key, f"{name} input"), h, rate, graph.sender_ids)
        return layer.aggregate(graph, h, key=named_key(key, f"{name} attention"))

    return Layer(name, aggregate, layer.update, layer.reads_graph)
