"""Placing arrays on several devices, which may belong to several hosts, and getting them back."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops.bits import is_key

# The one axis of our meshes, named so that it meets none of the caller's.
AXIS = "jax_filler_devices"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)

Devices = Sequence[jax.Device]
Tree = TypeVar("Tree")


def mesh_of(devices: Devices | None) -> Mesh | None:
    """The checked devices in a row. None stands for the default device."""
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
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


def replicate(tree: Tree, devices: Devices | None) -> Tree:
    """A graph, or any pytree, with a copy on each device. Every host must pass the same values.

    Example:
        >>> shared = jf.replicate(graph, jax.devices())
        >>> shared.degree.devices() == set(jax.devices())
        True
    """
    mesh = mesh_of(devices)
    if mesh is None or mesh.size == 1:
        return jax.device_put(tree, None if mesh is None else mesh.devices[0])
    return jax.tree.map(lambda leaf: place(leaf, NamedSharding(mesh, WHOLE)), tree)


def place(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, which across hosts would send the whole array around to compare it."""
    if getattr(array, "sharding", None) == sharding:
        return array
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if is_key(array):
        words = place(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def to_host(tree: Tree) -> Tree:
    """The whole of each array, in NumPy. Where one spans hosts, all of them must call this."""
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


def from_first_host(tree: Tree, mesh: Mesh | None) -> Tree:
    """On every host, the NumPy arrays that the host of the mesh's first device passed."""
    if mesh is None or not mesh.is_multi_process:
        return tree

    def one_a_device(leaf: Any) -> jax.Array:
        shape, sharding = (mesh.size, *np.shape(leaf)), NamedSharding(mesh, SPLIT)
        return jax.make_array_from_callback(shape, sharding, lambda _: np.asarray(leaf)[None])

    return jax.tree.map(lambda rows: rows[0], to_host(jax.tree.map(one_a_device, tree)))


def shared_by_rows(matrix: jax.Array) -> jax.Array:
    """The devices that `in_blocks` or `replicate` put `matrix` on each work on some of its rows."""
    mesh = unstable.mesh_of(matrix)
    if AXIS not in mesh.auto_axes:
        return matrix
    return jax.lax.with_sharding_constraint(matrix, NamedSharding(mesh, SPLIT))


def sum_over_devices(value: jax.Array) -> jax.Array:
    """Where each device holds a part of a batch, the sum of their values. Elsewhere, `value`."""
    varies = AXIS in unstable.varying_axes(value)
    return jax.lax.psum(value, AXIS) if varies else value


@functools.partial(jax.jit, static_argnums=1)
def _gather(arrays: list[jax.Array], mesh: Mesh) -> list[jax.Array]:
    return jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh, WHOLE))
