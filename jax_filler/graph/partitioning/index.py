"""The pattern of a sparse matrix whose rows and entries are sharded over devices.

A partitioned graph has a `SplitIndex` in place of a `SparseIndex`. Its methods are the exchanges
between devices. The second half of the file puts those around the ordinary kernels, and registers
the results as this index's sparse operations.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jax_filler.ops.backends.segment import leaky
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.matrix import written_out
from jax_filler.ops.product import checked_sddmm, checked_spmm, sddmm, spmm
from jax_filler.ops.rows import BY_PART, PARTS, SHARED, over_mesh
from jax_filler.ops.softmax import checked_attention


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


def spmm_of_mapped(
    index: SplitIndex,
    values: jax.Array,
    x: jax.Array,
    mapping: Callable[..., jax.Array],
    kernel: object,
) -> jax.Array:
    """Computes `spmm(index, values, mapping(x, kernel))` on a partitioned graph.

    The devices exchange rows of `x`, and each applies `mapping` to the rows that it then holds. So
    `mapping` must treat each row by itself. Every device gets the whole `kernel`.
    """

    def in_part(part: SplitIndex, values: jax.Array, x: jax.Array, kernel: object) -> jax.Array:
        return part.without_hubs(spmm(part.local, values, mapping(part.with_halo(x), kernel)))

    return over_mesh(index.mesh, in_part, (BY_PART,) * 3 + (SHARED,))(index, values, x, kernel)


@checked_spmm.register(SplitIndex)
def _spmm(  # type: ignore[misc]
    index: SplitIndex, values: jax.Array, x: jax.Array, transpose: bool
) -> jax.Array:
    return (_split_transposed if transpose else _split_spmm)(index, values, x)


# The kernels below are jitted, so that `hoist_invariants` recognises two equal calls.
@jax.jit
def _split_spmm(index: SplitIndex, values: jax.Array, x: jax.Array) -> jax.Array:
    def in_part(part: SplitIndex, values: jax.Array, x: jax.Array) -> jax.Array:
        return part.without_hubs(spmm(part.local, values, part.with_halo(x)))

    return index.map(in_part, values, by_column=x)


@jax.jit
def _split_transposed(index: SplitIndex, values: jax.Array, x: jax.Array) -> jax.Array:
    def in_part(part: SplitIndex, values: jax.Array, x: jax.Array) -> jax.Array:
        sums = spmm(part.local, values, part.with_hubs(x), transpose=True)
        return part.without_halo(sums, len(x))

    return over_mesh(index.mesh, in_part, result=index.column_spec)(index, values, x)


@checked_sddmm.register(SplitIndex)
@jax.jit
def _split_sddmm(index: SplitIndex, a: jax.Array, b: jax.Array) -> jax.Array:
    def in_part(part: SplitIndex, a: jax.Array, b: jax.Array) -> jax.Array:
        return sddmm(part.local, part.with_hubs(a), part.with_halo(b))

    return index.map(in_part, a, by_column=b)


@checked_attention.register(SplitIndex)
@jax.jit(static_argnums=4)
def _split_attention(
    index: SplitIndex, weights: jax.Array, by_row: jax.Array, by_col: jax.Array, slope: float
) -> jax.Array:
    """Computes the attention coefficients of a partitioned graph, each part on its own device."""

    def in_part(part: SplitIndex, weights: jax.Array, *own: jax.Array) -> jax.Array:
        scores = part.with_hubs(own[0]), part.with_halo(own[1])
        alpha = checked_attention(part.local, weights, *scores, slope)
        return alpha if part.hubs is None else _with_whole_hubs(part, alpha, weights, scores, slope)

    return index.map(in_part, weights, by_row, by_column=by_col)


def _with_whole_hubs(
    part: SplitIndex,
    alpha: jax.Array,
    weights: jax.Array,
    scores: tuple[jax.Array, jax.Array],
    slope: float,
) -> jax.Array:
    """Returns one part's `alpha`, with the entries of hubs normalised over all devices.

    A hub's row is spread over the devices, and the kernel has normalised each piece by itself.
    """
    local, count, size = part.local, len(part.hubs), part.hub_entries  # type: ignore[arg-type]
    rows, weights = jnp.minimum(local.rows[:size], count - 1), weights[:size]
    is_hub = (jnp.arange(size) < local.indptr[count])[:, None]
    live = is_hub & (weights > 0)
    logits = leaky(scores[0][rows] + scores[1][local.cols[:size]], slope)
    peaks = jax.ops.segment_max(jnp.where(live, logits, -jnp.inf), rows, count)
    peaks = jax.lax.pmax(jax.lax.stop_gradient(peaks), PARTS)
    shares = weights * jnp.exp(jnp.where(live, logits - peaks[rows], -jnp.inf))
    totals = jax.lax.psum(jax.ops.segment_sum(shares, rows, count), PARTS)[rows]
    return alpha.at[:size].set(jnp.where(is_hub, shares / jnp.where(live, totals, 1), alpha[:size]))


@written_out.register(SplitIndex)
@jax.jit
def _split_written_out(index: SplitIndex, values: jax.Array) -> jax.Array:
    """Makes a sparse matrix dense, with each device writing its own rows."""
    return index.map(lambda part, own: written_out(part.local, own), values)
