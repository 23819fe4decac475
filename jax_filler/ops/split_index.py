"""The pattern of a sparse matrix whose rows and entries are sharded over devices.

A partitioned graph has a `SplitIndex` in place of a `SparseIndex`. Its methods are the exchanges
between devices that `product.py` and `softmax.py` put around the ordinary kernels.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jax_filler.ops.index import SparseIndex
from jax_filler.ops.parts import BY_PART, PARTS, SHARED, over_mesh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SplitIndex:
    """A sharded pattern, which the operations accept wherever they accept a `SparseIndex`.

    Each device holds one *part*: some of the rows, and their entries. It runs the kernels on that
    part's `local` index. The local columns are the device's own, followed by its *halo*, which are
    the columns that it fetches from other devices.

    A *hub* is a row that is too long for one device. Its entries are stored on the devices that own
    their columns, so every device has a piece of every hub, in front of its own rows.

    Each array is the concatenation of the parts' arrays. Inside `map` or another `shard_map`, the
    index holds a single part's arrays. The shapes below are those of one part, and the methods that
    add or remove the halo and the hubs must be called there.

    Attributes:
        local: The part's pattern, of shape `[hubs + own rows, own columns + halo]`.
        mesh: The mesh of the devices.
        hubs: `[hubs]`, each hub's position among the part's own rows, or a position past their end
            if another part owns it. It is None if there are no hubs.
        route: For each hop of the exchange, an array `[parts, rows]` that says which of the rows
            that the device holds are sent to each part. With two parts, it lists only those for the
            other one. What arrives in the last hop is the halo. The route is None if every device
            has all columns.
        hub_entries: The largest number of hubs' entries that any part has.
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
        self,
        function: Callable[..., jax.Array],
        *dealt: jax.Array,
        by_column: jax.Array | None = None,
    ) -> jax.Array:
        """Runs `function(part, *dealt, by_column)` on each device, and concatenates the results.

        The arrays in `dealt` and the result are sharded by row or by entry. `by_column` has a row
        for each column of the matrix, and is not passed on if it is None.
        """
        last = () if by_column is None else (by_column,)
        given = (BY_PART,) * (1 + len(dealt)) + (self.column_spec,) * len(last)
        return over_mesh(self.mesh, function, given)(self, *dealt, *last)

    @property
    def column_spec(self) -> PartitionSpec:
        """The sharding of an array that has a row for each column of the matrix."""
        return SHARED if self.route is None else BY_PART

    def with_halo(self, own: jax.Array) -> jax.Array:
        """Fetches the halo and appends it to `own`, which gives a row for each local column."""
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
        """Adds the `sums` of each local column to its owner's. This transposes `with_halo`."""
        if self.route is None:
            return lax.psum(sums, PARTS)
        own = jax.ShapeDtypeStruct((own_rows, *sums.shape[1:]), sums.dtype)
        return jax.linear_transpose(self.with_halo, own)(sums)[0]

    def with_hubs(self, own: jax.Array) -> jax.Array:
        """Fetches the hubs' rows and puts them before `own`, which gives one for each local row."""
        if self.hubs is None:
            return own
        mine = jnp.take(own, self.hubs, axis=0, mode="fill", fill_value=0)
        return jnp.concatenate([lax.psum(mine, PARTS).astype(own.dtype), own])

    def without_hubs(self, sums: jax.Array) -> jax.Array:
        """Turns `sums` over the local rows into sums over the own rows, adding up hubs' pieces."""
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
