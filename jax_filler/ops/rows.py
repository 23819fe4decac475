"""Maps, sums and gathers over the rows of arrays, written so that the rows may be sharded.

XLA divides ordinary operations on sharded arrays among the devices by itself. It cannot divide a
custom call, and it would collect all rows on each device for a loop over blocks or a gather. A
caller therefore states here that its function works row by row, or is a sum over rows, and need not
know where the rows lie. On ordinary arrays each function does the ordinary operation.

The arrays of a partitioned graph are sharded in this way. Each device holds one *part* of the rows,
and all parts have the same size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_filler import unstable

Result = TypeVar("Result")
Rows = TypeVar("Rows")

# The name of the only axis of a partitioned graph's mesh.
PARTS = "jax_filler_parts"
BY_PART, SHARED = PartitionSpec(PARTS), PartitionSpec()


def mesh_of_rows(tree: object) -> AbstractMesh | None:
    """Returns the mesh of a partitioned graph, if any array of the pytree lies on one.

    The result is None otherwise, and also inside a `shard_map`, where the code sees a single part.
    """
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in map(unstable.mesh_of, arrays) if PARTS in mesh.auto_axes), None)


def map_rows(
    function: Callable[..., Result], *rows: jax.Array | np.ndarray, shared: tuple[object, ...] = ()
) -> Result:
    """Computes `function(*rows, *shared)`, with each device working on its own rows.

    `function` must return one row for each row that it is given. The arrays in `rows` are sharded
    along their first axis, and every device gets the whole of those in `shared`.
    """
    # A small matrix may lie on the mesh too, with rows that do not divide.
    if (mesh := mesh_of_rows(rows)) is None or len(rows[0]) % mesh.size:
        return function(*rows, *shared)
    given = (BY_PART,) * len(rows) + (SHARED,) * len(shared)
    return over_mesh(mesh, function, given)(*rows, *shared)


def sum_rows(function: Callable[..., Result], *rows: Any) -> Result:
    """Computes `function(*rows)` on each device's own rows, and adds up the results.

    `function` must be a sum over the rows. Rows of zeros must add nothing to it, because the arrays
    are padded with them to a multiple of the number of devices.
    """
    if (mesh := mesh_of_rows(rows)) is None:
        return function(*rows)
    total = over_mesh(mesh, lambda *own: lax.psum(function(*own), PARTS), result=SHARED)
    return total(*(_divisible(array, mesh.size) for array in rows))


def sharded_like(model: object, rows: jax.Array) -> jax.Array:
    """Returns `rows`, constrained to be sharded by row if `model` lies on a partition's mesh.

    Without the constraint, XLA may replicate a new array on every device.
    """
    if (mesh := mesh_of_rows(model)) is None or not rows.ndim:
        return rows
    return lax.with_sharding_constraint(rows, NamedSharding(mesh, BY_PART))


def take_rows(values: Rows, places: jax.Array) -> Rows:
    """Returns `values[places]`, for row numbers that are only known when the program runs.

    If the arrays are partitioned, the parts of `values` are passed round a ring of the devices, and
    each device picks out the rows that it needs. All of `values` travels, but no device holds it
    all.

    `values` may be a pytree of arrays with equally many rows, which then share one ring. Prefer
    that to several calls: XLA's CPU devices can enter independent rings in different orders, and
    then wait for each other for ever.
    """
    if (mesh := mesh_of_rows((values, places))) is None:
        return jax.tree.map(lambda array: array[places], values)
    ring = [(part, (part + 1) % mesh.size) for part in range(mesh.size)]

    def on_device(values: Rows, places: jax.Array) -> Rows:
        owners, rows = jnp.divmod(places, len(jax.tree.leaves(values)[0]))

        def visit(state: tuple[Rows, Rows], step: jax.Array) -> tuple[tuple[Rows, Rows], None]:
            is_here = owners == (lax.axis_index(PARTS) - step) % mesh.size

            def picked(visitor: jax.Array, taken: jax.Array) -> jax.Array:
                mask = is_here.reshape(places.shape + (1,) * (visitor.ndim - 1))
                return jnp.where(mask, visitor[rows], taken)

            return (lax.ppermute(state[0], PARTS, ring), jax.tree.map(picked, *state)), None

        zeros = jax.tree.map(lambda x: jnp.zeros(places.shape + x.shape[1:], x.dtype), values)
        return lax.scan(visit, (values, zeros), jnp.arange(mesh.size))[0][1]

    given = jax.tree.map(lambda array: _divisible(array, mesh.size), (values, places))
    return jax.tree.map(lambda array: array[: len(places)], over_mesh(mesh, on_device)(*given))


def over_mesh(
    mesh: Mesh | AbstractMesh,
    function: Callable[..., Result],
    given: PartitionSpec | tuple[PartitionSpec, ...] = BY_PART,
    result: PartitionSpec = BY_PART,
) -> Callable[..., Result]:
    """Wraps `function` in `shard_map`, with `given` as `in_specs` and `result` as `out_specs`.

    The check of varying axes is off, so `function` may be code that knows nothing of devices, such
    as a loop whose carry starts as zeros.
    """
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)


def _divisible(rows: jax.Array, count: int) -> jax.Array:
    """Appends rows of zeros until the number of rows is a multiple of `count`."""
    spare = -len(rows) % count
    return jnp.pad(rows, [(0, spare)] + [(0, 0)] * (rows.ndim - 1)) if spare else rows
