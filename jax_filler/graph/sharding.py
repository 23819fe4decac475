"""Placing arrays on several devices, which may belong to several hosts, and getting them back.

Every use of several devices builds on it, such as spreading seeds over copies of a graph.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops import backends
from jax_filler.ops.bits import is_key

# The one axis of our meshes, named so that it meets none of the caller's.
AXIS = "jax_filler_devices"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)

Devices = Sequence[jax.Device]
Tree = TypeVar("Tree")


def mesh_of(devices: Devices | None, axis: str = AXIS) -> Mesh | None:
    """Checks `devices` and returns them as a mesh with one axis.

    None stands for the default device, and is returned as it is.
    """
    if devices is None:
        return None
    if not (
        isinstance(devices, Sequence)
        and devices
        and all(isinstance(device, jax.Device) for device in devices)
    ):
        raise InputError(f"devices must be a list such as jax.devices(), but is {devices!r}.")
    if len(set(devices)) < len(devices):
        raise InputError(f"devices lists a device twice: {devices}.")
    if all(device.process_index != jax.process_index() for device in devices):
        raise InputError(f"None of the devices {devices} belongs to this process.")
    return Mesh(np.array(devices), (axis,), axis_types=(AxisType.Auto,))


def replicate(tree: Tree, devices: Devices | None) -> Tree:
    """Copies a graph, or any pytree, to each device. Every host must pass the same values.

    Seeds and batches that are spread over devices need such a copy on each. To save memory by
    dividing the graph instead, use `partition`.

    Example:
        >>> shared = jf.replicate(graph, jax.devices())
        >>> shared.degree.devices() == set(jax.devices())
        True
    """
    mesh = mesh_of(devices)
    if mesh is None or mesh.size == 1:
        return jax.device_put(tree, None if mesh is None else mesh.devices[0])
    return replicate_on(tree, mesh)


def replicate_on(tree: Tree, mesh: Mesh) -> Tree:
    """Copies each array of `tree` to every device of `mesh`."""
    return jax.tree.map(lambda leaf: place(leaf, NamedSharding(mesh, WHOLE)), tree)


def place(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Puts an array on devices as `jax.device_put` does, but without comparing it across hosts.

    That comparison would send the whole array between them.
    """
    if getattr(array, "sharding", None) == sharding:
        return array
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if is_key(array):
        words = place(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def to_host(tree: Tree) -> Tree:
    """Returns each array whole, in NumPy. If one spans several hosts, all must call this."""
    leaves, structure = jax.tree.flatten(tree)
    remote = [
        position
        for position, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array)
        and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
    ]
    if remote:
        gathered = _gather([leaves[i] for i in remote], leaves[remote[0]].sharding.mesh)
        for position, leaf in zip(remote, gathered, strict=True):
            leaves[position] = leaf
    return jax.tree.unflatten(structure, jax.device_get(leaves))


def resident(tree: Tree) -> Tree:
    """Returns the arrays in the library that should compute on them, for `numpy_or_jit`.

    They stay as they are if each lies whole on one accelerator, and are otherwise NumPy's.
    """
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    is_spread = any(array.sharding.num_devices > 1 for array in arrays)
    return tree if backends.this_platform().is_accelerator and not is_spread else to_host(tree)


def from_first_host(tree: Tree, mesh: Mesh | None) -> Tree:
    """Gives every host the NumPy arrays that the host of the mesh's first device passed."""
    if mesh is None or not mesh.is_multi_process:
        return tree
    return jax.tree.map(lambda rows: rows[0], from_each_host(tree, mesh))


def from_each_host(tree: object, mesh: Mesh | None) -> Any:
    """Gives every host the small NumPy arrays that all hosts passed, stacked on a new first axis.

    That axis has an entry for each device of the mesh, or a single entry if there is one host.
    """
    if mesh is None or not mesh.is_multi_process:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)

    def one_a_device(leaf: ArrayLike) -> jax.Array:
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        rows = np.asarray(leaf)[None]
        return jax.make_array_from_callback((mesh.size, *rows.shape[1:]), sharding, lambda _: rows)

    return to_host(jax.tree.map(one_a_device, tree))


def sum_over_devices(value: jax.Array) -> jax.Array:
    """Sums `value` over the devices if each holds a piece of a batch, and otherwise returns it."""
    varies = AXIS in unstable.varying_axes(value)
    return jax.lax.psum(value, AXIS) if varies else value


@functools.partial(jax.jit, static_argnums=1)
def _gather(arrays: list[jax.Array], mesh: Mesh) -> list[jax.Array]:
    return jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh, WHOLE))
