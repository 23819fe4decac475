"""A ReLU whose gradient keeps one byte an entry.

XLA on a CPU computes the mask anew in the backward pass, and for that keeps every product that
was summed into the input: on a large graph a third of the memory. It removes optimisation barriers
before it fuses, so the mask goes through a native call that does nothing.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_filler import unstable
from jax_filler.ops.parts import in_each_part, mesh_of_parts
from jax_filler.ops.primitive import dense_primitive

# Below this, the further pass costs more than the memory is worth.
_MIN_SIZE = 1 << 23


def relu(z: jax.Array) -> jax.Array:
    """`jax.nn.relu`, in values and in derivatives."""
    if jax.export.is_symbolic_dim(z.size) or z.size < _MIN_SIZE:
        return jax.nn.relu(z)
    if (mesh := mesh_of_parts(z)) is not None and len(z) % mesh.size == 0:
        return in_each_part(_large_relu, z)
    # XLA cannot partition a custom call.
    return _large_relu(z) if unstable.mesh_of(z).empty else jax.nn.relu(z)


@jax.custom_jvp
def _large_relu(z: jax.Array) -> jax.Array:
    """Where no gradient is taken there is no mask, and XLA fuses this with the layer's sum."""
    return jnp.maximum(z, 0)


@_large_relu.defjvp
def _with_stored_mask(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    (is_off,) = _stored(primals[0] <= 0)
    return jnp.where(is_off, 0, primals[0]), jnp.where(is_off, 0, tangents[0])


_stored = dense_primitive("stored", lambda masks: [(masks[0].shape, masks[0].dtype)])
_stored.def_batching(lambda masks, axes: (_stored(*masks), axes))
