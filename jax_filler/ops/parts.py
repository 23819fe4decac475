"""Arrays whose rows are dealt over devices, in parts of one size.

XLA divides ordinary operations on them by itself. It cannot divide a custom call, and it would
bring all rows together for a loop over blocks or a gather, so those go through this module. On
other arrays each function here does the plain thing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_filler import unstable

# The one axis of a partition's mesh.
PARTS = "jax_filler_parts"
BY_PART, SHARED = PartitionSpec(PARTS), PartitionSpec()


def mesh_of_parts(tree: Any) -> Any:
    """The mesh of a partition that any of the arrays lies on, unless this is within one part."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in map(unstable.mesh_of, arrays) if PARTS in mesh.auto_axes), None)


def in_each_part(function: Callable[..., Any], *rows: Any, shared: tuple[Any, ...] = ()) -> Any:
    """`function(*rows, *shared)`, whose result has a row for each row that it is given."""
    # A small matrix may lie on the mesh too, with rows that do not divide.
    if (mesh := mesh_of_parts(rows)) is None or len(rows[0]) % mesh.size:
        return function(*rows, *shared)
    given = (BY_PART,) * len(rows) + (SHARED,) * len(shared)
    return over_mesh(mesh, function, given)(*rows, *shared)


def sum_over_parts(function: Callable[..., Any], *rows: Any) -> Any:
    """`function(*rows)`, whose result is a sum over the rows, to which those of zeros add none."""
    if (mesh := mesh_of_parts(rows)) is None:
        return function(*rows)
    total = over_mesh(mesh, lambda *own: lax.psum(function(*own), PARTS), result=SHARED)
    return total(*(_divisible(array, mesh.size) for array in rows))


def dealt_like(model: Any, rows: jax.Array) -> jax.Array:
    """`rows`, kept in parts if `model` is. XLA may otherwise give a new array to every device."""
    if (mesh := mesh_of_parts(model)) is None or not rows.ndim:
        return rows
    return lax.with_sharding_constraint(rows, NamedSharding(mesh, BY_PART))


def take_rows(values: jax.Array, places: jax.Array) -> jax.Array:
    """`values[places]` for places that are only known as the program runs.

    Each part of `values` visits each device in turn, so all of it travels and none holds it all.
    """
    if (mesh := mesh_of_parts((values, places))) is None:
        return values[places]
    ring = [(part, (part + 1) % mesh.size) for part in range(mesh.size)]

    def on_device(values: jax.Array, places: jax.Array) -> jax.Array:
        owners, rows = jnp.divmod(places, len(values))
        owners = owners.reshape(places.shape + (1,) * (values.ndim - 1))

        def visit(state: tuple[jax.Array, jax.Array], step: jax.Array) -> tuple[Any, None]:
            visitor, taken = state
            is_here = owners == (lax.axis_index(PARTS) - step) % mesh.size
            return (
                lax.ppermute(visitor, PARTS, ring),
                jnp.where(is_here, visitor[rows], taken),
            ), None

        start = values, jnp.zeros(places.shape + values.shape[1:], values.dtype)
        return lax.scan(visit, start, jnp.arange(mesh.size))[0][1]

    given = (_divisible(array, mesh.size) for array in (values, places))
    return over_mesh(mesh, on_device)(*given)[: len(places)]


def over_mesh(
    mesh: Any, function: Callable[..., Any], given: Any = BY_PART, result: Any = BY_PART
) -> Callable[..., Any]:
    """`shard_map`, for code that knows nothing of devices, such as a loop that starts at zero."""
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)


def _divisible(rows: jax.Array, count: int) -> jax.Array:
    spare = -len(rows) % count
    return jnp.pad(rows, [(0, spare)] + [(0, 0)] * (rows.ndim - 1)) if spare else rows
