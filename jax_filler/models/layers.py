"""The layers of the built-in models. Each `aggregate` equals the PyG layer that its class names.

A layer is split into `aggregate` and `update`, so that a correction can be added between the two.
It maps the states of a graph's senders to those of its receivers. On a whole graph both are all
nodes, and on a sampled block the receivers are fewer. A *slot* is an entry of the graph's sparse
index: an edge, or the self loop that each node gets.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, Required, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import dense, dropout, linear
from jax_filler.ops import SparseMatrix, attention, row_sum
from jax_filler.ops.relu import relu

# A multiply-add costs about this many times more in a sparse product than in a dense one.
_SPARSE_COST = 10

# These are PyG's initialisers, with which the published figures were made.
_glorot = nn.initializers.glorot_uniform()
_zeros = nn.initializers.zeros_init()


def _torch_uniform(fan_in: int) -> Callable[..., jax.Array]:
    """Returns the initialiser of PyTorch's `Linear`, which is uniform within `1 / sqrt(fan_in)`."""
    bound = max(fan_in, 1) ** -0.5
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -bound, bound)


class LayerOptions(TypedDict, total=False):
    """The attributes of `GraphLayer`, which a model passes to each layer that it makes."""

    features: Required[int]
    activation: Callable[[jax.Array], jax.Array] | None
    skip: bool
    layer_norm: bool
    dtype: DTypeLike | None


class GraphLayer(nn.Module):
    """The base class of the layers, which compute `h = update(aggregate(graph, h), h)`.

    A subclass defines `combine`, in which it may create Flax layers and parameters as in a compact
    method. This class adds the skip, the normalisation and the activation. `register_model` has an
    example.

    Attributes:
        features: the width of the output.
        activation: the function that `update` applies, or None in a model's last layer.
        skip: whether `aggregate` adds a bias-free linear map of the node's own input.
        layer_norm: whether `update` applies LayerNorm before the activation.
        dtype: the type to which the factors of products are rounded, if any. Sums stay float32.
    """

    features: int
    activation: Callable[[jax.Array], jax.Array] | None = None
    skip: bool = False
    layer_norm: bool = False
    dtype: DTypeLike | None = None

    reads_graph: ClassVar[bool] = True
    always_skips: ClassVar[bool] = False
    # Whether `combine` can take the features as a `SparseMatrix`. Flax's own layers cannot.
    takes_sparse: ClassVar[bool] = False
    # The name of a parameter that has a row for each input feature, for a clear error.
    input_kernel: ClassVar[str | None] = None

    @property
    def has_skip(self) -> bool:
        return self.skip or self.always_skips

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        """Maps `h [senders, width]` to `[receivers, features]`, without the skip.

        It sums over neighbours with `graph.propagate`, and selects the receivers' own rows with
        `graph.own`. A `key` is given in training, for any dropout inside the layer.
        """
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
        """Returns the layer's output before the activation, `[receivers, features]`.

        A layer with a skip adds the matrix `merge` to the skip's kernel, so that a correction
        `h @ merge` needs no product of its own.
        """
        graph = prepare(graph)
        z = self.combine(graph, h if self.takes_sparse else dense(h), key)
        if self.has_skip:
            shape = h.shape[1], self.features
            kernel = self.param("self_kernel", _torch_uniform(shape[0]), shape)
            z = z + graph.receiver_linear(
                h, kernel if merge is None else kernel + merge, self.dtype
            )
        return z.astype(jnp.promote_types(z.dtype, jnp.float32))

    @nn.compact
    def update(self, z: jax.Array, h: Features) -> jax.Array:
        """Applies the normalisation and the activation to `z`, the result of `aggregate`."""
        if self.layer_norm:
            z = nn.LayerNorm(epsilon=1e-5, name="norm")(z)
        return z if self.activation is None else self.activation(z)

    def __call__(self, graph: GraphLike, h: Features) -> jax.Array:
        return self.update(self.aggregate(graph, h), h)


class _KernelLayer(GraphLayer):
    """A built-in layer, which multiplies its input by a kernel and so keeps it sparse."""

    takes_sparse: ClassVar[bool] = True
    input_kernel: ClassVar[str | None] = "kernel"


def normalised_adjacency(graph: Graph, normalisation: str, counts_loops: bool) -> jax.Array:
    """Returns each slot's value in `D^-1/2 (A + I) D^-1/2` (symmetric) or `D^-1 (A + I)` (mean).

    With `counts_loops`, the weight of a self loop among the graph's edges replaces the 1 in `I`.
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
    graph: Graph, weights: jax.Array, h: Features, kernel: jax.Array, dtype: DTypeLike | None
) -> jax.Array:
    """Returns `A h W`, where `A` has the `weights [slots]` and `W` is the `kernel`.

    It computes `(A h) W` or `A (h W)`, whichever is estimated to be cheaper. A sparse `h` is always
    multiplied by the kernel first.
    """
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


class GCNLayer(_KernelLayer):
    """PyG's `GCNConv`: `Â h W + b`, where `Â` is the normalised `A + I`."""

    normalisation: str = "symmetric"
    counts_loops: bool = False

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        kernel = self.param("kernel", _glorot, (h.shape[1], self.features))
        weights = normalised_adjacency(graph, self.normalisation, self.counts_loops)
        z = convolve(graph, weights, h, kernel, self.dtype)
        return z + self.param("bias", _zeros, (self.features,))


class HopLayer(GraphLayer):
    """One hop of PyG's `SGConv`: `Â h`, with GCN's `Â` and no trained weights."""

    normalisation: str = "symmetric"
    counts_loops: bool = False

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        weights = normalised_adjacency(graph, self.normalisation, self.counts_loops)
        return graph.propagate(weights, dense(h))


class SAGELayer(_KernelLayer):
    """PyG's `SAGEConv`: `mean(neighbours) W + h B + b`. The mean of no neighbours is zero.

    With edge weights it takes the mean as `GraphConv` does: the weighted sum, divided by the number
    of neighbours.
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


class GATLayer(_KernelLayer):
    """PyG's `GATConv`: attention over a node's neighbours and the node itself.

    Each head has `features // heads` columns, and the heads are concatenated. With `average_heads`,
    each head has all `features` columns, and the heads are averaged.
    """

    heads: int = 1
    average_heads: bool = False
    attention_dropout: float = 0.0
    negative_slope: float = 0.2

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        shape = self.heads, self.features if self.average_heads else self.features // self.heads
        kernel = self.param("kernel", _glorot, (h.shape[1], shape[0] * shape[1]))
        values = linear(h, kernel, self.dtype)

        # One block-diagonal product scores both ends, since XLA is slow at sums over a short axis.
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


class GINLayer(_KernelLayer):
    """PyG's `GINConv`: `MLP(A h + (1 + epsilon) h)`.

    `mlp_hidden` lists the MLP's inner widths, each of which is followed by a ReLU.
    """

    mlp_hidden: tuple[int, ...] = ()
    epsilon: float = 0.0
    train_epsilon: bool = True
    counts_loops: bool = False

    input_kernel: ClassVar[str | None] = "kernel_0"

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        epsilon: float | jax.Array = self.epsilon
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
                h = linear(relu(dense(h)), kernel, self.dtype)
            h = h + self.param(f"bias_{position}", initialiser, (features,))
        return dense(h)


class LinearLayer(_KernelLayer):
    """A linear map of each node's own state, `h W + b`, which reads no edges."""

    reads_graph: ClassVar[bool] = False

    def combine(self, graph: Graph, h: Features, key: jax.Array | None) -> jax.Array:
        initialiser = _torch_uniform(h.shape[1])
        kernel = self.param("kernel", initialiser, (h.shape[1], self.features))
        z = graph.receiver_linear(h, kernel, self.dtype)
        return z + self.param("bias", initialiser, (self.features,))
