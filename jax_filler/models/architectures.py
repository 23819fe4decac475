"""The built-in architectures, which are those of the FILLER and Aggregation Buffer papers.

Each class adds its own options to those of `GNN`, and says which layer to stack. The defaults are
those of the FILLER paper. In the equations, `h` is a layer's input and `z` its output before the
activation. `A` is the adjacency matrix, `I` the identity, and `W` and `b` are trained.
"""

from typing import TypeVar, Unpack

import flax.linen as nn

from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.models.base import GNN
from jax_filler.models.layers import (
    GATLayer,
    GCNLayer,
    GINLayer,
    GraphLayer,
    HopLayer,
    LayerOptions,
    LinearLayer,
    SAGELayer,
)

NORMALISATIONS = ("symmetric", "mean")


class GCN(GNN):
    """Graph convolutional network (Kipf and Welling, 2017): `z = Â h W + b`.

    Attributes:
        normalisation: `"symmetric"` for `Â = D^-1/2 (A + I) D^-1/2`, or `"mean"` for
            `Â = D^-1 (A + I)`. `D` holds the row sums of `A + I`.
        counts_loops: whether the weight of a self loop among the graph's edges replaces the 1 in
            `I`, as in PyG.
    """

    normalisation: str = "symmetric"
    counts_loops: bool = False

    def __post_init__(self) -> None:
        check_choice("normalisation", self.normalisation, NORMALISATIONS)
        super().__post_init__()

    @nn.nowrap
    def make_layer(self, is_last: bool, **common: Unpack[LayerOptions]) -> GraphLayer:
        return GCNLayer(normalisation=self.normalisation, counts_loops=self.counts_loops, **common)


class SGC(GCN):
    """Simplified graph convolution (Wu et al., 2019): a linear map to the classes, then hops.

    A hop multiplies by GCN's `Â`, and counts as a layer. There are `len(hidden) + 1` hops. The
    widths in `hidden` and the activation play no part.

    Attributes:
        separate_linear: whether the linear map is a layer of its own, instead of being part of the
            first hop.
    """

    dropout: float = 0.0
    separate_linear: bool = False

    @nn.nowrap
    def make_layers(self) -> list[GraphLayer]:
        common = LayerOptions(features=self.num_classes, dtype=self.compute_dtype)
        hop = {name: getattr(self, name) for name in ("normalisation", "counts_loops", "skip")}
        first = LinearLayer(**common) if self.separate_linear else GCNLayer(**hop, **common)
        hops = len(self.hidden) + self.separate_linear
        return [first, *(HopLayer(**hop, **common) for _ in range(hops))]


class SAGE(GNN):
    """GraphSAGE (Hamilton et al., 2017): `z = mean(neighbours) W + h B + b`.

    The term `h B` is already a linear skip connection, so the option `skip` changes nothing.

    Attributes:
        include_self: whether the node itself counts in the mean.
        counts_loops: whether self loops among the graph's edges are messages too, as in PyG.
    """

    include_self: bool = False
    counts_loops: bool = False

    @nn.nowrap
    def make_layer(self, is_last: bool, **common: Unpack[LayerOptions]) -> GraphLayer:
        return SAGELayer(include_self=self.include_self, counts_loops=self.counts_loops, **common)


class GAT(GNN):
    """Graph attention network (Veličković et al., 2018): `z = attention(A + I) h W + b`.

    Each node attends to its neighbours and to itself. The model cannot use edge weights.

    Attributes:
        heads: the number of attention heads in each hidden layer. They are concatenated, so each
            hidden width must be a multiple of it.
        output_heads: the number of heads in the last layer, which are averaged.
        attention_dropout: the dropout rate on the attention coefficients.
        negative_slope: the slope below zero of the leaky ReLU in the attention logits.
    """

    uses_weights = False

    heads: int = 8
    output_heads: int = 1
    attention_dropout: float = 0.3
    negative_slope: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("heads", self.heads)
        check_positive("output_heads", self.output_heads)
        check_rate("attention_dropout", self.attention_dropout, below_one=True)
        if any(width % self.heads for width in self.hidden):
            raise InputError(
                f"GAT divides each hidden width among its {self.heads} heads, but hidden is "
                f"{self.hidden}. Change the widths or the number of heads."
            )

    @nn.nowrap
    def make_layer(self, is_last: bool, **common: Unpack[LayerOptions]) -> GraphLayer:
        return GATLayer(
            heads=self.output_heads if is_last else self.heads,
            average_heads=is_last,
            attention_dropout=self.attention_dropout,
            negative_slope=self.negative_slope,
            **common,
        )


class GIN(GNN):
    """Graph isomorphism network (Xu et al., 2019): `z = MLP(A h + (1 + epsilon) h)`.

    Attributes:
        mlp_depth: the number of linear maps in each layer's MLP.
        mlp_ratio: the MLP's inner width, as a multiple of its output width.
        epsilon: the extra weight on a node's own state, or its initial value if it is trained.
        train_epsilon: whether each layer learns its own `epsilon`.
        mlp_width: one inner width for the MLPs of all layers, in place of `mlp_ratio`.
        counts_loops: whether self loops among the graph's edges are messages too, as in PyG.
    """

    mlp_depth: int = 2
    mlp_ratio: int = 2
    epsilon: float = 0.0
    train_epsilon: bool = True
    mlp_width: int | None = None
    counts_loops: bool = False

    def __post_init__(self) -> None:
        check_positive("mlp_depth", self.mlp_depth)
        check_positive("mlp_ratio", self.mlp_ratio)
        if self.mlp_width is not None:
            check_positive("mlp_width", self.mlp_width)
        super().__post_init__()

    @nn.nowrap
    def make_layer(self, is_last: bool, **common: Unpack[LayerOptions]) -> GraphLayer:
        width = self.mlp_width or self.mlp_ratio * common["features"]
        return GINLayer(
            mlp_hidden=(width,) * (self.mlp_depth - 1),
            epsilon=self.epsilon,
            train_epsilon=self.train_epsilon,
            counts_loops=self.counts_loops,
            **common,
        )


class MLP(GNN):
    """A multi-layer perceptron on the features alone: `z = h W + b`."""

    uses_weights = None

    @nn.nowrap
    def make_layer(self, is_last: bool, **common: Unpack[LayerOptions]) -> GraphLayer:
        return LinearLayer(**common)


ARCHITECTURES: dict[str, type[GNN]] = {
    "gcn": GCN,
    "sage": SAGE,
    "sgc": SGC,
    "gat": GAT,
    "gin": GIN,
    "mlp": MLP,
}

Architecture = TypeVar("Architecture", bound=type[GNN])


def register_model(name: str, architecture: Architecture) -> Architecture:
    """Makes your own `GNN` known by a name, to the command's `--model` and to `save` and `load`.

    Its dataclass fields are its settings. Defining the class again, as a notebook does, replaces
    it. A name that belongs to another class is refused.

    Example:
        >>> import flax.linen as nn
        >>> class SumLayer(jf.models.GraphLayer):
        ...     def combine(self, graph, h, key):
        ...         return graph.propagate(graph.link_weights(loop=1.0), nn.Dense(self.features)(h))
        >>> class SumNet(jf.models.GNN):
        ...     def make_layer(self, is_last, **common):
        ...         return SumLayer(**common)
        >>> mine = jf.register_model("sum", SumNet)(hidden=(16,), num_classes=6)
        >>> mine.apply(mine.init(key, graph), graph).shape
        (2000, 6)
    """
    is_model = isinstance(architecture, type) and issubclass(architecture, GNN)
    if not (isinstance(name, str) and name and is_model):
        raise InputError(
            "Pass a name and a subclass of `jax_filler.models.GNN`, as in register_model('mine', "
            "Mine). Any other module is attached with `jax_filler.adapters.from_linen`."
        )
    known = ARCHITECTURES.get(name, architecture)
    if (known.__module__, known.__name__) != (architecture.__module__, architecture.__name__):
        raise InputError(f"The name {name!r} belongs to {known.__module__}.{known.__name__}.")
    ARCHITECTURES[name] = architecture
    return architecture
