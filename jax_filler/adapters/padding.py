"""How a model that knows no edge mask sees a `Graph`: padded, as jraph pads.

After the real graphs comes one with a single spare node. Dropped edges move there, as its loops.
The spare node copies a real one and always has a loop, so what is finite elsewhere is finite on it:
a NaN in its row would reach the gradients of the weights.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import jraph
from jax import lax

from jax_filler.graph import Features, Graph
from jax_filler.graph.features import dense
from jax_filler.ops import SparseMatrix


def with_spare_row(rows: Any) -> jax.Array:
    rows = jnp.asarray(rows)
    spare = rows[:1] if rows.shape[0] else jnp.zeros((1, *rows.shape[1:]), rows.dtype)
    return jnp.concatenate([rows, lax.stop_gradient(spare)])


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedFeatures:
    """Features with a spare row. A product needs no copy of them, and keeps them sparse."""

    features: Features

    def todense(self) -> jax.Array:
        return with_spare_row(dense(self.features))

    def times(self, kernel: jax.Array, precision: Any) -> jax.Array:
        if isinstance(self.features, SparseMatrix):
            return with_spare_row(self.features @ kernel)
        return with_spare_row(jnp.matmul(self.features, kernel, precision=precision))


@functools.partial(jax.jit, inline=True)
def padded_tuple(graph: Graph) -> jraph.GraphsTuple:
    """The tuple without its `nodes`. Present edges keep their order, and given loops stay."""
    origin, spare_node = graph.whole, graph.num_nodes
    senders, receivers = graph.index.cols[origin.slots], graph.index.rows[origin.slots]
    present = jnp.append(graph.links[origin.slots] | (senders == receivers), False)

    # A stable partition by counting: XLA's sort takes many times longer.
    before = jnp.cumsum(present, dtype=jnp.int32) - present
    given, count = jnp.arange(present.size, dtype=jnp.int32), before[-1]
    positions = jnp.where(present, before, count + given - before)
    order = jnp.zeros_like(given).at[positions].set(given, unique_indices=True)

    def ends(ids: jax.Array) -> jax.Array:
        return jnp.where(given < count, with_spare_row(ids)[order], spare_node)

    totals = jnp.append(before[jnp.cumsum(origin.n_edge)], present.size)
    return jraph.GraphsTuple(
        nodes=None,
        edges=jax.tree.map(lambda values: with_spare_row(values)[order], origin.edges),
        senders=ends(senders),
        receivers=ends(receivers),
        globals=jax.tree.map(lambda values: _pad_globals(values, origin.n_node), origin.globals),
        n_node=jnp.append(origin.n_node, 1),
        n_edge=jnp.diff(totals, prepend=0),
    )


def _pad_globals(values: Any, n_node: jax.Array) -> Any:
    return with_spare_row(values) if jnp.shape(values)[:1] == n_node.shape else values
