"""The pattern of a sparse matrix whose rows and entries are dealt over devices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jax_filler.ops.index import SparseIndex
from jax_filler.ops.parts import BY_PART, PARTS, SHARED, over_mesh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SplitIndex:
    """It goes wherever a `SparseIndex` does. Each device runs the kernels on its `local` one.

    A device has the entries of its own rows. Their columns are its own, and then its *halo*: those
    that it fetches from others. The entries of a *hub*, a row too long for one device, lie with
    their columns instead, so each device has a piece of every hub, in front of its own rows.

    All arrays are those of the parts, end to end. The methods that say "in a part" see one part's.

    Attributes:
        local: `[hubs + own rows, own columns + halo]`.
        mesh: the devices.
        hubs: in a part `[hubs]`, each one's place among its own rows, or a place past their end.
        route: for each hop, in a part `[parts, rows]`: which of the rows that it holds go to each
            part; of two parts, to the other alone. What arrives after the last is the halo.
            None if all devices have every column.
        hub_entries: the most entries that a part has of hubs.
    """

    local: SparseIndex
    mesh: Mesh = dataclasses.field(metadata={"static": True})
    hubs: jax.Array | None = None
    route: tuple[jax.Array, ...] | None = None
    hub_entries: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        parts, (rows, cols) = self.mesh.size, self.local.shape
        rows = parts * rows - (0 if self.hubs is None else len(self.hubs))
        return rows, cols if self.route is None else rows

    @property
    def nnz(self) -> int:
        return self.local.nnz

    @property
    def backend(self) -> str:
        return self.local.backend

    @property
    def rows(self) -> jax.Array:
        return self.at_rows(jnp.arange(self.shape[0], dtype=jnp.int32))

    @property
    def cols(self) -> jax.Array:
        return self.at_cols(jnp.arange(self.shape[1], dtype=jnp.int32))

    def at_rows(self, values: jax.Array) -> jax.Array:
        return _at_rows(self, values)

    def at_cols(self, values: jax.Array) -> jax.Array:
        return _at_cols(self, values)

    def map(
        self, function: Callable[..., jax.Array], *dealt: Any, by_column: Any = None
    ) -> jax.Array:
        """`function(part, *dealt, by_column)` on each device, for a result by row or by entry."""
        last = () if by_column is None else (by_column,)
        given = (BY_PART,) * (1 + len(dealt)) + (self.column_spec,) * len(last)
        return over_mesh(self.mesh, function, given)(self, *dealt, *last)

    @property
    def column_spec(self) -> Any:
        return SHARED if self.route is None else BY_PART

    def with_halo(self, own: jax.Array) -> jax.Array:
        """In a part: an array over the local columns."""
        if not self.route:
            return own
        held = own
        for wanted in self.route:
            sent = held.at[wanted].get(mode="promise_in_bounds", wrap_negative_indices=False)
            if len(wanted) == 1:
                held = lax.ppermute(sent[0], PARTS, [(0, 1), (1, 0)])
            else:
                held = lax.collapse(lax.all_to_all(sent, PARTS, 0, 0), 0, 2)
        return jnp.concatenate([own, held])

    def without_halo(self, sums: jax.Array, own_rows: int) -> jax.Array:
        """In a part: sums over the local columns, each added to its owner's."""
        if self.route is None:
            return lax.psum(sums, PARTS)
        own = jax.ShapeDtypeStruct((own_rows, *sums.shape[1:]), sums.dtype)
        return jax.linear_transpose(self.with_halo, own)(sums)[0]

    def with_hubs(self, own: jax.Array) -> jax.Array:
        """In a part: an array over the local rows."""
        if self.hubs is None:
            return own
        mine = jnp.take(own, self.hubs, axis=0, mode="fill", fill_value=0)
        return jnp.concatenate([lax.psum(mine, PARTS).astype(own.dtype), own])

    def without_hubs(self, sums: jax.Array) -> jax.Array:
        """In a part: sums over the local rows, with the pieces of each hub added up."""
        if self.hubs is None:
            return sums
        pieces, own = jnp.split(sums, [len(self.hubs)])
        return own.at[self.hubs].add(lax.psum(pieces, PARTS), mode="drop")


@jax.jit
def _at_rows(index: SplitIndex, values: jax.Array) -> jax.Array:
    return index.map(lambda part, own: part.local.at_rows(part.with_hubs(own)), values)


@jax.jit
def _at_cols(index: SplitIndex, values: jax.Array) -> jax.Array:
    return index.map(lambda part, own: part.local.at_cols(part.with_halo(own)), by_column=values)
