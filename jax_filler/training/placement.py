"""Decides what a training run divides over its devices: the seeds, the batches or the graph."""

import dataclasses
from typing import Self

import jax
from jax.sharding import Mesh

from jax_filler.errors import InputError
from jax_filler.graph import Graph, Partitioned
from jax_filler.graph.sharding import Devices, Tree, mesh_of, replicate, replicate_on


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a run uses its devices. At most one of `seeds`, `batches` and `parts` is set.

    Attributes:
        hosts: a mesh of all the given devices, over which the hosts agree on what to do next.
        used: the devices that get a copy of the data. It is None for the default device, and for a
            partitioned graph.
        seeds: the mesh, if each device trains different seeds.
        batches: the mesh, if the devices share each batch of one seed.
        parts: the mesh, if each device holds a part of the graph.
    """

    hosts: Mesh | None
    used: Devices | None
    seeds: Mesh | None = None
    batches: Mesh | None = None
    parts: Mesh | None = None

    @classmethod
    def of(cls, graph: Graph, devices: Devices | None, num_seeds: int, has_batches: bool) -> Self:
        """Chooses the placement for a run with `num_seeds` seeds.

        A partitioned graph stays on its own devices. Otherwise the devices share each batch if
        there are batches and fewer seeds than devices, and else they divide the seeds.
        """
        mesh = mesh_of(devices)
        if isinstance(graph, Partitioned):
            if mesh is not None and set(mesh.devices) != set(graph.mesh.devices):
                raise InputError("A partitioned graph trains on its own devices. Name no others.")
            return cls(graph.mesh, None, parts=graph.mesh)
        if devices is None or mesh is None:
            return cls(None, None)
        if has_batches and num_seeds < mesh.size:
            return cls(mesh, devices, batches=mesh)
        if min(num_seeds, mesh.size) == 1:
            # There is nothing to divide, so each host computes the result for itself.
            local = [device for device in devices if device.process_index == jax.process_index()]
            return cls(mesh, local[:1])
        # Every host has to take part in a program that any of them runs.
        used = devices if mesh.is_multi_process else devices[:num_seeds]
        return cls(mesh, used, seeds=mesh_of(used))

    @property
    def lanes(self) -> int:
        """The number of devices that train different seeds."""
        return 1 if self.seeds is None else self.seeds.size

    def put(self, tree: Tree) -> Tree:
        """Returns `tree` with a copy on each device that the run uses."""
        return replicate(tree, self.used) if self.parts is None else replicate_on(tree, self.parts)
