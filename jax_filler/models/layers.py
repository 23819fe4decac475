"""The layers of the built-in models. Each `aggregate` equals the PyG layer that it names."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import dropout, linear
from jax_filler.ops import SparseMatrix, attention, row_sum
from jax_filler.ops.relu import relu

# A multiply-add costs about this many times more in a sparse product than in a dense one.
_SPARSE_COST = 10

# PyG's initialisers, with which the published figures were made.
_glorot = nn.initializers.glorot_uniform()
_zeros = nn.initializers.zeros_init()


def _torch_uniform(fan_in: int) -> Callable[..., jax.Array]:
    bound = max(fan_in, 1) ** -0.5
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -bound, bound)


class GraphLayer(nn.Module):
    """`h = update(aggregate(graph, h), h)`. A subclass defines `combine`.

    Attributes:
        features: the output's width.
        activation: applied by `update`; none in a model's last layer.
        skip: whether `aggregate` adds a bias-free linear map of the node's input.
        layer_norm: whether `update` normalises before the activation.
        dtype: to which the factors of products are rounded. Sums stay float32.
    """

    features: int
    activation: Callable[[jax.Array], jax.Array] | None = None
    skip: bool = False
    layer_norm: bool = False
    dtype: Any = None

    reads_graph: ClassVar[bool] = True
    always_skips: ClassVar[bool] = False

    @property
    def has_skip(self) -> bool:
        return self.skip or self.always_skips

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        raise NotImplementedError

    @nn.compact
    def aggregate(
        self,
        graph: GraphLike,
        h: Features,
        merge: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """`[receivers, features]`. A layer with a skip adds `merge` to the skip's kernel."""
        graph = prepare(graph)
        z = self.combine(graph, h, key)
        if self.has_skip:
            shape = h.shape[1], self.features
            kernel = self.param("self_kernel", _torch_uniform(shape[0]), shape)
            z = z + graph.receiver_linear(
                h, kernel if merge is None else kernel + merge, self.dtype
            )
        return z.astype(jnp.promote_types(z.dtype, jnp.float32))

    @nn.compact
    def update(self, z: jax.Array, h: Features) -> jax.Array:
        if self.layer_norm:
            z = nn.LayerNorm(epsilon=1e-5, name="norm")(z)
        return z if self.activation is None else self.activation(z)

    def __call__(self, graph: GraphLike, h: Features) -> jax.Array:
        return self.update(self.aggregate(graph, h), h)


def normalised_adjacency(graph: Graph, normalisation: str, counts_loops: bool) -> jax.Array:
    """The slots of `D^-1/2 (A + I) D^-1/2` (symmetric) or of `D^-1 (A + I)` (mean).

    With `counts_loops`, a given self loop's weight takes the place of the 1 in `I`.
    """
    index = graph.index
    if counts_loops and graph.loop_weights is not None:
        weights = graph.link_weights(loop=index.at_rows(graph.own(graph.loop_weights)))
        degree = graph.weighted_degree() + graph.loop_weights
        weights *= index.at_cols(degree) != 0 if normalisation == "symmetric" else 1
        degree = jnp.where(degree == 0, 1, degree)
    else:
        weights, degree = graph.link_weights(loop=1.0), graph.weighted_degree() + 1
    if normalisation == "mean":
        return weights / index.at_rows(graph.own(degree))
    root = jax.lax.rsqrt(degree)
    return weights * index.at_rows(graph.own(root)) * index.at_cols(root)


def convolve(
    graph: Graph, weights: jax.Array, h: Features, kernel: jax.Array, dtype: Any
) -> jax.Array:
    """`A h W`, multiplied in the cheaper order."""
    (width, features), (receivers, senders) = kernel.shape, graph.index.shape
    slots = graph.index.nnz
    if graph.receiver_rows is not None:
        senders = receivers  # row blocks share one product `h W`
    if jax.export.is_symbolic_dim(slots + senders):
        slots = receivers = senders = 1  # in a whole graph the widths alone decide
    per_column = _SPARSE_COST * slots
    gather_first = (per_column + receivers * features) * width
    multiply_first = (per_column + senders * width) * features
    # In a tie, gathered features are computed once for all epochs, but a gathered hidden state is
    # one more array to keep for the gradient.
    is_tied = multiply_first == gather_first and h is not graph.nodes
    if isinstance(h, SparseMatrix) or multiply_first < gather_first or is_tied:
        return graph.propagate(weights, linear(h, kernel, dtype))
    return linear(graph.propagate(weights, h if dtype is None else h.astype(dtype)), kernel, dtype)


class GCNLayer(GraphLayer):
    """`GCNConv`: `Â h W + b`, where `Â` is `A + I`, normalised."""

    normalisation: str = "symmetric"
    counts_loops: bool = False

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        kernel = self.param("kernel", _glorot, (h.shape[1], self.features))
        weights = normalised_adjacency(graph, self.normalisation, self.counts_loops)
        z = convolve(graph, weights, h, kernel, self.dtype)
        return z + self.param("bias", _zeros, (self.features,))


class HopLayer(GraphLayer):
    """One hop of `SGConv`, without weights: `Â h`."""

    normalisation: str = "symmetric"
    counts_loops: bool = False

    def combine(self, graph: Graph, h: Any, key: jax.Array | None) -> jax.Array:
        return graph.propagate(
            normalised_adjacency(graph, self.normalisation, self.counts_loops), h
        )


class SAGELayer(GraphLayer):
    """`SAGEConv`: `mean(neighbours) W + h B + b`. The mean of no neighbours is zero.

    With edge weights it is `GraphConv`'s mean: the weighted sum, over the number of neighbours.
    """

    include_self: bool = False
    counts_loops: bool = False

    always_skips: ClassVar[bool] = True

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        initialiser = _torch_uniform(h.shape[1])
        kernel = self.param("kernel", initialiser, (h.shape[1], self.features))
        count = graph.own(graph.degree) + self.include_self
        weights = graph.link_weights(loop=float(self.include_self))
        if self.counts_loops:
            loops = graph.given_loops()
            count, weights = count + row_sum(graph.index, loops > 0), weights + loops
        z = convolve(
            graph, weights / graph.index.at_rows(jnp.maximum(count, 1)), h, kernel, self.dtype
        )
        return z + self.param("bias", initialiser, (self.features,))


class GATLayer(GraphLayer):
    """`GATConv`: attention over the neighbours and the node itself.

    The heads share `features` between them, or with `average_heads` each has all of them.
    """

    heads: int = 1
    average_heads: bool = False
    attention_dropout: float = 0.0
    negative_slope: float = 0.2

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        shape = self.heads, self.features if self.average_heads else self.features // self.heads
        kernel = self.param("kernel", _glorot, (h.shape[1], shape[0] * shape[1]))
        values = linear(h, kernel, self.dtype)

        # Both ends' scores in one block-diagonal product: XLA is slow at sums over a short axis.
        ends = [self.param(f"{end}_attention", _glorot, shape) for end in ("receiver", "sender")]
        identity = jnp.eye(self.heads, dtype=ends[0].dtype)[:, None, None, :]
        blocks = jnp.stack(ends, axis=2)[..., None] * identity
        scores = linear(values, blocks.reshape(-1, 2 * self.heads))
        coefficients = attention(
            graph.index,
            graph.link_weights(loop=1.0, weighted=False),
            graph.own(scores[:, : self.heads]),
            scores[:, self.heads :],
            negative_slope=self.negative_slope,
        )
        if key is not None:
            coefficients = dropout(key, coefficients, self.attention_dropout, graph.slot_ids)

        def mapping(rows: Features, kernel: jax.Array) -> jax.Array:
            return linear(rows, kernel, self.dtype).reshape(-1, *shape)

        z = graph.propagate_mapped(coefficients, values.reshape(-1, *shape), h, mapping, kernel)
        z = z.mean(axis=1) if self.average_heads else z.reshape(-1, self.features)
        return z + self.param("bias", _zeros, (self.features,))


class GINLayer(GraphLayer):
    """`GINConv`: `MLP(A h + (1 + epsilon) h)`, with ReLU after each of the `mlp_hidden` widths."""

    mlp_hidden: tuple[int, ...] = ()
    epsilon: float = 0.0
    train_epsilon: bool = True
    counts_loops: bool = False

    def combine(self, graph: Graph, h: Any, key: jax.Array | None) -> jax.Array:
        epsilon: Any = self.epsilon
        if self.train_epsilon:
            epsilon = self.param("epsilon", nn.initializers.constant(self.epsilon), ())
        for position, features in enumerate((*self.mlp_hidden, self.features)):
            initialiser = _torch_uniform(h.shape[1])
            kernel = self.param(f"kernel_{position}", initialiser, (h.shape[1], features))
            if position == 0:
                # The first map commutes with the sum, which keeps sparse features sparse.
                mapping = functools.partial(linear, dtype=self.dtype)
                weights = graph.link_weights() + (graph.given_loops() if self.counts_loops else 0)
                mapped = mapping(h, kernel)
                sums = graph.propagate_mapped(weights, mapped, h, mapping, kernel)
                h = sums + (1 + epsilon) * graph.own(mapped)
            else:
                h = linear(relu(h), kernel, self.dtype)
            h = h + self.param(f"bias_{position}", initialiser, (features,))
        return h


class LinearLayer(GraphLayer):
    """`h W + b`, without the graph."""

    reads_graph: ClassVar[bool] = False

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        initialiser = _torch_uniform(h.shape[1])
        kernel = self.param("kernel", initialiser, (h.shape[1], self.features))
        z = graph.receiver_linear(h, kernel, self.dtype)
        return z + self.param("bias", initialiser, (self.features,))
