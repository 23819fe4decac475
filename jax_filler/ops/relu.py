"""A ReLU that keeps only one byte for each entry until the backward pass.

On a CPU, XLA recomputes the ReLU's mask in the backward pass, and to do so it keeps every product
that was summed into the input. On a large graph that is a third of the memory. An optimisation
barrier does not help, since XLA removes barriers before it fuses. So the mask is passed through a
native call that does nothing, which forces XLA to store it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_filler import unstable
from jax_filler.ops.primitive import dense_primitive
from jax_filler.ops.rows import map_rows, mesh_of_rows

# With fewer entries, the extra pass over the array costs more than the memory is worth.
_MIN_SIZE = 1 << 23


def relu(z: jax.Array) -> jax.Array:
    """Equals `jax.nn.relu` in values and derivatives, and saves memory on large arrays."""
    if jax.export.is_symbolic_dim(z.size) or z.size < _MIN_SIZE:
        return jax.nn.relu(z)
    if (mesh := mesh_of_rows(z)) is not None and len(z) % mesh.size == 0:
        return map_rows(_large_relu, z)
    # XLA cannot shard a custom call.
    return _large_relu(z) if unstable.mesh_of(z).empty else jax.nn.relu(z)


@jax.custom_jvp
def _large_relu(z: jax.Array) -> jax.Array:
    """The ReLU where no gradient is taken. It has no mask, so XLA fuses it with the layer's sum."""
    return jnp.maximum(z, 0)


@_large_relu.defjvp
def _with_stored_mask(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (is_off,) = _stored(primals[0] <= 0)
    return jnp.where(is_off, 0, primals[0]), jnp.where(is_off, 0, tangents[0])


_stored = dense_primitive("stored", lambda masks: [(masks[0].shape, masks[0].dtype)])
_stored.def_batching(lambda masks, axes: (_stored(*masks), axes))
