"""The graph on which DropMessage trains, which applies dropout to the message on each edge.

Everywhere else, a sum over neighbours is one sparse product that never stores the messages. This is
the only code that builds a row for each edge. A *slot* is an entry of the graph's sparse index: an
edge, or the self loop that each node gets.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.ops import SparseIndex, bits, spmm


def with_message_dropout(graph: Graph, rate: float, key: jax.Array) -> Graph:
    """Returns `graph` with a `propagate` that applies dropout to its `[slots, width]` messages."""
    if graph.origin is None:
        raise InputError("DropMessage needs a whole graph, but got a block or the parts of one.")
    fields = {field.name: getattr(graph, field.name) for field in dataclasses.fields(Graph)}
    return _LossyGraph(**fields, key=key, rate=rate)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _LossyGraph(Graph):
    """A `Graph` whose `propagate` zeroes each entry of each message with probability `rate`."""

    key: jax.Array
    rate: float = dataclasses.field(metadata={"static": True})

    def propagate(self, weights: jax.Array, values: jax.Array) -> jax.Array:
        messages = bits.dropout(self.key, _send(self.index, values), self.rate)
        return _receive(self.index, weights[..., None] * messages).astype(values.dtype)


# The gradient of a gather is a sum, and that of a sum is a gather. XLA fuses the gathers with the
# dropout. The sums run as sparse products, where `segment_sum` or JAX's own gradient would scatter.
@jax.custom_vjp
def _send(index: SparseIndex, values: jax.Array) -> jax.Array:
    """Returns the message of each slot, which is its sender's row of `values`."""
    return values[index.cols]


@jax.custom_vjp
def _receive(index: SparseIndex, messages: jax.Array) -> jax.Array:
    """Returns, for each receiver, the sum of the messages in its slots."""
    return _sum_runs(index.indptr, jnp.arange(index.nnz), messages)


def _send_backward(index: SparseIndex, cotangent: jax.Array) -> tuple[None, jax.Array]:
    assert index.transposed is not None
    return None, _sum_runs(index.transposed.indptr, index.transposed.order, cotangent)


def _sum_runs(indptr: jax.Array, slots: jax.Array, messages: jax.Array) -> jax.Array:
    """Returns an array whose row `i` sums the messages at `slots[indptr[i] : indptr[i + 1]]`."""
    runs = SparseIndex.from_csr(indptr, slots, (len(indptr) - 1, len(slots)))
    sums = spmm(runs, jnp.ones(len(slots)), jax.lax.collapse(messages, 1))
    return sums.reshape(len(sums), *messages.shape[1:])


_send.defvjp(lambda index, values: (_send(index, values), index), _send_backward)
_receive.defvjp(
    lambda index, messages: (_receive(index, messages), index),
    lambda index, cotangent: (None, cotangent[index.rows]),
)
